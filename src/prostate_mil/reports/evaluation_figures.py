"""The style of evaluation plots, and their export as SVG, PDF and PNG."""

import io
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from prostate_mil.reports.rendering import encode_data_url

ACCENT, GRAY, LIGHT_GRAY = "#0b6a8a", "#5b6976", "#c3ccd4"
PLOT_STYLE: dict[Any, Any] = {
    "font.size": 9,
    "legend.fontsize": 8,
    "legend.edgecolor": "none",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": GRAY,
    "xtick.color": GRAY,
    "ytick.color": GRAY,
    # Table and group names are user text, in which `$` must not start a formula.
    "text.parse_math": False,
    # Journals reject the default Type 3 fonts.
    "pdf.fonttype": 42,
    # With a fixed salt and no date, equal results give identical files.
    "svg.hashsalt": "evaluation",
}

_COLUMN_WIDTH_INCHES = 3.5
_PNG_DPI = 300


@dataclass(frozen=True)
class Chart:
    """A plot, as an image to embed in HTML and as files for publication."""

    name: str
    title: str
    caption: str
    data_url: str
    files: dict[str, bytes]
    """The content of the PDF and of the PNG, by file name."""


def create_axes(x_label: str, y_label: str) -> Axes:
    """Return square axes on a figure that is one journal column wide."""
    figure = Figure(figsize=(_COLUMN_WIDTH_INCHES, _COLUMN_WIDTH_INCHES))
    axes = figure.add_axes((0.17, 0.14, 0.79, 0.79))
    axes.set(xlabel=x_label, ylabel=y_label)
    return axes


def export_chart(axes: Axes, name: str, title: str, caption: str, is_simulation: bool) -> Chart:
    """Render the figure of `axes`. The files record their own names, for `is_exported_plot`."""
    figure = axes.get_figure(root=True)
    assert figure is not None
    if is_simulation:
        axes.set_title("Simulation on phantoms", loc="right", fontsize=8, color=GRAY)

    def render_figure(image_format: str, **options: Any) -> io.BytesIO:
        buffer = io.BytesIO()
        figure.savefig(buffer, format=image_format, **options)
        return buffer

    pdf_name, png_name = f"{name}.pdf", f"{name}.png"
    svg = render_figure("svg", metadata={"Date": None})
    figure.set_layout_engine("none")
    pdf = render_figure("pdf", metadata={"Creator": _get_signature(pdf_name), "CreationDate": None})
    png = render_figure("png", dpi=_PNG_DPI, metadata={"Software": _get_signature(png_name)})
    files = {pdf_name: pdf.getvalue(), png_name: png.getvalue()}
    return Chart(name, title, caption, encode_data_url("svg+xml", svg), files)


def is_exported_plot(path: Path) -> bool:
    """Return whether `export_chart` produced the file at `path`. A renamed copy does not count."""
    if path.suffix not in (".pdf", ".png") or not path.name.isascii() or not path.is_file():
        return False
    return _get_signature(path.name).encode() in path.read_bytes()


def _get_signature(file_name: str) -> str:
    return f"prostate-mil evaluate, {file_name};"
