"""Parsing of one DICOM file into the per-frame metadata that series selection needs."""

import math
import re
from contextlib import suppress
from datetime import date, datetime
from functools import lru_cache
from typing import NamedTuple

from pydicom import Dataset
from pydicom.valuerep import DT

from prostate_mil.image import limits
from prostate_mil.readers.dicom.b_values import has_b_range, is_zero_b_omitted, read_b_value
from prostate_mil.readers.dicom.tags import Tags, get_frame_tags, parse_dataset
from prostate_mil.readers.source_files import SourceFile

_HEADER_PREFIX_BYTES = 2**15
_MR_STORAGE_UID = re.compile(r"1\.2\.840\.10008\.5\.1\.4\.1\.1\.4(\.[14])?")


class StudyIdentifiers(NamedTuple):
    patient_id: str
    study_uid: str
    accession: str
    study_date: date | None


class Plane(NamedTuple):
    rows: int
    columns: int
    spacing_mm: tuple[float, ...]
    """The distances between rows and between columns."""
    orientation: tuple[float, ...]
    """The LPS directions along a row and along a column."""


class AcquisitionParameters(NamedTuple):
    keywords: frozenset[str]
    """The image type's values, such as ADC, plus lowercase flags derived from other tags."""
    echo_ms: float | None
    repetition_ms: float | None
    thickness_mm: float | None
    slice_spacing_mm: float | None


class Header(NamedTuple):
    """The metadata that is common to a series' frames, which share one instance to save memory."""

    study_ids: StudyIdentifiers
    series_uid: str
    series_number: int | None
    description: str
    frame_of_reference: str
    plane: Plane
    acquisition: AcquisitionParameters


class Frame(NamedTuple):
    header: Header
    file: SourceFile
    index_in_file: int
    instance_uid: str
    instance_number: float | None
    position_lps_mm: tuple[float, ...]
    acquisition_time_s: float | None
    b_value: float | None


class CorruptFile(NamedTuple):
    """A DICOM file with an unreadable header, and those of its UIDs that could be recovered."""

    file: SourceFile
    instance_uid: str = ""
    series_uid: str = ""


def read_frames(file: SourceFile) -> list[Frame | CorruptFile]:
    """Return the MR frames in `file`, plus a `CorruptFile` if any are unreadable.

    A file that is not an MR image gives an empty list.
    """
    dataset = None
    try:
        prefix = file.read(_HEADER_PREFIX_BYTES)
        # Old exports have no preamble, and begin with a tag of group 2 or 8.
        has_preamble = prefix[128:132] == b"DICM"
        if not has_preamble and prefix[:2] not in (b"\x02\0", b"\x08\0"):
            return []
        dataset = _read_header(file, prefix)
        tags, is_mr_storage = get_frame_tags(dataset), _is_mr_storage(dataset)
        if not is_mr_storage and tags[0].get_text("Modality") != "MR":
            return [CorruptFile(file)] if has_preamble and not dataset else []
        frames = [frame for item in enumerate(tags) if (frame := _parse_frame(file, *item))]
        # Every frame of an MR image must have a patient position, whereas a screenshot has none.
        if is_mr_storage and len(frames) < (tags[0].get_number("NumberOfFrames") or 1):
            return [*frames, _identify_corrupt_file(file, dataset)]
        return [*frames]
    except Exception:  # pydicom and zipfile raise almost any exception type for corrupt data.
        return [_identify_corrupt_file(file, dataset)]


def _read_header(file: SourceFile, prefix: bytes) -> Dataset:
    """Parse the header from `prefix`, and read more of `file` only if the header is longer."""
    if file.size_bytes > len(prefix):
        with suppress(Exception):  # `prefix` ends inside an element.
            dataset, has_pixels = parse_dataset(prefix, pixels=False)
            # Truncation inside a sequence also ends the parse early. Enhanced headers end in one.
            if has_pixels and "Rows" in dataset and "NumberOfFrames" not in dataset:
                return dataset
        prefix = file.read(limits.MAX_HEADER_BYTES)
    return parse_dataset(prefix, pixels=False)[0]


def _is_mr_storage(dataset: Dataset) -> bool:
    return bool(_MR_STORAGE_UID.fullmatch(str(dataset.file_meta.get("MediaStorageSOPClassUID"))))


def _identify_corrupt_file(file: SourceFile, dataset: Dataset | None) -> CorruptFile:
    if dataset is None:
        return CorruptFile(file)
    try:
        instance_uid = dataset.file_meta.get("MediaStorageSOPInstanceUID", "")
        return CorruptFile(file, str(instance_uid), str(dataset.get("SeriesInstanceUID", "")))
    except Exception:
        return CorruptFile(file)


def _parse_frame(file: SourceFile, index: int, tags: Tags) -> Frame | None:
    plane, position = _parse_plane(tags), tags.get_numbers("ImagePositionPatient")
    if plane is None or len(position) != 3:
        return None
    study_datetime = _parse_datetime(tags.get_text("StudyDate"))
    study_ids = StudyIdentifiers(
        tags.get_text("PatientID"),
        tags.get_text("StudyInstanceUID"),
        tags.get_text("AccessionNumber"),
        study_datetime.date() if study_datetime else None,
    )
    series_number = tags.get_number("SeriesNumber")
    acquisition = _parse_acquisition(tags)
    header = Header(
        study_ids,
        tags.get_text("SeriesInstanceUID"),
        None if series_number is None else int(series_number),
        tags.get_text("SeriesDescription", "ProtocolName"),
        tags.get_text("FrameOfReferenceUID"),
        plane,
        acquisition,
    )
    return Frame(
        header,
        file,
        index,
        tags.get_text("SOPInstanceUID"),
        tags.get_number("InstanceNumber"),
        position,
        _parse_acquisition_time_s(tags),
        read_b_value(tags, echo_planar=bool(acquisition.keywords & {"echo-planar", "DIFFUSION"})),
    )


def _parse_plane(tags: Tags) -> Plane | None:
    rows, columns = tags.get_number("Rows"), tags.get_number("Columns")
    spacing, orientation = (
        tags.get_numbers("PixelSpacing"),
        tags.get_numbers("ImageOrientationPatient"),
    )
    if not rows or not columns or len(spacing) != 2 or min(spacing) <= 0 or len(orientation) != 6:
        return None
    along_row, along_column = orientation[:3], orientation[3:]
    # All three lengths are 1 if and only if the directions are orthonormal.
    lengths = (
        math.hypot(*along_row),
        math.hypot(*along_column),
        math.dist(along_row, along_column) / math.sqrt(2),
    )
    if any(abs(length - 1) > 0.01 for length in lengths):
        return None
    return Plane(int(rows), int(columns), spacing, orientation)


def _parse_acquisition(tags: Tags) -> AcquisitionParameters:
    image_type = tags.get_text("ImageType")
    if frame_type := tags.get_text("FrameType"):
        image_type = " ".join([frame_type, *image_type.split()[2:]])
    sequence, options = (
        tags.get_text("ScanningSequence").split(),
        tags.get_text("ScanOptions").split(),
    )
    is_3d = tags.get_text("MRAcquisitionType") == "3D"
    flags = {
        "echo-planar": "EP" in sequence
        or "EPI_GEMS" in options
        or tags.get_text("EchoPlanarPulseSequence") == "YES",
        "gradient-echo": ("GR" in sequence and "SE" not in sequence)
        or tags.get_text("EchoPulseSequence") == "GRADIENT",
        "fat-suppressed": "FS" in options
        or "SFS" in options
        or "IR" in sequence
        or tags.get_text("InversionRecovery") == "YES"
        or "FAT" in tags.get_text("SpectrallySelectedSuppression"),
        "single-shot": not is_3d and (tags.get_number("EchoTrainLength") or 0) > 64,
        "3d": is_3d,
        "color": (tags.get_number("SamplesPerPixel") or 1) > 1,
        "not-magnitude": tags.get_text("ComplexImageComponent") in ("PHASE", "REAL", "IMAGINARY"),
        "calculated": has_b_range(tags),
        "omits-zero-b": is_zero_b_omitted(tags),
    }
    return AcquisitionParameters(
        _build_keywords(image_type, tuple(flag for flag, present in flags.items() if present)),
        tags.get_number("EffectiveEchoTime", "EchoTime") or None,
        tags.get_number("RepetitionTime") or None,
        tags.get_number("SliceThickness") or None,
        abs(tags.get_number("SpacingBetweenSlices") or 0) or None,
    )


@lru_cache(maxsize=256)
def _build_keywords(image_type: str, flags: tuple[str, ...]) -> frozenset[str]:
    """Split `image_type` into words, so that ADC matches Philips's ADC_UNSPECIFIED, not EADC."""
    return frozenset((*image_type.upper().replace("_", " ").split(), *flags))


def _parse_acquisition_time_s(tags: Tags) -> float | None:
    text = tags.get_text("FrameAcquisitionDateTime", "AcquisitionDateTime")
    if not text and (time := tags.get_text("AcquisitionTime", "SeriesTime")):
        text = (tags.get_text("AcquisitionDate", "SeriesDate", "StudyDate") or "19000101") + time
    timestamp = _parse_datetime(text)
    return (timestamp.replace(tzinfo=None) - datetime.min).total_seconds() if timestamp else None


@lru_cache(maxsize=256)
def _parse_datetime(text: str) -> datetime | None:
    try:
        return DT(text)
    except ValueError:
        return None
