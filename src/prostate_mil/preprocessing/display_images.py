"""The image crops that are stored for display in reports."""

import numpy as np

from prostate_mil.data.prepared import DisplayImages
from prostate_mil.data.study import Study
from prostate_mil.image.geometry import Mask, Volume
from prostate_mil.image.resampling import get_overlap_box

_MARGIN_MM = np.array([9.0, 22.0, 22.0])


def create_display_images(study: Study, gland: Mask) -> DisplayImages:
    """Crop the validated `study` around `gland`, which must be cropped and in LPS order."""
    padded_grid = gland.grid.add_margin(np.rint(_MARGIN_MM / gland.grid.spacing_mm))

    def crop_around_gland(volume: Volume) -> Volume:
        volume = volume.reorient_to_lps()
        return volume.crop_to_box(get_overlap_box(volume.grid, padded_grid))

    adc, dwi = crop_around_gland(study.adc), None
    if study.dwi:
        # Lesions are the few brightest voxels, so a percentile window would saturate them.
        white = study.dwi.array[get_overlap_box(study.dwi.grid, gland.grid)].max()
        dwi = scale_to_gray_levels(crop_around_gland(study.dwi), white)
    return DisplayImages(
        t2=scale_to_gray_levels(crop_around_gland(study.t2)),
        dwi=dwi,
        adc=Volume(np.rint(adc.array.clip(0, np.iinfo(np.uint16).max)), adc.grid),
        gland=gland,
        source_grid=study.t2.grid,
    )


def scale_to_gray_levels(volume: Volume, white: float | np.floating | None = None) -> Volume:
    """Scale `volume` to 0-255, saturating at `white` or, by default, the 99.5th percentile."""
    black, default_white = np.percentile(volume.array[:, ::2, ::2], (0, 99.5)).tolist()
    gray_levels = (volume.array - black) * (255 / (float(white or default_white) - black or 1))
    return Volume(np.rint(gray_levels.clip(0, 255)), volume.grid)
