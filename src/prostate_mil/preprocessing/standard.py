"""The standard recipe: one resampling around the gland, normalized intensities, and the heatmap."""

import numpy as np
from numpy.typing import NDArray

from prostate_mil.data.modality import Modality
from prostate_mil.data.quantization import Values, Voxels, quantize_image
from prostate_mil.data.recipe import Recipe
from prostate_mil.data.study import Study
from prostate_mil.image.geometry import Grid, Mask, Volume
from prostate_mil.image.resampling import resample_mask, resample_volume
from prostate_mil.preprocessing.heatmap import compute_heatmap
from prostate_mil.segmentation.margin import add_gland_margin

ADC_CENTER, ADC_SCALE, MAX_ADC = 1300.0, 350.0, 4000.0
"""In 1e-6 mm2/s. They are constant across studies, so equal ADC values give equal input."""

_IQR_PER_SIGMA = 1.349
_T2_RATIO_GAIN = 3.0
"""It gives the T2 of a typical gland a standard deviation of about 1."""


def preprocess_standard(
    study: Study, gland: Mask, recipe: Recipe
) -> tuple[Voxels, Volume, Mask, Mask]:
    """Return the quantized network input, heatmap, gland and analyzed region on one grid.

    `study` must be validated, and `gland` cropped and in LPS order.
    """
    grid = create_input_grid(gland.grid, recipe)
    gland = resample_mask(gland, grid)
    region, distance_mm = add_gland_margin(gland, recipe.gland_margin_mm)
    images = {name: resample_volume(study.volumes[name], grid).array for name in recipe.modalities}
    # Zero marks voxels outside the diffusion's field of view, which must not affect statistics.
    is_scanned = np.all([image != 0 for name, image in images.items() if name != "t2"], axis=0)
    in_gland, in_region = (gland.array > 0) & is_scanned, (region.array > 0) & is_scanned
    if recipe.adc_normalization == "median_ratio":
        images["adc"] = images["adc"] * (ADC_CENTER / np.median(images["adc"][in_gland]))
    images["adc"] = images["adc"].clip(0, MAX_ADC)
    channels = [_normalize_image(image, name, in_gland, recipe) for name, image in images.items()]
    voxels = np.stack([quantize_image(channel) for channel in channels], axis=-1)
    heatmap = compute_heatmap(images, in_gland, in_region, distance_mm)
    return voxels, Volume(heatmap, grid), gland, region


def create_input_grid(gland_grid: Grid, recipe: Recipe) -> Grid:
    """Return a grid at the recipe's spacing that fits its margin, and a patch on any gland voxel.

    It shares the axes and one voxel center of `gland_grid`, so 3 mm slices are not interpolated.
    """
    zoom = recipe.spacing_mm / gland_grid.spacing_mm
    first_index = np.ceil(-0.5 / zoom)
    last_index = np.floor((np.array(gland_grid.shape) - 0.5) / zoom)
    margin = np.floor(recipe.gland_margin_mm / np.array(recipe.spacing_mm))
    padding = np.maximum(recipe.largest_patch, 2 * margin)
    origin = gland_grid.to_lps((first_index - padding // 2) * zoom)
    return Grid.from_steps(
        last_index - first_index + 1 + padding, origin, gland_grid.steps_mm * zoom[:, None]
    )


def _normalize_image(
    image: Values, modality: Modality, in_gland: NDArray[np.bool_], recipe: Recipe
) -> Values:
    if modality == "adc":
        return np.asarray((image - ADC_CENTER) / ADC_SCALE)
    # A large lesion affects the median and the IQR less than the mean and the SD.
    lower, median, upper = np.percentile(image[in_gland], (25, 50, 75)).astype(np.float32)
    if modality == "t2" and recipe.t2_normalization == "median_ratio":
        return np.asarray((image - median) * (_T2_RATIO_GAIN / (abs(median) or 1)))
    return np.asarray((image - median) * (_IQR_PER_SIGMA / ((upper - lower) or 1)))
