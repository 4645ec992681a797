"""Learning curves, as curves.csv and curves.png."""

from collections.abc import Mapping
from decimal import Decimal
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from prostate_mil.image.geometry import Floats
from prostate_mil.tables.sheets import Sheet, read_sheet, write_csv
from prostate_mil.utils.files import write_atomically

_STAGE_TITLES = {0: "Lesion detector", 1: "Stage 1: PI-RADS", 2: "Stage 2: csPCa"}
_REQUIRED_COLUMNS = ("epoch", "loss", "validation_loss", "kept")

type _Curves = Mapping[tuple[int, int], Sheet]
"""Tables with one row per epoch, keyed by (member index, stage number)."""


def write_curves(curve_paths: Mapping[tuple[int, int], Path], model_directory: Path) -> None:
    """Combine the learning curves of a training run into curves.csv and curves.png.

    Args:
        curve_paths: The CSV file of each stage, keyed by (member index, stage number).
        model_directory: The directory to write both files into.
    """
    curves = {key: read_sheet(path, _REQUIRED_COLUMNS) for key, path in curve_paths.items()}
    if not curves:  # Recalibration trains no network.
        return
    _write_table(curves, model_directory / "curves.csv")
    _write_plot(curves, model_directory / "curves.png")


def _write_table(curves: _Curves, path: Path) -> None:
    columns = dict.fromkeys(column for curve in curves.values() for column in curve.columns)
    rows = [
        {"member": member_index, "stage": stage}
        | {column: _format_cell(text) for column, text in row.items()}
        for (member_index, stage), curve in curves.items()
        for row in curve.rows.values()
    ]
    write_csv(rows, ["member", "stage", *columns], path)


def _format_cell(text: str) -> str | Decimal:
    """Return a boolean as `True` or `False`, an integer unchanged, and a float to 5 decimals."""
    if text in ("true", "false") or text.isdigit():
        return text.capitalize()
    # `write_csv` would escape a negative number as a formula if it were a string.
    return Decimal(f"{float(text):.5f}")


def _write_plot(curves: _Curves, path: Path) -> None:
    stages = sorted({stage for _, stage in curves})
    figure = Figure(figsize=(5.5 * len(stages), 3.8), layout="constrained")
    axes_by_stage = dict(
        zip(stages, figure.subplots(1, len(stages), squeeze=False)[0], strict=True)
    )
    for (_, stage), curve in sorted(curves.items()):
        epochs = _parse_column(curve, "epoch")
        training_losses = _parse_column(curve, "class_loss" if stage == 1 else "loss")
        validation_losses = _parse_column(curve, "validation_loss")
        is_best = np.array(curve.get_column("kept")) == "true"
        axes = axes_by_stage[stage]
        axes.plot(epochs, training_losses, ".-", color="#8a97a5")
        axes.plot(epochs, validation_losses, ".-", color="#1769aa")
        axes.plot(epochs[is_best], validation_losses[is_best], "o", color="#d9480f")
    for stage, axes in axes_by_stage.items():
        axes.legend(axes.lines[:3], ["training", "validation", "kept"], frameon=False)
        axes.set(
            title=_STAGE_TITLES[stage],
            xlabel="epoch",
            ylabel="class loss" if stage else "loss",
            ylim=(0, None),
        )
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
        axes.spines[["top", "right"]].set_visible(False)
    with write_atomically(path) as temporary_path:
        figure.savefig(temporary_path, dpi=130)


def _parse_column(curve: Sheet, column: str) -> Floats:
    """Return the values of `column`, with NaN for an empty cell."""
    return np.array([float(text or "nan") for text in curve.get_column(column)])
