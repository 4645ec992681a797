import numpy as np
import torch

from prostate_mil.data.quantization import dequantize_image, quantize_heatmap, quantize_image


def test_quantize_image_round_trips_within_half_step():
    values = np.linspace(-30, 30, 10_001, dtype=np.float32)
    assert abs(dequantize_image(quantize_image(values)) - values.clip(-4, 191 / 16)).max() <= 1 / 32


def test_dequantize_image_is_exact_in_bfloat16():
    values = torch.from_numpy(dequantize_image(np.arange(256, dtype=np.uint8)))
    assert torch.equal(values.bfloat16().float(), values)


def test_quantize_heatmap_is_idempotent():
    for peak in (0, 1, 1.37, 2):
        quantized, step = quantize_heatmap(np.linspace(0, peak, 1000, dtype=np.float32))
        requantized, new_step = quantize_heatmap(quantized * step)
        assert np.array_equal(requantized * new_step, quantized * step)
