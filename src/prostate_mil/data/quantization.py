"""8-bit quantization of the network input, for storage and patch extraction.

The step is 1/16 of a standard deviation, well below image noise. Every dequantized value is exact
in bfloat16. A study is quantized once, so training and prediction get identical input.
"""

import numpy as np
from numpy.typing import NDArray

Values = NDArray[np.float32]
Voxels = NDArray[np.uint8 | np.float16]
"""Quantized values, or float16 for a recipe whose values are unbounded."""

_MIN_VALUE, _STEP = np.float32(-4), np.float32(1 / 16)
_MAX_QUANTIZED_VALUE = 255


def quantize_image(values: Values) -> NDArray[np.uint8]:
    """Quantize `values` to uint8, clipping them to the range [-4, 12)."""
    return np.rint((values - _MIN_VALUE) / _STEP).clip(0, _MAX_QUANTIZED_VALUE).astype(np.uint8)


def dequantize_image(voxels: Voxels) -> Values:
    """Return `voxels` as float32, inverting `quantize_image` if they are uint8."""
    values = voxels.astype(np.float32)
    if voxels.dtype == np.uint8:
        values *= _STEP
        values += _MIN_VALUE
    return values


def quantize_heatmap(heatmap: Values) -> tuple[NDArray[np.uint8], np.float32]:
    """Return `heatmap` quantized to uint8, and the step by which to multiply it back."""
    step = np.float32(heatmap.max() or 1) / _MAX_QUANTIZED_VALUE
    return np.rint(heatmap / step).astype(np.uint8), step
