"""The two-stage method: a PI-RADS network, then a csPCa head on its frozen features."""

import logging
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import torch

from prostate_mil.errors import InputError
from prostate_mil.inference.scoring import BagScores
from prostate_mil.model_store.architecture import Architecture
from prostate_mil.model_store.manifest import EnsembleMember, Threshold
from prostate_mil.networks.cspca import csPCa_Model
from prostate_mil.networks.weights import load_pirads_network
from prostate_mil.training import calibration
from prostate_mil.training.cspca_stage import CspcaStage
from prostate_mil.training.features import FeatureStore
from prostate_mil.training.loop import (
    BEST_WEIGHTS_FILE,
    LoopConfig,
    fit_stage,
    is_stage_finished,
    load_best_weights,
)
from prostate_mil.training.run import (
    CSPCA_STAGE,
    PIRADS_STAGE,
    RawScores,
    TrainedModel,
    TrainingRun,
)
from prostate_mil.training.splits import LabeledStudy, MemberSplit
from prostate_mil.training.stage import seed_torch
from prostate_mil.utils.progress import track_progress

log = logging.getLogger(__name__)


class _TrainedMember(NamedTuple):
    member: EnsembleMember
    validation_risks: list[float]
    validation_labels: list[bool]


class TwoStageRun(TrainingRun):
    """Selects each member's checkpoints and calibration on its validation studies."""

    def check_labels(self) -> None:
        """Raise `InputError` unless the labels support the requested stages."""
        if not (self.has_grades or self.settings.stage2_only):
            raise InputError(
                "No training study has a PI-RADS grade, which the two-stage method requires. Check "
                "the join summary above or, with only csPCa labels, use --method detector."
            )
        if reason := self._get_stage2_skip_reason():
            if self.settings.stage2_only:
                raise InputError(f"Stage 2 cannot run: {reason}.")
            log.warning("The model will have no csPCa risk: %s.", reason)

    def train_distributed_stages(self) -> None:
        """Run stage 1 for every member."""
        for index, split in enumerate([] if self.settings.stage2_only else self.splits.members):
            if not is_stage_finished(self.get_stage_directory(index, PIRADS_STAGE)):
                self.train_pirads_network(index, split)

    def finish_model(self) -> TrainedModel:
        """Run stage 2. Score each fold with its own member, and the test studies with all."""
        all_trained = [self._finish_member(index) for index in range(len(self.splits.members))]
        scored: dict[LabeledStudy, list[tuple[_TrainedMember, BagScores]]] = defaultdict(list)
        for split, trained in zip(self.splits.members, all_trained, strict=True):
            ensemble = self.load_ensemble([trained.member])
            for labeled in track_progress(
                [*split.held_out, *self.splits.test], "Scoring held-out studies"
            ):
                scored[labeled].append(
                    (trained, ensemble.score_study(labeled.study.load()).bag_scores[0])
                )
        model = TrainedModel(
            [trained.member for trained in all_trained], self._select_threshold(all_trained)
        )
        for labeled, pairs in scored.items():
            scorers, bag_scores = zip(*pairs, strict=True)
            # Only the scoring members are pooled: another member may have validated on this study.
            threshold = self._select_threshold(scorers)
            members = [trained.member for trained in scorers]
            model.add_prediction(labeled, members, RawScores(list(bag_scores), []), threshold)
        return model

    def _finish_member(self, index: int) -> _TrainedMember:
        pirads_path = self.get_stage_directory(index, PIRADS_STAGE) / BEST_WEIGHTS_FILE
        if self.settings.stage2_only:
            pirads_path = (
                self.get_parent_path(self.get_parent_member(index).pirads_weights) or pirads_path
            )
        pirads_weights = self.copy_weights(pirads_path, f"pirads-{index}")
        if self._get_stage2_skip_reason():
            return _TrainedMember(EnsembleMember(pirads_weights=pirads_weights), [], [])
        split = self.splits.members[index].select_labeled("cspca")
        logits = self._train_cspca_head(index, split, pirads_path)
        labels = [bool(labeled.record.cspca) for labeled in split.validation]
        clinical = None
        if self.settings.clinical:
            # On validation studies, since overfitted training logits would dominate PSA and age.
            clinical = calibration.fit_clinical_model(
                split.validation, [[logit] for logit in logits]
            )
        cspca_path = self.get_stage_directory(index, CSPCA_STAGE) / BEST_WEIGHTS_FILE
        member = EnsembleMember(
            pirads_weights=pirads_weights,
            cspca_weights=self.copy_weights(cspca_path, f"cspca-{index}"),
            calibration=calibration.fit_calibration(logits, labels),
            clinical=clinical,
        )
        gland_volumes = [labeled.study.metadata.volumes.gland_ml for labeled in split.validation]
        return _TrainedMember(member, list(map(member.compute_risk, logits, gland_volumes)), labels)

    def _get_stage2_skip_reason(self) -> str:
        if not self.settings.has_attention:
            return f"mil_mode {self.settings.mil_mode} has no attention module"
        if not self.has_both_classes:
            return "the training studies do not include both a positive and a negative"
        return ""

    def _select_threshold(self, all_trained: Sequence[_TrainedMember]) -> Threshold | None:
        risks = [risk for trained in all_trained for risk in trained.validation_risks]
        labels = [label for trained in all_trained for label in trained.validation_labels]
        return calibration.select_threshold(risks, labels, self.settings.sensitivity)

    def _train_cspca_head(self, index: int, split: MemberSplit, pirads_path: Path) -> list[float]:
        """Run stage 2 unless it has finished, and return the logit of each validation study."""
        settings, seed = self.settings, [self.settings.seed, index, CSPCA_STAGE]
        directory = self.get_stage_directory(index, CSPCA_STAGE)
        seed_torch(seed)
        backbone = load_pirads_network(settings.extract_settings(Architecture), pirads_path)
        network, features = csPCa_Model(backbone), FeatureStore(directory / "features")
        if not is_stage_finished(directory):
            log.info("Stage 2, csPCa%s", self.format_member_suffix(index))
            features.encode_studies(backbone, split, settings, seed)
            config = LoopConfig(
                epochs=settings.epochs,
                batch_size=settings.stage2_batch_size,
                patience=settings.patience,
                workers=0,
                tensorboard_directory=self.get_tensorboard_directory(directory),
            )
            fit_stage(CspcaStage(network, split, features, settings, seed), config, directory)
            features.remove_studies(split.train)
        load_best_weights(network.get_head(), directory)
        with torch.no_grad():
            return [
                network.score_tokens(features[labeled])[0].mean().item()
                for labeled in split.validation
            ]
