"""The heatmap of restricted diffusion, which guides patch sampling and attention."""

from collections.abc import Mapping

import numpy as np
from numpy.typing import NDArray

from prostate_mil.data.modality import Modality
from prostate_mil.data.quantization import Values

_T2_DARKNESS_PERCENTILES, _ADC_DARKNESS_PERCENTILES = (25, 95), (1, 75)
_MIN_TISSUE_ADC_RATIO = 0.35
"""Below this fraction of the gland's median, the ADC is that of fat, gas or calcification."""
_MARGIN_DECAY_MM = 4.0
"""Muscle and the rectal wall are as dark as cancer, so the heatmap decays outside the gland."""


def compute_heatmap(
    images: Mapping[Modality, Values],
    in_gland: NDArray[np.bool_],
    in_region: NDArray[np.bool_] | None = None,
    distance_mm: Values | None = None,
) -> Values:
    """Return bright DWI times dark ADC or, without a DWI, dark T2 times dark ADC.

    Args:
        images: The modalities of the recipe, on one grid.
        in_gland: The voxels that set each scale. The heatmap spans 0 to 1 over them.
        in_region: The voxels that may be nonzero. By default, `in_gland`.
        distance_mm: Each voxel's distance from the gland, where `in_region` extends past it.
    """
    in_region = in_gland if in_region is None else in_region
    is_reference, adc = in_gland[in_region], images["adc"][in_region]
    if "dwi" in images:
        brightness = _scale_to_unit_range(images["dwi"][in_region], is_reference)
        product = brightness * (1 - _scale_to_unit_range(adc, is_reference))
    else:
        t2_darkness = _compute_darkness(
            images["t2"][in_region], is_reference, _T2_DARKNESS_PERCENTILES
        )
        adc_darkness = _compute_darkness(adc, is_reference, _ADC_DARKNESS_PERCENTILES)
        tissue_weight = (adc / (_MIN_TISSUE_ADC_RATIO * np.median(adc[is_reference]))).clip(0, 1)
        product = t2_darkness * (adc_darkness * tissue_weight) ** 2
    values = _scale_to_unit_range(product, is_reference)
    if distance_mm is not None:
        values *= np.exp(-distance_mm[in_region] / _MARGIN_DECAY_MM)
    heatmap = np.zeros(in_region.shape, np.float32)
    heatmap[in_region] = values
    return heatmap


def _scale_to_unit_range(values: Values, is_reference: NDArray[np.bool_]) -> Values:
    reference = values[is_reference]
    return np.asarray((values - reference.min()) / (np.ptp(reference) or 1)).clip(0, 1)


def _compute_darkness(
    values: Values, is_reference: NDArray[np.bool_], percentiles: tuple[float, float]
) -> Values:
    """Scale by percentiles, since the extremes of T2 and ADC are cysts and calcifications."""
    dark, bright = np.percentile(values[is_reference][::4], percentiles).tolist()
    return np.asarray((bright - values) / (bright - dark or 1)).clip(0, 1)
