from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import chi2_contingency

from prostate_mil.cohort.arrays import PatchSource, save_arrays
from prostate_mil.cohort.store import Cohort
from prostate_mil.errors import StudyError
from prostate_mil.image.geometry import Grid, Mask, Volume
from prostate_mil.patches.bag import BagSettings
from prostate_mil.patches.sampling import sample_bag
from tests.monai_reference import transforms

VOLUME_SHAPE, PATCH_SHAPE, SAMPLE_COUNT = (5, 7, 7), (3, 4, 4), 2500
FLAT_INDICES = np.arange(np.prod(VOLUME_SHAPE), dtype=np.float32).reshape(1, *VOLUME_SHAPE)


def sample_corners(heatmap, gland, patch, count, rng, use_heatmap=True):
    grid = Grid(heatmap.shape, np.eye(4))
    study = SimpleNamespace(
        voxels=np.zeros((*heatmap.shape, 3), np.uint8),
        heatmap=Volume(heatmap, grid),
        gland=Mask(gland, grid),
        region=Mask(gland, grid),
    )
    settings = SimpleNamespace(patch_shape=patch, tile_count=count, use_heatmap=use_heatmap)
    return sample_bag(PatchSource.from_study(study), settings, rng).corners


def has_same_distribution(actual, monai_transform, weights):
    """Compare corners with MONAI's, which are the first values of its crops of `FLAT_INDICES`."""
    crops = monai_transform.set_random_state(0)({"image": FLAT_INDICES, "weights": weights[None]})
    expected = [int(crop["image"].flatten()[0]) for crop in crops]
    actual = np.ravel_multi_index(actual.T, VOLUME_SHAPE)
    counts = np.array(
        [np.bincount(indices, minlength=FLAT_INDICES.size) for indices in (actual, expected)]
    )
    return chi2_contingency(counts[:, counts.any(axis=0)]).pvalue > 0.001


@pytest.mark.parametrize("margin", [0, 1])
def test_sample_bag_matches_monai_weighted_distribution(margin):
    rng = np.random.default_rng(1)
    weights = (rng.random(VOLUME_SHAPE) ** 3 * (rng.random(VOLUME_SHAPE) > 0.3)).astype(np.float32)
    weights[:margin], weights[:, : 3 * margin] = 0, 0
    monai_transform = transforms.RandWeightedCropd("image", "weights", PATCH_SHAPE, SAMPLE_COUNT)
    for power in (1, 2):
        actual = sample_corners(weights**power, weights > 0, PATCH_SHAPE, SAMPLE_COUNT, rng)
        assert has_same_distribution(actual, monai_transform, weights) == (power == 1)


@pytest.mark.parametrize(("heatmap_scale", "use_heatmap"), [(1, False), (0, True)])
def test_sample_bag_without_heatmap_matches_monai_uniform_distribution(heatmap_scale, use_heatmap):
    rng = np.random.default_rng(2)
    gland = (rng.integers(1, 3, VOLUME_SHAPE) * (rng.random(VOLUME_SHAPE) > 0.7)).astype(np.uint8)
    monai_transform = transforms.RandCropByPosNegLabeld(
        "image", "weights", PATCH_SHAPE, pos=1, neg=0, num_samples=SAMPLE_COUNT
    )
    actual = sample_corners(
        heatmap_scale * gland, gland, PATCH_SHAPE, SAMPLE_COUNT, rng, use_heatmap
    )
    assert has_same_distribution(actual, monai_transform, gland)


@given(st.integers(0, 10**6), st.booleans())
def test_sample_bag_keeps_patches_inside_volume(seed, use_heatmap):
    rng = np.random.default_rng(seed)
    volume_shape = rng.integers(1, 12, 3)
    patch = tuple(rng.integers(1, volume_shape + 1).tolist())
    heatmap = rng.random(volume_shape)
    gland = heatmap >= np.quantile(heatmap, rng.random() ** 0.2)
    corners = sample_corners(heatmap * gland, gland, patch, 30, rng, use_heatmap)
    assert (corners >= 0).all()
    assert (corners + patch <= volume_shape).all()


@pytest.mark.parametrize("use_heatmap", [True, False])
def test_sample_bag_from_file_matches_loaded_study(cohort, use_heatmap):
    stored, settings = Cohort.open(cohort).list_studies()[0], BagSettings(use_heatmap=use_heatmap)
    bag = sample_bag(stored.load_patch_source(), settings, np.random.default_rng(0))
    study = stored.load()
    image = np.moveaxis(study.image, -1, 0)
    assert bag.patches.shape == (24, 3, 3, 64, 64)
    for patch, heatmap_sum, (z, y, x) in zip(
        bag.patches, bag.heatmap_sums, bag.corners, strict=True
    ):
        assert np.array_equal(patch, image[:, z : z + 3, y : y + 64, x : x + 64])
        assert heatmap_sum == pytest.approx(
            study.heatmap.array[z : z + 3, y : y + 64, x : x + 64].sum()
        )
        assert study.region.array[z + 1, y + 32, x + 32]


@pytest.mark.parametrize("dtype", [np.uint8, np.float16])
def test_sample_bag_is_identical_from_file_and_from_memory(prepared, tmp_path, dtype):
    study, path = replace(prepared, voxels=prepared.voxels.astype(dtype)), tmp_path / "arrays"
    save_arrays(study, path)
    actual, expected = (
        sample_bag(source, BagSettings(), np.random.default_rng(0))
        for source in (PatchSource.from_file(path), PatchSource.from_study(study))
    )
    assert np.array_equal(actual.patches, expected.patches)
    assert np.array_equal(actual.heatmap_sums, expected.heatmap_sums)


def test_patch_source_rejects_truncated_file(prepared, tmp_path):
    path = tmp_path / "arrays"
    save_arrays(prepared, path)
    path.write_bytes(path.read_bytes()[:-1000])
    with pytest.raises(StudyError, match="Run `prepare` again"):
        PatchSource.from_file(path)
