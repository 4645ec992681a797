"""The manifest and the training registry rows of a finished run."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

from prostate_mil.inference.domain import get_measurements
from prostate_mil.model_store.architecture import GRADES, Architecture
from prostate_mil.model_store.manifest import Manifest, TrainingDataSummary
from prostate_mil.model_store.training_registry import INHERITED_SPLIT
from prostate_mil.patches.bag import BagSettings
from prostate_mil.training import holdout
from prostate_mil.training.run import TrainedModel, TrainingRun
from prostate_mil.training.splits import LabeledStudy, Splits
from prostate_mil.version import __version__


def build_manifest(
    run: TrainingRun, model: TrainedModel, fingerprint: str
) -> tuple[Manifest, list[dict[str, Any]]]:
    """Return the manifest of `model`, and the rows of its splits.csv."""
    settings, parent_registry = run.settings, run.parent_registry
    # A study that the parent model was trained on is not held out, whatever its split.
    predictions = {s: row for s, row in model.predictions.items() if not run.is_seen_by_parent(s)}
    test_predictions = {
        study: predictions[study] for study in run.splits.test if study in predictions
    }
    evaluated = test_predictions or predictions
    manifest = Manifest(
        software_version=__version__,
        recipe=run.recipe,
        architecture=settings.extract_settings(Architecture),
        bags=settings.extract_settings(BagSettings),
        members=tuple(model.members),
        threshold=model.threshold,
        prevalence=model.prevalence,
        trained_on=_summarize_training_data(
            run,
            list(evaluated),
            is_test_set=bool(test_predictions),
            may_include_held_out=parent_registry is not None and not parent_registry.is_complete,
        ),
        validation=holdout.compute_holdout_metrics(evaluated),
        training=settings.model_dump(mode="json", exclude={"start_from"})
        | {"fingerprint": fingerprint},
    )
    rows = list(_iter_registry_rows(run.splits, predictions, manifest))
    if parent_registry:
        rows += parent_registry.get_inherited_rows({row["study_id"] for row in rows})
    return manifest, rows


def _iter_registry_rows(
    splits: Splits, predictions: holdout.HoldoutPredictions, manifest: Manifest
) -> Iterator[dict[str, Any]]:
    for labeled, split_columns in _iter_split_columns(splits):
        metadata, is_held_out = labeled.study.metadata, labeled in predictions
        if split_columns["split"] == "test" and not is_held_out:
            split_columns["split"] = INHERITED_SPLIT
        is_unknown = is_held_out and manifest.trained_on.may_include_held_out
        yield {
            **labeled.study.info.model_dump(),
            **split_columns,
            "table_patient_id": labeled.record.patient_id,
            "t2_digest": metadata.t2_digest,
            "status": "ok",
            "gland_ml": metadata.volumes.gland_ml,
            "model_caveat": manifest.caveat,
            "seen_in_training": None if is_unknown else not is_held_out,
            **predictions.get(labeled, {}),
        }


def _iter_split_columns(splits: Splits) -> Iterator[tuple[LabeledStudy, dict[str, Any]]]:
    """Yield each study with its `split`, `fold` and `validation_for_folds` values."""
    members = splits.members
    validation_sets = [(member.fold, set(member.validation)) for member in members]
    study_folds = {study: member.fold for member in members for study in member.held_out}
    for study in [*members[0].train, *members[0].validation, *members[0].held_out]:
        folds = [fold for fold, validation in validation_sets if study in validation]
        columns = {
            "split": "validation" if len(folds) == len(members) else "train",
            "fold": study_folds.get(study),
            "validation_for_folds": " ".join(str(fold) for fold in folds if fold is not None),
        }
        yield study, columns
    for study in splits.test:
        yield study, {"split": "test"}


def _summarize_training_data(
    run: TrainingRun,
    evaluated_studies: list[LabeledStudy],
    *,
    is_test_set: bool,
    may_include_held_out: bool,
) -> TrainingDataSummary:
    split = run.splits.members[0]
    subsets = {"Training": split.train, "Validation": split.validation}
    if split.fold is not None:
        subsets = {"Cross-validation": [*split.train, *split.validation, *split.held_out]}
    studies = [labeled for subset in subsets.values() for labeled in subset]
    infos = [labeled.study.info for labeled in studies]
    phantom_count = sum(info.simulated for info in infos)
    description = f"{len(studies):,} simulated phantoms"
    if phantom_count < len(studies):
        patient_count = len({labeled.patient for labeled in studies})
        description = f"{len(studies):,} studies of {patient_count:,} patients"
        description += f", {phantom_count:,} of them phantoms" if phantom_count else ""
    is_simulated = phantom_count > 0
    if run.parent:
        description += f", starting from a model of {run.parent.trained_on.description}"
        # stage2_only keeps the parent's PI-RADS network, whereas stage 1 retrains it.
        is_simulated |= run.parent.trained_on.simulated and run.settings.stage2_only
    limits = run.settings.limits
    if run.parent and run.parent.trained_on.limits:
        limits = f"{limits} Starting model: {run.parent.trained_on.limits}".lstrip()
    subsets["Scored: test" if is_test_set else "Scored: out of fold"] = evaluated_studies
    return TrainingDataSummary(
        description=description,
        simulated=is_simulated,
        may_include_held_out=may_include_held_out,
        b_values=tuple(sorted({info.b_value for info in infos if info.b_value})),
        limits=limits,
        ranges=_compute_ranges(run, studies),
        counts={name: _count_labels(subset) for name, subset in subsets.items() if subset},
    )


def _compute_ranges(
    run: TrainingRun, studies: Sequence[LabeledStudy]
) -> dict[str, tuple[float, float]]:
    """Return the range of each measurement over `studies` and the parent's training data."""
    values: dict[str, list[float]] = defaultdict(list)
    for labeled in studies:
        for name, value in get_measurements(labeled.study.metadata).items():
            values[name].append(value)
    for name, bounds in run.parent.trained_on.ranges.items() if run.parent else ():
        values[name] += bounds
    return {name: (min(measured), max(measured)) for name, measured in values.items()}


def _count_labels(studies: Sequence[LabeledStudy]) -> dict[str, int]:
    grade_counts = Counter(study.record.pirads for study in studies)
    cspca_counts = Counter(study.record.cspca for study in studies)
    return {
        "studies": len(studies),
        "patients": len({study.patient for study in studies}),
        **{f"PI-RADS {grade}": grade_counts[grade] for grade in GRADES},
        "csPCa": cspca_counts[True],
        "no csPCa": cspca_counts[False],
    }
