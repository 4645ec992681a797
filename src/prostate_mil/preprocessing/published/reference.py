"""Extraction of the reference histograms from a WSAttention-Prostate clone."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np

from prostate_mil.data.recipe import Histogram, PublishedRecipe
from prostate_mil.errors import InputError, StudyError
from prostate_mil.image.geometry import Mask
from prostate_mil.image.io import read_mask, read_volume
from prostate_mil.preprocessing.published.histograms import compute_histogram

_MAX_INTENSITY = 2**16


def read_recipe(image_paths: Mapping[str, Path], mask_path: Path) -> PublishedRecipe:
    """Return the published recipe with the histograms of the reference study.

    Args:
        image_paths: The files of `t2`, `dwi` and `adc`, all on the grid of the mask.
        mask_path: The gland mask of the reference study.

    Raises:
        InputError: If a file is unreadable or invalid, or the mask is empty.
    """
    try:
        gland = read_mask(mask_path)
        if not gland.array.any():
            raise InputError(f"The reference mask {mask_path} is empty.")
        return PublishedRecipe.model_validate(
            {
                f"{name}_reference": _read_gland_histogram(path, gland)
                for name, path in image_paths.items()
            }
        )
    except StudyError as error:
        raise InputError(f"In {mask_path.parent}, {error}") from error


def _read_gland_histogram(path: Path, gland: Mask) -> Histogram:
    volume = read_volume(path)
    if volume.grid.shape != gland.grid.shape:
        raise InputError(
            f"{path} has {volume.grid.shape[::-1]} voxels and the reference mask "
            f"{gland.grid.shape[::-1]}. They must share one grid."
        )
    values = volume.array[gland.array > 0]
    if not (abs(values).max() < _MAX_INTENSITY and np.ptp(values) > 1):
        raise InputError(
            f"{path} is not a 16-bit scan: its values inside the reference mask range from "
            f"{values.min():g} to {values.max():g}."
        )
    return compute_histogram(values)
