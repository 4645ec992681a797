"""Grouping of DICOM files into studies, and series selection for each study."""

import logging
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import groupby
from pathlib import Path

from prostate_mil.data.series_override import SeriesOverride
from prostate_mil.data.study import StudyInfo
from prostate_mil.errors import StudyError
from prostate_mil.image import limits
from prostate_mil.readers.dicom.classification import SeriesType
from prostate_mil.readers.dicom.frames import CorruptFile, Frame
from prostate_mil.readers.dicom.indexing import index_files
from prostate_mil.readers.dicom.series_selection.diffusion import (
    AdcFit,
    HighBSelection,
    has_dwi,
    select_adc,
    select_high_b,
)
from prostate_mil.readers.dicom.series_selection.t2 import select_t2
from prostate_mil.readers.dicom.stacks import Stack, group_into_stacks
from prostate_mil.readers.dicom.volumes import DicomVolume
from prostate_mil.readers.ids import compute_short_hash, sanitize_id
from prostate_mil.readers.source_files import SourceFile
from prostate_mil.readers.study_source import SequenceSources, StudySource

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class DicomStudy:
    frames: list[Frame]
    corrupt_series_uids: frozenset[str]

    @property
    def identity(self) -> str:
        """The patient ID and the study UID. Its hash is part of a study ID that would collide."""
        return repr(self.frames[0].header.study_ids[:2])

    def select_series(self, override: SeriesOverride) -> StudySource:
        """Select the sequences. A failed study still reports those that were found."""
        stacks = group_into_stacks(self.frames, self.corrupt_series_uids)
        errors: list[str] = []
        reasons: list[str] = []
        t2 = high_b = adc = sequences = None
        with _collect_errors(errors):
            t2, reason = select_t2(stacks, override.t2_series)
            reasons.append(reason)
        dwi_errors: list[str] = []
        if has_dwi(stacks) or override.dwi_series:
            with _collect_errors(dwi_errors):
                high_b = select_high_b(stacks, t2, override.dwi_series, override.b_value)
                reasons.append(high_b.selection_reason)
        with _collect_errors(errors):
            adc, reason = select_adc(
                stacks, high_b.stack if high_b else None, t2, override.adc_series
            )
            reasons.append(reason)
        if t2 and adc:
            with _collect_errors(errors):
                sequences = _build_sequence_sources(t2, adc)
            with _collect_errors(dwi_errors):
                if high_b:
                    _check_b_value(override.b_value, high_b, stacks, t2)
                    sequences = _add_dwi(sequences, high_b)
        failure = " Also, ".join(dict.fromkeys([*dwi_errors, *errors])) or None

        adc_stacks = list(adc.values()) if isinstance(adc, dict) else [adc]
        selected_stacks = [stack for stack in (t2, high_b and high_b.stack, *adc_stacks) if stack]
        frame_of_reference_uids = {stack.header.frame_of_reference for stack in selected_stacks}
        selection = {
            "t2_series": t2.label if t2 else "",
            "dwi_series": high_b.stack.label if high_b else "",
            "adc_series": adc.label if isinstance(adc, Stack) else "",
            "b_value": high_b.b_value if high_b else None,
            "derived": sequences.describe_derived() if sequences else (),
            "same_frame_of_reference": len(frame_of_reference_uids - {""}) < 2,
        }
        return StudySource(
            _build_study_info(stacks).model_copy(update=selection),
            None if failure else sequences,
            failure=failure,
            sequences_without_dwi=sequences if failure else None,
            selection_reason="; ".join(reasons),
            all_series=_format_series_list(stacks),
            is_dicom=True,
        )


def find_dicom_studies(files: Sequence[SourceFile]) -> list[DicomStudy]:
    """Group `files` into studies by patient ID and study UID, regardless of their paths."""
    frames, corrupt_files = index_files(files)
    corrupt_series_uids = _find_corrupt_series(frames, corrupt_files)
    studies: dict[tuple[str, str], list[Frame]] = defaultdict(list)
    for frame in frames:
        study_ids = frame.header.study_ids
        studies[study_ids.patient_id, study_ids.study_uid].append(frame)
    return [DicomStudy(frames, corrupt_series_uids) for frames in studies.values()]


def _find_corrupt_series(frames: list[Frame], corrupt_files: list[CorruptFile]) -> frozenset[str]:
    """Return the UIDs of the series that have an unreadable file and no intact copy of it.

    The check for gaps cannot detect these if the file is the first or the last slice.
    """
    if not corrupt_files:
        return frozenset()
    log.warning(
        "%d DICOM files are corrupt, truncated, or have more than %d frames.",
        len(corrupt_files),
        limits.MAX_FRAMES_PER_FILE,
    )
    corrupt_sources = {corrupt_file.file for corrupt_file in corrupt_files}
    intact_uids = {frame.instance_uid for frame in frames if frame.file not in corrupt_sources} - {
        ""
    }
    series_uids = {frame.header.series_uid for frame in frames}
    series_by_directory: dict[Path, set[str]] = defaultdict(set)
    for frame in frames:
        series_by_directory[frame.file.location.parent].add(frame.header.series_uid)
    corrupt_uids = set()
    for file, instance_uid, series_uid in corrupt_files:
        sibling_uids = series_by_directory[file.location.parent]
        if instance_uid in intact_uids:
            continue
        if series_uid in series_uids:
            corrupt_uids.add(series_uid)
        elif instance_uid and len(sibling_uids) == 1:
            # The series UID is missing or truncated, so infer it from the directory.
            corrupt_uids |= {uid for uid in sibling_uids if uid.startswith(series_uid)}
    return frozenset(corrupt_uids)


@contextmanager
def _collect_errors(errors: list[str]) -> Iterator[None]:
    try:
        yield
    except StudyError as error:
        errors.append(str(error))


def _check_b_value(
    requested_b: float | None, high_b: HighBSelection, stacks: list[Stack], t2: Stack
) -> None:
    """Raise `StudyError` if the selected series lacks `requested_b`.

    The automatic b-value is exempt: a user who edits only the series leaves it in the row.
    """
    if (
        requested_b is None
        or requested_b == high_b.b_value
        or requested_b == select_high_b(stacks, t2).b_value
    ):
        return
    raise StudyError(
        f"the series table requests b={requested_b:g}, which is not in series {high_b.stack}. "
        "Specify one of its b-values, or leave b_value empty."
    )


def _build_sequence_sources(t2: Stack, adc: Stack | AdcFit) -> SequenceSources:
    t2_source = DicomVolume.from_stack(t2, "T2")
    if isinstance(adc, Stack):
        return SequenceSources(t2_source, None, DicomVolume.from_stack(adc, "ADC"))
    return SequenceSources(
        t2_source, None, {b: DicomVolume.from_stack(stack, "DWI", b) for b, stack in adc.items()}
    )


def _add_dwi(sequences: SequenceSources | None, high_b: HighBSelection) -> SequenceSources | None:
    """Validate the DWI even without `sequences`, so that a failure names every cause."""
    dwi_source = DicomVolume.from_stack(high_b.stack, "DWI", high_b.stored_b)
    calculate_from_b = None if high_b.stored_b == high_b.b_value else high_b.stored_b
    return sequences and replace(sequences, dwi=dwi_source, calculate_from_b=calculate_from_b)


def _build_study_info(stacks: list[Stack]) -> StudyInfo:
    all_ids = [stack.header.study_ids for stack in stacks]
    patient_id, study_uid, *_ = all_ids[0]
    study_id = f"{sanitize_id(patient_id or 'anonymous')}_{compute_short_hash(study_uid)}"
    return StudyInfo(
        study_id=study_id,
        # Studies without a PatientID must not be attributed to one patient.
        patient_id=patient_id or study_id,
        accession=next((ids.accession for ids in all_ids if ids.accession), None),
        study_date=next((ids.study_date for ids in all_ids if ids.study_date), None),
    )


def _format_series_list(stacks: list[Stack]) -> str:
    """Describe each stack, collapsing a run of irrelevant ones such as contrast phases."""
    entries = []
    for is_other, run in groupby(stacks, key=lambda stack: stack.series_type is SeriesType.OTHER):
        first, *rest = run
        if is_other and rest and rest[-1].label != first.label:
            entries.append(f"{first.label} to {rest[-1].label}: other")
        else:
            entries += map(str, (first, *rest))
    return "; ".join(entries)
