from dataclasses import replace

import numpy as np
import pytest

from prostate_mil.data.recipe import Recipe
from prostate_mil.data.study import Study, StudyInfo
from prostate_mil.image.geometry import Grid, Mask, Volume
from prostate_mil.inference.findings import compute_attention_map, find_regions
from prostate_mil.patches.bag import BagSettings
from prostate_mil.patches.covering import cover, smooth_heatmap
from prostate_mil.preprocessing.study import prepare_study
from tests.support import permute_axes

GRID = Grid.from_steps((21, 100, 100), (-50, -50, -30), [(0, 0, 3), (0, 1, 0), (1, 0, 0)])
PATCH_SHAPE = BagSettings().patch_shape
LEFT_POSTERIOR_APEX, RIGHT_ANTERIOR_BASE = (12, 11, -9), (-9, -9, 12)


def create_sphere(center_lps_mm, radius_mm):
    positions = GRID.to_lps(np.moveaxis(np.indices(GRID.shape), 0, -1))
    return np.linalg.norm(positions - center_lps_mm, axis=-1) <= radius_mm


@pytest.fixture(scope="module", params=[((0, 1, 2), ()), ((2, 0, 1), (0, 2))])
def study(request):
    """A spherical gland with two lesions, the second of lower contrast."""
    gland, transition_zone = create_sphere((0, 0, 0), 25), create_sphere((0, -7, 0), 20)
    adc = np.where(transition_zone, 1400, 1700) + np.random.default_rng(0).normal(0, 30, GRID.shape)
    adc[create_sphere(LEFT_POSTERIOR_APEX, 6)], adc[create_sphere(RIGHT_ANTERIOR_BASE, 5)] = (
        700,
        900,
    )
    t2 = adc + np.random.default_rng(1).normal(0, 100, GRID.shape)
    volumes = [
        permute_axes(Volume(array, GRID), *request.param)
        for array in (t2, 500 * np.exp(-adc / 700), adc)
    ]
    info = StudyInfo(study_id="a", patient_id="a")
    return prepare_study(Study(info, *volumes), Recipe(), Mask(gland * (1 + transition_zone), GRID))


def get_off_center_corners(study, *positions_lps_mm):
    """Return the corners of patches centered 7 mm from each of `positions_lps_mm`."""
    return np.rint(study.grid.to_index(positions_lps_mm)).astype(int) - (1, 20, 44)


def test_find_regions_merges_ranks_and_describes_peaks(study):
    corners = get_off_center_corners(
        study, LEFT_POSTERIOR_APEX, np.add(LEFT_POSTERIOR_APEX, (3, -2, 0)), RIGHT_ANTERIOR_BASE
    )
    first, second = find_regions(
        study, smooth_heatmap(study), corners, PATCH_SHAPE, np.array([0.3, 0.3, 0.4])
    )
    assert first.position_lps_mm == pytest.approx(LEFT_POSTERIOR_APEX, abs=1)
    assert (first.side, first.zone, first.level, first.slice) == ("left", "peripheral", "apex", 8)
    assert (first.rank, first.attention_share) == (1, 0.6)
    assert first.size_mm == pytest.approx(12, abs=2)
    assert first.mean_adc == pytest.approx(700, abs=100)
    assert second.position_lps_mm == pytest.approx(RIGHT_ANTERIOR_BASE, abs=1)
    assert (second.side, second.zone, second.level, second.slice) == (
        "right",
        "transition",
        "base",
        15,
    )


def test_find_regions_returns_at_most_five_distinct_findings(study):
    corners = cover(study, BagSettings()).corners
    findings = find_regions(
        study, smooth_heatmap(study), corners, PATCH_SHAPE, np.full(len(corners), 1 / len(corners))
    )
    positions = np.array([finding.position_lps_mm for finding in findings])
    distances = np.linalg.norm(positions[:, None] - positions, axis=-1)
    assert len(findings) == 5
    assert distances[np.triu_indices(5, 1)].min() >= 9.99


def test_find_regions_omits_zone_for_binary_mask(study):
    volumes = study.metadata.volumes.model_copy(update={"transition_zone_ml": None})
    study_without_zones = replace(
        study, metadata=study.metadata.model_copy(update={"volumes": volumes})
    )
    (finding,) = find_regions(
        study_without_zones,
        smooth_heatmap(study),
        get_off_center_corners(study, LEFT_POSTERIOR_APEX),
        PATCH_SHAPE,
        np.ones(1),
    )
    assert finding.zone is None


def test_compute_attention_map_peaks_in_highest_weighted_patch(study):
    corners = get_off_center_corners(study, (0, 0, -9), (0, 0, 9))
    attention = compute_attention_map(study, corners, PATCH_SHAPE, np.array([0.2, 0.8])).array
    assert [attention[tuple(np.add(corner, (1, 32, 32)))] for corner in corners] == pytest.approx(
        [0.25, 1]
    )
    assert not attention[study.gland.array == 0].any()
