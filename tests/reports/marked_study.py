"""A synthetic study of a tilted gland with one marker at a known position.

The marker is 10 mm left of, 7 mm posterior to and 6 mm superior to the gland's center. The center
is in slice 9 of 17 and the slice spacing is 3 mm, so the marker is in slice 11, counted from the
inferior end.
"""

import numpy as np
from pydicom.valuerep import DSfloat

from prostate_mil.data.study import Study, StudyInfo
from prostate_mil.image.geometry import Grid, Mask, Volume
from tests.readers import synthetic_dicom

TILT_RADIANS = np.radians(20)
SUPERIOR, POSTERIOR, LEFT = AXES = np.array(
    [
        [0, np.sin(TILT_RADIANS), np.cos(TILT_RADIANS)],
        [0, np.cos(TILT_RADIANS), -np.sin(TILT_RADIANS)],
        [1, 0, 0],
    ]
)
CENTER_LPS_MM = np.array([5.0, -10.0, 30.0])
MARKER_LPS_MM = CENTER_LPS_MM + 10 * LEFT + 7 * POSTERIOR + 6 * SUPERIOR
MARKER_SLICE_NUMBER, SLICE_COUNT = 11, 17
VIEW_SIZE_MM = 76
"""The side of a slice view: the gland's anteroposterior 36 mm plus two margins of 20 mm."""

DEFAULT_AXES = np.eye(3, dtype=int)
FLIPPED_AXES = np.diag([-1, 1, -1])
"""Slices from superior to inferior, and columns toward the patient's right."""
TRANSPOSED_AXES = np.array([[0, 0, -1], [0, -1, 0], [-1, 0, 0]])
"""Every axis reversed, with the slices along the last axis."""


def create_grid(axis_order, pixel_mm, slice_mm=3.0):
    """Return a grid centered on the gland, with its axes permuted and flipped by `axis_order`."""
    spacing = np.array([slice_mm, pixel_mm, 1.1 * pixel_mm])
    shape = abs(axis_order) @ np.rint([3 * SLICE_COUNT, 100, 120] / spacing).astype(int)
    steps = axis_order @ (AXES * spacing[:, None])
    return Grid.from_steps(shape, CENTER_LPS_MM - (shape - 1) / 2 @ steps, steps)


def _compute_offsets_mm(grid):
    return (grid.to_lps(np.moveaxis(np.indices(grid.shape), 0, -1)) - CENTER_LPS_MM) @ AXES.T


def _simulate_tissue(grid):
    offsets_mm = _compute_offsets_mm(grid)
    gland = np.linalg.norm(offsets_mm / (17, 18, 22), axis=-1) < 1
    transition_zone = np.linalg.norm((offsets_mm + np.array([0, 6, 0])) / (11, 9, 12), axis=-1) < 1
    marker = np.exp(-np.square(offsets_mm - (6, 7, 10)).sum(axis=-1) / 32)
    is_bladder = (offsets_mm[..., 1] < -24) & (offsets_mm[..., 0] > 0)
    background = 1 + 0.05 * np.sin(offsets_mm / 3).sum(axis=-1) + 0.6 * is_bladder
    return gland * (1 + transition_zone), marker, background


def create_study(axis_order=DEFAULT_AXES, slice_mm=3.0, t2_pixel_mm=0.8):
    """Return the study and its zone mask."""
    t2_grid, diffusion_grid = (
        create_grid(axis_order, t2_pixel_mm, slice_mm),
        create_grid(axis_order, 2.0),
    )
    zones, marker, background = _simulate_tissue(t2_grid)
    # Quality control rejects a T2 that is too similar to the ADC.
    noise = np.random.default_rng(0).normal(0, 12, t2_grid.shape)
    height_mm, depth_mm, _ = np.moveaxis(_compute_offsets_mm(t2_grid), -1, 0)
    # A bright posterior zone and ischioanal fat, by which quality control tells front from back.
    background += 0.3 * ((zones > 0) & (depth_mm > 4)) + 0.4 * ((depth_mm > 24) & (height_mm < 0))
    t2 = Volume(500 * background * (1 - 0.7 * marker) + noise, t2_grid)
    _, marker, background = _simulate_tissue(diffusion_grid)
    dwi = Volume(100 / background * (1 + 3 * marker), diffusion_grid)
    adc = Volume(1400 * background * (1 - 0.6 * marker), diffusion_grid)
    return Study(StudyInfo(study_id="P007", patient_id="P007"), t2, dwi, adc), Mask(zones, t2_grid)


def convert_to_dicom(study, **tags):
    """Return the T2, ADC and DWI slices of `study` as DICOM datasets, with `tags` applied."""
    volumes_by_factory = {
        synthetic_dicom.create_t2: study.t2,
        synthetic_dicom.create_adc: study.adc,
        synthetic_dicom.create_calculated_dwi: study.dwi,
    }
    images = []
    for create_series, volume in volumes_by_factory.items():
        grid = volume.grid
        for index, image in enumerate(create_series(slices=grid.shape[0], **tags)):
            image.Rows, image.Columns = grid.shape[1:]
            image.PixelSpacing = _to_decimal_strings(grid.spacing_mm[1:])
            image.ImageOrientationPatient = _to_decimal_strings(
                [*grid.directions[2], *grid.directions[1]]
            )
            image.ImagePositionPatient = _to_decimal_strings(grid.to_lps((index, 0, 0)))
            image.PixelData = np.rint(volume.array[index]).astype("<u2").tobytes()
            images.append(image)
    return images


def measure_marker_offset_mm(plane, side_mm=VIEW_SIZE_MM):
    """Return the (x, y) offset of the peak of `plane` from its center, ignoring edge labels."""
    plane = np.asarray(plane, float)
    margin_px = len(plane) // 6
    cropped = plane[margin_px:-margin_px, margin_px:-margin_px]
    y, x = np.argwhere(cropped >= 0.9 * cropped.max()).mean(axis=0) + margin_px + 0.5
    return (np.array([x / plane.shape[1], y / plane.shape[0]]) - 0.5) * side_mm


def _to_decimal_strings(values):
    return [DSfloat(float(value), auto_format=True) for value in values]
