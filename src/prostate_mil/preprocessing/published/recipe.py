"""Conversion of a study to the input that the published weights expect."""

import math

import numpy as np
from numpy.typing import NDArray

from prostate_mil.data.prepared import PERIPHERAL_ZONE, TRANSITION_ZONE
from prostate_mil.data.quantization import Values, Voxels
from prostate_mil.data.recipe import PublishedRecipe
from prostate_mil.data.study import Study
from prostate_mil.errors import StudyError
from prostate_mil.image.geometry import Mask, Volume
from prostate_mil.preprocessing.heatmap import compute_heatmap
from prostate_mil.preprocessing.published import grids
from prostate_mil.preprocessing.published.histograms import match_histogram

_T2_PERCENTILES = (0, 99.5)
_PERIPHERAL_WEIGHT = 2
_MAX_FLOAT16 = float(np.finfo(np.float16).max)


def preprocess_published(
    study: Study, gland: Mask, recipe: PublishedRecipe
) -> tuple[Voxels, Volume, Mask]:
    """Return the float16 network input, the heatmap and the gland mask on one grid.

    `study` must be validated, and `gland` cropped and in LPS order. Axes stay in (slice, row,
    column) order, because `import-model` transposes the kernels instead.
    """
    t2, dwi, adc = (volume.reorient_to_lps() for volume in study.volumes.values())
    scan_grid = grids.respace_grid(t2.grid, recipe)
    gland = grids.select_largest_slices(gland, scan_grid, recipe)
    sequences = [
        grids.resample_to_grid(gland.grid, volume, recipe).array for volume in (t2, dwi, adc)
    ]
    image, heatmap = normalize_sequences(
        sequences, gland, recipe, math.prod(grids.trim_grid(scan_grid).shape)
    )
    return image, heatmap, gland


def normalize_sequences(
    sequences: list[Values], gland: Mask, recipe: PublishedRecipe, scan_voxel_count: int
) -> tuple[Voxels, Volume]:
    """Return the network input and heatmap for T2, DWI and ADC `sequences` on `gland.grid`."""
    in_gland = gland.array > 0
    references = recipe.t2_reference, recipe.dwi_reference, recipe.adc_reference
    t2, dwi, adc = copies = [values.copy() for values in sequences]
    for values, reference in zip(copies, references, strict=True):
        values[in_gland] = match_histogram(values[in_gland], reference)
    heatmap = compute_heatmap({"dwi": dwi, "adc": adc}, in_gland)
    if (gland.array == TRANSITION_ZONE).any():  # A mask without zones has label 1 throughout.
        heatmap[gland.array == PERIPHERAL_ZONE] *= _PERIPHERAL_WEIGHT
    channels = [
        (values - values[in_gland].mean()) / (values[in_gland].std() or 1)
        for values in (_clip_t2(t2, in_gland, scan_voxel_count), dwi, adc)
    ]
    # Voxels outside the gland keep the scanner's scale, which can overflow float16.
    image = np.stack(channels, axis=-1).clip(-_MAX_FLOAT16, _MAX_FLOAT16)
    return image.astype(np.float16), Volume(heatmap, gland.grid)


def _clip_t2(t2: Values, in_gland: NDArray[np.bool_], scan_voxel_count: int) -> Values:
    """Clip `t2` to percentiles of the full scan, counting voxels outside the gland as zero."""
    gland_values = t2[in_gland]
    masked = np.pad(gland_values, (max(scan_voxel_count - len(gland_values), 0), 0))
    low, high = np.percentile(masked, _T2_PERCENTILES, overwrite_input=True).tolist()
    if high <= gland_values.min():
        raise StudyError(
            f"the gland fills {len(gland_values) / scan_voxel_count:.2%} of the T2's center crop. "
            "Under 0.5%, the published recipe clips the T2 to a constant. Crop the T2 closer to "
            "the gland."
        )
    return t2.clip(low, high)
