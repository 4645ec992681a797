import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage

from prostate_mil.image import registration
from prostate_mil.image.geometry import Grid, Volume
from prostate_mil.image.registration import (
    Distortion,
    Template,
    TranslationSearch,
    extract_features,
    refine_registration,
    resample_antialiased,
    smooth_array,
)
from tests.support import permute_axes

STEPS_MM = np.array([[0, 0, 3.0], [0, 2, 0], [2, 0, 0]])


def create_grid(shape, steps_mm=STEPS_MM):
    """Return a grid that is centered on the origin of patient space."""
    return Grid.from_steps(shape, -(np.array(shape) - 1) / 2 @ steps_mm, steps_mm)


TEMPLATE_GRID, SEARCH_GRID = create_grid((13, 21, 21)), create_grid((23, 37, 37))


def get_positions(grid):
    return grid.to_lps(np.moveaxis(np.indices(grid.shape), 0, -1))


def sample_texture(grid, transform=lambda positions: positions):
    """Return a sum of plane waves, evaluated exactly at the transformed voxel positions."""
    rng = np.random.default_rng(0)
    phases = transform(get_positions(grid)) @ rng.normal(0, 0.2, (3, 40)) + rng.uniform(0, 7, 40)
    return Volume(100 + np.sin(phases).sum(axis=-1), grid)


def create_template():
    is_inside = np.linalg.norm(get_positions(TEMPLATE_GRID), axis=-1) < 16
    return Template(extract_features(sample_texture(TEMPLATE_GRID)), is_inside.astype(np.float32))


def register_volume(moving):
    template, features = create_template(), extract_features(moving)
    (peak,) = TranslationSearch(features).find_peaks(template, 20)
    return refine_registration(template, features, peak.offset_lps_mm)


def test_smooth_array_matches_scipy():
    array = np.random.default_rng(0).random((9, 14, 17), dtype=np.float32)
    expected = ndimage.gaussian_filter(array, (0.7, 1.5, 2), mode="constant")
    np.testing.assert_allclose(smooth_array(array, (0.7, 1.5, 2)), expected, atol=1e-3)


@pytest.mark.parametrize("order", [(0, 1, 2), (2, 0, 1)])
def test_resample_antialiased_keeps_ramp_and_removes_stripes(order):
    fine = create_grid((15, 120, 120), STEPS_MM / [[1], [4], [4]])
    stripes = 50 * (-1) ** np.arange(120)
    volume = Volume(500 + get_positions(fine) @ [1, 2, 3] + stripes, fine)
    grid = TEMPLATE_GRID.crop_to_shape((0, 0.1, 0.1), TEMPLATE_GRID.shape)
    result = resample_antialiased(permute_axes(volume, order, (1,)), grid)
    np.testing.assert_allclose(result.array, 500 + get_positions(grid) @ [1, 2, 3], atol=0.01)


def test_resample_antialiased_returns_zero_without_overlap():
    distant = TEMPLATE_GRID.crop_to_shape((100, 0, 0), (4, 4, 4))
    assert not resample_antialiased(sample_texture(TEMPLATE_GRID), distant).array.any()


@pytest.mark.parametrize("factor", [1e-9, 1e6])
def test_extract_features_ignores_unit(factor):
    volume = sample_texture(TEMPLATE_GRID)
    scaled = extract_features(Volume(volume.array * factor, volume.grid))
    np.testing.assert_allclose(scaled.array, extract_features(volume).array, atol=0.01)


def test_extract_features_makes_no_edge_at_field_of_view():
    array = sample_texture(TEMPLATE_GRID).array.copy()
    array[..., 12:] = 0
    features = extract_features(Volume(array, TEMPLATE_GRID)).array
    assert not features[..., 12:].any()
    assert abs(features[..., 11].mean()) < 0.3


def test_find_peaks_returns_best_offset_within_each_radius():
    offset = np.array([8, -4, 6])
    moving = extract_features(sample_texture(SEARCH_GRID, lambda positions: positions - offset))
    near, best = TranslationSearch(moving).find_peaks(create_template(), 5, 20)
    np.testing.assert_allclose(best.offset_lps_mm, offset)
    assert best.correlation > 0.95
    assert np.linalg.norm(near.offset_lps_mm) <= 5
    assert near.correlation < 0.5


@given(st.tuples(*[st.floats(-10, 10)] * 3))
def test_refine_registration_recovers_subvoxel_offset(offset):
    result = register_volume(sample_texture(SEARCH_GRID, lambda positions: positions - offset))
    np.testing.assert_allclose(result.offset_lps_mm, offset, atol=0.25)
    assert result.correlation > 0.95


def test_refine_registration_reports_partial_coverage():
    array = sample_texture(SEARCH_GRID, lambda positions: positions - (4, 0, 0)).array.copy()
    array[:11] = 0
    result = register_volume(Volume(array, SEARCH_GRID))
    weights = create_template().weights
    assert result.coverage == pytest.approx(weights[6:].sum() / weights.sum(), abs=0.02)
    np.testing.assert_allclose(result.offset_lps_mm, (4, 0, 0), atol=0.3)


def test_refine_registration_recovers_shear(monkeypatch):
    monkeypatch.setattr(registration, "DISTORTION_PENALTY", 1e-6)  # It shrinks the estimate.
    # The point (x, y, z) appears at x + 0.15 y, so y = 10 mm is displaced by 1.5 mm.
    result = register_volume(sample_texture(SEARCH_GRID, lambda p: p - p[..., 1:2] * (0.15, 0, 0)))
    displacements = result.distortion.get_displacements([[0, 10, 0], [0, -10, 0], [0, 60, 0]])
    np.testing.assert_allclose(displacements, [[1.5, 0, 0], [-1.5, 0, 0], [0, 0, 0]], atol=0.3)
    np.testing.assert_allclose(result.offset_lps_mm, 0, atol=0.1)


@given(st.permutations(range(3)), st.sets(st.integers(0, 2)))
def test_correct_volume_samples_displaced_positions_in_any_axis_order(order, flips):
    distortion = Distortion(TEMPLATE_GRID, np.random.default_rng(1).normal(0, 1, (2, 10)))
    grid = create_grid((25, 45, 45))
    ramp = permute_axes(Volume(500 + get_positions(grid) @ [1, 2, 3], grid), order, tuple(flips))
    positions = get_positions(ramp.grid).reshape(-1, 3)
    expected = 500 + (positions + distortion.get_displacements(positions)) @ [1, 2, 3]
    corrected = distortion.correct_volume(ramp)
    assert corrected.grid.matches(ramp.grid)
    np.testing.assert_allclose(corrected.array.ravel(), expected, atol=0.01)


def test_correct_volume_keeps_zeros_and_value_range():
    coefficients = np.zeros((2, 10))
    coefficients[1, 0] = 0.6  # 0.3 pixels, so that each voxel remains its own nearest source.
    array = np.where(get_positions(SEARCH_GRID)[..., 0] > 0, 1000, 0)
    result = Distortion(TEMPLATE_GRID, coefficients).correct_volume(Volume(array, SEARCH_GRID))
    np.testing.assert_array_equal(result.array == 0, array == 0)
    assert result.array.max() == 1000
