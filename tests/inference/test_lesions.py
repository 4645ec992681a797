"""Lesion candidates and their measurements, on maps whose geometry is known."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage

from prostate_mil.data.recipe import Recipe
from prostate_mil.image.geometry import Grid, Volume
from prostate_mil.inference.candidates import MAX_LESIONS, MIN_CONFIDENCE, extract_candidates
from prostate_mil.inference.detection import DetectorInput
from prostate_mil.inference.lesions import describe_lesions, rank_lesions
from prostate_mil.preprocessing.study import prepare_study
from tests.reports import marked_study


@pytest.fixture(scope="module")
def study():
    images, zones = marked_study.create_study()
    return DetectorInput.from_study(prepare_study(images, Recipe(), zones)).study


def create_ball(grid, center_lps_mm, radius_mm):
    positions = grid.to_lps(np.moveaxis(np.indices(grid.shape), 0, -1))
    return np.linalg.norm(positions - center_lps_mm, axis=-1) <= radius_mm


def test_describe_lesions_ranks_locates_and_measures_balls(study):
    anterior = marked_study.CENTER_LPS_MM - 8 * marked_study.POSTERIOR - 7 * marked_study.LEFT
    lesion_map = 0.9 * create_ball(study.grid, marked_study.MARKER_LPS_MM, 6)
    lesion_map += 0.6 * create_ball(study.grid, anterior, 4)
    first, second = describe_lesions(study, extract_candidates(Volume(lesion_map, study.grid)))

    assert (first.confidence, second.confidence) == pytest.approx((0.9, 0.6))
    assert first.position_lps_mm == pytest.approx(marked_study.MARKER_LPS_MM, abs=1.6)
    assert first.slice == marked_study.MARKER_SLICE_NUMBER
    assert first.max_diameter_mm == pytest.approx(12, abs=1.2)
    assert first.volume_ml == pytest.approx(4 / 3 * np.pi * 0.6**3, rel=0.15)
    assert first.mean_adc < 1200 < second.mean_adc
    assert (first.sector, second.sector) == ("left base PZpl", "right mid TZa")


def test_faint_map_has_no_lesion(study):
    lesion_map = 0.9 * MIN_CONFIDENCE * create_ball(study.grid, marked_study.MARKER_LPS_MM, 6)
    assert describe_lesions(study, extract_candidates(Volume(lesion_map, study.grid))) == ()


def test_detector_input_keeps_patient_coordinates(study):
    adc = ndimage.gaussian_filter(study.image[..., -1], (0, 2, 2))
    darkest = np.unravel_index(np.where(study.gland.array, adc, np.inf).argmin(), adc.shape)
    assert study.grid.spacing_mm == pytest.approx((3, 0.8, 0.8))
    assert study.grid.to_lps(darkest) == pytest.approx(marked_study.MARKER_LPS_MM, abs=1.6)


@given(st.integers(0, 2**32 - 1))
def test_candidates_are_separate_and_ranked_by_their_own_peak(seed):
    noise = ndimage.gaussian_filter(np.random.default_rng(seed).normal(size=(6, 40, 40)), (1, 3, 3))
    grid = Grid.from_steps(noise.shape, (0, 0, 0), np.eye(3)[::-1] * [[3], [3], [4]])
    lesion_map = Volume((noise / noise.max()).clip(0) ** 1.5, grid)
    detection = extract_candidates(lesion_map)
    ranks = rank_lesions(detection).array
    peaks = [lesion_map.array[ranks == rank].max() for rank in range(1, ranks.max() + 1)]
    assert 1 <= len(peaks) <= MAX_LESIONS
    assert peaks == sorted(peaks, reverse=True)
    for rank, peak in enumerate(peaks, start=1):
        assert detection.array[ranks == rank] == pytest.approx(peak, abs=1e-4)
