"""The `evaluate` command."""

import logging
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import get_args

from prostate_mil.data.clinical import Split
from prostate_mil.errors import InputError
from prostate_mil.evaluation.bootstrap import BootstrapConfig
from prostate_mil.evaluation.groups import assign_groups
from prostate_mil.evaluation.predictions import PredictionTable, read_predictions
from prostate_mil.evaluation.results import Evaluation
from prostate_mil.evaluation.samples import LabeledTable, label_predictions
from prostate_mil.evaluation.scoring import score_tables
from prostate_mil.reports.evaluation import write_evaluation
from prostate_mil.tables.join import join_tables
from prostate_mil.utils.paths import Paths, to_path_list

logger = logging.getLogger(__name__)

MAX_RESAMPLES = 100_000


def evaluate(
    predictions: Paths,
    labels: Paths,
    output: Path | str,
    *,
    lesion_masks: Paths | None = None,
    group_by: str | Sequence[str] | None = None,
    columns: Mapping[str, str] | None = None,
    prediction_columns: Mapping[str, str] | None = None,
    risk_column: str | None = None,
    threshold: float | None = None,
    split: Split | None = None,
    resamples: int = 2000,
    seed: int = 0,
    workers: int | None = None,
) -> Evaluation:
    """Score predictions against labels, and write the metrics, report, study table and plots.

    Args:
        predictions: A CSV or xlsx table with IDs, and `cspca_risk` or `pirads`. Of several tables,
            the first is scored in full, and all are compared on their common studies.
        labels: One label table, or several to combine.
        output: The output directory.
        lesion_masks: Directories of csPCa masks, against which the detection maps beside each
            predictions table are scored.
        group_by: Columns of the label tables by which to report subgroups.
        columns: Canonical column names mapped to those of the label tables.
        prediction_columns: The same for the predictions, as in `{"study_id": "case"}`.
        risk_column: The column of the predictions to score instead of `cspca_risk`.
        threshold: The lowest score that is called positive. The default is the model's stored
            threshold, else 0.5 for a probability and 3 for PI-RADS.
        split: Score only the studies that the labels assign to this split.
        resamples: The number of bootstrap resamples of patients.
        seed: The random seed of the bootstrap.
        workers: The number of threads that read maps and masks. The default is one per core, up
            to 8.

    Raises:
        InputError: A table is unreadable or ambiguous, no study can be scored, or an output would
            replace a file that `evaluate` did not write.
    """
    _validate_options(threshold, split, resamples, seed, workers)
    prediction_paths, label_paths = to_path_list(predictions), to_path_list(labels)
    if not prediction_paths:
        raise InputError("predictions must name at least one table, got none.")
    column_map = {
        **(prediction_columns or {}),
        **({"cspca_risk": risk_column} if risk_column else {}),
    }
    tables = [
        _join_labels(table, label_paths, columns, split)
        for table in read_predictions(prediction_paths, column_map, threshold)
    ]
    group_names = {}
    for column in [group_by] if isinstance(group_by, str) else group_by or ():
        tables[0], group_names[column] = assign_groups(
            tables[0], label_paths, columns or {}, column
        )
    if lesion_masks and (mask_directories := to_path_list(lesion_masks)):
        # Imported here because study-level evaluation does not need SimpleITK.
        from prostate_mil.evaluation.lesions.batch import attach_lesion_outcomes

        tables = attach_lesion_outcomes(tables, mask_directories, workers)

    result = score_tables(tables, BootstrapConfig(resamples=resamples, seed=seed), group_names)
    try:
        write_evaluation(result, tables, label_paths, Path(output))
    except OSError as error:
        raise InputError(f"Cannot write to the directory {output}: {error.strerror}.") from error
    return result


def _join_labels(
    predictions: PredictionTable,
    label_paths: Sequence[Path],
    columns: Mapping[str, str] | None,
    split: Split | None,
) -> LabeledTable:
    labels = join_tables(label_paths, [row.study for row in predictions.rows], columns)
    if not labels.records:
        details = " ".join(labels.format_summary().split())
        raise InputError(f"No label matches a prediction in {predictions.path}. {details}")
    logger.info("%s", labels.format_summary())
    return label_predictions(predictions, labels, split)


def _validate_options(
    threshold: float | None, split: str | None, resamples: int, seed: int, workers: int | None
) -> None:
    if threshold is not None and not math.isfinite(threshold):
        raise InputError(f"threshold must be a finite number, got {threshold}.")
    if split not in (None, *get_args(Split)):
        raise InputError(f"split must be train, validation or test, got {split!r}.")
    if not 0 <= resamples <= MAX_RESAMPLES:
        raise InputError(f"resamples must be between 0 and {MAX_RESAMPLES:,}, got {resamples:,}.")
    if seed < 0:
        raise InputError(f"seed must be at least 0, got {seed}.")
    if workers is not None and workers < 1:
        raise InputError(f"workers must be at least 1, got {workers}.")
