"""Predictions paired with their labels, and the selection of the studies to score."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from prostate_mil.data.clinical import ClinicalRecord, Split
from prostate_mil.errors import InputError
from prostate_mil.evaluation.lesions.outcome import LesionMatches, LesionOutcome
from prostate_mil.evaluation.predictions import PredictionRow, PredictionTable
from prostate_mil.evaluation.results import Counts
from prostate_mil.tables.join import JoinResult
from prostate_mil.tables.patients import group_by_patient

Exclusion = Literal["seen_in_training", "other_split", "failed", "unlabelled"]
"""The reason that a row is not scored. Each value is a field of `Counts`."""


@dataclass(frozen=True)
class EvaluationSample:
    """One row of a predictions table with its labels."""

    predicted: PredictionRow
    record: ClinicalRecord
    patient: str
    label_rows: tuple[tuple[int, int], ...] = ()
    """The table index and row number of each label row that matched the study."""
    exclusion: Exclusion | None = None
    lesions: LesionOutcome | None = None
    """None unless the study is scored and lesion masks were given."""
    groups: Mapping[str, str] = field(default_factory=dict)
    """The study's group for each `group_by` column."""

    @property
    def study_id(self) -> str:
        return self.predicted.study.study_id

    @property
    def has_cspca(self) -> bool:
        return self.predicted.score is not None and self.record.cspca is not None

    @property
    def has_pirads(self) -> bool:
        return self.predicted.pirads is not None and self.record.pirads is not None

    @property
    def lesion_matches(self) -> LesionMatches | None:
        return self.lesions.matches if self.lesions else None

    @property
    def has_lesion_matches(self) -> bool:
        return self.lesion_matches is not None

    @property
    def has_label_conflict(self) -> bool:
        """Whether the lesion mask contradicts the csPCa label."""
        matches, cspca = self.lesion_matches, self.record.cspca
        return matches is not None and cspca is not None and cspca != (matches.lesion_count > 0)

    @property
    def psa_density(self) -> float | None:
        for density in (self.predicted.psa_density, self.record.psa_density):
            if density is not None:
                return density
        psa, gland_ml = self.record.psa, self.predicted.gland_ml
        return psa / gland_ml if psa is not None and gland_ml else None


@dataclass(frozen=True)
class LabeledTable:
    """A predictions table whose rows are joined to their labels."""

    predictions: PredictionTable
    samples: tuple[EvaluationSample, ...]
    """One for each row, including the excluded rows."""

    @cached_property
    def scored_samples(self) -> list[EvaluationSample]:
        return [sample for sample in self.samples if sample.exclusion is None]

    @cached_property
    def counts(self) -> Counts:
        return Counts(
            rows=len(self.samples),
            scored=len(self.scored_samples),
            patients=len({sample.patient for sample in self.scored_samples}),
            **Counter(str(sample.exclusion) for sample in self.samples if sample.exclusion),
        )


def label_predictions(
    predictions: PredictionTable, labels: JoinResult, split: Split | None
) -> LabeledTable:
    """Pair each row with its labels, and mark it with the first exclusion that applies.

    Raises:
        InputError: No row can be scored.
    """
    rows = predictions.rows
    records = [labels.records.get(row.study.study_id, ClinicalRecord()) for row in rows]
    patients = group_by_patient([row.study for row in rows], records)
    samples = [
        EvaluationSample(
            row,
            record,
            patient,
            label_rows=labels.source_rows.get(row.study.study_id, ()),
            exclusion=_get_exclusion(EvaluationSample(row, record, patient), split),
        )
        for row, record, patient in zip(rows, records, patients, strict=True)
    ]
    samples += [
        EvaluationSample(row, ClinicalRecord(), row.study.patient_id, exclusion="failed")
        for row in predictions.colliding_rows
    ]
    table = LabeledTable(predictions, tuple(samples))
    if not table.scored_samples:
        raise InputError(
            f"None of the {table.counts.rows:,} studies in {predictions.path} can be scored: "
            f"{table.counts.format_exclusions()}. A study needs a prediction and a label of the "
            "same type, and must not be a training study."
        )
    return table


def get_patients(samples: Sequence[EvaluationSample]) -> NDArray[np.str_]:
    """Return the patient of each sample, as the bootstrap takes them."""
    return np.array([sample.patient for sample in samples], dtype=str)


def _get_exclusion(sample: EvaluationSample, split: Split | None) -> Exclusion | None:
    if sample.predicted.seen_in_training:
        return "seen_in_training"
    if split and sample.record.split != split:
        return "other_split"
    if sample.predicted.failed:
        return "failed"
    return None if sample.has_cspca or sample.has_pirads else "unlabelled"
