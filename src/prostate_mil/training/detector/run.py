"""The detector method: a lesion detector, a MIL network that it guides, and a fused risk."""

import logging
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np

from prostate_mil.cohort.arrays import save_arrays
from prostate_mil.cohort.store import ARRAYS_FILE, StoredStudy
from prostate_mil.errors import InputError
from prostate_mil.image.geometry import Volume
from prostate_mil.inference.candidates import extract_candidates
from prostate_mil.inference.detection import DetectorInput
from prostate_mil.model_store.manifest import EnsembleMember, Threshold
from prostate_mil.networks.detector import STEM_KEY, LesionDetector
from prostate_mil.networks.device import DeviceConfig
from prostate_mil.training.calibration import MIN_CALIBRATION_CLASS_COUNT, has_min_class_count
from prostate_mil.training.detector.fusion import fit_member_risk
from prostate_mil.training.detector.stage import DetectorStage
from prostate_mil.training.loop import BEST_WEIGHTS_FILE, LoopConfig, fit_stage, is_stage_finished
from prostate_mil.training.run import (
    DETECTOR_STAGE,
    PIRADS_STAGE,
    RawScores,
    TrainedModel,
    TrainingRun,
)
from prostate_mil.training.splits import LabeledStudy, MemberSplit
from prostate_mil.training.stage import seed_torch
from prostate_mil.utils.progress import track_progress

log = logging.getLogger(__name__)

_MIN_SUSPICIOUS_GRADE = 4
_BATCH_SIZE = 8
_MAX_GRADIENT_NORM = 2.0
_LEARNING_RATE, _FINE_TUNING_LEARNING_RATE = 4e-3, 1e-3
_BACKGROUND_WEIGHT = 0.01
"""Added to the sampling weight, since prediction's bags also hold patches without a lesion."""


class DetectorRun(TrainingRun):
    """Trains one member per fold. Nothing is selected by validation, so all studies train.

    Without both csPCa classes, the detector learns PI-RADS 4 and 5, and the model has no risk.
    """

    def check_labels(self) -> None:
        """Raise `InputError` unless the labels support a detector."""
        self._warn_of_unused_labels()
        if self.has_both_classes:
            self._check_calibration_studies()
            return
        reason = "the training studies of a fold lack a csPCa positive or a negative"
        if self.settings.stage2_only:
            raise InputError(f"The risk cannot be recalibrated: {reason}.")
        if not self.has_grades:
            raise InputError(f"Nothing can be trained: {reason}, and a PI-RADS grade.")
        log.warning("The model will have no csPCa risk: %s.", reason)

    def train_distributed_stages(self) -> None:
        """Train each member's detector."""
        for index in range(0 if self.settings.stage2_only else len(self.splits.members)):
            if not is_stage_finished(self.get_stage_directory(index, DETECTOR_STAGE)):
                self.train_detector(index)

    def finish_model(self) -> TrainedModel:
        """Train the MIL networks, and fit the risk to the out-of-fold predictions."""
        members = [self._finish_member(index) for index in range(len(self.splits.members))]
        model = TrainedModel()
        out_of_fold: dict[LabeledStudy, RawScores] = {}
        for member, split in zip(members, self.splits.members, strict=True):
            out_of_fold |= self._score_studies([member], split.held_out, model)
        fits: list[tuple[EnsembleMember, Threshold | None]] = [(member, None) for member in members]
        if self.has_both_classes:
            fitted = [
                fit_member_risk(
                    member,
                    {
                        s: out_of_fold[s].peak_logits[0]
                        for s in self._get_calibration_studies(split)
                    },
                    self.settings.sensitivity,
                )
                for member, split in zip(members, self.splits.members, strict=True)
            ]
            # Calibrated and uncalibrated risks cannot be averaged.
            if all(member.calibration for member, _ in fitted):
                fits = fitted
        for (member, threshold), split in zip(fits, self.splits.members, strict=True):
            model.members.append(member)
            for labeled in split.held_out:
                model.add_prediction(labeled, [member], out_of_fold[labeled], threshold)
        if risks := [threshold.risk for _, threshold in fits if threshold]:
            risk = round(float(np.mean(risks)), 5)
            model.threshold = Threshold(risk=risk, sensitivity=self.settings.sensitivity)
            studies = {
                s for split in self.splits.members for s in self._get_calibration_studies(split)
            }
            model.prevalence = round(sum(bool(s.record.cspca) for s in studies) / len(studies), 3)
        for labeled, scores in self._score_studies(members, self.splits.test, model).items():
            model.add_prediction(labeled, model.members, scores, model.threshold)
        return model

    def train_detector(self, index: int) -> None:
        """Train the detector of the member at `index`."""
        log.info("Lesion detector%s", self.format_member_suffix(index))
        settings, seed = self.settings, [self.settings.seed, index, DETECTOR_STAGE]
        directory = self.get_stage_directory(index, DETECTOR_STAGE)
        seed_torch(seed)
        network, learning_rate = LesionDetector(len(self.recipe.modalities)), _LEARNING_RATE
        if self.parent:
            self.load_parent_weights(
                network, self.get_parent_member(index).detector_weights, STEM_KEY
            )
            learning_rate = _FINE_TUNING_LEARNING_RATE
        labels = {
            labeled: label
            for labeled in self.splits.members[index].train
            if (label := self._get_target(labeled)) is not None
        }
        config = LoopConfig(
            epochs=settings.epochs,
            batch_size=_BATCH_SIZE,
            max_gradient_norm=_MAX_GRADIENT_NORM,
            workers=settings.workers,
            devices=settings.devices,
            nodes=settings.nodes,
            tensorboard_directory=self.get_tensorboard_directory(directory),
        )
        device_config = DeviceConfig.select(settings.device, settings.precision)
        stage = DetectorStage(network, labels, learning_rate, device_config, seed)
        fit_stage(stage, config, directory)

    def _get_calibration_studies(self, split: MemberSplit) -> list[LabeledStudy]:
        """Return the studies of the other folds that have a csPCa label and are new to a parent."""
        return [s for s in split.select_labeled("cspca").train if not self.is_seen_by_parent(s)]

    def _check_calibration_studies(self) -> None:
        for split in self.splits.members:
            labels = [labeled.record.cspca for labeled in self._get_calibration_studies(split)]
            if not has_min_class_count(labels, MIN_CALIBRATION_CLASS_COUNT):
                reason = (
                    f"it needs {MIN_CALIBRATION_CLASS_COUNT} studies with csPCa and as many "
                    "without outside each fold"
                ) + (", that the starting model was not trained on" if self.parent else "")
                if self.settings.stage2_only:
                    raise InputError(f"The risk cannot be recalibrated: {reason}.")
                log.warning("The risk will be uncalibrated: %s.", reason)
                return

    def _warn_of_unused_labels(self) -> None:
        studies = [labeled for split in self.splits.members for labeled in split.held_out]
        is_grade_expected = any(s.record.pirads for s in studies) or (
            self.parent and self.parent.has_grade
        )
        if is_grade_expected and not (self.has_grades or self.settings.stage2_only):
            log.warning("The model will have no grade: a fold has no training study with PI-RADS.")
        if conflict_ids := [
            labeled.study.info.study_id
            for labeled in studies
            if (lesion_ml := labeled.study.metadata.lesion_ml) is not None
            and labeled.record.cspca not in (None, lesion_ml > 0)
        ]:
            log.warning(
                "The lesion mask contradicts the csPCa label in %d studies, such as %s. The "
                "detector is trained on them as positive, and the risk is fitted to the label.",
                len(conflict_ids),
                conflict_ids[0],
            )

    def _get_target(self, labeled: LabeledStudy) -> bool | None:
        record, lesion_ml = labeled.record, labeled.study.metadata.lesion_ml
        if lesion_ml:
            return True
        if self.has_both_classes:
            return False if record.cspca is None and lesion_ml == 0 else record.cspca
        return None if record.pirads is None else record.pirads >= _MIN_SUSPICIOUS_GRADE

    def _finish_member(self, index: int) -> EnsembleMember:
        detector_path: Path | None = (
            self.get_stage_directory(index, DETECTOR_STAGE) / BEST_WEIGHTS_FILE
        )
        pirads_path = None
        if self.settings.stage2_only:
            parent = self.get_parent_member(index)
            detector_path = self.get_parent_path(parent.detector_weights)
            pirads_path = self.get_parent_path(parent.pirads_weights)
        elif self.has_grades:
            directory = self.get_stage_directory(index, PIRADS_STAGE)
            if not is_stage_finished(directory):
                split = self._write_guided_studies(index, directory / "studies")
                self.train_pirads_network(index, split, has_lesion_channel=True)
            shutil.rmtree(directory / "studies", ignore_errors=True)
            pirads_path = directory / BEST_WEIGHTS_FILE
        return EnsembleMember(
            pirads_weights=self.copy_weights(pirads_path, f"pirads-{index}"),
            detector_weights=self.copy_weights(detector_path, f"detector-{index}"),
            detects_cspca=self.has_both_classes,
        )

    def _write_guided_studies(self, index: int, directory: Path) -> MemberSplit:
        """Store the graded studies with the member's lesion maps, and return their split."""
        device_config = DeviceConfig.select(self.settings.device, self.settings.precision)
        weights_path = self.get_stage_directory(index, DETECTOR_STAGE) / BEST_WEIGHTS_FILE
        detector = LesionDetector.from_file(weights_path).to(device_config.device)
        split = self.splits.members[index].select_labeled("pirads")
        guided_studies: list[LabeledStudy] = []
        for labeled in track_progress(split.train, "Computing lesion maps"):
            detector_input = DetectorInput.from_study(labeled.study.load())
            study = detector_input.create_guided_study(
                detector_input.detect(detector, device_config)
            )
            weights = study.heatmap.array + np.float32(_BACKGROUND_WEIGHT) * (
                study.region.array > 0
            )
            study_directory = directory / str(len(guided_studies))
            study_directory.mkdir(parents=True, exist_ok=True)
            save_arrays(
                replace(study, heatmap=Volume(weights, study.grid)), study_directory / ARRAYS_FILE
            )
            guided_studies.append(
                replace(labeled, study=StoredStudy(study_directory, labeled.study.entry))
            )
        return replace(split, train=guided_studies, validation=[])

    def _score_studies(
        self, members: list[EnsembleMember], studies: list[LabeledStudy], model: TrainedModel
    ) -> dict[LabeledStudy, RawScores]:
        """Return the raw scores of `studies`, and add their detection maps to `model`."""
        ensemble, all_scores = self.load_ensemble(members), {}
        for labeled in track_progress(studies, "Scoring held-out studies"):
            scores = ensemble.score_study(labeled.study.load())
            model.add_detection(labeled, extract_candidates(scores.study.heatmap))
            all_scores[labeled] = RawScores(scores.bag_scores, scores.peak_logits)
        return all_scores
