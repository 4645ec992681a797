"""The interface between a training task and the training loop."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.data import Dataset

from prostate_mil.networks.device import DeviceConfig


class Stage[Batch](ABC):
    """One network with its data, optimizers and losses. `fit_stage` trains it.

    `Batch` is the type of a dataset item, and of a batch after default collation. For an exact
    resume, a stage keeps no state between epochs outside `network` and its optimizers.

    Attributes:
        network: The module that is trained and checkpointed.
        device_config: The device to train on, and the precision for `device_config.autocast()`.
        seed: Determines the sample order and PyTorch's random state in each epoch.
    """

    def __init__(
        self, network: nn.Module, device_config: DeviceConfig, seed: Sequence[int]
    ) -> None:
        self.network, self.device_config, self.seed = network, device_config, seed

    @abstractmethod
    def create_dataset(self, epoch: int) -> Dataset[Batch]:
        """Return the sized dataset of `epoch`, counted from 0. The loop shuffles and shards it.

        An item must depend only on `seed`, `epoch` and its index, as any worker may load it.
        """

    @abstractmethod
    def create_optimizers(self) -> Sequence[Optimizer]:
        """Return the optimizers, at their peak learning rates. `network` is on its device."""

    @abstractmethod
    def compute_losses(self, batch: Batch, epoch: int) -> dict[str, Tensor]:
        """Return the scalar to minimize under the key `loss`, and any others to record."""

    def get_learning_rate_factor(self, progress: float) -> float:
        """Return the multiplier of all peak learning rates at `progress`, from 0 to 1."""
        return 1.0

    def iter_validation_losses(self, shard: slice) -> Iterable[Tensor]:
        """Yield the scalar loss of each validation study in `shard`. By default there are none.

        The loop calls this with `network` in evaluation mode and gradients disabled.
        """
        return ()


def seed_torch(seed: Sequence[int]) -> None:
    """Seed PyTorch's global generators from a sequence of integers."""
    torch.manual_seed(int(np.random.SeedSequence(seed).generate_state(1)[0]))
