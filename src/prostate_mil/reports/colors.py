"""Colors shared by the HTML report, the images and the DICOM objects."""

import numpy as np
from PIL import Image, ImageColor

from prostate_mil.reports.slice_views import QuantizedImage

LINE_COLORS = {"gland": "#4fd8e8", "zone": "#8fa6ff", "region": "#ffe14d"}

COLOR_RAMPS = {
    "attention": ("#b0124a00", "#d8232a48", "#ff6a1a60", "#ffa42e70"),
    "heatmap": ("#0b7a5a00", "#12a06460", "#5fd85a98", "#f0ff70c0"),
}
"""RGBA stops from low to high. The lowest is transparent, so that the anatomy stays visible."""


def apply_color_ramp(plane: QuantizedImage, ramp_name: str) -> Image.Image:
    """Return the 2-D array `plane` as a palette image with the color ramp `ramp_name`."""
    stops = np.array([ImageColor.getrgb(color) for color in COLOR_RAMPS[ramp_name]])
    positions = np.linspace(0, len(stops) - 1, 256)
    palette = np.stack(
        [np.interp(positions, range(len(stops)), channel) for channel in stops.T], axis=1
    )
    image = Image.fromarray(plane)
    image.putpalette(palette.astype(np.uint8).tobytes(), "RGBA")
    return image
