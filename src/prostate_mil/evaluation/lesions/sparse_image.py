"""Detection maps and lesion masks as lists of their non-zero voxels.

Lesions fill a small fraction of a scan, so after decompression no step touches the whole volume.
"""

import math
import os
import struct
import zlib
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
import SimpleITK as sitk
from numpy.typing import NDArray

from prostate_mil.errors import StudyError
from prostate_mil.image.geometry import Grid, Mask, Volume
from prostate_mil.image.io import read_mask, read_volume
from prostate_mil.image.itk import get_itk_grid
from prostate_mil.image.limits import MAX_VOXELS

_GZIP_WBITS = 16 + zlib.MAX_WBITS
_HEADER_READ_BYTES = 4096
_NIFTI_HEADER_BYTES = 348
_NIFTI_DATA_OFFSET = 352
# sizeof_hdr, dim[0], dim[1:4], vox_offset, qform_code, sform_code and the three srow vectors.
_NIFTI_FIELDS = struct.Struct("<i36x4h60xf140x2h24x12f")
_MAX_FAST_PATH_SKEW = 1e-4
# SimpleITK raises TypeError for a path that is not valid in the locale's encoding.
_READ_ERRORS = (OSError, RuntimeError, TypeError, ValueError, zlib.error)


@dataclass(frozen=True)
class SparseImage:
    """The non-zero voxels of an image."""

    grid: Grid
    flat_indices: NDArray[np.intp]
    """Ascending indices into the flattened array."""
    values: NDArray[Any]

    @classmethod
    def from_array(cls, array: NDArray[Any], grid: Grid) -> Self:
        """Copy the non-zero voxels of `array`."""
        voxels = array.reshape(-1)
        flat_indices = np.flatnonzero(voxels != 0)
        return cls(grid, flat_indices, voxels[flat_indices])

    @property
    def coordinates(self) -> NDArray[np.intp]:
        """The (slice, row, column) index of each voxel, with shape [3, voxels]."""
        return np.array(np.unravel_index(self.flat_indices, self.grid.shape))


def read_detection_map(path: Path) -> SparseImage:
    """Read a detection map as float32 confidences.

    Raises:
        StudyError: The file is unreadable, or has a negative or non-finite value.
    """
    image = _read_plain_nifti(path) or _read_with_validation(path, read_volume)
    values = image.values.astype(np.float32)
    if len(invalid := values[~(np.isfinite(values) & (values >= 0))]):
        raise StudyError(
            f"{path.name} contains the confidence {invalid[0]:g}; confidences must be finite and "
            "not negative. Set the background to 0, and convert logits to probabilities."
        )
    # A float64 value can round to 0.
    return SparseImage(image.grid, image.flat_indices[values > 0], values[values > 0])


def read_lesion_mask(path: Path) -> SparseImage:
    """Read a lesion mask, in which every non-zero label is csPCa.

    Raises:
        StudyError: The file is unreadable, or its values are not integer labels.
    """
    image = _read_plain_nifti(path)
    if image and ((image.values >= 1) & (image.values <= 255) & (image.values % 1 == 0)).all():
        return image
    return _read_with_validation(path, read_mask)


def _read_with_validation(path: Path, read_image: Callable[[Path], Volume | Mask]) -> SparseImage:
    image = read_image(path)
    return SparseImage.from_array(image.array, image.grid)


def _read_plain_nifti(path: Path) -> SparseImage | None:
    """Read an intact .nii.gz file with an ordinary 3-D header, or return None.

    ITK ignores the gzip checksum, so `image.io` decompresses a file a second time to verify it,
    which takes most of the time of an evaluation. Here the checksum is computed from the voxels
    that ITK returned. It also differs if ITK rescaled or byte-swapped them, and every file that
    fails is left to `image.io`, which either reads it or explains the error.
    """
    if not path.name.endswith(".nii.gz"):
        return None
    with suppress(*_READ_ERRORS):
        with path.open("rb") as file:
            decompressor = zlib.decompressobj(_GZIP_WBITS)
            header = decompressor.decompress(file.read(_HEADER_READ_BYTES), _NIFTI_DATA_OFFSET)
            file.seek(-8, os.SEEK_END)
            expected_checksum = int.from_bytes(file.read(4), "little")
        if len(header) == _NIFTI_DATA_OFFSET and _is_plain_header(header):
            image = sitk.ReadImage(path, imageIO="NiftiImageIO")
            array = sitk.GetArrayViewFromImage(image)
            is_scalar_volume = array.ndim == 3 and array.dtype.kind in "uif"
            if is_scalar_volume and zlib.crc32(array.data, zlib.crc32(header)) == expected_checksum:
                return SparseImage.from_array(array, get_itk_grid(image))
    return None


def _is_plain_header(header: bytes) -> bool:
    """Return whether `header` is little-endian NIfTI-1, 3-D, with perpendicular patient axes."""
    fields = _NIFTI_FIELDS.unpack_from(header)
    header_size, rank, *shape, data_offset, qform_code, sform_code = fields[:8]
    if (header_size, rank, data_offset) != (_NIFTI_HEADER_BYTES, 3, _NIFTI_DATA_OFFSET):
        return False
    if min(shape) < 2 or math.prod(shape) > MAX_VOXELS:
        return False
    if qform_code:
        return True
    axes = np.reshape(fields[8:], (3, 4))[:, :3]
    lengths = np.linalg.norm(axes, axis=0)
    skew = np.abs(axes.T @ axes - np.diag(lengths**2))
    return bool(sform_code and (skew < _MAX_FAST_PATH_SKEW * np.outer(lengths, lengths)).all())
