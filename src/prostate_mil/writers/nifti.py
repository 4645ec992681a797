"""NIfTI maps on the grid of the source T2, so that any viewer can overlay them on the scan."""

from pathlib import Path

import numpy as np

from prostate_mil.data.prepared import DisplayImages, PreparedStudy
from prostate_mil.image.geometry import Grid, Mask, Volume
from prostate_mil.image.io import write_image
from prostate_mil.image.resampling import resample_mask, resample_volume
from prostate_mil.inference.prediction import Prediction

GLAND_FILE = "gland.nii.gz"
LESIONS_FILE = "lesions.nii.gz"
DETECTION_FILE = "detection.nii.gz"
_HEATMAP_FILE = "heatmap.nii.gz"
_ATTENTION_FILE = "attention.nii.gz"
MAP_FILES = (GLAND_FILE, _HEATMAP_FILE, _ATTENTION_FILE)


def resample_gland_to_source(display_images: DisplayImages) -> Mask:
    """Return the gland mask on the grid of the source T2."""
    return resample_mask(display_images.gland, display_images.source_grid)


def resample_region(study: PreparedStudy) -> Mask:
    """Return the gland and the recipe's margin, cropped, on the lattice of the source T2."""
    gland, margin_mm = study.display_images.gland, study.metadata.recipe.gland_margin_mm
    if not margin_mm:
        return gland
    grid = gland.grid.add_margin(np.ceil(margin_mm / gland.grid.spacing_mm))
    labels = resample_mask(gland, grid).array
    return Mask(np.where(labels > 0, labels, resample_mask(study.region, grid).array), grid)


def resample_map_to_source(volume: Volume, study: PreparedStudy) -> Volume:
    """Return `volume` on the grid of the source T2, set to zero outside the analyzed region."""
    region = resample_region(study)
    values = resample_volume(volume, region.grid).array * (region.array > 0)
    source_grid = study.display_images.source_grid
    return resample_volume(Volume(values, region.grid), source_grid, nearest=True)


def write_gland(display_images: DisplayImages, output_directory: Path) -> None:
    """Write the gland mask into `output_directory`."""
    write_image(resample_gland_to_source(display_images), output_directory / GLAND_FILE)


def write_detection(detection: Volume, source_grid: Grid, output_directory: Path) -> None:
    """Write the detection map on `source_grid` into `output_directory`."""
    resampled = resample_volume(detection, source_grid, nearest=True)
    write_image(resampled, output_directory / DETECTION_FILE)


def write_maps(prediction: Prediction, output_directory: Path) -> None:
    """Write the gland mask and every map of `prediction` into `output_directory`."""
    study = prediction.study
    write_gland(study.display_images, output_directory)
    for name, volume in ((_HEATMAP_FILE, study.heatmap), (_ATTENTION_FILE, prediction.attention)):
        write_image(resample_map_to_source(volume, study), output_directory / name)
    if prediction.detection:
        write_detection(prediction.detection, study.display_images.source_grid, output_directory)
