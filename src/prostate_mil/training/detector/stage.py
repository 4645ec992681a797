"""The training stage of the lesion detector, from lesion masks, scan-level labels, or both."""

from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional
from torch.utils.data import Dataset

from prostate_mil.image.geometry import Grid
from prostate_mil.inference.detection import DetectorInput, count_peak_voxels
from prostate_mil.networks.detector import LesionDetector
from prostate_mil.networks.device import DeviceConfig
from prostate_mil.training.detector.augmentation import (
    create_network_input,
    insert_lesion,
    sample_crop,
)
from prostate_mil.training.optimizers import create_muon_optimizers
from prostate_mil.training.splits import LabeledStudy
from prostate_mil.training.stage import Stage

_WARMUP_FRACTION = 0.05
_POSITIVE_REPEAT_COUNT = 2
_MAX_CACHED_STUDIES = 256
_CROSS_ENTROPY_WEIGHT, _PEAK_LOSS_WEIGHT = 10.0, 0.2
_LABEL_SMOOTHING = 0.1
_DICE_SMOOTHING = 40.0
_MIN_INSERTION_PROBABILITY, _MAX_INSERTION_PROBABILITY = 0.3, 0.55
"""Of a synthetic lesion in a negative study: with masks for all positives, and for none."""


class DetectorExample(NamedTuple):
    channels: Tensor
    region: Tensor
    cancer: Tensor
    has_voxel_labels: Tensor
    is_positive: Tensor


class DetectorDataset(Dataset[DetectorExample]):
    """One random crop of each study, and more of a positive one."""

    def __init__(self, labels: Mapping[LabeledStudy, bool], seed: Sequence[int]) -> None:
        positives = [study for study, is_positive in labels.items() if is_positive]
        self._studies = [*labels, *positives * (_POSITIVE_REPEAT_COUNT - 1)]
        self._labels, self._seed = labels, seed
        masked_count = sum(bool(labeled.study.metadata.lesion_ml) for labeled in positives)
        self._insertion_probability = np.interp(
            masked_count,
            (0, max(len(positives), 1)),
            (_MAX_INSERTION_PROBABILITY, _MIN_INSERTION_PROBABILITY),
        )

    def __len__(self) -> int:
        return len(self._studies)

    def __getitem__(self, index: int) -> DetectorExample:
        labeled, rng = self._studies[index], np.random.default_rng([*self._seed, index])
        layers, grid = load_layers(labeled)
        metadata, is_positive = labeled.study.metadata, self._labels[labeled]
        crop = sample_crop(layers, metadata.recipe.modalities, grid.spacing_mm, rng)
        if not is_positive and rng.random() < self._insertion_probability:
            crop = insert_lesion(crop, grid.spacing_mm, rng)
        has_voxel_labels = not is_positive or bool(metadata.lesion_ml)
        if has_voxel_labels:
            is_positive = bool((crop.cancer * crop.region > 0.5).any())
        flags = torch.tensor([has_voxel_labels, is_positive]).float()
        region = (crop.region > 0.5).float()
        return DetectorExample(create_network_input(crop, rng), region, crop.cancer, *flags)


@lru_cache(maxsize=_MAX_CACHED_STUDIES)
def load_layers(labeled: LabeledStudy) -> tuple[Tensor, Grid]:
    """Return the detector's channels, the region and the cancer in float16, and their grid."""
    detector_input = DetectorInput.from_study(labeled.study.load())
    study = detector_input.study
    region = study.region.array > 0
    cancer = study.lesions.array > 0 if study.lesions else np.zeros_like(region)
    layers = np.concatenate([detector_input.channels, [region, cancer]], dtype=np.float16)
    return torch.from_numpy(layers), study.grid


class DetectorStage(Stage[DetectorExample]):
    """Trains `network` on the studies in `labels`, which says whether each has a target lesion."""

    network: LesionDetector

    def __init__(
        self,
        network: LesionDetector,
        labels: Mapping[LabeledStudy, bool],
        learning_rate: float,
        device_config: DeviceConfig,
        seed: Sequence[int],
    ) -> None:
        super().__init__(network, device_config, seed)
        self._labels, self._learning_rate = labels, learning_rate
        self._peak_voxel_count = count_peak_voxels(load_layers(next(iter(labels)))[1].voxel_ml)

    def create_dataset(self, epoch: int) -> DetectorDataset:
        """Return the crops of `epoch`."""
        return DetectorDataset(self._labels, [*self.seed, epoch])

    def create_optimizers(self) -> list[torch.optim.Optimizer]:
        """Return Muon for the hidden kernels, and AdamW for the rest."""
        adamw_layers = [self.network.stem[0], self.network.head]
        return create_muon_optimizers(self.network, self._learning_rate, adamw_layers=adamw_layers)

    def get_learning_rate_factor(self, progress: float) -> float:
        """Return a linear warm-up followed by a linear decay to 0."""
        return min(0.1 + progress / _WARMUP_FRACTION, 1 - progress)

    def compute_losses(self, batch: DetectorExample, epoch: int) -> dict[str, Tensor]:
        """Return Dice and cross-entropy where voxels are labeled, plus the loss of each peak."""
        with self.device_config.autocast():
            logits = self.network(batch.channels)[:, 0]
        cross_entropy = functional.binary_cross_entropy_with_logits
        weights = batch.region * batch.has_voxel_labels[:, None, None, None]
        predicted, cancer = logits.sigmoid() * weights, batch.cancer * weights
        dice = (2 * (predicted * cancer).sum() + _DICE_SMOOTHING) / (
            predicted.sum() + cancer.sum() + _DICE_SMOOTHING
        )
        voxel_loss = cross_entropy(logits, cancer, weights, reduction="sum") / (weights.sum() + 1)
        in_region = logits.masked_fill(batch.region == 0, -20).flatten(1)
        peaks = in_region.topk(self._peak_voxel_count).values.mean(dim=1)
        peak_loss = cross_entropy(
            peaks, torch.lerp(batch.is_positive, peaks.new_tensor(0.5), _LABEL_SMOOTHING)
        )
        loss = _CROSS_ENTROPY_WEIGHT * voxel_loss + 1 - dice + _PEAK_LOSS_WEIGHT * peak_loss
        return {"loss": loss, "dice": dice, "peak_loss": peak_loss}
