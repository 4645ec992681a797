"""The referenced T2 series, reduced to valid values of the attributes that highdicom needs.

Real headers omit required attributes and contain malformed ones, which highdicom would reject or
copy into its output.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Self

import highdicom as hd
import numpy as np
from numpy.typing import NDArray
from pydicom import Dataset
from pydicom.valuerep import DA, TM, DSfloat

from prostate_mil.errors import StudyError
from prostate_mil.image.geometry import Floats, Grid
from prostate_mil.readers.dicom.tags import Tags, get_frame_tags

_UID_KEYWORDS = ("SOPClassUID", "SOPInstanceUID", "SeriesInstanceUID", "StudyInstanceUID")
_EMPTY_IF_ABSENT = (
    *("PatientName", "PatientID", "AccessionNumber", "StudyID", "ReferringPhysicianName"),
    "PositionReferenceIndicator",
)
_EMPTY_IF_MALFORMED: dict[str, Callable[[str], object]] = {
    "PatientBirthDate": DA,
    "PatientSex": hd.PatientSexValues,
    "StudyDate": DA,
    "StudyTime": TM,
}
_COPIED_IF_PRESENT = ("IssuerOfPatientID", "StudyDescription")


@dataclass(frozen=True, eq=False)
class SourceSeries:
    """Sanitized headers of the source T2 series, and their relation to its grid."""

    grid: Grid
    images: list[Dataset]
    frame_slice_indices: list[int] | None
    """The slice index of each frame. None unless the frames map one to one to the slices of
    `grid`, with either one frame per file or all frames in one file."""

    @classmethod
    def from_headers(cls, headers: Sequence[Dataset], grid: Grid) -> Self:
        """Build the series from `headers`, the instances that `grid` was read from.

        Raises:
            StudyError: The first header has no FrameOfReferenceUID.
        """
        shared_attributes = _extract_shared_attributes(Tags(headers[0]))
        images, positions = [], []
        for header in headers:
            frame_positions = [
                frame.get_numbers("ImagePositionPatient") for frame in get_frame_tags(header)
            ]
            images.append(_build_source_image(header, shared_attributes, grid, frame_positions))
            positions += frame_positions
        slice_indices = np.rint(grid.to_index(positions)[:, 0]).astype(int).tolist()
        has_one_frame_per_slice = sorted(slice_indices) == list(range(grid.shape[0])) and (
            len(images) == 1 or "NumberOfFrames" not in images[0]
        )
        return cls(grid, images, slice_indices if has_one_frame_per_slice else None)

    def build_frame_arguments(self, array: NDArray[Any]) -> dict[str, Any]:
        """Return the highdicom keyword arguments that position `array`, which is on `grid`.

        Each frame references its source frame where `frame_slice_indices` is known. Otherwise the
        plane positions are given explicitly.
        """
        if self.frame_slice_indices:
            return {"source_images": self.images, "pixel_array": array[self.frame_slice_indices]}
        corners = self.grid.to_lps([(index, 0, 0) for index in range(len(array))])
        return {
            "source_images": self.images[:1],
            "further_source_images": self.images[1:] or None,
            "pixel_array": array,
            "plane_positions": [
                hd.PlanePositionSequence("PATIENT", corner) for corner in corners.tolist()
            ],
        }


def _extract_shared_attributes(tags: Tags) -> Dataset:
    if not tags.get_text("FrameOfReferenceUID"):
        raise StudyError("the T2 has no FrameOfReferenceUID, which a DICOM overlay must reference")
    values = {
        keyword: tags.get_text(keyword) for keyword in (*_EMPTY_IF_ABSENT, "FrameOfReferenceUID")
    }
    values |= {
        keyword: tags.get_text(keyword) for keyword in _COPIED_IF_PRESENT if tags.get_text(keyword)
    }
    for keyword, parse in _EMPTY_IF_MALFORMED.items():
        values[keyword] = tags.get_text(keyword)
        try:
            parse(values[keyword])
        except ValueError:
            values[keyword] = ""
    # UTF-8 can encode both the source's names and the model's description, in any script.
    return _create_dataset(**values, SpecificCharacterSet="ISO_IR 192", Modality="MR")


def _build_source_image(
    header: Dataset, shared_attributes: Dataset, grid: Grid, positions: list[tuple[float, ...]]
) -> Dataset:
    image = _create_dataset(**{keyword: header[keyword].value for keyword in _UID_KEYWORDS})
    image.update(shared_attributes)
    image.Rows, image.Columns = grid.shape[1:]
    slice_mm, *pixel_mm = _to_decimal_strings(grid.spacing_mm)
    measures = _create_dataset(
        PixelSpacing=pixel_mm, SliceThickness=slice_mm, SpacingBetweenSlices=slice_mm
    )
    orientation = _create_dataset(
        ImageOrientationPatient=_to_decimal_strings(grid.directions[[2, 1]].ravel())
    )
    planes = [
        _create_dataset(ImagePositionPatient=_to_decimal_strings(position))
        for position in positions
    ]
    if "PerFrameFunctionalGroupsSequence" not in header:
        for attributes in (measures, orientation, *planes):
            image.update(attributes)
        return image
    image.NumberOfFrames = len(planes)
    image.SharedFunctionalGroupsSequence = [
        _create_dataset(PixelMeasuresSequence=[measures], PlaneOrientationSequence=[orientation])
    ]
    image.PerFrameFunctionalGroupsSequence = [
        _create_dataset(PlanePositionSequence=[plane]) for plane in planes
    ]
    return image


def _create_dataset(**values: Any) -> Dataset:
    dataset = Dataset()
    for keyword, value in values.items():
        setattr(dataset, keyword, value)
    return dataset


def _to_decimal_strings(values: Floats | Sequence[float]) -> list[DSfloat]:
    return [DSfloat(round(float(value), 8), auto_format=True) for value in values]
