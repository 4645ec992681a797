"""The check that the image given as the ADC is an ADC map, and the detection of its unit."""

from collections.abc import Mapping

import numpy as np
from numpy.typing import NDArray

from prostate_mil.data.modality import Modality
from prostate_mil.data.quantization import Values
from prostate_mil.errors import StudyError
from prostate_mil.readers.diffusion import get_adc_unit_factor

_MIN_MEDIAN_ADC, _MAX_MEDIAN_ADC = 500, 3500
_MIN_COPY_CORRELATIONS: dict[Modality, float] = {"dwi": 0.95, "t2": 0.99}


def measure_adc(adc: Values, in_gland: NDArray[np.bool_]) -> tuple[float, float]:
    """Return the factor that converts `adc` to 1e-6 mm2/s, and its median in the gland after that.

    Raises:
        StudyError: If the median is implausible in every unit.
    """
    median = float(np.median(adc[in_gland & (adc != 0)]))
    unit_factor = get_adc_unit_factor(median)
    if not _MIN_MEDIAN_ADC <= median * unit_factor <= _MAX_MEDIAN_ADC:
        raise _create_error(
            f"its median in the gland is {median * unit_factor:.0f}, expected {_MIN_MEDIAN_ADC} to "
            f"{_MAX_MEDIAN_ADC} (or the mask is not of the prostate)"
        )
    return unit_factor, median * unit_factor


def check_adc_not_copy(images: Mapping[Modality, Values], in_gland: NDArray[np.bool_]) -> None:
    """Raise `StudyError` if the ADC has the same ranks in the gland as another of `images`."""
    for name, limit in _MIN_COPY_CORRELATIONS.items():
        if name in images and _correlate_ranks(images[name], images["adc"], in_gland) > limit:
            raise _create_error(f"it is a copy of the {name.upper()}")


def validate_adc_contrast(images: Mapping[Modality, Values], in_gland: NDArray[np.bool_]) -> None:
    """Identify the ADC by its contrast, since unit scaling gives any image a plausible median.

    Args:
        images: Each modality around the gland, aligned and on one grid.
        in_gland: The gland on that grid.

    Raises:
        StudyError: If the ADC has the contrast of a DWI.
    """
    has_signal = np.all([image != 0 for image in images.values()], axis=0)
    t2_ranks = _compute_ranks(images["t2"][has_signal])

    def compute_adc_score(image: Values) -> float:
        """Score agreement with T2: fluid is bright in both, in the gland and in the bladder."""
        is_brightest = image[has_signal] >= np.percentile(image[has_signal], 99)
        correlation = _correlate_ranks(image, images["t2"], in_gland & has_signal)
        return correlation + float(t2_ranks[is_brightest].mean()) - 0.5

    adc_score = compute_adc_score(images["adc"])
    if "dwi" in images and compute_adc_score(images["dwi"]) > max(adc_score, 0):
        raise _create_error("the DWI has the contrast of an ADC map, so the two seem swapped")
    if adc_score < 0:
        raise _create_error("fluid is dark in it, as in DWI or an exponential ADC")


def _correlate_ranks(first: Values, second: Values, in_gland: NDArray[np.bool_]) -> float:
    """Return the rank correlation in the gland, or 0 where either image has no variation there."""
    selected = in_gland & (first != 0) & (second != 0)
    ranks = [_compute_ranks(image[selected]) for image in (first, second)]
    if not (ranks[0].any() and ranks[1].any()):
        return 0.0
    return float(np.asarray(np.corrcoef(ranks))[0, 1])


def _create_error(cause: str) -> StudyError:
    return StudyError(
        f"the ADC is not an ADC map: {cause}. Check the file names, or select series with --series."
    )


def _compute_ranks(values: Values) -> NDArray[np.float64]:
    return np.searchsorted(np.sort(values), values) / len(values)
