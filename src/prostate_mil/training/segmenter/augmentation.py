"""Augmentation for the segmenter, which simulates other scanners and anatomies."""

import numpy as np
import torch
from scipy.spatial.transform import Rotation
from torch import Tensor
from torch.nn import functional

from prostate_mil.image.geometry import Floats
from prostate_mil.segmentation import transforms
from prostate_mil.training.segmenter.sample import SegmentationSample

_EXAMPLE_SHAPE = (16, transforms.ROI_PIXELS, transforms.ROI_PIXELS)


def create_augmented_example(
    sample: SegmentationSample, is_fine: bool, rng: np.random.Generator
) -> Tensor:
    """Return a randomly augmented window of `sample` as [3, D, H, W].

    The channels are the network input, the gland and the peripheral zone. With `is_fine` the window
    is around the gland, for a fine network; otherwise it is wide, for the coarse network.
    """
    if is_fine:
        side_mm = sample.roi_side_mm * np.exp(rng.normal(0, 0.12))
        shift_mm = rng.normal(0, 0.04 * side_mm, 3)
    else:
        side_mm = _EXAMPLE_SHAPE[1] * transforms.COARSE_PIXEL_MM * np.exp(rng.uniform(-0.5, 0.4))
        shift_mm = rng.uniform(-0.4, 0.4, 3) * side_mm
    shift_mm[0] = rng.normal(0, 9 if is_fine else 14)
    if rng.random() < 0.12:
        # Center on a neighboring organ, usually the bladder, so position does not imply gland.
        shift_mm += rng.normal([0.45, -0.1, 0], [0.2, 0.25, 0.15]) * sample.roi_side_mm
    index = _sample_window_indices(sample, side_mm, shift_mm, rng)
    source_index = index
    if rng.random() < 0.5 and not sample.labels[-1].any():
        # Simulate more superior coverage than the training scans have by repeating the top slice.
        source_index = index.minimum(torch.tensor([len(sample.labels) - 1, np.inf, np.inf]))
    image, gland, peripheral, coverage = sample.interpolate(source_index)
    peripheral = peripheral * sample.has_zones
    if rng.random() < 0.15:
        image = torch.lerp(
            image,
            _synthesize_anatomy(image, gland, peripheral, rng),
            rng.uniform(0.5, 1) * coverage,
        )
    image = _augment_anatomy(image, gland, peripheral, rng)
    if is_fine and rng.random() < 0.35:
        pixel_mm = side_mm / _EXAMPLE_SHAPE[1]
        spacing_mm = np.array([sample.spacing_mm[0], pixel_mm, pixel_mm])
        image, gland, peripheral = add_capsular_lesion(image, gland, peripheral, spacing_mm, rng)
    if rng.random() < 0.3:
        image = torch.lerp(image, _add_bladder(image, sample, index, rng), coverage * (1 - gland))
    if not is_fine and rng.random() < 0.5:
        # Simulate a wider field of view.
        image = image + (1 - coverage) * _synthesize_background(rng)
    if rng.random() < (0.02 if is_fine else 0.08):
        image, gland, coverage = _synthesize_background(rng), 0 * gland, torch.ones(_EXAMPLE_SHAPE)
    image = _augment_acquisition(image, coverage, rng)
    example = torch.stack([image, gland, peripheral])
    if rng.random() < 0.2:
        blank_count = rng.integers(1, 6)
        example[:, slice(blank_count) if rng.random() < 0.5 else slice(-blank_count, None)] = 0
    if is_fine and rng.random() < 0.2:
        _crop_field_of_view(example, rng)
    example[0] = transforms.normalize_intensity(example[0])
    return example


def add_capsular_lesion(
    image: Tensor, gland: Tensor, peripheral: Tensor, spacing_mm: Floats, rng: np.random.Generator
) -> tuple[Tensor, Tensor, Tensor]:
    """Return `image`, `gland` and `peripheral` with a dark lesion at the capsule.

    Half of the lesions bulge through the capsule, by up to about 5 mm, and extend the targets.
    """
    inside = gland > 0.5
    # The base and the apex are excluded, since the outline there is ambiguous without a lesion.
    areas = inside.sum((1, 2), keepdim=True)
    is_edge = (inside != inside.roll(1, 1)) | (inside != inside.roll(1, 2))
    edge_indices = (is_edge & (areas > 0.4 * areas.max())).nonzero().numpy()
    if not len(edge_indices):
        return image, gland, peripheral
    edge_index = rng.choice(edge_indices)
    inward = inside.nonzero().float().mean(dim=0).numpy() - edge_index
    inward[0] = 0
    radius_mm = rng.uniform(5, 14)
    depth_mm = radius_mm - rng.uniform(1, 5)
    center = edge_index + inward / (np.linalg.norm(inward * spacing_mm) + 1e-6) * depth_mm
    scale = spacing_mm / (radius_mm * np.exp(rng.normal(0, [0.2, 0.1, 0.1])))
    offsets = transforms.create_index_grid(_EXAMPLE_SHAPE) - torch.tensor(center).float()
    signed_distance_mm = ((offsets * torch.tensor(scale).float()).norm(dim=-1) - 1) * radius_mm
    lesion = torch.sigmoid(-2.5 * (signed_distance_mm + _create_noise_field((5, 12, 12), rng)))
    lesion = lesion * (areas > 0)
    if rng.random() < 0.5:
        # The bulge belongs to the zone that the lesion mostly replaces.
        is_peripheral = (lesion * peripheral).sum() > 0.4 * (lesion * gland).sum()
        bulge = (lesion - gland).clamp(min=0)
        gland, peripheral = gland + bulge, peripheral + bulge * is_peripheral
    else:
        lesion = lesion * gland
    texture = 1 + rng.uniform(0.05, 0.15) * _create_noise_field((16, 48, 48), rng)
    return torch.lerp(image, rng.uniform(0.55, 0.95) * texture, lesion), gland, peripheral


def _crop_field_of_view(example: Tensor, rng: np.random.Generator) -> None:
    """Zero random in-plane margins of `example`, in place.

    If only some datasets had a visible crop edge, it would identify their annotation style, and
    its distance would predict the outline.
    """
    top, bottom, left, right = rng.integers(-8, 17, 4).clip(min=0).tolist()
    height, width = _EXAMPLE_SHAPE[1:]
    example[..., :top, :] = example[..., height - bottom :, :] = 0
    example[..., :left] = example[..., width - right :] = 0


def _sample_window_indices(
    sample: SegmentationSample, side_mm: float, shift_mm: Floats, rng: np.random.Generator
) -> Tensor:
    """Return the fractional index into `sample` of each voxel of a window, [D, H, W, 3]."""
    is_slice_aligned = rng.random() < 0.6
    slice_mm = sample.spacing_mm[0] if is_slice_aligned else rng.uniform(2.2, 5)
    step_mm = np.array([slice_mm, *(side_mm / _EXAMPLE_SHAPE[1] * np.exp(rng.normal(0, 0.08, 2)))])
    step_mm[2] *= rng.choice([-1, 1])
    degrees = rng.normal(0, [9, 0, 0] if is_slice_aligned else [9, 3, 7])
    matrix = Rotation.from_euler("xyz", degrees, degrees=True).as_matrix() * step_mm
    matrix[1, 0] += rng.normal(0, 0.15) * slice_mm  # Shear simulates a different slice tilt.
    offset_mm = (
        transforms.create_index_grid(_EXAMPLE_SHAPE) - torch.tensor(_EXAMPLE_SHAPE) // 2
    ) @ torch.tensor(matrix.T).float()
    deformation_mm = rng.uniform(0, 0.04) * sample.roi_side_mm
    for axis in (1, 2):
        offset_mm[..., axis] += deformation_mm * _create_noise_field((3, 5, 5), rng)
    center = np.rint(sample.center_index + shift_mm / sample.spacing_mm)
    return offset_mm / torch.tensor(sample.spacing_mm).float() + torch.tensor(center).float()


def _create_noise_field(knots: tuple[int, int, int], rng: np.random.Generator) -> Tensor:
    """Return smooth noise with a standard deviation of about 1, interpolated from `knots`."""
    coarse = torch.from_numpy(rng.standard_normal((1, 1, *knots), dtype=np.float32))
    depth_resized = functional.interpolate(
        coarse, (_EXAMPLE_SHAPE[0], *knots[1:]), mode="trilinear"
    )[0]
    return functional.interpolate(
        depth_resized, _EXAMPLE_SHAPE[1:], mode="bilinear", align_corners=True
    )[0]


def _synthesize_anatomy(
    image: Tensor, gland: Tensor, peripheral: Tensor, rng: np.random.Generator
) -> Tensor:
    """Return the same anatomy with piecewise constant intensities and dark borders.

    The synthetic bladders and backgrounds have this appearance. Without glands that also have it,
    the networks learn that a sharp edge rules out a gland.
    """
    blurred = functional.avg_pool2d(image, 7, 1, 3, count_include_pad=False)
    fat_fraction = torch.sigmoid(10 * (blurred - rng.uniform(0.5, 1)))
    synthetic = rng.uniform(0.1, 0.5) + rng.uniform(0.7, 1.4) * fat_fraction
    for zone, intensity in (
        (gland, rng.uniform(0.9, 2)),
        (gland - peripheral, rng.uniform(0.5, 1.1)),
    ):
        border = functional.avg_pool2d(functional.max_pool2d(zone, 3, 1, 1), 3, 1, 1)
        synthetic = torch.lerp(synthetic, torch.tensor(0.3), rng.uniform(0, 1) * border)
        synthetic = torch.lerp(synthetic, torch.tensor(float(intensity)), zone)
    return synthetic * (1 + rng.uniform(0, 0.15) * _create_noise_field((16, 48, 48), rng))


def _augment_anatomy(
    image: Tensor, gland: Tensor, peripheral: Tensor, rng: np.random.Generator
) -> Tensor:
    """Scale the intensity of the zones, and add dark spots that simulate lesions."""
    if rng.random() < 0.5:
        smoothed = functional.avg_pool2d(torch.stack([gland, peripheral]), 5, 1, 2)
        image = image * torch.exp(
            rng.normal(0, 0.12) * smoothed[0] + rng.normal(0, 0.2) * smoothed[1]
        )
    if rng.random() < 0.25:
        spots = torch.sigmoid(8 * (_create_noise_field((5, 8, 8), rng) - 0.8)) * gland
        image = torch.lerp(image, image.clamp(max=rng.uniform(0.5, 0.9)), spots)
    return image


def _add_bladder(
    image: Tensor, sample: SegmentationSample, index: Tensor, rng: np.random.Generator
) -> Tensor:
    """Add a bladder above the gland. It resembles a gland, and few scans contain all of one."""
    radii_mm = rng.uniform(14, 38) * np.exp(rng.normal(0, 0.15, 3))
    gland_top_mm = (sample.top_slice - sample.center_index[0]) * sample.spacing_mm[0]
    offset_mm = np.array(
        [gland_top_mm + radii_mm[0] * rng.uniform(0.8, 1.1), *rng.normal([-10, 0], [8, 3])]
    )
    center, scale = (
        sample.center_index + offset_mm / sample.spacing_mm,
        sample.spacing_mm / radii_mm,
    )
    radius = ((index - torch.tensor(center).float()) * torch.tensor(scale).float()).norm(dim=-1)
    signed_distance_mm = (radius - 1) * radii_mm.mean() + 1.5 * _create_noise_field((3, 6, 6), rng)
    wall = rng.uniform(0.3, 0.7) * (1 + 0.2 * _create_noise_field((8, 32, 32), rng))
    urine = rng.uniform(0.9, 2.2) * (
        1 + rng.uniform(0.02, 0.1) * _create_noise_field((6, 10, 10), rng)
    )
    image = torch.lerp(image, wall, torch.sigmoid(2 * (rng.uniform(1.5, 6) - signed_distance_mm)))
    return torch.lerp(image, urine, torch.sigmoid(-2 * signed_distance_mm))


def _synthesize_background(rng: np.random.Generator) -> Tensor:
    """Return random shapes and textures that contain no prostate."""
    size = int(rng.integers(4, 20))
    shapes = torch.sigmoid(
        rng.uniform(1, 12) * (_create_noise_field((4, size, size), rng) + rng.normal(0, 0.4))
    )
    size = int(rng.integers(12, 96))
    texture = torch.exp(
        rng.uniform(0, 0.6) * _create_noise_field((int(rng.integers(4, 17)), size, size), rng)
    )
    return (rng.uniform(0, 1) + rng.uniform(0, 2) * shapes) * texture


def _augment_acquisition(image: Tensor, coverage: Tensor, rng: np.random.Generator) -> Tensor:
    """Randomize the contrast, bias field, sharpness and noise of `image`."""
    image = image.clamp(min=1e-6) ** np.exp(rng.normal(0, 0.22))
    image = image * torch.exp(
        rng.normal(0, 0.12) + rng.uniform(0, 0.25) * _create_noise_field((2, 4, 4), rng)
    )
    if rng.random() < 0.3:
        modulation = torch.sin(rng.uniform(1, 4) * image + rng.uniform(0, 6.3))
        image = image * (1 + rng.uniform(0, 0.2) * modulation)
    if rng.random() < 0.5:
        image = torch.lerp(image, functional.avg_pool2d(image, 3, 1, 1), rng.uniform(-1, 1))
    if rng.random() < 0.2:
        image = image * torch.from_numpy(rng.normal(1, 0.06, (_EXAMPLE_SHAPE[0], 1, 1))).float()
    if rng.random() < 0.5:
        noise = torch.from_numpy(rng.standard_normal(_EXAMPLE_SHAPE, dtype=np.float32))
        image = (image + rng.uniform(0, 0.16) * noise * coverage).abs()
    return image
