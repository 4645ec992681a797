"""The per-epoch losses of a stage, and the epoch selection and early stopping based on them."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from prostate_mil.tables.sheets import write_csv


@dataclass
class History:
    """One row of metrics for each completed epoch.

    Attributes:
        first_candidate_epoch: The index of the first epoch that can be selected as the best.
    """

    first_candidate_epoch: int = 0
    rows: list[dict[str, Any]] = field(default_factory=list)

    @property
    def best_epoch(self) -> int | None:
        """The candidate with the lowest validation loss, or the latest without validation."""
        return min(
            reversed(range(self.first_candidate_epoch, len(self.rows))),
            key=lambda epoch: self.rows[epoch]["validation_loss"] or 0,
            default=None,
        )

    def should_stop_early(self, patience: int | None) -> bool:
        """Return whether `patience` epochs have been completed since the best one."""
        if patience is None or self.best_epoch is None:
            return False
        return len(self.rows) - 1 - self.best_epoch >= patience

    def write_curve(self, path: Path) -> None:
        """Write the rows as CSV, with a `kept` column that marks the best epoch."""
        best_epoch = self.best_epoch
        rows = [row | {"kept": epoch == best_epoch} for epoch, row in enumerate(self.rows)]
        write_csv(rows, list(rows[0]), path)
