"""Parallel comparison of the detection maps of predictions tables with lesion masks."""

import logging
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import SimpleITK as sitk
from joblib import cpu_count

from prostate_mil.errors import InputError, StudyError
from prostate_mil.evaluation.lesions.discovery import find_detection_maps
from prostate_mil.evaluation.lesions.matching import match_lesions
from prostate_mil.evaluation.lesions.outcome import LesionOutcome
from prostate_mil.evaluation.lesions.scoring import count_lesions
from prostate_mil.evaluation.lesions.sparse_image import read_detection_map, read_lesion_mask
from prostate_mil.evaluation.samples import LabeledTable
from prostate_mil.model_store.training_registry import HELD_OUT_DIRECTORY
from prostate_mil.readers.masks import match_masks
from prostate_mil.utils.progress import track_progress

logger = logging.getLogger(__name__)

_MAX_DEFAULT_WORKERS = 8
_MAX_LOGGED_STUDIES = 10


def attach_lesion_outcomes(
    tables: Sequence[LabeledTable], mask_directories: Sequence[Path], workers: int | None
) -> list[LabeledTable]:
    """Return `tables` with a `LesionOutcome` on each scored sample, and log the omitted studies.

    Raises:
        InputError: No study of any table has a valid mask and a valid map.
    """
    tables = [_attach_outcomes(table, mask_directories, workers) for table in tables]
    for table in tables:
        _log_omitted_studies(table)
    if not any(sample.has_lesion_matches for table in tables for sample in table.scored_samples):
        counts, path = count_lesions(tables[0].scored_samples), tables[0].predictions.path
        raise InputError(
            f"No study of {path} can be scored at lesion level: "
            f"{counts.format_exclusions() if counts else ''}. A mask must be named by its study "
            f"or patient ID. A map must be in {path.absolute().parent}, as "
            f"<study_id>/detection.nii.gz, {HELD_OUT_DIRECTORY}/<study_id>/detection.nii.gz or "
            "<study_id>_detection_map.nii.gz."
        )
    return tables


def compare_files(
    path_pairs: Sequence[tuple[Path | None, Path | None]], workers: int | None = None
) -> list[LesionOutcome]:
    """Return the outcome of each pair (detection map, lesion mask). None is a missing file.

    Each of the `workers` threads holds one image at a time, so memory does not grow with the number
    of studies. Threads suffice because decompression, which dominates, releases the GIL.
    """
    # ITK would print warnings about headers that the readers validate. The switch is global, so
    # it is set once for all threads.
    shows_warnings = sitk.ProcessObject.GetGlobalWarningDisplay()
    sitk.ProcessObject.SetGlobalWarningDisplay(False)
    pool = ThreadPoolExecutor(workers or min(cpu_count(), _MAX_DEFAULT_WORKERS))
    try:
        outcomes = pool.map(lambda pair: _compare_study(*pair), path_pairs)
        return list(track_progress(outcomes, "Matching lesions", len(path_pairs)))
    finally:
        pool.shutdown(cancel_futures=True)
        sitk.ProcessObject.SetGlobalWarningDisplay(shows_warnings)


def _compare_study(map_path: Path | None, mask_path: Path | None) -> LesionOutcome:
    if map_path is None:
        return LesionOutcome("missing_map" if mask_path else "missing_mask_and_map")
    if mask_path is None:
        return LesionOutcome("missing_mask")
    try:
        matches = match_lesions(read_detection_map(map_path), read_lesion_mask(mask_path))
    except StudyError as error:
        return LesionOutcome("invalid", reason=str(error))
    return LesionOutcome("scored", matches)


def _attach_outcomes(
    table: LabeledTable, mask_directories: Sequence[Path], workers: int | None
) -> LabeledTable:
    # Excluded rows take part in the matching, so that a file named by a patient with two studies
    # is not assigned to the one that happens to be scored.
    studies = [row.study for row in table.predictions.rows]
    masks = match_masks(mask_directories, studies)
    maps = find_detection_maps(table.predictions.path.absolute().parent, studies)
    study_ids = [sample.study_id for sample in table.scored_samples]
    path_pairs = [(maps.get(study_id), masks.get(study_id)) for study_id in study_ids]
    outcomes = dict(zip(study_ids, compare_files(path_pairs, workers), strict=True))
    samples = [
        sample if sample.exclusion else replace(sample, lesions=outcomes[sample.study_id])
        for sample in table.samples
    ]
    return replace(table, samples=tuple(samples))


def _log_omitted_studies(table: LabeledTable) -> None:
    outcomes = {sample.study_id: sample.lesions for sample in table.samples if sample.lesions}
    omitted = {
        "no lesion mask": [name for name, outcome in outcomes.items() if outcome.is_mask_missing],
        "no detection map": [name for name, outcome in outcomes.items() if outcome.is_map_missing],
        "an invalid mask or map": [
            f"{name} ({outcome.reason})" for name, outcome in outcomes.items() if outcome.reason
        ],
    }
    for problem, names in omitted.items():
        if names:
            remainder = len(names) - _MAX_LOGGED_STUDIES
            logger.warning(
                "%s: %s for %s%s.",
                table.predictions.name,
                problem,
                ", ".join(names[:_MAX_LOGGED_STUDIES]),
                f" and {remainder:,} more" if remainder > 0 else "",
            )
