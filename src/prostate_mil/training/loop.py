"""The training loop of every network: DDP, validation, early stopping and exact resume."""

import logging
import math
import sys
from collections import defaultdict
from collections.abc import Iterable
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from joblib import cpu_count
from safetensors.torch import load_file
from torch import Tensor, nn
from torch.utils.data import DataLoader

from prostate_mil.errors import InputError
from prostate_mil.networks.weights import save_weights
from prostate_mil.training.checkpoint import restore_checkpoint, save_checkpoint
from prostate_mil.training.distributed import launch_fabric
from prostate_mil.training.history import History
from prostate_mil.training.stage import Stage, seed_torch
from prostate_mil.utils.files import remove_temporary_paths
from prostate_mil.utils.progress import track_progress

log = logging.getLogger(__name__)

BEST_WEIGHTS_FILE = "best.safetensors"
CHECKPOINT_FILE = "last.ckpt"
CURVE_FILE = "curve.csv"
"""Written last, so it also marks the stage as finished."""

_MAX_DEFAULT_WORKERS = 8


@dataclass(frozen=True, kw_only=True)
class LoopConfig:
    """The options of `fit_stage`.

    Attributes:
        epochs: The maximum number of epochs. A checkpoint is written after each.
        batch_size: Samples per step, on each device.
        patience: Epochs without a lower validation loss before stopping. None never stops early.
        first_candidate_epoch: The index of the first epoch whose weights can be selected. A
            shorter run selects its last epoch.
        max_gradient_norm: The L2 norm that gradients are clipped to. None disables clipping.
        workers: DataLoader processes per device. None selects 0 on a CPU and up to 8 for a GPU.
        devices: GPUs, or CPU processes, on each node.
        nodes: The number of machines.
        tensorboard_directory: Where to write TensorBoard events, if anywhere.
    """

    epochs: int
    batch_size: int
    patience: int | None = None
    first_candidate_epoch: int = 0
    max_gradient_norm: float | None = None
    workers: int | None = None
    devices: int = 1
    nodes: int = 1
    tensorboard_directory: Path | None = None


def fit_stage(stage: Stage[Any], config: LoopConfig, directory: Path) -> None:
    """Train `stage` to completion, resuming from the checkpoint in `directory` if there is one.

    Afterwards `directory` holds the best weights, for `load_best_weights`, and the learning curve.
    A finished stage is skipped. Under DDP, every process must call this.

    Raises:
        InputError: The loss diverged, the checkpoint is unusable, or the devices are unavailable.
    """
    if not is_stage_finished(directory):
        with closing(_Loop(stage, config, directory)) as loop:
            loop.run_epochs()


def is_stage_finished(directory: Path) -> bool:
    """Return whether `fit_stage` has run to completion in `directory`."""
    return (directory / CURVE_FILE).exists()


def load_best_weights(network: nn.Module, directory: Path) -> None:
    """Load a finished stage's best weights into `network`, on the CPU and in evaluation mode."""
    network.cpu().eval().load_state_dict(load_file(directory / BEST_WEIGHTS_FILE))


class _LossModule(nn.Module):
    """Runs `Stage.compute_losses` as `forward`, the only method whose gradients DDP averages."""

    def __init__(self, stage: Stage[Any]) -> None:
        super().__init__()
        self.network, self._stage = stage.network, stage

    def forward(self, batch: Any, epoch: int) -> dict[str, Tensor]:
        return self._stage.compute_losses(batch, epoch)


class _Loop:
    """The state of one `fit_stage` call in one process."""

    def __init__(self, stage: Stage[Any], config: LoopConfig, directory: Path) -> None:
        self._stage, self._config, self._directory = stage, config, directory
        self._fabric = launch_fabric(stage.device_config.device, config.devices, config.nodes)
        self._loss_module = self._fabric.setup_module(_LossModule(stage))
        self._optimizers = stage.create_optimizers()
        # Read before a checkpoint replaces them with scheduled rates.
        self._peak_rates = [group["lr"] for group in self._get_parameter_groups()]
        self._history = History(min(config.first_candidate_epoch, config.epochs - 1))
        self._tensorboard = None
        if config.tensorboard_directory and self._fabric.is_global_zero:
            from torch.utils.tensorboard import SummaryWriter  # An optional dependency.

            self._tensorboard = SummaryWriter(str(config.tensorboard_directory))

    def close(self) -> None:
        if self._tensorboard:
            self._tensorboard.close()

    def run_epochs(self) -> None:
        network, history, is_main = self._stage.network, self._history, self._fabric.is_global_zero
        checkpoint_path = self._directory / CHECKPOINT_FILE
        weights_path = self._directory / BEST_WEIGHTS_FILE
        if is_main:
            remove_temporary_paths(checkpoint_path)
            remove_temporary_paths(weights_path)
        if checkpoint_path.exists():
            history.rows = restore_checkpoint(network, self._optimizers, checkpoint_path)
            if is_main:
                log.info("  resuming after epoch %d", len(history.rows))
        for epoch in range(len(history.rows), self._config.epochs):
            if history.should_stop_early(self._config.patience):
                break
            history.rows.append({"epoch": epoch + 1} | self._train_epoch(epoch) | self._validate())
            if is_main:
                if history.best_epoch == epoch:
                    save_weights(network, weights_path)
                save_checkpoint(network, self._optimizers, history.rows, checkpoint_path)
                self._log_metrics(history.rows[-1])
        self._fabric.barrier()
        if is_main:
            history.write_curve(self._directory / CURVE_FILE)
            checkpoint_path.unlink()

    def _train_epoch(self, epoch: int) -> dict[str, Any]:
        """Run the optimizer steps of `epoch`, and return the mean of each loss."""
        fabric, network, config = self._fabric, self._stage.network, self._config
        seed_torch([*self._stage.seed, epoch, fabric.global_rank])
        network.train()
        loader = self._create_loader(epoch)
        batches: Iterable[Any] = loader
        if fabric.is_global_zero:
            batches = track_progress(loader, f"Epoch {epoch + 1} of {config.epochs}")
        # Losses stay on the device until the epoch ends, since reading one waits for the GPU.
        step_losses: dict[str, list[Tensor]] = defaultdict(list)
        for step, batch in enumerate(batches):
            # Progress is measured in epochs, so a run can resume on a different number of devices.
            self._set_learning_rates((epoch + step / len(loader)) / config.epochs)
            losses = self._loss_module(fabric.to_device(batch), epoch)
            fabric.backward(losses["loss"])
            if config.max_gradient_norm is not None:
                nn.utils.clip_grad_norm_(network.parameters(), config.max_gradient_norm)
            for optimizer in self._optimizers:
                optimizer.step()
            network.zero_grad()
            for name, loss in losses.items():
                step_losses[name].append(loss.detach())
        means = {
            name: self._sum_over_processes(torch.stack(values).mean()).item() / fabric.world_size
            for name, values in step_losses.items()
        }
        if not math.isfinite(means["loss"]):
            raise InputError(
                f"Training diverged: the loss is {means['loss']} in epoch {epoch + 1}. Lower the "
                "learning rate."
            )
        return means

    def _create_loader(self, epoch: int) -> DataLoader[Any]:
        """Return a loader of this process's shard of the shuffled dataset."""
        fabric, config = self._fabric, self._config
        dataset = self._stage.create_dataset(epoch)
        sample_count = len(dataset)  # type: ignore[arg-type]
        order = np.random.default_rng([*self._stage.seed, epoch]).permutation(sample_count)
        # Padded by repetition, as DDP requires the same number of steps in every process.
        order = np.resize(order, math.ceil(sample_count / fabric.world_size) * fabric.world_size)
        is_cuda, workers = fabric.device.type == "cuda", config.workers
        if workers is None:  # On a CPU, workers would compete with the network for cores.
            workers = min(_MAX_DEFAULT_WORKERS, cpu_count() // config.devices) if is_cuda else 0
        return DataLoader(
            dataset,
            config.batch_size,
            sampler=order[fabric.global_rank :: fabric.world_size].tolist(),
            num_workers=workers,
            # Workers start in every epoch. Forked ones need not import PyTorch or copy the dataset.
            multiprocessing_context="fork" if workers and sys.platform == "linux" else None,
            pin_memory=is_cuda,
            generator=torch.Generator(),  # Leaves the global random state unchanged.
        )

    def _get_parameter_groups(self) -> list[dict[str, Any]]:
        return [group for optimizer in self._optimizers for group in optimizer.param_groups]

    def _set_learning_rates(self, progress: float) -> None:
        factor = self._stage.get_learning_rate_factor(progress)
        for group, peak_rate in zip(self._get_parameter_groups(), self._peak_rates, strict=True):
            group["lr"] = peak_rate * factor

    @torch.no_grad()
    def _validate(self) -> dict[str, Any]:
        """Return the mean validation loss. Shards are not padded, so each study counts once."""
        fabric, network = self._fabric, self._stage.network.eval()
        if fabric.world_size > 1:
            # BatchNorm statistics differ between processes, and those of rank 0 are saved.
            for buffer in network.buffers():
                torch.distributed.broadcast(buffer, 0)
        sums = torch.zeros(2, dtype=torch.float64, device=fabric.device)
        shard = slice(fabric.global_rank, None, fabric.world_size)
        for loss in self._stage.iter_validation_losses(shard):
            sums += torch.stack([loss, torch.ones_like(loss)])
        total, count = self._sum_over_processes(sums).tolist()
        return {
            "validation_loss": total / count if count else None,
            "validation_studies": int(count),
        }

    def _sum_over_processes(self, tensor: Tensor) -> Tensor:
        total: Tensor = self._fabric.strategy.all_reduce(tensor, reduce_op="sum")
        return total

    def _log_metrics(self, row: dict[str, Any]) -> None:
        metrics = {name: value for name, value in row.items() if isinstance(value, float)}
        text = ", ".join(f"{name.replace('_', ' ')} {value:.3f}" for name, value in metrics.items())
        log.info("  epoch %d of %d: %s", row["epoch"], self._config.epochs, text)
        if self._tensorboard:
            for name, value in metrics.items():
                self._tensorboard.add_scalar(name, value, row["epoch"])
            self._tensorboard.flush()
