"""A training run: what the two methods share. Finished stages are skipped on a resume."""

import logging
import shutil
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors.torch import load_file
from torch import nn

from prostate_mil.data.recipe import Recipe
from prostate_mil.image.geometry import Mask, Volume
from prostate_mil.inference.aggregation import aggregate_scores
from prostate_mil.inference.ensemble import Ensemble
from prostate_mil.inference.scoring import BagScores
from prostate_mil.model_store.architecture import Architecture
from prostate_mil.model_store.manifest import EnsembleMember, Manifest, Threshold, WeightsFile
from prostate_mil.model_store.training_registry import TrainingRegistry
from prostate_mil.networks.backbones import STEM_KEY
from prostate_mil.networks.device import DeviceConfig
from prostate_mil.networks.mil import MILModel_3D
from prostate_mil.training import distributed
from prostate_mil.training.calibration import has_min_class_count
from prostate_mil.training.loop import (
    CHECKPOINT_FILE,
    CURVE_FILE,
    LoopConfig,
    fit_stage,
    is_stage_finished,
)
from prostate_mil.training.pirads_stage import PiradsStage
from prostate_mil.training.settings import TrainSettings
from prostate_mil.training.splits import LabeledStudy, MemberSplit, Splits
from prostate_mil.training.stage import seed_torch
from prostate_mil.utils.files import write_atomically

log = logging.getLogger(__name__)

WORK_DIRECTORY = "in-progress"
TENSORBOARD_DIRECTORY = "tensorboard"
DETECTOR_STAGE, PIRADS_STAGE, CSPCA_STAGE = 0, 1, 2


class RawScores(NamedTuple):
    """The uncalibrated outputs of the members that scored one study."""

    bag_scores: list[BagScores]
    peak_logits: list[float]


@dataclass
class TrainedModel:
    """The members of a finished run, and their predictions for the held-out studies."""

    members: list[EnsembleMember] = field(default_factory=list)
    threshold: Threshold | None = None
    prevalence: float | None = None
    predictions: dict[LabeledStudy, dict[str, Any]] = field(default_factory=dict)
    detections: dict[LabeledStudy, Volume] = field(default_factory=dict)

    def add_prediction(
        self,
        labeled: LabeledStudy,
        members: Sequence[EnsembleMember],
        scores: RawScores,
        threshold: Threshold | None,
    ) -> None:
        """Add the columns of splits.csv for `labeled`, as scored by `members`."""
        gland_ml = labeled.study.metadata.volumes.gland_ml
        self.predictions[labeled] = aggregate_scores(members, *scores, labeled.record, gland_ml) | {
            "cspca_threshold": threshold and threshold.risk,
            "cspca_target_sensitivity": threshold and threshold.sensitivity,
        }

    def add_detection(self, labeled: LabeledStudy, detection: Volume) -> None:
        """Add the detection map of `labeled`, cropped to its lesions to save memory."""
        is_lesion = Mask((detection.array > 0).view("uint8"), detection.grid)
        box = is_lesion.get_bounding_box() if is_lesion.array.any() else (slice(0, 1),) * 3
        cropped = detection.crop_to_box(box)
        self.detections[labeled] = Volume(cropped.array.copy(), cropped.grid)


@dataclass(frozen=True)
class TrainingRun(ABC):
    """The training of one model into `directory`."""

    directory: Path
    settings: TrainSettings
    recipe: Recipe
    splits: Splits
    parent: Manifest | None
    """The manifest of the model in `settings.start_from`."""

    @abstractmethod
    def check_labels(self) -> None:
        """Raise `InputError` if the labels support nothing, and warn of what they do not."""

    @abstractmethod
    def train_distributed_stages(self) -> None:
        """Run the stages that use every DDP process."""

    @abstractmethod
    def finish_model(self) -> TrainedModel:
        """Run the remaining stages, calibrate, and score the held-out studies."""

    @property
    def work_directory(self) -> Path:
        """The directory of checkpoints and caches, which is deleted when the run finishes."""
        return self.directory / WORK_DIRECTORY

    @property
    def is_main_process(self) -> bool:
        """Whether this process continues after the distributed stages and writes the model."""
        return not self.settings.is_distributed or distributed.is_rank_zero()

    @property
    def has_saved_state(self) -> bool:
        """Whether a previous run saved any checkpoint, weights or features."""
        return any(self.work_directory.glob("member-*/[!.]*"))

    @property
    def has_grades(self) -> bool:
        """Whether every member has a training study with a PI-RADS grade."""
        return all(split.select_labeled("pirads").train for split in self.splits.members)

    @cached_property
    def has_both_classes(self) -> bool:
        """Whether every member trains on a study with csPCa and on one without."""
        return all(
            has_min_class_count([labeled.record.cspca for labeled in split.train], 1)
            for split in self.splits.members
        )

    @cached_property
    def parent_registry(self) -> TrainingRegistry | None:
        """The studies that the parent model was trained on."""
        return TrainingRegistry(self.settings.start_from) if self.settings.start_from else None

    def fit_model(self) -> TrainedModel | None:
        """Run every stage. Under DDP, only the main process gets the model."""
        self.train_distributed_stages()
        if self.settings.is_distributed:
            distributed.destroy_process_group()
        return self.finish_model() if self.is_main_process else None

    def is_seen_by_parent(self, labeled: LabeledStudy) -> bool:
        """Return whether the parent model was trained on `labeled`, so that it is not held out."""
        registry, study = self.parent_registry, labeled.study
        return bool(
            registry and registry.has_seen(study.info, labeled.record, study.metadata.t2_digest)
        )

    def train_pirads_network(
        self, index: int, split: MemberSplit, *, has_lesion_channel: bool = False
    ) -> None:
        """Train the MIL network of the member at `index`. With a lesion channel, on one device."""
        log.info("Stage 1, PI-RADS%s", self.format_member_suffix(index))
        settings, seed = self.settings, [self.settings.seed, index, PIRADS_STAGE]
        directory = self.get_stage_directory(index, PIRADS_STAGE)
        parent_weights = self.get_parent_member(index).pirads_weights if self.parent else None
        is_new = not (parent_weights or (directory / CHECKPOINT_FILE).exists())
        seed_torch(seed)
        network = MILModel_3D.from_architecture(
            settings.extract_settings(Architecture),
            settings.pretrained and is_new,
            len(self.recipe.modalities) + has_lesion_channel,
        )
        self.load_parent_weights(network, parent_weights, STEM_KEY)
        config = LoopConfig(
            epochs=settings.epochs,
            batch_size=settings.batch_size,
            patience=settings.patience,
            first_candidate_epoch=settings.warmup_epochs if settings.has_attention_loss else 0,
            workers=settings.workers,
            devices=1 if has_lesion_channel else settings.devices,
            nodes=1 if has_lesion_channel else settings.nodes,
            tensorboard_directory=self.get_tensorboard_directory(directory),
        )
        fit_stage(PiradsStage(network, split, settings, seed), config, directory)

    def load_parent_weights(
        self, network: nn.Module, weights: WeightsFile | None, stem_key: str
    ) -> None:
        """Load any `weights` into `network`. A DWI that the parent lacks starts with no effect."""
        if not (self.parent and (path := self.get_parent_path(weights))):
            return
        state_dict = load_file(path)
        kernel = state_dict[stem_key]
        if added_count := network.get_parameter(stem_key).shape[1] - kernel.shape[1]:
            # A modality takes `added_count` kernel channels, and the DWI follows the T2.
            t2_kernel, others = kernel.tensor_split([added_count], dim=1)
            state_dict[stem_key] = torch.cat([t2_kernel, torch.zeros_like(t2_kernel), others], 1)
        network.load_state_dict(state_dict)

    def load_ensemble(self, members: Sequence[EnsembleMember]) -> Ensemble:
        """Load the copied weights of `members` as prediction does."""
        settings = self.settings
        device_config = DeviceConfig.select_for_inference(settings.device, settings.precision)
        architecture = settings.extract_settings(Architecture)
        return Ensemble(self.directory, members, architecture, settings, device_config)

    def get_curve_paths(self) -> dict[tuple[int, int], Path]:
        """Return the learning curve of each finished stage, by member index and stage number."""
        return {
            (index, stage_number): directory / CURVE_FILE
            for index in range(len(self.splits.members))
            for stage_number in (DETECTOR_STAGE, PIRADS_STAGE, CSPCA_STAGE)
            if is_stage_finished(directory := self.get_stage_directory(index, stage_number))
        }

    def get_stage_directory(self, index: int, stage_number: int) -> Path:
        """Return the work directory of one stage of the member at `index`."""
        return self.work_directory / f"member-{index}-stage-{stage_number}"

    def get_tensorboard_directory(self, stage_directory: Path) -> Path | None:
        """Return where that stage writes TensorBoard events, if it does."""
        directory = self.directory / TENSORBOARD_DIRECTORY / stage_directory.name
        return directory if self.settings.tensorboard else None

    def get_parent_member(self, index: int) -> EnsembleMember:
        """Return the parent's member that the member at `index` starts from."""
        assert self.parent
        return self.parent.members[index % len(self.parent.members)]

    def get_parent_path(self, weights: WeightsFile | None) -> Path | None:
        """Return the path of the parent's `weights`, if there are any."""
        return (
            self.settings.start_from / weights.file
            if self.settings.start_from and weights
            else None
        )

    def format_member_suffix(self, index: int) -> str:
        """Return the text that names the member at `index` in the log, if there are several."""
        member_count = len(self.splits.members)
        return f", member {index + 1} of {member_count}" if member_count > 1 else ""

    def copy_weights(self, source: Path | None, stem: str) -> WeightsFile | None:
        """Copy any `source` into the model directory as `stem`, and return its record."""
        if source is None:
            return None
        target = self.directory / f"{stem}.safetensors"
        with write_atomically(target) as temporary_path:
            shutil.copyfile(source, temporary_path)
        return WeightsFile.from_path(target)
