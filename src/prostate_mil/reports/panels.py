"""Slice images, drawn with Pillow because it is fast enough to run for every study."""

from collections.abc import Iterable
from functools import cache
from importlib.metadata import distribution

from PIL import Image, ImageDraw, ImageFont

from prostate_mil.reports.colors import LINE_COLORS, apply_color_ramp
from prostate_mil.reports.slice_views import FindingMarker, QuantizedImage, SliceViews


@cache
def load_font(size_px: int, bold: bool = False) -> ImageFont.FreeTypeFont:
    """Load Matplotlib's bundled DejaVu Sans, which has more glyphs than Pillow's font."""
    relative_path = f"matplotlib/mpl-data/fonts/ttf/DejaVuSans{'-Bold' * bold}.ttf"
    path = str(distribution("matplotlib").locate_file(relative_path))
    return ImageFont.truetype(path, size_px, layout_engine=ImageFont.Layout.BASIC)


def draw_panel(
    views: SliceViews,
    sequence: str,
    slice_index: int,
    side_px: int,
    *,
    title: str,
    overlay: tuple[QuantizedImage, str] | None = None,
    markers: Iterable[FindingMarker] = (),
) -> Image.Image:
    """Draw one slice with the gland and zone outlines.

    Args:
        views: The resampled study.
        sequence: A key of `views.sequences`.
        slice_index: The index of the slice in `views`.
        side_px: The width and height of the image.
        title: The text in the top left corner.
        overlay: A map from `views.resample_overlay` and the name of its color ramp.
        markers: Finding markers. Only those in this slice are drawn.
    """
    size = (side_px, side_px)
    grayscale = Image.fromarray(views.sequences[sequence][slice_index])
    image = grayscale.resize(size, Image.Resampling.BICUBIC).convert("RGB")
    if overlay:
        layer = apply_color_ramp(overlay[0][slice_index], overlay[1]).convert("RGBA")
        layer = layer.resize(size, Image.Resampling.BILINEAR)
        image.paste(layer, mask=layer)
    draw = ImageDraw.Draw(image)
    for name, contours in views.outlines[slice_index].items():
        for contour in contours:
            draw.polygon((contour * side_px).ravel().tolist(), outline=LINE_COLORS[name])
    for marker in markers:
        if marker.slice_index == slice_index:
            x, y, radius = marker.x * side_px, marker.y * side_px, marker.radius * side_px
            if not views.detection:
                draw.circle((x, y), radius, outline=LINE_COLORS["region"], width=2)
            _draw_text(image, (x, y - radius - 2), str(marker.rank), "md", LINE_COLORS["region"])
    return add_label(image, title)


def add_label(image: Image.Image, title: str) -> Image.Image:
    """Draw `title` and the R and L labels of radiological orientation on `image`, in place."""
    _draw_text(image, (5, 4), title, "la")
    _draw_text(image, (5, image.height / 2), "R", "lm")
    _draw_text(image, (image.width - 5, image.height / 2), "L", "rm")
    return image


def concatenate_panels(panels: list[Image.Image], gap_px: int = 4) -> Image.Image:
    """Return the equally sized `panels` in one row, `gap_px` apart."""
    step_px = panels[0].width + gap_px
    row = Image.new("RGB", (len(panels) * step_px - gap_px, panels[0].height))
    for index, image in enumerate(panels):
        row.paste(image, (index * step_px, 0))
    return row


def _draw_text(
    image: Image.Image,
    position_px: tuple[float, float],
    text: str,
    anchor: str,
    color: str = "white",
) -> None:
    """Draw `text` with a black drop shadow."""
    draw, font = ImageDraw.Draw(image), load_font(9 + image.width // 50, bold=True)
    for offset_px, fill in ((1, "black"), (0, color)):
        draw.text(
            (position_px[0] + offset_px, position_px[1] + offset_px), text, fill, font, anchor
        )
