"""Storage of a prepared study's arrays in one safetensors file."""

import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open
from safetensors.numpy import load_file, save

from prostate_mil.data.prepared import (
    TRANSITION_ZONE,
    DisplayImages,
    PreparedStudy,
    PreparedStudyMetadata,
)
from prostate_mil.data.quantization import Voxels, quantize_heatmap
from prostate_mil.errors import StudyError
from prostate_mil.image.geometry import Box, Grid, Mask, Volume, get_box_start

_DISPLAY_DTYPES = {"t2": np.uint8, "dwi": np.uint8, "adc": np.uint16}
_MARGIN_LABEL_OFFSET = TRANSITION_ZONE
"""A margin voxel is stored as the label of its nearest zone plus this offset."""

# The keys are part of the cohort format, so they must not follow a renamed field.
_VOXELS_KEY = "voxels"
_LESIONS_KEY = "packed_lesions"
_KEYS_BY_FIELD = {
    "box_corner": "box_corner",
    "heatmap": "heat",
    "heatmap_step": "heat_step",
    "heatmap_row_sums": "row_heat",
    "compressed_labels": "packed_gland",
}


class LazyVoxels:
    """The voxels in an open safetensors file. Indexing reads only the requested box."""

    def __init__(self, file: safe_open) -> None:
        # The slice owns a reference to the memory map, so it stays valid after `file` is closed.
        self._slice = file.get_slice(_VOXELS_KEY)
        self.shape: tuple[int, ...] = tuple(self._slice.get_shape())

    def __getitem__(self, box: Box) -> Voxels:
        voxels: Voxels = self._slice[box]
        return voxels


@dataclass(frozen=True, eq=False)
class PatchSource:
    """The arrays that `sample_bag` needs. Heatmap and labels cover only the region's box."""

    voxels: Voxels | LazyVoxels
    box_corner: NDArray[np.int64]
    """The index in `voxels` at which the bounding box starts."""
    heatmap: NDArray[np.uint8]
    """Quantized. Multiply by `heatmap_step` to get the heatmap's values."""
    heatmap_step: NDArray[np.float32]
    heatmap_row_sums: NDArray[np.float64]
    """The sum of each row of `heatmap`, precomputed to speed up sampling."""
    compressed_labels: NDArray[np.uint8]

    @classmethod
    def from_study(cls, study: PreparedStudy) -> Self:
        """Build the source of a study in memory."""
        box = study.region.get_bounding_box()
        gland, region = study.gland.array[box], study.region.array[box]
        heatmap, step = quantize_heatmap(study.heatmap.array[box])
        return cls(
            voxels=study.voxels,
            box_corner=get_box_start(box),
            heatmap=heatmap,
            heatmap_step=np.array([step]),
            heatmap_row_sums=heatmap.sum(axis=2, dtype=np.float64),
            compressed_labels=_compress_labels(
                np.where(region > gland, region + _MARGIN_LABEL_OFFSET, gland)
            ),
        )

    @classmethod
    def from_file(cls, path: Path) -> Self:
        """Open `path` with lazily read voxels. Unlike `load_arrays`, this skips the checksum."""
        with _translate_file_errors(path), safe_open(path, framework="numpy") as file:
            fields = {field: file.get_tensor(key) for field, key in _KEYS_BY_FIELD.items()}
            return cls(LazyVoxels(file), **fields)

    def decompress_labels(self) -> NDArray[np.uint8]:
        """Return the labels of the gland and its margin, with the shape of `heatmap`."""
        return _decompress_labels(self.compressed_labels, self.heatmap.shape)


def save_arrays(study: PreparedStudy, path: Path) -> None:
    """Write the arrays and grids of `study` to `path`, with a checksum."""
    source, images = PatchSource.from_study(study), study.display_images
    arrays: dict[str, NDArray[Any]] = {
        _VOXELS_KEY: study.voxels,
        **{key: getattr(source, field) for field, key in _KEYS_BY_FIELD.items()},
        "scan.gland": _compress_labels(images.gland.array),
    }
    if study.lesions:
        arrays[_LESIONS_KEY] = _compress_labels(study.lesions.array)
    grids = {_VOXELS_KEY: study.grid, "source": images.source_grid, "gland": images.gland.grid}
    for name, dtype in _DISPLAY_DTYPES.items():
        if volume := getattr(images, name):
            arrays[f"scan.{name}"], grids[name] = volume.array.astype(dtype), volume.grid
    for name, grid in grids.items():
        arrays |= {f"{name}.shape": np.array(grid.shape), f"{name}.affine": grid.affine}
    arrays = {key: np.ascontiguousarray(array) for key, array in arrays.items()}
    path.write_bytes(save(arrays | {"checksum": np.array([_compute_checksum(arrays)])}))


def read_verified_arrays(path: Path) -> dict[str, NDArray[Any]]:
    """Return every array in `path` by key.

    Raises:
        StudyError: If the file is unreadable or fails its checksum.
    """
    with _translate_file_errors(path):
        arrays = load_file(path)
        if arrays.pop("checksum")[0] != _compute_checksum(arrays):
            raise OSError("checksum mismatch")
    return arrays


def load_arrays(metadata: PreparedStudyMetadata, path: Path) -> PreparedStudy:
    """Return the study that `save_arrays` wrote to `path`, after verifying its checksum."""
    arrays = read_verified_arrays(path)

    def get_grid(name: str) -> Grid:
        return Grid(tuple(arrays[f"{name}.shape"]), arrays[f"{name}.affine"])

    def get_display_volume(name: str) -> Volume:
        return Volume(arrays[f"scan.{name}"], get_grid(name))

    voxels, grid, display_gland_grid = arrays[_VOXELS_KEY], get_grid(_VOXELS_KEY), get_grid("gland")
    source = PatchSource(voxels, **{field: arrays[key] for field, key in _KEYS_BY_FIELD.items()})
    box = tuple(map(slice, source.box_corner, source.box_corner + source.heatmap.shape))
    heatmap, labels = np.zeros(grid.shape, np.float32), np.zeros(grid.shape, np.uint8)
    heatmap[box], labels[box] = source.heatmap * source.heatmap_step, source.decompress_labels()
    is_margin = labels > _MARGIN_LABEL_OFFSET
    gland = Mask(labels * ~is_margin, grid)
    region = Mask(np.where(is_margin, labels - _MARGIN_LABEL_OFFSET, labels), grid)
    display_labels = _decompress_labels(arrays["scan.gland"], display_gland_grid.shape)
    images = DisplayImages(
        t2=get_display_volume("t2"),
        dwi=get_display_volume("dwi") if "scan.dwi" in arrays else None,
        adc=get_display_volume("adc"),
        gland=Mask(display_labels, display_gland_grid),
        source_grid=get_grid("source"),
    )
    lesions = None
    if _LESIONS_KEY in arrays:
        lesions = Mask(_decompress_labels(arrays[_LESIONS_KEY], grid.shape), grid)
    return PreparedStudy(metadata, voxels, Volume(heatmap, grid), gland, region, images, lesions)


@contextmanager
def _translate_file_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, KeyError, TypeError, ValueError, SafetensorError) as error:
        raise StudyError(f"{path} is corrupt ({error}). Run `prepare` again.") from error


def _compute_checksum(arrays: dict[str, NDArray[Any]]) -> int:
    checksum = 0
    for key, array in sorted(arrays.items()):
        checksum = zlib.crc32(f"{key} {array.dtype} {array.shape}".encode(), checksum)
        checksum = zlib.crc32(array.data, checksum)
    return checksum


def _compress_labels(labels: NDArray[np.uint8]) -> NDArray[np.uint8]:
    return np.frombuffer(zlib.compress(labels.tobytes(), 1), np.uint8)


def _decompress_labels(compressed: NDArray[np.uint8], shape: tuple[int, ...]) -> NDArray[np.uint8]:
    return np.frombuffer(zlib.decompress(compressed.data), np.uint8).reshape(shape)
