"""Paired comparison of several predictions tables on their common studies."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import combinations

from prostate_mil.data.study import StudyInfo
from prostate_mil.errors import InputError
from prostate_mil.evaluation import curves
from prostate_mil.evaluation.bootstrap import BootstrapConfig, Metric
from prostate_mil.evaluation.cspca import CspcaData
from prostate_mil.evaluation.estimate import Estimate
from prostate_mil.evaluation.lesions.scoring import LesionData, count_lesions
from prostate_mil.evaluation.metrics import define_difference
from prostate_mil.evaluation.pirads import PiradsData
from prostate_mil.evaluation.results import (
    METRIC_LABELS,
    ComparedTable,
    PairedDifference,
    TableComparison,
)
from prostate_mil.evaluation.samples import EvaluationSample, LabeledTable
from prostate_mil.tables.matching import normalize_id

AlignedSamples = dict[str, list[EvaluationSample]]
"""For each table name, the samples of the same studies in the same order."""


def compare_tables(tables: Sequence[LabeledTable], bootstrap: BootstrapConfig) -> TableComparison:
    """Return each table's metrics, and the differences of all pairs, on the common studies.

    Raises:
        InputError: No study is scored in all tables.
    """
    aligned = _align_samples(tables)
    predictions = {table.predictions.name: table.predictions for table in tables}
    cspca = {
        name: CspcaData.from_samples(predictions[name], samples)
        for name, samples in _select_complete(aligned, lambda sample: sample.has_cspca).items()
    }
    pirads = {
        name: PiradsData.from_samples(samples)
        for name, samples in _select_complete(aligned, lambda sample: sample.has_pirads).items()
    }
    lesions = {
        name: LesionData.from_samples(samples)
        for name, samples in _select_complete(
            aligned, lambda sample: sample.has_lesion_matches
        ).items()
    }

    estimates: dict[str, dict[str, Estimate]] = {name: {} for name in aligned}
    differences: list[PairedDifference] = []
    sections: dict[str, Mapping[str, CspcaData | PiradsData | LesionData]]
    sections = {"cspca": cspca, "pirads": pirads, "lesions": lesions}
    for section, data_by_table in sections.items():
        for key, metrics in _group_metrics(section, data_by_table).items():
            patients = next(iter(data_by_table.values())).patients
            for name, estimate in bootstrap.estimate_metrics(metrics, patients).items():
                estimates[name][key] = estimate
            differences += _compute_differences(key, metrics, patients.tolist(), bootstrap)

    def describe_table(table: LabeledTable) -> ComparedTable:
        name = table.predictions.name
        data = cspca.get(name)
        return ComparedTable(
            name=name,
            counts=table.counts,
            lesion_counts=count_lesions(table.scored_samples),
            threshold=data.describe_threshold() if data else None,
            metrics=estimates[name],
            roc=curves.compute_roc(name, data.labels, data.scores)
            if data and data.has_both_classes
            else None,
            froc=lesions[name].compute_froc() if name in lesions else None,
        )

    common_samples = aligned[tables[0].predictions.name]
    return TableComparison(
        studies=len(common_samples),
        patients=len({sample.patient for sample in common_samples}),
        tables=tuple(map(describe_table, tables)),
        differences=tuple(differences),
    )


def adjust_holm(p_values: Sequence[float | None]) -> list[float | None]:
    """Return Holm's step-down adjustment of `p_values`. None is not counted as a test."""
    ranked = sorted((p, index) for index, p in enumerate(p_values) if p is not None)
    adjusted = list(p_values)
    running_max = 0.0
    for rank, (p_value, index) in enumerate(ranked):
        running_max = max(running_max, min(1.0, p_value * (len(ranked) - rank)))
        adjusted[index] = running_max
    return adjusted


def _align_samples(tables: Sequence[LabeledTable]) -> AlignedSamples:
    """Return the samples of the studies that every table scores, with the first table's labels."""
    first_samples = tables[0].scored_samples
    matches = [dict(_match_samples(first_samples, table.scored_samples)) for table in tables]
    indices = [
        index for index in range(len(first_samples)) if all(index in match for match in matches)
    ]
    if not indices:
        names = " and ".join(str(table.predictions.path) for table in tables)
        raise InputError(
            f"No study is scored in all of {names}, so they cannot be compared. Predict the same "
            "studies with each model, or evaluate the tables separately."
        )
    return {
        table.predictions.name: [
            replace(
                match[index],
                record=first_samples[index].record,
                patient=first_samples[index].patient,
            )
            for index in indices
        ]
        for table, match in zip(tables, matches, strict=True)
    }


def _match_samples(
    samples: Sequence[EvaluationSample], others: Sequence[EvaluationSample]
) -> Iterator[tuple[int, EvaluationSample]]:
    """Yield each index of `samples` with the sample of the same study in `others`.

    Tools name studies differently. Rows whose IDs differ are the same study if they matched the
    same label rows.
    """
    by_label_rows = {other.label_rows: other for other in others}
    id_counts = Counter(normalize_id(sample.study_id) for sample in (*samples, *others))
    by_id = {normalize_id(other.study_id): other for other in others}
    for index, sample in enumerate(samples):
        other = by_label_rows.get(sample.label_rows)
        study_id = normalize_id(sample.study_id)
        if other is None and id_counts[study_id] == 2:
            # One table may match an additional label table, through a column that the other lacks.
            other = by_id.get(study_id)
            if other and set(other.label_rows).isdisjoint(sample.label_rows):
                continue
        if other and not _is_other_visit(sample.predicted.study, other.predicted.study):
            yield index, other


def _is_other_visit(first: StudyInfo, second: StudyInfo) -> bool:
    return bool(first.study_date and second.study_date and first.study_date != second.study_date)


def _select_complete(
    aligned: AlignedSamples, is_usable: Callable[[EvaluationSample], bool]
) -> AlignedSamples:
    """Keep the tables that have a usable sample, and the studies that are usable in all of them."""
    tables = {name: samples for name, samples in aligned.items() if any(map(is_usable, samples))}
    studies = [study for study in zip(*tables.values(), strict=True) if all(map(is_usable, study))]
    if not studies:
        return {}
    return {name: [study[index] for study in studies] for index, name in enumerate(tables)}


def _group_metrics(
    section: str, data_by_table: Mapping[str, CspcaData | PiradsData | LesionData]
) -> dict[str, dict[str, Metric]]:
    """Return the compared metrics of `section`, by metric key and then by table name."""
    metrics = {
        (f"{section}.{metric_name}", table_name): metric
        for table_name, data in data_by_table.items()
        for metric_name, metric in data.define_metrics().items()
    }
    grouped = {
        key: {name: metrics[key, name] for name in data_by_table if (key, name) in metrics}
        for key in METRIC_LABELS
    }
    return {key: by_table for key, by_table in grouped.items() if by_table}


def _compute_differences(
    key: str, metrics: Mapping[str, Metric], patients: Sequence[str], bootstrap: BootstrapConfig
) -> Iterator[PairedDifference]:
    pairs = {
        (first, second): define_difference(metrics[first], metrics[second])
        for first, second in combinations(metrics, 2)
    }
    distributions = bootstrap.resample_metrics(pairs, patients)
    p_values = [distribution.compute_p_value() for distribution in distributions.values()]
    for ((first, second), distribution), p_value, adjusted in zip(
        distributions.items(), p_values, adjust_holm(p_values), strict=True
    ):
        yield PairedDifference(
            metric=key,
            first=first,
            second=second,
            difference=distribution.compute_estimate(),
            p_value=p_value,
            p_value_holm=adjusted,
        )
