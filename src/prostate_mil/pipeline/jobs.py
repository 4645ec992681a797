"""The jobs of one run: each study of the INPUT with its mask, clinical values and outputs."""

import logging
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

from prostate_mil.cohort.store import Cohort, StoredStudy
from prostate_mil.data.clinical import ClinicalRecord
from prostate_mil.data.prepared import PreparedStudyMetadata
from prostate_mil.data.recipe import Recipe
from prostate_mil.data.study import StudyInfo
from prostate_mil.errors import InputError
from prostate_mil.pipeline.study_inputs import GlandInput, StudyInputs, read_inputs
from prostate_mil.pipeline.study_pipeline import resolve_segmenter
from prostate_mil.readers.masks import match_masks
from prostate_mil.readers.study_source import StudySource
from prostate_mil.tables.join import join_tables
from prostate_mil.utils.hashing import compute_file_digest, compute_fingerprint
from prostate_mil.utils.paths import Paths, to_path_list

log = logging.getLogger(__name__)

DICOM_ORIGIN = "DICOM"
"""A DICOM study's ID holds a hash of its UID, so it is the same study in any INPUT."""


@dataclass(frozen=True)
class StudyJob:
    source: StudySource | StoredStudy
    inputs: StudyInputs
    origin: str
    """A hash of the path of the INPUT, or `DICOM_ORIGIN`."""
    mask: Path | None = None
    segmenter: Path | None = None
    """None where a study without a mask must fail."""
    lesion_mask: Path | None = None
    outputs: frozenset[str] = field(default_factory=frozenset)
    """The names of the optional outputs to write."""

    @property
    def info(self) -> StudyInfo:
        return self.source.info

    @property
    def clinical(self) -> ClinicalRecord:
        inputs = self.inputs
        return ClinicalRecord(patient_id=inputs.table_patient_id, psa=inputs.psa, age=inputs.age)

    @property
    def is_mask_missing(self) -> bool:
        return isinstance(self.source, StudySource) and not (self.mask or self.segmenter)

    def replace_inputs(self, **values: Any) -> Self:
        """Return a copy with `values` in place of those fields of `inputs`."""
        return replace(self, inputs=self.inputs.model_copy(update=values))

    def add_source_digest(self) -> Self:
        """Return a copy with `inputs.source_digest` set, which reads the image files."""
        if isinstance(self.source, StoredStudy):
            return self
        return self.replace_inputs(source_digest=self.source.compute_content_digest())


def create_scan_jobs(
    source: Path,
    studies: Sequence[StudySource],
    recipe: Recipe,
    *,
    masks: Paths | None,
    segment_missing: bool,
    segmenter: Path | str | None,
) -> list[StudyJob]:
    """Return a job for each of the `studies` of `source`. The keywords are those of `prepare`."""
    weights_path = resolve_segmenter(segmenter)
    segmenter_input = GlandInput(
        kind="segmenter" if segmenter else "builtin", digest=compute_file_digest(weights_path)
    )
    studies = [study.select_modalities(recipe.modalities) for study in studies]
    mask_directories = [path.absolute() for path in to_path_list(masks or ())]
    infos = [study.info for study in studies]
    mask_paths = match_masks(mask_directories, infos) if mask_directories else {}
    may_segment = segment_missing or not mask_directories
    origin = compute_fingerprint(source.resolve())
    jobs = []
    for study in studies:
        mask = mask_paths.get(study.info.study_id) or study.mask
        inputs = StudyInputs(
            source_fingerprint=study.fingerprint,
            series=study.override,
            gland=_describe_mask(mask) if mask else segmenter_input,
        )
        study_origin = DICOM_ORIGIN if study.is_dicom else origin
        jobs.append(
            StudyJob(study, inputs, study_origin, mask, weights_path if may_segment else None)
        )
    return jobs


def create_cohort_jobs(cohort: Cohort) -> list[StudyJob]:
    """Return a job for each study in `cohort`, failed ones included."""
    if not (studies := cohort.list_studies()):
        raise InputError(f"The cohort {cohort.directory} holds no study.")
    return [StudyJob(study, _read_cohort_inputs(study), study.origin) for study in studies]


def add_clinical_values(
    jobs: Sequence[StudyJob], tables: Paths, columns: Mapping[str, str] | None
) -> list[StudyJob]:
    """Return `jobs` with the PSA, age and patient ID that `tables` give for each study."""
    if not (paths := to_path_list(tables)):
        return list(jobs)
    joined = join_tables(paths, [job.info for job in jobs], columns)
    log.info("%s", joined.format_summary())
    records = (joined.records.get(job.info.study_id, ClinicalRecord()) for job in jobs)
    return [
        job.replace_inputs(psa=record.psa, age=record.age, table_patient_id=record.patient_id)
        for job, record in zip(jobs, records, strict=True)
    ]


def add_lesion_masks(jobs: Sequence[StudyJob], directories: Paths | None) -> list[StudyJob]:
    """Return `jobs` with the lesion masks in `directories`, for the studies that have one."""
    absolute = [path.absolute() for path in to_path_list(directories or ())]
    paths = match_masks(absolute, [job.info for job in jobs])
    if absolute and not paths:
        raise InputError("--lesion-masks has no mask of any study. Name each by its study ID.")
    return [
        replace(job, lesion_mask=path).replace_inputs(lesion_digest=compute_file_digest(path))
        if (path := paths.get(job.info.study_id))
        else job
        for job in jobs
    ]


def select_shard[T](jobs: Sequence[T], shard: str | None) -> Sequence[T]:
    """Return shard `I/N` of `jobs`. I may run from 1 to N or from 0 to N - 1, as job arrays do."""
    if shard is None:
        return jobs
    match = re.fullmatch(r"(\d+)/(\d+)", shard.strip())
    if not match or not int(match[1]) <= int(match[2]) > 0:
        raise InputError(f"--shard must be I/N with I at most N, such as 3/8, got {shard!r}.")
    shard_index, shard_count = map(int, match.groups())
    return jobs[(shard_index - 1) % shard_count :: shard_count]


def _describe_mask(path: Path) -> GlandInput:
    try:
        return GlandInput(kind="mask", digest=compute_file_digest(path))
    except OSError:  # Reading the mask reports the cause, as a failure of that study alone.
        return GlandInput(kind="mask")


def _read_cohort_inputs(study: StoredStudy) -> StudyInputs:
    if inputs := read_inputs(study.directory):
        return inputs.model_copy(update={"lesion_digest": None})  # Prediction ignores lesions.
    outcome = study.entry.outcome
    has_mask = isinstance(outcome, PreparedStudyMetadata) and outcome.gland_source == "supplied"
    gland = GlandInput(kind="mask" if has_mask else "builtin")
    return StudyInputs(source_fingerprint=study.fingerprint, gland=gland)
