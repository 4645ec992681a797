"""Grouping of a study's frames into stacks: parallel slices of one series and one type."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from prostate_mil.image.geometry import Floats
from prostate_mil.readers.dicom.classification import (
    SeriesType,
    classify_image_type,
    classify_stack,
    parse_description_b_value,
)
from prostate_mil.readers.dicom.frames import Frame, Header, Plane

_POSITION_TOLERANCE_MM = 0.1
_PLANE_TOLERANCE = 0.005
"""The maximum difference in pixel spacing (mm) or direction cosines within one plane."""


@dataclass(frozen=True, eq=False)
class Stack:
    label: str
    """The SeriesNumber, followed by `#1`, `#2` and so on where several series share it."""
    series_type: SeriesType
    frames: tuple[Frame, ...]
    series_echo_count: int
    has_corrupt_file: bool

    @property
    def header(self) -> Header:
        return self.frames[0].header

    @cached_property
    def b_values(self) -> list[float]:
        return _list_b_values(self.frames)

    @cached_property
    def directions(self) -> Floats:
        """LPS unit vectors along slices, rows and columns, orthogonalized against rounding."""
        along_row, along_column = np.reshape(self.header.plane.orientation, (2, 3))
        normal = np.cross(along_row, along_column)
        axes = np.array([normal, np.cross(normal, along_row), along_row])
        return np.asarray(axes / np.linalg.norm(axes, axis=1, keepdims=True))

    @cached_property
    def slices(self) -> list[list[Frame]]:
        """The frames at each position, in order along the normal."""
        offsets_mm = np.array([frame.position_lps_mm for frame in self.frames]) @ self.directions[0]
        order = np.argsort(offsets_mm, kind="stable")
        breaks = np.flatnonzero(np.diff(offsets_mm[order]) > _POSITION_TOLERANCE_MM) + 1
        return [[self.frames[index] for index in group] for group in np.split(order, breaks)]

    @cached_property
    def positions_lps_mm(self) -> Floats:
        return np.array([frames[0].position_lps_mm for frames in self.slices])

    @cached_property
    def times_s(self) -> list[float]:
        return sorted(
            {
                frame.acquisition_time_s
                for frame in self.frames
                if frame.acquisition_time_s is not None
            }
        )

    @property
    def view(self) -> str:
        return ("sagittal", "coronal", "axial")[int(np.argmax(abs(self.directions[0])))]

    @property
    def size_mm(self) -> Floats:
        """The distance from the first slice to the last, and the in-plane field of view."""
        plane = self.header.plane
        length_mm = np.ptp(self.positions_lps_mm @ self.directions[0])
        return np.array([length_mm, *np.multiply((plane.rows, plane.columns), plane.spacing_mm)])

    @cached_property
    def center_lps_mm(self) -> Floats:
        central_slice = self.positions_lps_mm[[0, -1]].mean(axis=0)
        return np.asarray(central_slice + self.size_mm[1:] / 2 @ self.directions[1:])

    def contains_position(self, position_lps_mm: Floats) -> bool:
        """Return whether `position_lps_mm` is inside the stack's bounding box."""
        offset_mm = self.directions @ (position_lps_mm - self.center_lps_mm)
        return bool((abs(offset_mm) <= self.size_mm / 2).all())

    def has_common_slices(self, other: "Stack") -> bool:
        """Return whether a slice coincides with one of `other`, as for a map and its source."""
        if not _is_same_plane(self.header.plane, other.header.plane):
            return False
        offsets_mm = self.positions_lps_mm[:, None] - other.positions_lps_mm
        return bool((np.linalg.norm(offsets_mm, axis=-1) < _POSITION_TOLERANCE_MM).any())

    def __str__(self) -> str:
        text = f"{self.label}: {self.view} {self.series_type}"
        if self.b_values and self.series_type not in (
            SeriesType.T2,
            SeriesType.OTHER,
            SeriesType.LOCALIZER,
        ):
            text += " b=" + "/".join(f"{b:g}" for b in self.b_values)
        return f"{text}, {len(self.slices)} slices"


def group_into_stacks(frames: Iterable[Frame], corrupt_series_uids: Collection[str]) -> list[Stack]:
    """Return the stacks of one study's `frames`, sorted by series number.

    `corrupt_series_uids` identifies the series that have an unreadable file.
    """
    by_series: dict[tuple[int, str], list[Frame]] = defaultdict(list)
    for frame in _remove_duplicates(frames):
        by_series[frame.header.series_number or 0, frame.header.series_uid].append(frame)
    series_counts = Counter(series_number for series_number, _ in by_series)
    occurrences: Counter[int] = Counter()
    stacks = []
    for (series_number, uid), series in sorted(by_series.items()):
        occurrences[series_number] += 1
        label = (
            f"{series_number}#{occurrences[series_number]}"
            if series_counts[series_number] > 1
            else str(series_number)
        )
        stacks += _split_series(label, series, uid in corrupt_series_uids)
    return stacks


def _remove_duplicates(frames: Iterable[Frame]) -> list[Frame]:
    """Keep the largest file among the copies of an image, since the others may be truncated.

    The UID alone does not identify a copy: some anonymizers give all images the same UID.
    """
    unique_frames: dict[object, Frame] = {}
    for frame in sorted(frames, key=lambda frame: (-frame.file.size_bytes, frame.file)):
        image_key = (
            frame.index_in_file,
            frame.instance_number,
            frame.position_lps_mm,
            frame.b_value,
        )
        unique_frames.setdefault(
            (frame.header.series_uid, frame.instance_uid or frame.file, image_key), frame
        )
    return sorted(
        unique_frames.values(),
        key=lambda frame: (frame.instance_number or 0, frame.instance_uid, frame.index_in_file),
    )


def _split_series(label: str, series: list[Frame], has_corrupt_file: bool) -> list[Stack]:
    planes: list[Plane] = []
    keys: dict[Header, tuple[Plane, SeriesType | None, float | None]] = {}
    is_weighted = any(frame.b_value for frame in series)
    for header in dict.fromkeys(frame.header for frame in series):
        plane = next((plane for plane in planes if _is_same_plane(plane, header.plane)), None)
        if plane is None:
            planes.append(plane := header.plane)
        # The echo time may increase with b within one acquisition.
        echo_ms = None if is_weighted else round(header.acquisition.echo_ms or 0)
        keys[header] = (plane, classify_image_type(header.acquisition.keywords), echo_ms)
    groups: dict[tuple[Plane, SeriesType | None, float | None], list[Frame]] = defaultdict(list)
    for frame in series:
        groups[keys[frame.header]].append(frame)

    # A single image in another plane is a reference image, and does not indicate a localizer.
    is_localizer = len({key[0].orientation for key, group in groups.items() if len(group) > 1}) > 1
    echo_count = len({key[2] for key, group in groups.items() if len(group) > 1})
    stacks = []
    for group in groups.values():
        series_type = classify_stack(group[0].header, _list_b_values(_fill_implicit_zeros(group)))
        if is_localizer and series_type in (SeriesType.T2, SeriesType.OTHER):
            series_type = SeriesType.LOCALIZER
        if series_type in (SeriesType.DWI, SeriesType.CALCULATED_DWI):
            group = _fill_b_value_from_description(_fill_implicit_zeros(group))
        stacks.append(Stack(label, series_type, tuple(group), echo_count, has_corrupt_file))
    return stacks


def _list_b_values(frames: Iterable[Frame]) -> list[float]:
    return sorted({frame.b_value for frame in frames if frame.b_value is not None})


def _fill_implicit_zeros(frames: list[Frame]) -> list[Frame]:
    """Set missing b-values to zero if the vendor omits zeros and the series has no b = 0."""
    b_values = _list_b_values(frames)
    if not b_values or 0 in b_values or "omits-zero-b" not in frames[0].header.acquisition.keywords:
        return frames
    return [frame._replace(b_value=frame.b_value or 0.0) for frame in frames]


def _fill_b_value_from_description(frames: list[Frame]) -> list[Frame]:
    """Take the b-value of a single volume from its description, if no tag has one."""
    if _list_b_values(frames) or len({frame.position_lps_mm for frame in frames}) < len(frames):
        return frames
    b_value = parse_description_b_value(frames[0].header.description)
    return [frame._replace(b_value=b_value) for frame in frames]


def _is_same_plane(first: Plane, other: Plane) -> bool:
    pairs = zip(
        first.spacing_mm + first.orientation, other.spacing_mm + other.orientation, strict=True
    )
    return first[:2] == other[:2] and all(abs(a - b) < _PLANE_TOLERANCE for a, b in pairs)
