"""Reading and writing single-file images: NIfTI, NRRD and MHA."""

import errno
import gzip
import math
import os
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from zipfile import BadZipFile

import numpy as np
import SimpleITK as sitk
from numpy.typing import NDArray

from prostate_mil.errors import StudyError
from prostate_mil.image import limits
from prostate_mil.image.geometry import Grid, Mask, Volume
from prostate_mil.image.itk import convert_to_itk, get_itk_grid

# By default, ITK rejects axes that rounding has made slightly non-orthogonal.
os.environ.setdefault("ITK_NIFTI_SFORM_PERMISSIVE", "1")

_MAX_AXIS_SKEW = 0.01
_PHANTOM_NOTE = "prostate-mil phantom"
_CHUNK_BYTES = 2**20
_NIFTI_HEADER_BYTES = 352
_COMPRESSED_HEADER_PATTERN = re.compile(
    rb"CompressedData *= *True.*?ElementDataFile *= *LOCAL\r?\n"  # MHA
    rb"|\nencoding: *gz.*?\n\r?\n",  # NRRD
    re.DOTALL | re.IGNORECASE,
)


def read_volume(path: Path) -> Volume:
    """Read a 3-D intensity image.

    Raises:
        StudyError: If the file is missing, corrupt, too large or not 3-D.
    """
    return Volume(*_read_image(path))


def read_mask(path: Path) -> Mask:
    """Read a 3-D label image.

    Raises:
        StudyError: As `read_volume`, or if the values are not integers from 0 to 255.
    """
    array, grid = _read_image(path)
    labels = np.rint(array) if array.dtype.kind == "f" else array
    is_integer = labels is array or np.allclose(array, labels, atol=0.01, rtol=0)
    if not (is_integer and labels.min() >= 0 and labels.max() <= 255):
        raise StudyError(
            f"{path.name} is not a mask: its values must be integers from 0 to 255. "
            "If it holds probabilities, threshold it first."
        )
    return Mask(labels, grid)


def write_image(image: Volume | Mask, path: Path, *, phantom: bool = False) -> None:
    """Write `image` in the format of the suffix of `path`. `phantom` marks it as simulated."""
    itk_image = convert_to_itk(image)
    if phantom:
        itk_image.SetMetaData("ITK_FileNotes", _PHANTOM_NOTE)
    sitk.WriteImage(itk_image, _convert_to_itk_path(path), useCompression=True, compressionLevel=1)
    if path.name.endswith(".nii.gz"):
        # ITK ignores a full disk. A complete gzip file ends with its uncompressed size.
        size = (_NIFTI_HEADER_BYTES + image.array.nbytes) % 2**32
        if not path.read_bytes().endswith(size.to_bytes(4, "little")):
            raise OSError(f"{path} was cut short while it was written. Is the disk full?")


def is_phantom(path: Path) -> bool:
    """Return whether `write_image` marked the file as simulated."""
    reader = _read_header(path)
    return _PHANTOM_NOTE in map(reader.GetMetaData, reader.GetMetaDataKeys())


def _convert_to_itk_path(path: Path) -> str:
    """Return the string whose UTF-8 encoding, which SimpleITK opens, is the bytes of `path`.

    Under an ASCII locale, `str(path)` holds surrogate escapes, which SimpleITK rejects.
    """
    try:
        return os.fsencode(path).decode()
    except UnicodeDecodeError as error:
        raise OSError(errno.EILSEQ, "the path is not valid UTF-8", str(path)) from error


def _read_header(path: Path) -> sitk.ImageFileReader:
    reader = sitk.ImageFileReader()
    reader.SetFileName(_convert_to_itk_path(path))
    reader.ReadImageInformation()
    return reader


@contextmanager
def translate_read_errors(path: Path) -> Iterator[None]:
    """Convert the exceptions from reading `path` into a one-line `StudyError`."""
    try:
        yield
    except StudyError:
        raise
    except (OSError, RuntimeError, EOFError, ValueError, zlib.error, BadZipFile) as error:
        cause = error.strerror if isinstance(error, OSError) else None
        raise StudyError(
            f"{path.name} cannot be read: "
            f"{cause or 'it is corrupt, truncated, or not in the format of its suffix'}. "
            "Copy or convert it again."
        ) from error


@contextmanager
def _suppress_itk_warnings() -> Iterator[None]:
    """Disable ITK's terminal warnings, which concern headers that this module validates."""
    was_enabled = sitk.ProcessObject.GetGlobalWarningDisplay()
    sitk.ProcessObject.SetGlobalWarningDisplay(False)
    try:
        yield
    finally:
        sitk.ProcessObject.SetGlobalWarningDisplay(was_enabled)


def _read_image(path: Path) -> tuple[NDArray[Any], Grid]:
    with translate_read_errors(path), _suppress_itk_warnings():
        with path.open("rb") as file:
            prefix = file.read(2**14)
        reader = _read_header(path)
        _check_shape(reader, path)
        if reader.HasMetaDataKey("vox_offset"):
            _check_nifti(reader, path, is_compressed=prefix.startswith(b"\x1f\x8b"))
        elif header := _COMPRESSED_HEADER_PATTERN.search(prefix):
            _check_compressed_data(path, header.end())
        image = reader.Execute()
        while image.GetDimension() > 3:
            image = image[..., 0]
        array = sitk.GetArrayFromImage(image)
        if array.dtype.kind == "c":
            raise StudyError(f"{path.name} holds complex numbers. Save their magnitude.")
        return array, get_itk_grid(image)


def _check_shape(reader: sitk.ImageFileReader, path: Path) -> None:
    size = reader.GetSize()
    volume_count = math.prod(size[3:]) * reader.GetNumberOfComponents()
    if volume_count > 1:
        raise StudyError(
            f"{path.name} is 4-D, with {volume_count} volumes or channels. "
            "Save the one to use, such as the highest b-value, as a 3-D file."
        )
    if len(size) < 3:
        raise StudyError(f"{path.name} is a single slice. Save the complete volume as a 3-D file.")
    limits.check_voxel_count(math.prod(size), path.name)


def _check_nifti(reader: sitk.ImageFileReader, path: Path, *, is_compressed: bool) -> None:
    """Detect what ITK accepts silently: truncation, checksum errors and sheared axes."""
    get_field = reader.GetMetaData
    expected_bytes = (
        float(get_field("vox_offset")) + math.prod(reader.GetSize()) * int(get_field("bitpix")) // 8
    )
    actual_bytes = path.stat().st_size
    if is_compressed:
        with gzip.open(path) as stream:
            actual_bytes = stream.seek(int(expected_bytes))
            # gzip verifies the checksum only on reaching the end of the stream.
            stream.read(_CHUNK_BYTES)
    if actual_bytes < expected_bytes:
        raise EOFError
    has_sform, has_qform = int(get_field("sform_code")), int(get_field("qform_code"))
    if not has_sform and not has_qform:
        raise StudyError(
            f"{path.name} has no position in patient space: it has neither a qform nor an sform. "
            "Convert it again from the DICOM."
        )
    if not has_qform:
        axes = np.array([get_field(f"srow_{axis}").split()[:3] for axis in "xyz"], dtype=float)
        axes /= np.linalg.norm(axes, axis=0)
        if not np.allclose(axes.T @ axes, np.eye(3), atol=_MAX_AXIS_SKEW):
            raise StudyError(
                f"{path.name} has sheared axes. Resample it onto orthogonal axes first."
            )


def _check_compressed_data(path: Path, data_offset: int) -> None:
    """Detect a truncated or corrupt compressed stream, for which ITK returns partial data."""
    decompressor, total_bytes = zlib.decompressobj(zlib.MAX_WBITS | 32), 0
    with path.open("rb") as file:
        file.seek(data_offset)
        while not decompressor.eof:
            compressed = decompressor.unconsumed_tail or file.read(_CHUNK_BYTES)
            chunk_bytes = len(decompressor.decompress(compressed, _CHUNK_BYTES))
            total_bytes += chunk_bytes
            if not (compressed or chunk_bytes) or total_bytes > limits.MAX_FILE_BYTES:
                raise EOFError
