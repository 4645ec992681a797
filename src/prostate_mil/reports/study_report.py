"""report.html: a self-contained HTML report with the result of one study and a slice viewer."""

from io import BytesIO
from pathlib import Path

import numpy as np
from PIL import Image

from prostate_mil.image.geometry import Floats
from prostate_mil.inference.prediction import Prediction
from prostate_mil.model_store.manifest import Manifest
from prostate_mil.reports import colors, formatting
from prostate_mil.reports.rendering import encode_data_url, render_template
from prostate_mil.reports.slice_views import ADC_WINDOW, QuantizedImage, SliceViews

REPORT_FILE = "report.html"

_SLICE_SIZE = 1000
"""Width and height of a slice, in SVG user units."""
_JPEG_QUALITIES = (92, 85, 70, 50, 30, 10)
_MAX_JPEG_BYTES = {"T2": 500_000, "DWI": 180_000, "ADC": 180_000}
"""These limits keep the report under 2 MB. Only large glands with thin slices approach them."""


def write_report(prediction: Prediction, manifest: Manifest, path: Path) -> None:
    """Write the HTML report of `prediction`, with all images embedded, to `path`."""
    result, study = prediction.result, prediction.study
    views = SliceViews.from_images(study.display_images, prediction.detection)
    overlays = {"attention": prediction.attention, "heatmap": study.heatmap}
    render_template(
        "study.html",
        path,
        result=result,
        manifest=manifest,
        is_phantom=study.metadata.info.simulated,
        views=views,
        slice_size=_SLICE_SIZE,
        initial_index=views.get_initial_slice_index(result.regions),
        slice_count=max(
            study.display_images.get_slice_number(corner)
            for corner in study.display_images.source_grid.corners_lps_mm
        ),
        strips={name: _encode_jpeg_strip(name, slices) for name, slices in views.sequences.items()}
        | {
            name: _encode_png_strip(name, views.resample_overlay(volume))
            for name, volume in overlays.items()
        },
        outlines=[
            {name: _format_svg_path(contours) for name, contours in outline.items()}
            for outline in views.outlines
        ],
        markers=[views.locate_marker(region) for region in result.regions],
        adc_window=ADC_WINDOW,
        colors=colors,
        formatting=formatting,
    )


def _encode_jpeg_strip(sequence: str, slices: QuantizedImage) -> str:
    """Return a data URL of `slices`, stacked vertically, within the size limit of `sequence`."""
    strip = Image.fromarray(np.vstack(list(slices)))
    for quality in _JPEG_QUALITIES:
        strip.save(buffer := BytesIO(), "jpeg", quality=quality)
        if buffer.tell() <= _MAX_JPEG_BYTES[sequence]:
            break
    return encode_data_url("jpeg", buffer)


def _encode_png_strip(ramp_name: str, slices: QuantizedImage) -> str:
    """Return a data URL of `slices`, stacked vertically and colored with `ramp_name`."""
    # 32 levels halve the file size, and look the same after the browser's interpolation.
    strip = colors.apply_color_ramp(np.vstack(list(slices & 0b11111000)), ramp_name)
    strip.save(buffer := BytesIO(), "png", compress_level=3)
    return encode_data_url("png", buffer)


def _format_svg_path(contours: list[Floats]) -> str:
    """Return SVG path data for closed `contours` in normalized (x, y) coordinates."""
    coordinates = (
        np.rint(contour * _SLICE_SIZE).astype(int).ravel().tolist() for contour in contours
    )
    return "".join(f"M{' '.join(map(str, contour))}Z" for contour in coordinates)
