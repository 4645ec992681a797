"""The per-study table of an evaluation, sorted with the errors first."""

from collections.abc import Sequence
from pathlib import Path

from prostate_mil.evaluation.samples import EvaluationSample, LabeledTable
from prostate_mil.tables.sheets import write_csv

_LEADING_COLUMNS = ("study_id", "patient_id", "status", "errors", "outcome")
_ERROR_PRIORITY = (
    *("false_negative", "missed_lesion", "false_positive", "pirads_mismatch"),
    *("mask_contradicts_label", "false_positive_lesion"),
)
_OUTCOMES = {
    (True, True): "true_positive",
    (True, False): "false_negative",
    (False, True): "false_positive",
    (False, False): "true_negative",
}
_MIN_PIRADS_MISMATCH = 2


def write_study_table(tables: Sequence[LabeledTable], path: Path) -> None:
    """Write one row for each row of each predictions table, with the excluded rows last."""
    entries = [(table.predictions.name, sample) for table in tables for sample in table.samples]
    entries.sort(key=lambda entry: _get_sort_key(entry[1]))
    rows = [_build_row(sample, name if len(tables) > 1 else None) for name, sample in entries]
    columns = dict.fromkeys([*_LEADING_COLUMNS, *(column for row in rows for column in row)])
    write_csv(rows, list(columns), path)


def is_study_table(path: Path) -> bool:
    """Return whether the file at `path` starts with the header of a per-study table."""
    with path.open("rb") as file:
        return ",".join(_LEADING_COLUMNS).encode() in file.readline(1000)


def _build_row(sample: EvaluationSample, table_name: str | None) -> dict[str, object]:
    row: dict[str, object] = {"table": table_name} if table_name else {}
    row |= {
        "study_id": sample.study_id,
        "patient_id": sample.patient,
        "status": sample.exclusion or "scored",
        "errors": " ".join(_list_errors(sample)),
        "outcome": _classify_prediction(sample),
        "cspca": sample.record.cspca,
        "score": sample.predicted.score,
        "threshold": None if sample.predicted.score is None else sample.predicted.threshold,
        "pirads_reported": sample.record.pirads,
        "pirads_predicted": sample.predicted.pirads,
        "site": sample.record.site,
    }
    if sample.lesions:
        matches = sample.lesion_matches
        row |= {
            "lesion_status": sample.lesions.status,
            "lesions": matches and matches.lesion_count,
            "lesions_detected": matches and len(matches.true_positives),
            "lesions_missed": matches and matches.missed_count,
            "lesion_false_positives": matches and len(matches.false_positives),
            "max_lesion_confidence": matches and f"{matches.max_confidence:.7g}",
            "lesion_reason": sample.lesions.reason,
        }
    return row | {f"group_{column}": name for column, name in sample.groups.items()}


def _classify_prediction(sample: EvaluationSample) -> str | None:
    label, score, threshold = (
        sample.record.cspca,
        sample.predicted.score,
        sample.predicted.threshold,
    )
    if sample.exclusion or label is None or score is None or threshold is None:
        return None
    return _OUTCOMES[label, score >= threshold]


def _list_errors(sample: EvaluationSample) -> list[str]:
    """Return the errors of `sample`, in the order of `_ERROR_PRIORITY`."""
    if sample.exclusion:
        return []
    reported, predicted = sample.record.pirads, sample.predicted.pirads
    errors = {_classify_prediction(sample)}
    if reported and predicted and abs(reported - predicted) >= _MIN_PIRADS_MISMATCH:
        errors.add("pirads_mismatch")
    if matches := sample.lesion_matches:
        if matches.missed_count:
            errors.add("missed_lesion")
        if matches.false_positives:
            errors.add("false_positive_lesion")
    if sample.has_label_conflict:
        errors.add("mask_contradicts_label")
    return [error for error in _ERROR_PRIORITY if error in errors]


def _get_sort_key(sample: EvaluationSample) -> tuple[bool, int, bool, float, str]:
    """Return a key that orders by error priority, then by label, then from the worst score."""
    errors = _list_errors(sample)
    priority = _ERROR_PRIORITY.index(errors[0]) if errors else len(_ERROR_PRIORITY)
    score, is_positive = sample.predicted.score or 0, bool(sample.record.cspca)
    return (
        sample.exclusion is not None,
        priority,
        not is_positive,
        score if is_positive else -score,
        sample.study_id,
    )
