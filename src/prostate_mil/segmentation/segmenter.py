"""Coarse-to-fine gland segmentation: locate the gland in the full T2, then segment an ROI."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Annotated, Self

import numpy as np
import torch
from pydantic import Field, ValidationError
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save
from scipy import ndimage
from scipy.special import expit, logit
from torch import nn

from prostate_mil.data.prepared import PERIPHERAL_ZONE, TRANSITION_ZONE
from prostate_mil.errors import InputError, StudyError
from prostate_mil.image.geometry import Floats, Grid, Mask, Volume
from prostate_mil.image.resampling import resample_volume
from prostate_mil.networks.device import DeviceConfig
from prostate_mil.networks.unet import SIZE_MULTIPLE, GlandNetworks
from prostate_mil.segmentation import transforms
from prostate_mil.utils.files import write_atomically
from prostate_mil.utils.serialization import FrozenModel

_MIN_AXIS_VOXELS = 16
_MIN_INITIAL_ROI_SIDE_MM = 70
_MAX_ROI_ITERATIONS = 4
_COARSE_LOGIT_MARGIN = 3.0
_MIN_MEAN_PROBABILITY = 0.9
_MIN_DICE_BETWEEN_PASSES = 0.9
_INVALID_WEIGHTS_MESSAGE = "{} does not hold weights written by train-segmenter."
_NO_GLAND_MESSAGE = (
    "no plausible prostate was found in the T2 ({}). Check that it is an axial T2 of the "
    "pelvis, or supply a mask with --masks."
)


_Sigma = Annotated[float, Field(ge=0, le=10)]


class InferenceConfig(FrozenModel):
    """The inference parameters that are tuned for one set of weights, and stored with it."""

    gland_threshold: float = Field(gt=0, lt=1)
    """The probability above which a voxel is gland."""
    peripheral_threshold: float = Field(gt=0, lt=1)
    """The probability above which a gland voxel is peripheral zone."""
    roi_scale: float = Field(ge=0.5, le=2)
    """The side of the ROI, relative to its median in training."""
    smoothing_sigma_mm: tuple[_Sigma, _Sigma, _Sigma]
    """The Gaussian filter of the gland logits, along slices, rows and columns."""


DEFAULT_INFERENCE_CONFIG = InferenceConfig(
    gland_threshold=0.45,
    peripheral_threshold=0.4,
    roi_scale=1.0,
    smoothing_sigma_mm=(1.5, 1.0, 1.0),
)
"""Stored with newly trained weights. The model card says how it was selected."""
_LEGACY_INFERENCE_CONFIG = InferenceConfig(
    gland_threshold=0.25,
    peripheral_threshold=0.5,
    roi_scale=0.8,
    smoothing_sigma_mm=(2.3, 1.5, 1.5),
)
"""Applies to weights files without metadata. Changing it would change their segmentations."""
_METADATA_KEY = "inference"


@dataclass(frozen=True, eq=False)
class _SegmentationLogits:
    """The output of one pass of the networks over one grid, with both thresholds at 0."""

    gland: Volume
    """Gland logits, made negative outside the largest connected component."""
    peripheral: Volume

    @property
    def mask(self) -> Mask:
        return Mask((self.gland.array > 0).view(np.uint8), self.gland.grid)


class Segmenter:
    """Segments the peripheral and transition zones in a T2, on the CPU."""

    def __init__(
        self, networks: GlandNetworks, config: InferenceConfig = DEFAULT_INFERENCE_CONFIG
    ) -> None:
        self._config = config
        # A GPU would save little time, and every worker process would have to initialize it.
        self._device_config = DeviceConfig.select("cpu")
        self._networks = networks.eval()

    @classmethod
    def from_file(cls, path: Path) -> Self:
        """Return the segmenter with the networks and the inference parameters stored at `path`.

        Raises:
            InputError: If `path` is not a valid weights file.
        """
        return cls(load_networks(path), read_inference_config(path))

    def __call__(self, t2: Volume) -> Mask:
        """Return the zone labels on the grid of `t2`.

        Raises:
            StudyError: If `t2` contains no plausible gland.
        """
        image = transforms.preprocess_t2(t2)
        coarse_network, fine_networks = self._networks.locator, list(self._networks.outliners)
        full_grid = _get_full_grid(image.grid)
        coarse = self._predict_logits([coarse_network], image, full_grid, is_coarse=True)
        # Each segmentation defines a better ROI for the next, until the ROI converges.
        roi_scale = self._config.roi_scale
        roi = _get_roi_grid(coarse.mask, image.grid, roi_scale, _MIN_INITIAL_ROI_SIDE_MM)
        for _ in range(_MAX_ROI_ITERATIONS):
            preliminary = self._predict_logits(fine_networks[:1], image, roi)
            previous_roi, roi = roi, _get_roi_grid(preliminary.mask, image.grid, roi_scale)
            if _has_roi_converged(previous_roi, roi):
                break
        final = self._predict_logits(fine_networks, image, roi, is_final=True)
        _check_plausibility(preliminary, final)
        # Resampling fills with zero outside the ROI, which is background only for probabilities.
        gland, peripheral = (
            resample_volume(Volume(expit(logits.array), logits.grid), t2.grid).array > 0.5
            for logits in (final.gland, final.peripheral)
        )
        zones = np.where(peripheral, np.uint8(PERIPHERAL_ZONE), np.uint8(TRANSITION_ZONE))
        return Mask(zones * gland, t2.grid)

    @torch.inference_mode()
    def _predict_logits(
        self,
        networks: Sequence[nn.Module],
        image: Volume,
        grid: Grid,
        *,
        is_coarse: bool = False,
        is_final: bool = False,
    ) -> _SegmentationLogits:
        """Return the mean logits of `networks` for `image` sampled on `grid`.

        `is_coarse` lowers the threshold, to keep the most probable region even at low confidence.
        `is_final` adds test-time augmentation and smoothing.
        """
        to_image = torch.tensor(np.linalg.solve(image.grid.affine, grid.affine)).float()
        indices = transforms.create_index_grid(grid.shape) * to_image.diagonal()[:3]
        indices = indices + to_image[:3, 3]
        sampled = transforms.sample_volume(torch.from_numpy(image.array)[None], indices)
        batch = transforms.normalize_intensity(sampled)[None]
        with self._device_config.autocast():
            logits = [network(batch)[0] for network in networks]
            if is_final:
                # Also shift by one slice, since strided layers treat odd and even ones differently.
                augmented = batch.flip(-1).roll(1, -3)
                logits += [network(augmented)[0].flip(-1).roll(-1, -3) for network in networks]
        gland, peripheral = torch.stack(logits).mean(dim=0).numpy()
        if is_coarse:
            threshold = np.clip(gland.max() - _COARSE_LOGIT_MARGIN, -2 * _COARSE_LOGIT_MARGIN, 0)
        else:
            threshold = logit(self._config.gland_threshold)
        gland = gland - threshold
        peripheral = peripheral - float(logit(self._config.peripheral_threshold))
        if is_final:
            sigma = np.divide(self._config.smoothing_sigma_mm, grid.spacing_mm)
            gland = ndimage.gaussian_filter(gland, sigma)
        slice_has_signal = (sampled[0] > 0).flatten(1).any(dim=1).numpy()
        components, component_count = ndimage.label((gland > 0) & slice_has_signal[:, None, None])
        if not component_count:
            raise StudyError(_NO_GLAND_MESSAGE.format("the segmentation is empty"))
        in_largest = components == 1 + np.bincount(components.ravel())[1:].argmax()
        return _SegmentationLogits(
            Volume(np.where(in_largest, gland, -abs(gland)), grid), Volume(peripheral, grid)
        )


def _create_centered_grid(
    image_grid: Grid, center_index: Floats, min_size_mm: Floats, pixel_mm: float
) -> Grid:
    """Return a network input grid around `center_index`, on the slices of `image_grid`."""
    zoom = np.array([1, *pixel_mm / image_grid.spacing_mm[1:]])
    min_shape = np.rint(min_size_mm / (image_grid.spacing_mm * zoom)).clip(min=_MIN_AXIS_VOXELS)
    shape = np.ceil(min_shape / SIZE_MULTIPLE) * SIZE_MULTIPLE
    start = center_index - (shape - 1) / 2 * zoom
    # The offset keeps floating-point error from changing the result at whole and half indices.
    start[0] = np.floor(start[0] + 0.25)
    return Grid.from_steps(shape, image_grid.to_lps(start), image_grid.steps_mm * zoom[:, None])


def _get_full_grid(image_grid: Grid) -> Grid:
    shape = np.array(image_grid.shape)
    size_mm = shape * image_grid.spacing_mm
    return _create_centered_grid(image_grid, (shape - 1) / 2, size_mm, transforms.COARSE_PIXEL_MM)


def _get_roi_grid(gland: Mask, image_grid: Grid, scale: float, min_side_mm: float = 0) -> Grid:
    center, side_mm = transforms.get_gland_roi(gland)
    side_mm = max(side_mm * scale, min_side_mm)
    slices = gland.get_bounding_box()[0]
    center[0] = (slices.start + slices.stop - 1) / 2
    height_mm = (slices.stop - slices.start + 4) * image_grid.spacing_mm[0]
    size_mm = np.array([height_mm, side_mm, side_mm])
    center = image_grid.to_index(gland.grid.to_lps(center))
    return _create_centered_grid(image_grid, center, size_mm, side_mm / transforms.ROI_PIXELS)


def _has_roi_converged(previous: Grid, current: Grid) -> bool:
    shift_mm = previous.corners_lps_mm.mean(axis=0) - current.corners_lps_mm.mean(axis=0)
    zoom = previous.spacing_mm[1] / current.spacing_mm[1]
    return bool(np.linalg.norm(shift_mm) < 5 and 0.9 < zoom < 1.1)


def _check_plausibility(preliminary: _SegmentationLogits, final: _SegmentationLogits) -> None:
    """Require a confident segmentation that is stable under a small change of ROI."""
    in_final = final.gland.array > 0
    in_preliminary = resample_volume(preliminary.gland, final.gland.grid).array > 0
    dice = 2 * (in_final & in_preliminary).sum() / (in_final.sum() + in_preliminary.sum())
    mean_probability = expit(final.gland.array[in_final]).mean()
    if mean_probability < _MIN_MEAN_PROBABILITY or dice < _MIN_DICE_BETWEEN_PASSES:
        raise StudyError(_NO_GLAND_MESSAGE.format("the segmentation is uncertain"))


def save_networks(
    networks: GlandNetworks, path: Path, config: InferenceConfig = DEFAULT_INFERENCE_CONFIG
) -> None:
    """Write `networks` to `path` with `config` as metadata. Float16 kernels halve the size."""
    tensors = {
        key: (value.half() if value.ndim > 1 else value).cpu().contiguous()
        for key, value in networks.state_dict().items()
    }
    # A single key keeps the file reproducible, since safetensors writes keys in random order.
    metadata = {_METADATA_KEY: config.model_dump_json()}
    with write_atomically(path) as temporary_path:
        temporary_path.write_bytes(save(tensors, metadata))


def read_inference_config(path: Path) -> InferenceConfig:
    """Return the inference parameters that `save_networks` wrote to `path`.

    Raises:
        InputError: If the file is unreadable or its metadata is invalid.
    """
    try:
        with safe_open(path, "pt") as file:
            stored = (file.metadata() or {}).get(_METADATA_KEY)
    except (OSError, SafetensorError) as error:
        raise InputError(_INVALID_WEIGHTS_MESSAGE.format(path)) from error
    if stored is None:
        return _LEGACY_INFERENCE_CONFIG
    try:
        return InferenceConfig.model_validate_json(stored)
    except ValidationError as error:
        raise InputError(
            f"{path} has invalid or unsupported {_METADATA_KEY!r} metadata: {stored}. Upgrade "
            "prostate-mil, or run train-segmenter again."
        ) from error


def load_networks(path: Path) -> GlandNetworks:
    """Return the networks that `save_networks` wrote to `path`.

    Raises:
        InputError: If the file is unreadable or holds other weights.
    """
    networks = GlandNetworks()
    try:
        networks.load_state_dict(load_file(path))
    except (OSError, SafetensorError, RuntimeError) as error:
        raise InputError(_INVALID_WEIGHTS_MESSAGE.format(path)) from error
    return networks


@lru_cache(maxsize=1)
def load_cached_segmenter(path: Path, modified_ns: int) -> Segmenter:
    """Load `path` once per process. `modified_ns` invalidates the cache after retraining."""
    return Segmenter.from_file(path)
