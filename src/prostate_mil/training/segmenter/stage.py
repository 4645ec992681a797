"""The training stages of the segmenter's networks."""

import logging
import math
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional
from torch.utils.data import Dataset

from prostate_mil.networks.device import DeviceConfig
from prostate_mil.networks.unet import GlandNetworks, UNet
from prostate_mil.training.loop import LoopConfig, fit_stage, load_best_weights
from prostate_mil.training.optimizers import create_muon_optimizers
from prostate_mil.training.segmenter.augmentation import create_augmented_example
from prostate_mil.training.segmenter.sample import SegmentationSample
from prostate_mil.training.stage import Stage

log = logging.getLogger(__name__)

DEFAULT_LEARNING_RATE = 3e-3
FINE_TUNING_LEARNING_RATE = 1.5e-3

_BATCH_SIZE = 4
_MAX_WARMUP_STEPS = 100
_WARMUP_FRACTION = 0.05
_MAX_GRADIENT_NORM = 1.0
_MAX_STEPS_PER_EPOCH = 100
"""Examples are sampled with replacement, so an epoch is only the checkpoint interval."""
_COARSE_STEP_FRACTION = 0.3


class SegmenterExample(NamedTuple):
    """A network input [1, D, H, W], its soft targets [D, H, W], and whether zones are labeled."""

    image: Tensor
    gland: Tensor
    peripheral: Tensor
    has_zones: Tensor


class SegmenterDataset(Dataset[SegmenterExample]):
    """`length` augmented windows of random samples, each determined by `seed` and its index."""

    def __init__(
        self, samples: Sequence[SegmentationSample], length: int, is_fine: bool, seed: Sequence[int]
    ) -> None:
        self._samples, self._length, self._is_fine, self._seed = samples, length, is_fine, seed

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, index: int) -> SegmenterExample:
        rng = np.random.default_rng([*self._seed, index])
        sample = self._samples[int(rng.integers(len(self._samples)))]
        image, gland, peripheral = create_augmented_example(sample, self._is_fine, rng)
        has_zones = torch.tensor(float(sample.has_zones and self._is_fine))
        return SegmenterExample(image[None], gland, peripheral, has_zones)


class SegmenterStage(Stage[SegmenterExample]):
    """Trains a fine U-Net if `is_fine`, or else the coarse one, for `steps` optimizer steps."""

    network: UNet

    def __init__(
        self,
        network: UNet,
        samples: Sequence[SegmentationSample],
        *,
        is_fine: bool,
        steps: int,
        seed: Sequence[int],
        learning_rate: float = DEFAULT_LEARNING_RATE,
    ) -> None:
        super().__init__(network, DeviceConfig.select(), seed)
        self._samples, self._is_fine, self._steps = samples, is_fine, steps
        self._learning_rate = learning_rate
        self._epochs = math.ceil(steps / _MAX_STEPS_PER_EPOCH)

    def create_loop_config(self, workers: int | None = None) -> LoopConfig:
        """Return the loop options under which this stage runs exactly `steps` steps."""
        return LoopConfig(
            epochs=self._epochs,
            batch_size=_BATCH_SIZE,
            max_gradient_norm=_MAX_GRADIENT_NORM,
            workers=workers,
        )

    def create_dataset(self, epoch: int) -> SegmenterDataset:
        """Return the examples of `epoch`. The steps are divided evenly among the epochs."""
        step_count = len(range(epoch, self._steps, self._epochs))
        length = step_count * _BATCH_SIZE
        return SegmenterDataset(self._samples, length, self._is_fine, [*self.seed, epoch])

    def create_optimizers(self) -> list[torch.optim.Optimizer]:
        """Return Muon and AdamW, which here need 40% of the steps of AdamW alone."""
        adamw_layers = [self.network.stem[0], self.network.head]
        return create_muon_optimizers(self.network, self._learning_rate, adamw_layers=adamw_layers)

    def get_learning_rate_factor(self, progress: float) -> float:
        """Return a linear warm-up followed by a linear decay to 0."""
        warmup_steps = min(_WARMUP_FRACTION * self._steps, _MAX_WARMUP_STEPS)
        return min((progress * self._steps + 1) / warmup_steps, 1 - progress)

    def compute_losses(self, batch: SegmenterExample, epoch: int) -> dict[str, Tensor]:
        """Return the result of `compute_gland_loss`."""
        with self.device_config.autocast():
            logits = self.network(batch.image)
        return {"loss": compute_gland_loss(logits, batch.gland, batch.peripheral, batch.has_zones)}


def compute_gland_loss(
    logits: Tensor, gland: Tensor, peripheral: Tensor, has_zones: Tensor
) -> Tensor:
    """Return the gland's cross-entropy and Dice loss, plus the zones' cross-entropy.

    Args:
        logits: Of the gland and of the peripheral zone, [B, 2, D, H, W].
        gland: The soft gland target, [B, D, H, W].
        peripheral: The soft peripheral zone target, [B, D, H, W].
        has_zones: 1 for each example whose zones are labeled, otherwise 0, [B].
    """
    cross_entropy = functional.binary_cross_entropy_with_logits
    predicted = logits[:, 0].sigmoid()
    intersection, total = (predicted * gland).sum((1, 2, 3)), (predicted + gland).sum((1, 2, 3))
    dice = (2 * intersection + 100) / (total + 100)
    zone_weights = gland * has_zones[:, None, None, None]
    zone_target = (peripheral / gland.clamp(min=1e-3)).clamp(max=1)
    zone_loss_sum = cross_entropy(logits[:, 1], zone_target, zone_weights, reduction="sum")
    zone_loss = zone_loss_sum / (zone_weights.sum() + 100)
    return 2 * cross_entropy(logits[:, 0], gland) + (1 - dice.mean()) + 0.3 * zone_loss


def train_gland_networks(
    networks: GlandNetworks,
    samples: Sequence[SegmentationSample],
    work_directory: Path,
    *,
    steps: int,
    seed: int,
    learning_rate: float = DEFAULT_LEARNING_RATE,
    fine_only: bool = False,
    workers: int | None = None,
) -> None:
    """Train `networks` in place, and leave them on the CPU in evaluation mode.

    Args:
        networks: The coarse network and the fine networks, with their initial weights.
        samples: The training scans.
        work_directory: Holds the checkpoints, from which a repeated call resumes.
        steps: Optimizer steps of each fine network. The coarse network runs 30% as many.
        seed: Determines the examples and their augmentation.
        learning_rate: The peak of the schedule.
        fine_only: Whether to leave the coarse network unchanged.
        workers: Augmentation processes, as in `LoopConfig`. They do not affect the result.
    """
    all_networks = [module for module in networks.modules() if isinstance(module, UNet)]
    for index, network in enumerate(all_networks):
        is_fine = network is not networks.locator
        if fine_only and not is_fine:
            network.eval()
            continue
        name = "fine" if is_fine else "coarse"
        step_count = steps if is_fine else max(round(steps * _COARSE_STEP_FRACTION), 1)
        log.info("Network %d of %d (%s), %d steps", index + 1, len(all_networks), name, step_count)
        stage = SegmenterStage(
            network,
            samples,
            is_fine=is_fine,
            steps=step_count,
            seed=(seed, index),
            learning_rate=learning_rate,
        )
        directory = work_directory / f"{name}-{index}"
        fit_stage(stage, stage.create_loop_config(workers), directory)
        load_best_weights(network, directory)
