import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.transform import Rotation

from prostate_mil.image.geometry import Grid, Mask, Volume
from prostate_mil.image.itk import convert_to_itk, get_itk_grid
from tests.support import permute_axes

AXIAL_GRID = Grid.from_steps((4, 10, 20), (-5, 10, 30), [(0, 0, 3), (0, 0.5, 0), (2, 0, 0)])


@st.composite
def generate_volumes(draw):
    rng = np.random.default_rng(draw(st.integers(0, 10**6)))
    rotation = Rotation.from_euler("xyz", rng.uniform(-25, 25, 3), degrees=True)
    steps = rotation.apply(np.eye(3)[::-1] * rng.uniform(0.3, 5, (3, 1)))
    grid = Grid.from_steps(rng.integers(1, 7, 3), rng.normal(0, 100, 3), steps)
    return Volume(rng.random(grid.shape), grid)


def test_grid_matches_precomputed_positions():
    assert AXIAL_GRID.to_lps((1, 2, 3)).tolist() == [1, 11, 33]
    assert AXIAL_GRID.voxel_ml == pytest.approx(0.003)
    assert AXIAL_GRID.contains([(-5.9, 10, 30), (-6.1, 10, 30)]).tolist() == [True, False]


@given(generate_volumes())
def test_to_lps_matches_itk_and_round_trips(volume):
    index, image = np.array([0.5, 2.0, -1.25]), convert_to_itk(volume)
    position = volume.grid.to_lps(index)
    assert position == pytest.approx(image.TransformContinuousIndexToPhysicalPoint(index[::-1]))
    assert volume.grid.to_index(position) == pytest.approx(index)
    assert get_itk_grid(image).matches(volume.grid)


@given(generate_volumes(), st.permutations(range(3)), st.sets(st.integers(0, 2)))
def test_reorient_to_lps_restores_any_axis_order(volume, order, flips):
    restored = permute_axes(volume, order, tuple(flips)).reorient_to_lps()
    assert np.array_equal(restored.array, volume.array)
    assert restored.grid.affine == pytest.approx(volume.grid.affine)


@given(generate_volumes())
def test_resize_to_shape_preserves_field_of_view(volume):
    assert volume.grid.resize_to_shape((3, 5, 8)).corners_lps_mm == pytest.approx(
        volume.grid.corners_lps_mm
    )


def test_crop_to_labels_preserves_position():
    labels = np.zeros(AXIAL_GRID.shape)
    labels[1:3, 4:5, 6:9] = 2
    mask = Mask(labels, AXIAL_GRID)
    crop = mask.crop_to_labels()
    assert crop.grid.shape == (2, 1, 3)
    assert crop.grid.origin_lps_mm.tolist() == [7, 12, 33]
    assert (crop.get_volume_ml(2), crop.get_volume_ml(1)) == (pytest.approx(0.018), 0)


def test_constructors_reject_invalid_geometry():
    with pytest.raises(ValueError, match="invertible"):
        Grid((1, 1, 1), np.zeros((4, 4)))
    with pytest.raises(ValueError, match="its grid"):
        Volume(np.zeros((1, 1, 1)), AXIAL_GRID)
