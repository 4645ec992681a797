"""Random, augmented bags for training."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional
from torch.utils.data import Dataset

from prostate_mil.cohort.store import StoredStudy
from prostate_mil.data.recipe import Recipe
from prostate_mil.model_store.architecture import GRADES
from prostate_mil.patches.sampling import sample_bag
from prostate_mil.training.settings import TrainSettings
from prostate_mil.training.splits import LabeledStudy

_MAX_ROTATION_DEGREES = 12
_MAX_ZOOM_FRACTION = 0.08
_DIFFUSION_SHIFT_STD_MM = 0.8
# ADC is a physical quantity, so it varies only as much as between scanners.
_GAIN_AND_OFFSET_STD = {
    "t2": (0.12, 0.12),
    "dwi": (0.12, 0.12),
    "adc": (0.03, 0.08),
    "lesion_map": (0.15, 0.5),
}


class PiradsExample(NamedTuple):
    """The patches [N, C, D, H, W] and heatmap sums [N] of a bag, and its index into `GRADES`."""

    patches: Tensor
    heatmap_sums: Tensor
    class_index: Tensor


class PiradsDataset(Dataset[PiradsExample]):
    """One random bag of each study.

    A bag depends only on `seed` and the study's index, so it is the same in any worker process and
    after a resume.
    """

    def __init__(
        self, studies: Sequence[LabeledStudy], settings: TrainSettings, seed: Sequence[int]
    ) -> None:
        self._studies, self._settings, self._seed = studies, settings, seed

    def __len__(self) -> int:
        return len(self._studies)

    def __getitem__(self, index: int) -> PiradsExample:
        labeled = self._studies[index]
        rng = np.random.default_rng([*self._seed, index])
        patches, heatmap_sums = sample_training_bag(labeled.study, self._settings, rng)
        class_index = torch.tensor(GRADES.index(labeled.record.pirads))
        return PiradsExample(patches, heatmap_sums, class_index)


def sample_training_bag(
    study: StoredStudy, settings: TrainSettings, rng: np.random.Generator
) -> tuple[Tensor, Tensor]:
    """Return random float32 patches [N, C, D, H, W] of `study`, and their heatmap sums [N]."""
    bag = sample_bag(study.load_patch_source(), settings, rng)
    patches = torch.from_numpy(bag.patches)
    if settings.augment:
        patches = augment_patches(patches, study.metadata.recipe, rng)
    return patches, torch.from_numpy(bag.heatmap_sums)


def augment_patches(patches: Tensor, recipe: Recipe, rng: np.random.Generator) -> Tensor:
    """Return `patches` after one random flip, rotation, zoom and per-channel intensity change.

    DWI and ADC are also translated together relative to T2, to simulate misregistration.
    """
    size = patches.shape[-1]
    angle = np.radians(rng.uniform(-_MAX_ROTATION_DEGREES, _MAX_ROTATION_DEGREES))
    rotation = np.array([[np.cos(angle), -np.sin(angle)], [np.sin(angle), np.cos(angle)]])
    flip = np.array([rng.choice([-1, 1]), 1])
    matrix = rotation * flip * (1 + rng.uniform(-_MAX_ZOOM_FRACTION, _MAX_ZOOM_FRACTION))
    shift = rng.normal(0, _DIFFUSION_SHIFT_STD_MM / recipe.spacing_mm[1], 2) * 2 / size

    def warp_channels(channels: Tensor, translation: np.ndarray) -> Tensor:
        affine = torch.tensor(np.column_stack([matrix, translation]), dtype=torch.float32)
        grid = functional.affine_grid(affine[None], [1, 1, size, size], align_corners=False)
        planes = channels.reshape(1, -1, size, size)
        warped = functional.grid_sample(planes, grid, "bilinear", "reflection", False)
        return warped.reshape(channels.shape)

    t2, diffusion = warp_channels(patches[:, :1], np.zeros(2)), warp_channels(patches[:, 1:], shift)
    names = (*recipe.modalities, "lesion_map")[: patches.shape[1]]
    deviations = np.transpose([_GAIN_AND_OFFSET_STD[name] for name in names])
    gain_and_offset = torch.tensor(rng.normal([[1], [0]], deviations)).float()
    gain, offset = gain_and_offset[..., None, None, None]
    return torch.cat([t2, diffusion], dim=1).mul_(gain).add_(offset)
