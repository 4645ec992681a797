"""Training, validation, test and cross-validation splits, by patient and stratified by label."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, Self

import numpy as np

from prostate_mil.cohort.store import StoredStudy
from prostate_mil.data.clinical import ClinicalRecord
from prostate_mil.errors import InputError
from prostate_mil.tables.patients import group_by_patient
from prostate_mil.training.settings import TrainSettings

_DETECTOR_FOLD_COUNT = 5


@dataclass(frozen=True, eq=False)
class LabeledStudy:
    """A stored study, its labels, and a key shared by all studies of the same patient."""

    study: StoredStudy
    record: ClinicalRecord
    patient: str


@dataclass(frozen=True)
class MemberSplit:
    """The studies of one ensemble member."""

    train: list[LabeledStudy]
    validation: list[LabeledStudy]
    held_out: list[LabeledStudy]
    """The studies of this member's fold, which only this member scores."""
    fold: int | None = None

    def select_labeled(self, label: Literal["pirads", "cspca"]) -> Self:
        """Return a copy with only the training and validation studies that have `label`."""
        train, validation = (
            [study for study in studies if getattr(study.record, label) is not None]
            for studies in (self.train, self.validation)
        )
        return replace(self, train=train, validation=validation)


@dataclass(frozen=True)
class Splits:
    """The split of each ensemble member, and the test set."""

    members: list[MemberSplit]
    test: list[LabeledStudy]
    """Excluded from every member's split, and scored by the whole ensemble."""


def select_labeled_studies(
    studies: Sequence[StoredStudy], records: Mapping[str, ClinicalRecord]
) -> list[LabeledStudy]:
    """Return the studies with a PI-RADS or csPCa label in `records`, which is keyed by study ID."""
    pairs = [
        (study, record)
        for study in studies
        if (record := records.get(study.info.study_id))
        and (record.pirads is not None or record.cspca is not None)
    ]
    patients = group_by_patient(
        [study.info for study, _ in pairs],
        [record for _, record in pairs],
        [study.metadata.t2_digest for study, _ in pairs],
    )
    return [LabeledStudy(*pair, patient) for pair, patient in zip(pairs, patients, strict=True)]


def make_splits(studies: Sequence[LabeledStudy], settings: TrainSettings) -> Splits:
    """Split `studies` by patient. The `split` and `fold` columns override random assignment.

    Raises:
        InputError: A patient has conflicting column values, or the folds cannot be formed.
    """
    rng = np.random.default_rng(settings.seed)
    patients = _sort_patients_by_label(studies, rng)
    explicit_splits = _get_patient_values(studies, "split")
    test, explicit_validation = (
        {patient for patient, split in explicit_splits.items() if split == name}
        for name in ("test", "validation")
    )

    validation_fraction = settings.validation_fraction
    if settings.method == "detector":  # It selects no checkpoint, so these studies can train.
        explicit_validation, validation_fraction = set(), 0

    def select_studies(selected_patients: set[str]) -> list[LabeledStudy]:
        return [study for study in studies if study.patient in selected_patients]

    reserved = test | explicit_validation
    unassigned = [patient for patient in patients if patient not in reserved]
    patient_folds = _assign_folds(select_studies(set(unassigned)), unassigned, settings)
    if not explicit_splits and not patient_folds:
        test = _sample_stratified(unassigned, settings.test_fraction, rng)

    members = []
    folds: Sequence[int | None] = sorted(set(patient_folds.values()))
    for fold in folds or [None]:
        held_out = {patient for patient in patient_folds if patient_folds[patient] == fold}
        excluded = test | held_out
        available = [patient for patient in unassigned if patient not in excluded]
        validation = explicit_validation or _sample_stratified(available, validation_fraction, rng)
        train = set(available) - validation
        members.append(
            MemberSplit(
                select_studies(train), select_studies(validation), select_studies(held_out), fold
            )
        )
    return Splits(members, select_studies(test))


def _sort_patients_by_label(studies: Sequence[LabeledStudy], rng: np.random.Generator) -> list[str]:
    """Return the patients sorted by their highest csPCa and PI-RADS labels, with ties shuffled.

    Evenly spaced elements of this list form a stratified sample, even for a rare label.
    """
    cspca: dict[str, int] = defaultdict(lambda: -1)
    pirads: dict[str, int] = defaultdict(int)
    for study in studies:
        label = study.record.cspca
        cspca[study.patient] = max(cspca[study.patient], -1 if label is None else label)
        pirads[study.patient] = max(pirads[study.patient], study.record.pirads or 0)
    shuffled: list[str] = rng.permutation(sorted(cspca)).tolist()
    return sorted(shuffled, key=lambda patient: (cspca[patient], pirads[patient]))


def _sample_stratified(
    sorted_patients: Sequence[str], fraction: float, rng: np.random.Generator
) -> set[str]:
    """Return `fraction` of `sorted_patients`, evenly spaced from a random offset."""
    count = round(fraction * len(sorted_patients))
    indices = (np.arange(count) + rng.random()) * len(sorted_patients) / max(count, 1)
    return {sorted_patients[int(index)] for index in indices}


def _get_patient_values(studies: Sequence[LabeledStudy], column: str) -> dict[str, Any]:
    """Return the value of `column` for each patient that has one, and reject conflicts."""
    first_studies: dict[str, LabeledStudy] = {}
    for study in studies:
        if (value := getattr(study.record, column)) is None:
            continue
        first_study = first_studies.setdefault(study.patient, study)
        if (first_value := getattr(first_study.record, column)) != value:
            raise InputError(
                f"Patient {study.patient} is on both sides of a split: {column} is {first_value} "
                f"for study {first_study.study.info.study_id}, but {value} for "
                f"{study.study.info.study_id}. Give all of a patient's studies the same value."
            )
    return {patient: getattr(study.record, column) for patient, study in first_studies.items()}


def _assign_folds(
    studies: Sequence[LabeledStudy], sorted_patients: Sequence[str], settings: TrainSettings
) -> dict[str, int]:
    """Return the fold of each patient, or an empty dict without cross-validation."""
    if settings.leave_one_site_out:
        return _assign_site_folds(studies, sorted_patients)
    explicit_folds = _get_patient_values(studies, "fold")
    # The detector method needs out-of-fold predictions to fit its risk.
    default_count = 0
    if settings.method == "detector":
        default_count = max(min(_DETECTOR_FOLD_COUNT, len(sorted_patients)), 2)
    folds = sorted(set(explicit_folds.values())) or list(range(settings.folds or default_count))
    if explicit_folds and (len(folds) < 2 or settings.folds not in (None, len(folds))):
        raise InputError(
            f"The fold column puts these studies in {len(folds)} folds, but "
            f"{settings.folds or 'at least 2'} are needed. Change --folds, or ignore the column "
            "with --column fold=."
        )
    if not folds:
        return {}
    if len(folds) > len(sorted_patients):
        raise InputError(
            f"{len(sorted_patients)} patients cannot fill {len(folds)} folds. Lower --folds."
        )
    unassigned = [patient for patient in sorted_patients if patient not in explicit_folds]
    return explicit_folds | {
        patient: folds[index % len(folds)] for index, patient in enumerate(unassigned)
    }


def _assign_site_folds(studies: Sequence[LabeledStudy], patients: Sequence[str]) -> dict[str, int]:
    patient_sites = _get_patient_values(studies, "site")
    if missing := [patient for patient in patients if patient not in patient_sites]:
        raise InputError(
            f"leave_one_site_out needs a site for every patient, but {len(missing)} have none, "
            f"such as {missing[0]}. Complete the site column."
        )
    sites = sorted(set(patient_sites.values()))
    if len(sites) < 2:
        raise InputError(f"leave_one_site_out needs at least two sites, got {len(sites)}.")
    return {patient: sites.index(site) for patient, site in patient_sites.items()}
