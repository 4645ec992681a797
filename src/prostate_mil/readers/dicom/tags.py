"""Fast, error-tolerant access to the values in a classic or enhanced DICOM header."""

import math
import warnings
import zlib
from collections.abc import Iterator, MutableSequence
from contextlib import contextmanager
from functools import lru_cache
from io import BytesIO
from typing import Any

import pydicom
from pydicom import Dataset
from pydicom.datadict import keyword_dict
from pydicom.dataelem import DataElement, RawDataElement, convert_raw_data_element
from pydicom.tag import BaseTag
from pydicom.uid import DeflatedExplicitVRLittleEndian

from prostate_mil.image import limits

Key = str | int
"""A keyword, or the number of a private tag."""

_NESTED_SEQUENCE_TAGS = [
    keyword_dict[keyword]
    for keyword in (
        "UnassignedSharedConvertedAttributesSequence",
        "UnassignedPerFrameConvertedAttributesSequence",
        "FrameContentSequence",
        "MRDiffusionSequence",
        "MREchoSequence",
        "MRImageFrameTypeSequence",
        "MRModifierSequence",
        "MRTimingAndRelatedParametersSequence",
        "PixelMeasuresSequence",
        "PixelValueTransformationSequence",
        "PlaneOrientationSequence",
        "PlanePositionSequence",
        "RealWorldValueMappingSequence",
    )
]


@contextmanager
def suppress_pydicom_warnings() -> Iterator[None]:
    """Suppress warnings about non-conformant values: they are common, and quote patient data."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        yield


def parse_dataset(content: bytes, *, pixels: bool) -> tuple[Dataset, bool]:
    """Return the dataset in `content`, and whether unparsed pixel data follows it.

    Parsing from memory is faster, and limits what a corrupt length field can allocate.
    """
    if DeflatedExplicitVRLittleEndian.encode() in content[:1024]:
        # pydicom would inflate it without bound.
        body = content[144 + int.from_bytes(content[140:144], "little") :]
        inflater = zlib.decompressobj(-zlib.MAX_WBITS)
        inflater.decompress(body, limits.MAX_HEADER_BYTES)
        if not inflater.eof:
            raise EOFError("the deflated dataset is truncated or too large")
    stream = BytesIO(content)
    dataset = pydicom.dcmread(stream, stop_before_pixels=not pixels, force=True)
    return dataset, stream.tell() < len(content)


class Tags:
    """The attributes that apply to one frame. A missing or malformed value reads as empty."""

    def __init__(self, dataset: Dataset, parent: "Tags | None" = None) -> None:
        """Index `dataset`: a file's header, or a functional group that overrides `parent`."""
        self._elements: dict[int, DataElement | RawDataElement] = {}
        self._encodings: tuple[str, ...]
        if parent:
            self._elements.update(parent._elements)
            self._encodings = parent._encodings
        else:
            encodings = dataset.original_character_set
            self._encodings = (encodings,) if isinstance(encodings, str) else tuple(encodings)
        elements = _index_elements(dataset)
        self._elements.update(elements)
        for tag in _NESTED_SEQUENCE_TAGS:
            if tag in elements and dataset[tag].value:
                self._elements.update(_index_elements(dataset[tag].value[0]))

    def __contains__(self, key: Key) -> bool:
        return _resolve_tag(key) in self._elements

    def get_values(self, key: Key) -> tuple[Any, ...]:
        """Return all the values of `key`."""
        tag = _resolve_tag(key)
        element = self._elements.get(tag)
        if element is None:
            return ()
        if isinstance(element, DataElement):
            return _convert_to_tuple(element.value)
        return _convert_value(
            tag, element.VR, element.value, element.is_little_endian, self._encodings
        )

    def get_text(self, *keys: Key) -> str:
        """Return the text of the first of `keys` that has a value."""
        for key in keys:
            if values := self.get_values(key):
                return " ".join(map(_convert_to_text, values)).strip()
        return ""

    def get_numbers(self, key: Key) -> tuple[float, ...]:
        """Return the values of `key` as floats, or an empty tuple unless all are finite."""
        values = self.get_values(key)
        if values and isinstance(values[0], bytes):
            values = tuple(_convert_to_text(values[0]).split("\\"))
        try:
            numbers = tuple(map(float, values))
        except (TypeError, ValueError):
            return ()
        return numbers if all(map(math.isfinite, numbers)) else ()

    def get_number(self, *keys: Key) -> float | None:
        """Return the first number of the first of `keys` that has one."""
        for key in keys:
            if numbers := self.get_numbers(key):
                return numbers[0]
        return None


def get_frame_tags(dataset: Dataset) -> list[Tags]:
    """Return the attributes of each frame in `dataset`. A classic image has one frame."""
    tags = Tags(dataset)
    if "PerFrameFunctionalGroupsSequence" not in tags:
        return [tags]
    if (tags.get_number("NumberOfFrames") or 0) > limits.MAX_FRAMES_PER_FILE:
        raise ValueError(f"NumberOfFrames exceeds {limits.MAX_FRAMES_PER_FILE}")
    for shared in dataset.get("SharedFunctionalGroupsSequence") or ():
        tags = Tags(shared, tags)
    return [Tags(group, tags) for group in dataset.PerFrameFunctionalGroupsSequence]


def _index_elements(dataset: Dataset) -> dict[int, DataElement | RawDataElement]:
    # Plain integers, because pydicom's tags hash and compare in Python.
    return {int(tag): element for tag, element in dataset.items()}


def _resolve_tag(key: Key) -> int:
    return keyword_dict[key] if isinstance(key, str) else key


@lru_cache(maxsize=4096)
def _convert_value(
    tag: int, vr: str | None, value: bytes | None, little_endian: bool, encodings: tuple[str, ...]
) -> tuple[Any, ...]:
    """Decode a raw value. The cache pays off because a series' files repeat most values."""
    if not value:
        return ()
    raw = RawDataElement(BaseTag(tag), vr, len(value), value, 0, vr is None, little_endian)
    try:
        return _convert_to_tuple(convert_raw_data_element(raw, encoding=list(encodings)).value)
    except Exception:  # The exception type depends on the VR.
        return ()


def _convert_to_tuple(value: Any) -> tuple[Any, ...]:
    if isinstance(value, MutableSequence):
        return tuple(value)
    return () if value is None or value == "" else (value,)


def _convert_to_text(value: Any) -> str:
    return value.decode("latin-1").strip("\0 ") if isinstance(value, bytes) else str(value)
