"""The serialization that `StudySource.fingerprint` hashes.

Cohorts and results store that hash, so the text is a storage format: any change to it marks all
of them stale. The names in the templates are part of the format, not references to Python names.
"""

from typing import TYPE_CHECKING

from prostate_mil.data.study import StudyInfo
from prostate_mil.readers.layouts.image_file import ImageFile
from prostate_mil.readers.source_files import SourceFile
from prostate_mil.utils.hashing import Verbatim, compute_fingerprint

if TYPE_CHECKING:
    from prostate_mil.readers.study_source import SequenceSources, StudySource, VolumeSource


def compute_study_fingerprint(study: "StudySource") -> str:
    """Return a hash of the IDs, series selection, file metadata and failure of `study`."""
    sequences = _serialize_sequences(study.sequences) if study.sequences else None
    return compute_fingerprint(_serialize_info(study.info), sequences, study.failure)


def _serialize_info(info: StudyInfo) -> Verbatim:
    return Verbatim(
        f"StudyInfo(study_id={info.study_id!r}, patient_id={info.patient_id!r}, "
        f"aliases={info.aliases!r}, accession={info.accession!r}, study_date={info.study_date!r}, "
        f"t2_series={info.t2_series!r}, dwi_series={info.dwi_series!r}, "
        f"adc_series={info.adc_series!r}, b_value={info.b_value!r}, derived={info.derived!r}, "
        f"same_frame_of_reference={info.same_frame_of_reference!r}, simulated={info.simulated!r})"
    )


def _serialize_sequences(sequences: "SequenceSources") -> Verbatim:
    dwi = sequences.dwi and _serialize_volume(sequences.dwi)
    if isinstance(sequences.adc, dict):
        adc = repr({b: _serialize_volume(volume) for b, volume in sequences.adc.items()})
    else:
        adc = _serialize_volume(sequences.adc)
    return Verbatim(
        f"Sequences(t2={_serialize_volume(sequences.t2)}, dwi={dwi}, "
        f"adc={adc}, calculate_from_b={sequences.calculate_from_b!r})"
    )


def _serialize_volume(volume: "VolumeSource") -> Verbatim:
    if isinstance(volume, ImageFile):
        return Verbatim(f"ImageFile(file={_serialize_file(volume.file)})")
    slices = tuple(
        tuple((_serialize_file(file), frame_index) for file, frame_index in images)
        for images in volume.slices
    )
    return Verbatim(
        f"DicomVolume(subject={volume.subject!r}, shape={volume.shape!r}, "
        f"affine={volume.affine!r}, slices={slices!r}, has_directions={volume.has_directions!r})"
    )


def _serialize_file(file: SourceFile) -> Verbatim:
    return Verbatim(
        f"SourceFile(path={file.path!r}, size_bytes={file.size_bytes!r}, "
        f"stamp={file.change_token!r}, member={file.member!r})"
    )
