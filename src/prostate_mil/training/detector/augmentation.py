"""Augmented crops for the lesion detector, some of them with a synthetic lesion."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from prostate_mil.data.modality import Modality
from prostate_mil.image.geometry import Floats

CROP_SHAPE = (12, 64, 64)

_ZERO_ADC = -1300 / 350
"""The channel value of an ADC of zero."""
_CANCER_CROP_PROBABILITY = 0.8
_ZONE_DROPOUT_PROBABILITY = 0.15
"""Users may supply masks without zones."""
_DIFFUSION_SHIFT_STD_MM = 0.8
_PERIPHERAL_LESION_PROBABILITY = 0.65


class Crop(NamedTuple):
    """Tensors of `CROP_SHAPE`. The masks are soft, from 0 to 1."""

    images: dict[Modality, Tensor]
    gland: Tensor
    peripheral: Tensor
    region: Tensor
    cancer: Tensor


def sample_crop(
    layers: Tensor, modalities: Sequence[Modality], spacing_mm: Floats, rng: np.random.Generator
) -> Crop:
    """Return a randomly placed, flipped, rotated and deformed crop.

    Args:
        layers: The modalities, gland, peripheral zone, region and cancer, [C, D, H, W].
        modalities: The names of the first layers.
        spacing_mm: The voxel spacing of `layers`.
        rng: The source of all random numbers.
    """
    shape, depth = np.array(layers.shape[1:]), CROP_SHAPE[0]
    # Without a lesion mask the crop stays near the center, so that it holds any unmarked cancer.
    center = (shape - 1) / 2 + rng.normal(0, 0.05, 3) * shape
    if len(cancer := layers[-1].nonzero()) and rng.random() < _CANCER_CROP_PROBABILITY:
        center = (center + cancer[rng.integers(len(cancer))].numpy()) / 2
    elif rng.random() < 0.5:
        center += rng.uniform(-0.5, 0.5, 3) * np.maximum(0.75 * shape - CROP_SHAPE, 0)
    start = int(np.clip(round(center[0] - depth / 2), 0, max(shape[0] - depth, 0)))
    slab = layers[:, start : start + depth].float()
    slab = functional.pad(slab, (0, 0, 0, 0, 0, depth - slab.shape[1]))

    angle = rng.normal(0, 0.15)
    rotation = np.array([[np.cos(angle), -np.sin(angle)], [np.sin(angle), np.cos(angle)]])
    zoom = np.exp(rng.normal(0, 0.1) + rng.normal(0, 0.05, 2)) * np.array([1, rng.choice([-1, 1])])
    offsets = _create_offsets()[0, ..., 1:] @ torch.tensor((rotation * zoom).T).float()
    offsets += 1.5 * torch.stack([_create_noise((1, 5, 5), rng)[0] for _ in range(2)], dim=-1)

    def warp_layers(values: Tensor, shift_px: Floats | float) -> Tensor:
        indices = offsets + torch.tensor(center[1:] + shift_px).float()
        grid = ((2 * indices + 1) / torch.tensor(shape[1:]) - 1).flip(-1)[None]
        planes = functional.grid_sample(values.flatten(0, 1)[None], grid, align_corners=False)
        return planes.view(-1, *CROP_SHAPE)

    count, shift_px = len(modalities), rng.normal(0, _DIFFUSION_SHIFT_STD_MM / spacing_mm[1:])
    images = [*warp_layers(slab[:1], 0), *warp_layers(slab[1:count], shift_px)]
    return Crop(dict(zip(modalities, images, strict=True)), *warp_layers(slab[count:], 0))


def insert_lesion(crop: Crop, spacing_mm: Floats, rng: np.random.Generator) -> Crop:
    """Return `crop` with a lesion that is dark on T2 and ADC, and bright on any DWI.

    It lies in the peripheral zone or in the anterior gland, where most cancers arise.
    """
    offsets_mm = _create_offsets() * torch.tensor(spacing_mm).float()
    in_gland = crop.gland > 0.5
    if not in_gland.any():
        return crop
    zone, is_candidate = crop.peripheral, crop.peripheral > 0.5
    if not is_candidate.any() or rng.random() > _PERIPHERAL_LESION_PROBABILITY:
        zone = crop.gland - crop.peripheral
        is_anterior = offsets_mm[..., 1] <= offsets_mm[in_gland][:, 1].quantile(0.3)
        is_candidate = in_gland & (is_anterior | ~crop.peripheral.any())
    candidates = offsets_mm[is_candidate]
    radii_mm = torch.tensor(7 * np.exp(rng.normal(0, 0.3) + rng.normal(0, 0.2, 3))).float()
    distance = ((offsets_mm - candidates[rng.integers(len(candidates))]) / radii_mm).norm(dim=-1)
    distance += 0.15 * _create_noise((6, 12, 12), rng)
    weight = torch.sigmoid(8 * (1 - distance)) * _blur(
        torch.lerp(zone, crop.gland, rng.random()), 3
    )
    diffusion_weight, severity = (1.2 * _blur(weight, 3)).clamp(max=1), rng.random()

    images: dict[Modality, Tensor] = {}
    for name, image in crop.images.items():
        texture, median = image - _blur(image, 9), image[in_gland].median()
        if name == "t2":
            value = median - 0.4 - 0.8 * severity + rng.normal(0, 0.2) + 0.3 * texture
            images[name] = torch.lerp(image, torch.minimum(image, value), weight)
        elif name == "adc":
            ratio = 0.68 - 0.25 * severity + 0.12 * distance.clamp(max=1) ** 2
            value = _ZERO_ADC + ratio * (median - _ZERO_ADC) + 0.25 * texture
            images[name] = torch.lerp(image, torch.minimum(image, value), diffusion_weight)
        else:
            value = median + 1.5 + 3.5 * severity + texture
            images[name] = torch.lerp(image, torch.maximum(image, value), diffusion_weight)
    return crop._replace(images=images, cancer=torch.maximum(crop.cancer, (weight > 0.4).float()))


def create_network_input(crop: Crop, rng: np.random.Generator) -> Tensor:
    """Return the detector's channels, with the contrast, sharpness and noise of another scanner."""
    channels = []
    for name, image in crop.images.items():
        gain_std, offset_std = (0.12, 0.1) if name == "adc" else (0.2, 0.2)
        image = image * np.exp(rng.normal(0, gain_std)) + offset_std * _create_noise((2, 3, 3), rng)
        image = torch.lerp(image, _blur(image, 3), rng.uniform(-0.7, 1))
        noise_size = CROP_SHAPE if name == "t2" else (CROP_SHAPE[0], 28, 28)
        channels.append(image + rng.uniform(0, 0.25) * _create_noise(noise_size, rng))
    has_zones = rng.random() > _ZONE_DROPOUT_PROBABILITY
    return torch.stack([*channels, crop.gland, crop.peripheral * has_zones])


def _create_offsets() -> Tensor:
    """Return each voxel's index relative to the crop's center, [D, H, W, 3]."""
    axes = [torch.arange(size) - (size - 1) / 2 for size in CROP_SHAPE]
    return torch.stack(torch.meshgrid(*axes, indexing="ij"), dim=-1)


def _create_noise(size: tuple[int, int, int], rng: np.random.Generator) -> Tensor:
    """Return standard normal noise of `size`, interpolated to `CROP_SHAPE`."""
    noise = torch.from_numpy(rng.standard_normal((1, 1, *size), dtype=np.float32))
    slices = functional.interpolate(noise, (CROP_SHAPE[0], *size[1:]), mode="trilinear")[0]
    return functional.interpolate(slices, CROP_SHAPE[1:], mode="bilinear", align_corners=True)[0]


def _blur(image: Tensor, width: int) -> Tensor:
    rows = functional.avg_pool2d(image, (width, 1), 1, (width // 2, 0), count_include_pad=False)
    return functional.avg_pool2d(rows, (1, width), 1, (0, width // 2), count_include_pad=False)
