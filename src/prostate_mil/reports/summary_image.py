"""A prediction as a single image, for DICOM viewers and notebooks."""

import textwrap

from PIL import Image, ImageDraw

from prostate_mil.inference.prediction import Prediction
from prostate_mil.inference.result import Result
from prostate_mil.reports import formatting
from prostate_mil.reports.colors import LINE_COLORS
from prostate_mil.reports.panels import concatenate_panels, draw_panel, load_font
from prostate_mil.reports.slice_views import SliceViews

_ROW_WIDTH_PX, _MARGIN_PX = 960, 20
_TEXT_COLOR, _MUTED_COLOR, _WARNING_COLOR = "#f0f3f5", "#a3afba", "#ffc46b"
_MAX_LINE_LENGTH = 112

_TextLine = tuple[str, int, str]
"""Text, font size in pixels, and color."""


def draw_summary_image(prediction: Prediction) -> Image.Image:
    """Draw the key metrics, the slice of the top-ranked finding and the list of findings."""
    result = prediction.result
    all_views = SliceViews.from_images(prediction.study.display_images, prediction.detection)
    slice_index = all_views.get_initial_slice_index(result.regions)
    views = all_views.select_slices(range(slice_index, slice_index + 1))
    (slice_number,) = views.slice_numbers
    markers = [
        views.locate_marker(finding) for finding in result.regions if finding.slice == slice_number
    ]
    attention, t2_title = None, "T2"
    if result.lesions is None:
        attention = views.resample_overlay(prediction.attention), "attention"
        t2_title = "T2 with attention"
    panel_px = _ROW_WIDTH_PX // len(views.sequences)
    panel_row = concatenate_panels(
        [
            draw_panel(views, name, 0, panel_px, title=title, overlay=overlay, markers=markers)
            for name, title, overlay in (
                ("T2", f"{t2_title}, slice {slice_number}", attention),
                *((name, name, None) for name in views.sequences if name != "T2"),
            )
        ]
    )
    width_px = panel_row.width + 2 * _MARGIN_PX
    header, footer = (
        _draw_text_block(_format_header(result), width_px),
        _draw_text_block(_format_findings(result), width_px),
    )
    image = Image.new("RGB", (width_px, header.height + panel_row.height + footer.height))
    image.paste(header)
    image.paste(panel_row, (_MARGIN_PX, header.height))
    image.paste(footer, (0, header.height + panel_row.height))
    return image


def _format_header(result: Result) -> list[_TextLine]:
    grades = formatting.get_grade_probabilities(result).items()
    probabilities = "   ".join(
        f"{grade}: {formatting.format_percent(probability)}" for grade, probability in grades
    )
    return [
        (formatting.format_identifiers(result), 15, _MUTED_COLOR),
        (
            "  ·  ".join(map(" ".join, formatting.format_key_metrics(result).items())),
            22,
            _TEXT_COLOR,
        ),
        (probabilities and f"Probability of PI-RADS   {probabilities}", 15, _MUTED_COLOR),
        *(
            (text, 15, _WARNING_COLOR)
            for text in (result.model_caveat, *formatting.format_warnings(result))
        ),
    ]


def _format_findings(result: Result) -> list[_TextLine]:
    heading = f"Regions of attention. {formatting.FINDINGS_DISCLAIMER}"
    if result.lesions is not None:
        heading = f"Lesions. {formatting.LESIONS_DISCLAIMER}"
    lines = [(heading if result.regions else formatting.NO_LESION_TEXT, 15, _MUTED_COLOR)]
    for region in result.regions:
        color = LINE_COLORS["region"] if region.slice == result.regions[0].slice else _TEXT_COLOR
        lines.append((formatting.format_region(region), 15, color))
    return lines


def _draw_text_block(lines: list[_TextLine], width_px: int) -> Image.Image:
    wrapped_lines = [
        (part, size_px, color)
        for text, size_px, color in lines
        for part in textwrap.wrap(text, _MAX_LINE_LENGTH)
    ]
    height_px = sum(size_px + 8 for _, size_px, _ in wrapped_lines) + _MARGIN_PX
    block = Image.new("RGB", (width_px, height_px))
    draw, y = ImageDraw.Draw(block), _MARGIN_PX // 2 + 2
    for text, size_px, color in wrapped_lines:
        draw.text((_MARGIN_PX, y), text, color, load_font(size_px))
        y += size_px + 8
    return block
