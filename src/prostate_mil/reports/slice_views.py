"""Square display slices centered on the gland, in radiological orientation.

In-plane positions are normalized (x, y) coordinates from 0 to 1, measured from the top left corner,
so they apply to any image size.
"""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np
from contourpy import contour_generator
from numpy.typing import NDArray
from scipy import ndimage

from prostate_mil.data.prepared import TRANSITION_ZONE, DisplayImages
from prostate_mil.image.geometry import Floats, Grid, Mask, Volume
from prostate_mil.image.resampling import resample_mask, resample_volume
from prostate_mil.inference.result import Region

QuantizedImage = NDArray[np.uint8]
"""[slice, row, column], from 0 to 255."""

ADC_WINDOW = (200, 2400)
"""Display window in 1e-6 mm2/s. It is fixed so that gray levels are comparable across studies."""

_MARGIN_MM, _MIN_MARGIN_MM = 20, 6
_MAX_PIXEL_COUNT = 2_000_000
_COARSE_PIXEL_MM = 0.9
_MAX_CONTOUR_POINTS = 64
_WINDOW_MAX_TO_MEDIAN_RATIO = 2.4
_MIN_MARKER_RADIUS_MM = 4.0


class FindingMarker(NamedTuple):
    """The circle that marks a finding. `x`, `y` and `radius` are normalized coordinates."""

    rank: int
    slice_index: int
    x: float
    y: float
    radius: float


@dataclass(frozen=True, eq=False)
class SliceViews:
    """The images, outlines and markers of a study, resampled for display."""

    display_images: DisplayImages
    grid: Grid
    """Parallel to the T2's slices and in LPS order, so the patient's right is on the left."""
    detection: Volume | None = None
    """The lesions to outline. Without it, regions are circled."""

    @classmethod
    def from_images(cls, display_images: DisplayImages, detection: Volume | None = None) -> Self:
        """Return views of all T2 slices, at T2 resolution up to `_MAX_PIXEL_COUNT` pixels."""
        t2_grid, gland_grid = display_images.t2.grid, display_images.gland.grid
        extent_mm = (gland_grid.shape * gland_grid.spacing_mm)[1:]
        side_mm = max(extent_mm.min() + 2 * _MARGIN_MM, extent_mm.max() + 2 * _MIN_MARGIN_MM)
        size_px = np.rint(side_mm / t2_grid.spacing_mm[1:])
        corner = np.rint(
            t2_grid.to_index(gland_grid.origin_lps_mm)[1:] + (gland_grid.shape[1:] - size_px) / 2
        )
        grid = t2_grid.crop_to_shape((0, *corner), (t2_grid.shape[0], *size_px))
        max_side_px = math.isqrt(_MAX_PIXEL_COUNT // t2_grid.shape[0])
        return cls(
            display_images,
            grid.resize_to_shape(
                np.minimum(grid.shape, (t2_grid.shape[0], max_side_px, max_side_px))
            ),
            detection,
        )

    def select_slices(self, indices: range) -> Self:
        """Return views of the slices at `indices`, so that the others are not resampled."""
        shape = (len(indices), *self.grid.shape[1:])
        steps_mm = self.grid.steps_mm * [[indices.step], [1], [1]]
        origin = self.grid.to_lps((indices.start, 0, 0))
        return replace(self, grid=Grid.from_steps(shape, origin, steps_mm))

    @property
    def side_mm(self) -> float:
        """The width of a slice."""
        return float(self.grid.shape[2] * self.grid.spacing_mm[2])

    @cached_property
    def slice_numbers(self) -> list[int]:
        """The source slice number of each slice, in the numbering of `Finding.slice`."""
        positions = (self.grid.to_lps((index, 0, 0)) for index in range(self.grid.shape[0]))
        return [self.display_images.get_slice_number(position) for position in positions]

    @cached_property
    def sequences(self) -> dict[str, QuantizedImage]:
        """The windowed images, keyed by `T2`, `DWI` if the study has one, and `ADC`."""
        is_native = np.allclose(
            self.grid.spacing_mm[1:], self.display_images.t2.grid.spacing_mm[1:]
        )
        t2, dwi, adc = self.display_images.t2, self.display_images.dwi, self.display_images.adc
        images = {
            "T2": _apply_window(
                resample_volume(t2, self.grid, nearest=is_native), *self._compute_window(t2)
            )
        }
        if dwi:
            resampled = resample_volume(dwi, self._coarse_grid)
            images["DWI"] = _apply_window(resampled, *self._compute_window(dwi))
        return images | {"ADC": _apply_window(resample_volume(adc, self._coarse_grid), *ADC_WINDOW)}

    def resample_overlay(self, volume: Volume) -> QuantizedImage:
        """Resample the map `volume` to these slices, and scale its maximum to 255."""
        return _apply_window(
            resample_volume(volume, self._coarse_grid), 0, float(volume.array.max()) or 1
        )

    @cached_property
    def outlines(self) -> list[dict[str, list[Floats]]]:
        """For each slice, the contours [point, (x, y)] of `zone`, `gland` and lesion `region`s."""
        lesions = np.zeros(self._coarse_grid.shape, np.uint8)
        if self.detection:
            mask = Mask((self.detection.array > 0).view(np.uint8), self.detection.grid)
            lesions = resample_mask(mask, self._coarse_grid).array
        gland = resample_mask(self.display_images.gland, self._coarse_grid).array
        return [
            {
                "zone": _trace_contours(labels == TRANSITION_ZONE),
                "gland": _trace_contours(labels > 0),
                "region": _trace_contours(is_lesion > 0),
            }
            for labels, is_lesion in zip(gland, lesions, strict=True)
        ]

    def locate_marker(self, finding: Region) -> FindingMarker:
        """Return the marker of `finding`, in the slice nearest to it."""
        index = self.grid.to_index(finding.position_lps_mm)
        _, y, x = ((index + 0.5) / self.grid.shape).tolist()
        # Add 1 mm so that the circle does not cover the finding.
        radius_mm = max(finding.size_mm / 2 + 1, _MIN_MARKER_RADIUS_MM)
        slice_index = int(abs(np.subtract(self.slice_numbers, finding.slice)).argmin())
        return FindingMarker(finding.rank, slice_index, x, y, radius_mm / self.side_mm)

    def get_initial_slice_index(self, findings: tuple[Region, ...]) -> int:
        """Return the slice index of the top-ranked finding, or the middle one without any."""
        return self.locate_marker(findings[0]).slice_index if findings else self.grid.shape[0] // 2

    def _compute_window(self, volume: Volume) -> tuple[float, float]:
        """Return the display window of `volume`, computed from the gland's voxels only.

        A bright bladder or lymph node would otherwise make the gland too dark.
        """
        gland_values = resample_volume(volume, self.display_images.gland.grid, nearest=True).array
        gland_values = gland_values[self.display_images.gland.array > 0]
        window_max = max(
            float(gland_values.max()),
            _WINDOW_MAX_TO_MEDIAN_RATIO * float(np.median(gland_values[::7])),
        )
        return 0, min(window_max, 255) or 255

    @cached_property
    def _coarse_grid(self) -> Grid:
        """A grid finer than diffusion images, but several times faster to fill than `grid`."""
        side_px = math.ceil(self.side_mm / _COARSE_PIXEL_MM)
        return self.grid.resize_to_shape(
            np.minimum(self.grid.shape, (self.grid.shape[0], side_px, side_px))
        )


def _apply_window(volume: Volume, window_min: float, window_max: float) -> QuantizedImage:
    scaled = (volume.array - np.float32(window_min)) * np.float32(255 / (window_max - window_min))
    return np.asarray(scaled.clip(0, 255) + 0.5, np.uint8)


def _trace_contours(mask: NDArray[np.bool_]) -> list[Floats]:
    """Return the smoothed contours of the 2-D `mask`, in normalized coordinates."""
    if not mask.any():
        return []
    contours = []
    for line in contour_generator(z=np.pad(mask, 1)).lines(0.5):
        # Smoothing removes the staircase pattern of the pixel boundaries.
        smoothed = ndimage.gaussian_filter1d(np.asarray(line)[:-1], 1.5, axis=0, mode="wrap")
        points = smoothed[:: math.ceil(len(smoothed) / _MAX_CONTOUR_POINTS)]
        contours.append((points - 0.5) / mask.shape[::-1])
    return contours
