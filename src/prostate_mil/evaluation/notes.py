"""Notes on the limitations of an evaluation. They contain no study or patient ID."""

from collections.abc import Iterator, Sequence

from pydantic import BaseModel

from prostate_mil.evaluation.estimate import Estimate
from prostate_mil.evaluation.lesions.scoring import count_lesions
from prostate_mil.evaluation.predictions import PredictionTable
from prostate_mil.evaluation.results import CalibrationBin, CspcaResults, Evaluation
from prostate_mil.evaluation.sample_size import MIN_GRADED_PATIENTS, MIN_PATIENTS_PER_CLASS
from prostate_mil.evaluation.samples import LabeledTable

_MIN_CLASS_SIZE_FOR_NOMINAL_COVERAGE = 30


def generate_notes(tables: Sequence[LabeledTable], result: Evaluation) -> Iterator[str]:
    """Yield what a reader needs to know before quoting a metric of `result`."""
    for table in tables:
        prefix = f"{table.predictions.name}: " if len(tables) > 1 else ""
        for note in (*_generate_row_notes(table), *_generate_lesion_notes(table)):
            yield prefix + note
    yield from _generate_comparison_notes(tables, result)
    yield from _generate_interval_notes(result)
    if result.cspca.auroc.n:
        yield from _generate_score_notes(tables[0].predictions, result.cspca)


def _generate_row_notes(table: LabeledTable) -> Iterator[str]:
    if collision_count := len(table.predictions.colliding_rows):
        yield (
            f"Failed rows that repeat the study_id of another row: {collision_count:,}. They are "
            "counted as failed, and the other row is used."
        )
    training_count = sum(
        sample.predicted.seen_in_training is None and sample.record.split in ("train", "validation")
        for sample in table.scored_samples
    )
    if training_count:
        yield (
            f"The labels put {training_count:,} of the scored studies in the train or validation "
            "split. If the model was trained on them, the metrics are too high: use --split test."
        )


def _generate_lesion_notes(table: LabeledTable) -> Iterator[str]:
    counts = count_lesions(table.scored_samples)
    if counts is None:
        return
    if exclusions := counts.format_exclusions():
        yield (
            f"The lesion metrics use {counts.studies:,} of the {table.counts.scored:,} scored "
            f"studies. Left out: {exclusions}. The per-study table names them."
        )
    if counts.label_conflicts:
        yield (
            f"Studies whose lesion mask contradicts their csPCa label: {counts.label_conflicts:,}. "
            "The lesion metrics use the mask, and the study-level metrics use the label."
        )


def _generate_comparison_notes(tables: Sequence[LabeledTable], result: Evaluation) -> Iterator[str]:
    if result.comparison is None:
        return
    if any(table.counts.scored > result.comparison.studies for table in tables):
        scored = ", ".join(
            f"{table.counts.scored:,} in {table.predictions.name}" for table in tables
        )
        yield (
            f"The comparison uses the {result.comparison.studies:,} studies that are scored in "
            f"every table, of {scored}."
        )
    directories = {table.predictions.path.absolute().parent for table in tables}
    if result.lesions and len(directories) < len(tables):
        yield (
            "Tables in the same directory share their detection maps. To compare lesion metrics, "
            "put each table in a directory with its own maps."
        )


def _generate_interval_notes(result: Evaluation) -> Iterator[str]:
    reasons = {estimate.withheld_reason for estimate in _iter_estimates(result)}
    if "too few patients" in reasons:
        yield (
            "Some metrics have too few patients for an interval or a p-value, and their values are "
            f"unreliable. The minimum is {MIN_PATIENTS_PER_CLASS} patients in each class that a "
            f"metric uses, and {MIN_GRADED_PATIENTS} graded patients for QWK."
        )
    if "all resamples agree" in reasons:
        yield (
            "Some metrics have the same value in nearly every resample. They have no interval, "
            "because one of zero width would understate the uncertainty."
        )
    class_size = min(result.cspca.positives, result.cspca.negatives)
    if result.cspca.auroc.low is not None and class_size < _MIN_CLASS_SIZE_FOR_NOMINAL_COVERAGE:
        yield f"With only {class_size} in the smaller csPCa class, intervals are likely too narrow."


def _generate_score_notes(predictions: PredictionTable, cspca: CspcaResults) -> Iterator[str]:
    if predictions.score_is_pirads:
        yield "PI-RADS serves as the cancer score, so there is no calibration or decision curve."
    elif not predictions.score_is_probability:
        yield (
            f"{cspca.score_column} has values outside 0 to 1, so it only ranks studies: there is "
            "no Brier score, calibration or decision curve."
        )
    if cspca.threshold is None:
        yield "Give --threshold for sensitivity, specificity, PPV and NPV."
        return
    target, upper_bound = cspca.threshold.target_sensitivity, cspca.sensitivity.high
    if target is not None and upper_bound is not None and upper_bound < target:
        yield (
            f"The threshold does not transfer to these studies: its target sensitivity, "
            f"{target:.2f}, is above the 95% interval of the sensitivity that it reached."
        )


def _iter_estimates(value: object) -> Iterator[Estimate]:
    """Yield the estimates in `value`, except those of calibration bins, which are only plotted."""
    if isinstance(value, Estimate):
        yield value
    elif isinstance(value, BaseModel) and not isinstance(value, CalibrationBin):
        yield from _iter_estimates(vars(value))
    elif isinstance(value, dict | tuple):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _iter_estimates(item)
