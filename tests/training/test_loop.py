import math
import os
import sys

import pytest
import torch
from torch import nn
from torch.utils.data import TensorDataset

from prostate_mil.errors import InputError
from prostate_mil.networks.device import DeviceConfig
from prostate_mil.training.loop import (
    CHECKPOINT_FILE,
    CURVE_FILE,
    LoopConfig,
    fit_stage,
    load_best_weights,
)
from prostate_mil.training.stage import Stage
from tests.support import read_csv_rows


class LinearStage(Stage):
    """A linear layer with dropout, with one optimizer for its weight and one for its bias."""

    def __init__(self, validation_losses=(), interrupt_epoch=None, loss_scale=1.0):
        torch.manual_seed(0)
        network = nn.Sequential(nn.Dropout(0.5), nn.Linear(3, 1))
        super().__init__(network, DeviceConfig.select("cpu", "float32"), [0])
        self.validation_losses, self.interrupt_epoch = validation_losses, interrupt_epoch
        self.loss_scale = loss_scale
        self.learning_rates, self.gradient_norms, self.epoch_weights = [], [], {}

    def create_dataset(self, epoch):
        if epoch == self.interrupt_epoch:
            raise KeyboardInterrupt
        self.epoch = epoch
        return TensorDataset(torch.randn(8, 3, generator=torch.Generator().manual_seed(epoch)))

    def create_optimizers(self):
        layer = self.network[1]
        optimizers = [torch.optim.Adam([layer.weight], 0.1), torch.optim.Adam([layer.bias], 0.01)]

        def record_step(*_):
            gradients = [layer.weight.grad, layer.bias.grad]
            self.gradient_norms.append(nn.utils.get_total_norm(gradients).item())
            self.learning_rates.append([each.param_groups[0]["lr"] for each in optimizers])

        optimizers[0].register_step_pre_hook(record_step)
        return optimizers

    def get_learning_rate_factor(self, progress):
        return 1 - progress

    def compute_losses(self, batch, epoch):
        return {"loss": self.loss_scale * (self.network(batch[0]) - 5).square().mean()}

    def iter_validation_losses(self, shard):
        self.epoch_weights[self.epoch] = self.network[1].weight.clone()
        return [torch.tensor(self.validation_losses[self.epoch])] if self.validation_losses else []


def run_stage(directory, stage=None, **options):
    stage = stage or LinearStage()
    fit_stage(stage, LoopConfig(**{"epochs": 4, "batch_size": 4} | options), directory)
    return stage


def read_outputs(directory):
    return {path.name: path.read_bytes() for path in directory.iterdir()}


def test_fit_stage_resumes_exactly_with_any_worker_count(tmp_path):
    run_stage(tmp_path / "uninterrupted")
    with pytest.raises(KeyboardInterrupt):
        run_stage(tmp_path / "resumed", LinearStage(interrupt_epoch=2))
    assert list(run_stage(tmp_path / "resumed", workers=1).epoch_weights) == [2, 3]
    assert read_outputs(tmp_path / "resumed") == read_outputs(tmp_path / "uninterrupted")
    assert not run_stage(tmp_path / "resumed").epoch_weights


@pytest.mark.skipif(sys.platform != "linux", reason="local classes require forked workers")
def test_fit_stage_loads_batches_in_worker_processes(tmp_path):
    process_ids = set()

    class ProcessIdDataset(list):
        def __getitem__(self, index):
            return torch.zeros(3), os.getpid()

    class RecordingStage(LinearStage):
        def create_dataset(self, epoch):
            return ProcessIdDataset(range(len(super().create_dataset(epoch))))

        def compute_losses(self, batch, epoch):
            process_ids.update(batch[1].tolist())
            return super().compute_losses(batch, epoch)

    run_stage(tmp_path, RecordingStage(), epochs=1, workers=2)
    assert len(process_ids - {os.getpid()}) == 2


def test_fit_stage_schedules_every_optimizer_and_clips_gradients(tmp_path):
    stage = run_stage(tmp_path, epochs=2, max_gradient_norm=0.5)
    expected = [pytest.approx([0.1 * factor, 0.01 * factor]) for factor in (1, 0.75, 0.5, 0.25)]
    assert stage.learning_rates == expected
    assert stage.gradient_norms == pytest.approx([0.5] * 4)


@pytest.mark.parametrize(
    ("validation_losses", "first_candidate_epoch", "epoch_count", "best_epoch"),
    [
        ([0.5, 0.2, 0.3, 0.4, 0.1], 0, 4, 1),
        ([0.1, 0.9, 0.5, 0.6, 0.7], 1, 5, 2),
        ([0.1, 0.2, 0.3, 0.4, 0.5], 25, 5, 4),
        ([], 0, 5, 4),
    ],
)
def test_fit_stage_stops_early_and_saves_best_weights(
    tmp_path, validation_losses, first_candidate_epoch, epoch_count, best_epoch
):
    stage = LinearStage(validation_losses)
    run_stage(tmp_path, stage, epochs=5, patience=2, first_candidate_epoch=first_candidate_epoch)
    assert [row["kept"].lower() == "true" for row in read_csv_rows(tmp_path / CURVE_FILE)] == [
        epoch == best_epoch for epoch in range(epoch_count)
    ]
    load_best_weights(stage.network, tmp_path)
    assert torch.equal(stage.network[1].weight, stage.epoch_weights[best_epoch])


def test_fit_stage_reports_divergence(tmp_path):
    with pytest.raises(InputError, match="diverged: the loss is nan in epoch 1"):
        run_stage(tmp_path, LinearStage(loss_scale=math.nan))


@pytest.mark.parametrize("retained_fraction", [0, 0.5])
def test_fit_stage_reports_truncated_checkpoint(tmp_path, retained_fraction):
    with pytest.raises(KeyboardInterrupt):
        run_stage(tmp_path, LinearStage(interrupt_epoch=1))
    path = tmp_path / CHECKPOINT_FILE
    os.truncate(path, int(path.stat().st_size * retained_fraction))
    with pytest.raises(InputError, match=r"last\.ckpt.*Delete it"):
        run_stage(tmp_path)


@pytest.fixture
def slurm_job(monkeypatch):
    """The environment of the second of four tasks on one node."""
    variables = {"NTASKS": 4, "NTASKS_PER_NODE": 4, "NNODES": 1, "PROCID": 1, "LOCALID": 1}
    for name, value in (variables | {"NODEID": 0, "JOB_NAME": "train"}).items():
        monkeypatch.setenv(f"SLURM_{name}", str(value))


@pytest.mark.usefixtures("slurm_job")
def test_fit_stage_ignores_slurm_job_on_single_device(tmp_path):
    run_stage(tmp_path)
    assert len(read_csv_rows(tmp_path / CURVE_FILE)) == 4


@pytest.mark.usefixtures("slurm_job")
def test_fit_stage_rejects_device_count_that_differs_from_slurm_job(tmp_path):
    with pytest.raises(InputError, match=r"do not fit this machine or job \(devices=2, nodes=1\)"):
        run_stage(tmp_path, devices=2)
