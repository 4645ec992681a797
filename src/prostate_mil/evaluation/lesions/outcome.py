"""The result of comparing one study's detection map with its lesion mask."""

from dataclasses import dataclass
from typing import Literal

MIN_IOU = 0.10
"""The lowest intersection over union at which a candidate detects a lesion."""

LesionStatus = Literal["scored", "missing_mask", "missing_map", "missing_mask_and_map", "invalid"]


@dataclass(frozen=True, slots=True)
class LesionMatches:
    """The candidates of one study, classified against its lesions."""

    lesion_count: int
    true_positives: tuple[float, ...]
    """The confidence of the candidate that is assigned to each detected lesion."""
    false_positives: tuple[float, ...]
    """The confidence of each candidate that overlaps no lesion by `MIN_IOU`."""
    max_confidence: float
    """The highest value of the map, which is the study's score."""
    is_resampled: bool = False

    @property
    def missed_count(self) -> int:
        return self.lesion_count - len(self.true_positives)


@dataclass(frozen=True, slots=True)
class LesionOutcome:
    """A study's matches, or the reason that it has none."""

    status: LesionStatus
    matches: LesionMatches | None = None
    reason: str = ""
    """For the status `invalid`, the error message."""

    @property
    def is_mask_missing(self) -> bool:
        return self.status in ("missing_mask", "missing_mask_and_map")

    @property
    def is_map_missing(self) -> bool:
        return self.status in ("missing_map", "missing_mask_and_map")
