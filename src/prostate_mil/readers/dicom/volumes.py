"""Conversion of a stack to a volume: validation of its geometry, and deferred pixel decoding."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from statistics import median_low
from typing import Self

import numpy as np
from numpy.typing import NDArray
from pydicom import Dataset
from pydicom.pixels.utils import pixel_array
from pydicom.uid import ExplicitVRLittleEndian, ImplicitVRLittleEndian

from prostate_mil.errors import StudyError
from prostate_mil.image import limits
from prostate_mil.image.geometry import Grid, Volume
from prostate_mil.readers.dicom.frames import Frame
from prostate_mil.readers.dicom.stacks import Stack
from prostate_mil.readers.dicom.tags import (
    Tags,
    get_frame_tags,
    parse_dataset,
    suppress_pydicom_warnings,
)
from prostate_mil.readers.diffusion import combine_directions
from prostate_mil.readers.source_files import FileHasher, SourceFile
from prostate_mil.utils.hashing import compute_fingerprint

_REMEDY = "Export the series again, or select another with --series."
_MISSING_FILE_REMEDY = f"A file is missing from the export or unreadable. {_REMEDY}"
_MAX_POSITION_ERROR_MM = 0.3
"""The maximum distance of a slice from its grid position. Headers may round to 0.1 mm."""


@dataclass(frozen=True)
class DicomVolume:
    """A validated stack. Errors name series and slices, since file names may identify a patient."""

    subject: str
    """The name of the series in error messages. The fingerprint includes this text."""
    shape: tuple[int, int, int]
    affine: tuple[float, ...]
    slices: tuple[tuple[tuple[SourceFile, int], ...], ...]
    """For each slice, the file and the frame index of each of its images."""
    has_directions: bool

    @classmethod
    def from_stack(cls, stack: Stack, role: str, b_value: float | None = None) -> Self:
        """Return the volume of `stack`, restricted to the images at `b_value` if that is given.

        Raises:
            StudyError: A slice or image is missing, corrupt or misplaced, or the volume is too
                large. The message calls the series by `role`.
        """
        subject = f"the {role} series (number {stack.label})"
        grid = _build_grid(stack, subject)
        slices = [
            [frame for frame in frames if b_value is None or frame.b_value == b_value]
            for frames in stack.slices
        ]
        if b_value is not None:
            _check_image_counts(slices, subject, b_value)
        if stack.has_corrupt_file:
            raise StudyError(f"{subject} has a file that is corrupt or truncated. {_REMEDY}")
        limits.check_voxel_count(sum(map(len, slices)) * grid.shape[1] * grid.shape[2], subject)
        return cls(
            subject,
            grid.shape,
            tuple(grid.affine.ravel().tolist()),
            tuple(
                tuple((frame.file, frame.index_in_file) for frame in frames) for frames in slices
            ),
            has_directions=b_value is not None,
        )

    def read(self) -> Volume:
        """Decode the pixels and combine diffusion directions, or raise `StudyError`."""
        # Images are keyed by their pixels, so a copy exported under a new UID counts once.
        images: list[dict[bytes, NDArray[np.float32]]] = [{} for _ in self.slices]
        for file, indices in self._group_images_by_file().items():
            with self._translate_read_errors(indices[0][0]):
                dataset = _fill_transfer_syntax(_read_dataset(file, pixels=True))
                tags = get_frame_tags(dataset)
                for slice_index, frame_index in indices:
                    image = _decode_frame(dataset, frame_index, tags[frame_index], self.shape[1:])
                    images[slice_index][image.tobytes()] = image
        for slice_index, unique_images in enumerate(images):
            if len(unique_images) > 1 and not self.has_directions:
                raise StudyError(
                    f"{self.subject} has {len(unique_images)} different images at slice "
                    f"{slice_index + 1}, and no tag distinguishes them. {_REMEDY}"
                )
        array = np.stack(
            [combine_directions(list(unique_images.values())) for unique_images in images]
        )
        return Volume(array, Grid(self.shape, np.reshape(self.affine, (4, 4))))

    def is_phantom(self) -> bool:
        """Return False, since phantoms are never written as DICOM."""
        return False

    def read_headers(self) -> list[Dataset]:
        """Return the header of each slice's first file, in slice order and once per file."""
        headers = {}
        for slice_index, ((file, _), *_) in enumerate(self.slices):
            if file not in headers:
                with self._translate_read_errors(slice_index):
                    headers[file] = _read_dataset(file, pixels=False)
        return list(headers.values())

    def hash_content(self, hash_file: FileHasher) -> str:
        """Return a hash of each slice's file contents and frame indices, or raise `StudyError`."""
        slices = []
        for slice_index, images in enumerate(self.slices):
            with self._translate_read_errors(slice_index):
                # The order of a slice's images, and their duplicates, can depend on file names.
                slices.append(
                    sorted({(hash_file(file), frame_index) for file, frame_index in images})
                )
        return compute_fingerprint(slices)

    def _group_images_by_file(self) -> dict[SourceFile, list[tuple[int, int]]]:
        """Return each file's (slice index, frame index) pairs, so that it is read only once."""
        indices = defaultdict(list)
        for slice_index, images in enumerate(self.slices):
            for file, frame_index in images:
                indices[file].append((slice_index, frame_index))
        return indices

    @contextmanager
    def _translate_read_errors(self, slice_index: int) -> Iterator[None]:
        try:
            with suppress_pydicom_warnings():
                yield
        except MemoryError:
            raise
        except Exception as error:  # Exception types vary by decoder, and may quote the file.
            cause = error.strerror if isinstance(error, OSError) else None
            raise StudyError(
                f"{self.subject} cannot be read at slice {slice_index + 1}: "
                f"{cause or 'the file is corrupt, truncated, or uses an unsupported compression'}. "
                f"{_REMEDY}"
            ) from error


def _build_grid(stack: Stack, subject: str) -> Grid:
    positions, plane = stack.positions_lps_mm, stack.header.plane
    if len(positions) < 2:
        raise StudyError(f"{subject} has only one slice. {_REMEDY}")
    gaps_mm = np.diff(positions @ stack.directions[0])
    median_gap_mm, max_gap_index = median_low(gaps_mm), int(np.argmax(gaps_mm))
    if gaps_mm[max_gap_index] > 1.5 * median_gap_mm:
        raise StudyError(
            f"{subject} has a {gaps_mm[max_gap_index]:.1f} mm gap after slice {max_gap_index + 1}; "
            f"its other slices are {median_gap_mm:.1f} mm apart. {_MISSING_FILE_REMEDY}"
        )
    acquisition = stack.header.acquisition
    nominal_gap_mm = acquisition.slice_spacing_mm
    if nominal_gap_mm and median_gap_mm > 1.9 * max(nominal_gap_mm, acquisition.thickness_mm or 0):
        raise StudyError(
            f"{subject} has gaps of {median_gap_mm:.1f} mm between slices that were acquired "
            f"{nominal_gap_mm:.1f} mm apart. {_MISSING_FILE_REMEDY}"
        )
    steps_mm = stack.directions * np.array([gaps_mm.mean(), *plane.spacing_mm])[:, None]
    expected_positions = positions[0] + np.arange(len(positions))[:, None] * steps_mm[0]
    errors_mm = np.linalg.norm(positions - expected_positions, axis=1)
    if errors_mm.max() > _MAX_POSITION_ERROR_MM:
        raise StudyError(
            f"{subject} is not on a regular grid: slice {np.argmax(errors_mm) + 1} is "
            f"{errors_mm.max():.1f} mm from its expected position. {_REMEDY}"
        )
    return Grid.from_steps((len(positions), plane.rows, plane.columns), positions[0], steps_mm)


def _check_image_counts(slices: list[list[Frame]], subject: str, b_value: float) -> None:
    """Raise `StudyError` if a slice lacks a diffusion direction, which would alter its contrast."""
    counts = [len({(f.instance_number, f.index_in_file) for f in frames}) for frames in slices]
    expected_count = max(1, median_low(counts))
    for slice_index, count in enumerate(counts):
        if count < expected_count:
            raise StudyError(
                f"{subject} has a gap at slice {slice_index + 1}, with {count} of its "
                f"{expected_count} images at b={b_value:g}. {_MISSING_FILE_REMEDY}"
            )


def _read_dataset(file: SourceFile, *, pixels: bool) -> Dataset:
    content = file.read(limits.MAX_FILE_BYTES if pixels else limits.MAX_HEADER_BYTES)
    return parse_dataset(content, pixels=pixels)[0]


def _fill_transfer_syntax(dataset: Dataset) -> Dataset:
    """Infer the transfer syntax of a file that has no preamble, and therefore declares none."""
    if "TransferSyntaxUID" not in dataset.file_meta:
        implicit, _ = dataset.original_encoding
        syntax = ImplicitVRLittleEndian if implicit else ExplicitVRLittleEndian
        dataset.file_meta.TransferSyntaxUID = syntax
    return dataset


def _decode_frame(
    dataset: Dataset, frame_index: int, tags: Tags, shape: tuple[int, ...]
) -> NDArray[np.float32]:
    stored_values = pixel_array(dataset, index=frame_index).reshape(shape)
    # Philips may move the scale of an ADC map into the real-world mapping.
    tag_prefix = "Rescale" if "RescaleSlope" in tags else "RealWorldValue"
    slope, intercept = (
        tags.get_number(f"{tag_prefix}Slope"),
        tags.get_number(f"{tag_prefix}Intercept"),
    )
    if slope is None and tags.get_values(f"{tag_prefix}Slope"):
        raise ValueError("the rescale slope is not a number")
    image = stored_values.astype(np.float32) * np.float32(slope or 1) + np.float32(intercept or 0)
    if not np.isfinite(image).all():
        raise ValueError("the rescaled pixels are not finite")
    return image
