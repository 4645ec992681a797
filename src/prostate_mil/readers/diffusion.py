"""The mono-exponential model of diffusion, S(b) = S(0) exp(-b ADC), with b in s/mm2."""

import math
from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from prostate_mil.errors import StudyError
from prostate_mil.image.geometry import Volume
from prostate_mil.image.resampling import resample_volume

MIN_HIGH_B_VALUE = 1000.0
"""The lowest b-value that counts as high, as in PI-CAI."""
CALCULATED_B_VALUE = 1400.0
"""The b-value of a calculated high-b image, from PI-RADS v2.1."""

_ADC_UNIT_MM2_S = 1e-6
_TYPICAL_TISSUE_ADC = 1250


def get_adc_unit_factor(median: float) -> float:
    """Return the power of ten that converts `median`, an ADC of tissue, to 1e-6 mm2/s."""
    if not 0 < median < math.inf:
        raise StudyError(
            f"the ADC map has a median of {median:g} in tissue, so it is blank or not an ADC map. "
            "Select another with --series."
        )
    return float(10.0 ** round(math.log10(_TYPICAL_TISSUE_ADC / median)))


def combine_directions(images: Sequence[NDArray[np.float32]]) -> NDArray[np.float32]:
    """Return the trace image: the geometric mean of `images`, which may include a trace image."""
    if len(images) == 1:
        return images[0]
    with np.errstate(divide="ignore"):
        return np.asarray(np.exp(np.log(np.maximum(images, 0)).mean(axis=0)), dtype=np.float32)


def fit_adc(signals: Mapping[float, Volume]) -> Volume:
    """Return ADC in 1e-6 mm2/s, by a log-linear least-squares fit to `signals`, keyed by b-value.

    As in a scanner's map, voxels without signal are zero.
    """
    grid = signals[max(signals)].grid
    stack = np.stack([resample_volume(volume, grid).array for volume in signals.values()])
    has_signal = (stack > 0).all(axis=0)
    centered_b = np.array(list(signals)) - np.mean(list(signals))
    slope = np.tensordot(
        centered_b / (centered_b**2).sum(), np.log(np.where(has_signal, stack, 1)), 1
    )
    return Volume(np.maximum(-slope / _ADC_UNIT_MM2_S, 0), grid)


def calculate_high_b(signal: Volume, adc: Volume, from_b: float, to_b: float) -> Volume:
    """Extrapolate `signal` from `from_b` to `to_b`. `adc` may be in any power of ten of mm2/s."""
    values = np.maximum(resample_volume(adc, signal.grid).array, 0)
    center = crop_center(values)
    tissue = center[center > 0]
    unit_mm2_s = (
        get_adc_unit_factor(float(np.median(tissue)) if tissue.size else 0) * _ADC_UNIT_MM2_S
    )
    return Volume(signal.array * np.exp(-(to_b - from_b) * unit_mm2_s * values), signal.grid)


def crop_center(array: NDArray[np.float32]) -> NDArray[np.float32]:
    """Return the central half of each axis, which in a prostate scan is inside the body."""
    return array[tuple(slice(size // 4, size - size // 4) for size in array.shape)]
