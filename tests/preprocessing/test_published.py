from dataclasses import replace

import numpy as np
import pytest
import SimpleITK as sitk
from scipy.spatial.transform import Rotation

from prostate_mil.data.recipe import Histogram, Recipe
from prostate_mil.errors import StudyError
from prostate_mil.image.geometry import Grid, Mask, Volume
from prostate_mil.image.io import read_mask, read_volume
from prostate_mil.image.itk import convert_to_itk, get_itk_geometry
from prostate_mil.patches.bag import get_patch_box
from prostate_mil.preprocessing.published import grids
from prostate_mil.preprocessing.published.recipe import normalize_sequences
from prostate_mil.preprocessing.published.reference import read_recipe
from prostate_mil.preprocessing.published.spline import resample_cubic
from prostate_mil.preprocessing.study import prepare_study
from prostate_mil.readers.discovery import find_studies

SEQUENCES = ("t2", "dwi", "adc")


@pytest.fixture(scope="module")
def reference_directory(real_data):
    return real_data / "published-recipe"


@pytest.fixture(scope="module")
def recipe(reference_directory):
    files = {name: reference_directory / f"ProstateX-0014_{name}.nii.gz" for name in SEQUENCES}
    return read_recipe(files, reference_directory / "ProstateX-0014_mask.nii.gz")


@pytest.fixture(scope="module")
def gland(reference_directory):
    """The authors' mask, with its two zone labels swapped to the canonical order."""
    source_mask = read_mask(reference_directory / "ProstateX-0000_mask.nii.gz")
    return Mask(np.array([0, 2, 1])[source_mask.array], source_mask.grid)


@pytest.fixture(scope="module")
def sequences(reference_directory):
    return [
        read_volume(reference_directory / f"ProstateX-0000_{name}.nii.gz").array
        for name in SEQUENCES
    ]


@pytest.fixture(scope="module")
def study(real_data):
    return find_studies(real_data / "prostatex/dicom/ProstateX-0000", None)[0].load()


@pytest.fixture(scope="module")
def zones(real_data):
    return read_mask(real_data / "prostatex/zones/ProstateX-0000.nii.gz")


@pytest.fixture(scope="module")
def prepared(study, recipe, zones):
    return prepare_study(study, recipe, zones)


def compute_errors(image, heatmap, reference_directory, reference_grid):
    """Return the mean error per channel and the maximum relative error of the heatmap sums."""
    expected = np.load(reference_directory / "expected.npz")
    corners = np.rint(heatmap.grid.to_index(reference_grid.to_lps(expected["corners"][:, ::-1])))
    boxes = [get_patch_box(corner, (3, 64, 64)) for corner in corners.astype(int)]
    patches = np.stack([image[box].transpose(3, 0, 2, 1) for box in boxes]).astype(float)
    sums = np.array([heatmap.array[box].sum() for box in boxes])
    channel_errors = abs(patches - expected["patches"]).mean(axis=(0, 2, 3, 4))
    max_sum_error = abs(sums / expected["weight_sums"] - 1).max()
    print(f"T2, DWI and ADC differ by {channel_errors.round(6)}, and sums by {max_sum_error:.4%}")
    return channel_errors, max_sum_error


def test_normalize_sequences_matches_reference_patches(
    reference_directory, sequences, gland, recipe
):
    image, heatmap = normalize_sequences(sequences, gland, recipe, gland.array.size)
    channel_errors, max_sum_error = compute_errors(image, heatmap, reference_directory, gland.grid)
    assert (channel_errors < 0.002).all()
    assert max_sum_error < 0.001


def test_prepare_study_matches_reference_grid_and_patches(
    reference_directory, study, prepared, gland, recipe
):
    grid = grids.trim_grid(grids.respace_grid(study.t2.grid, recipe))
    assert grid.shape[::-1] == tuple(np.load(reference_directory / "expected.npz")["grid_size"])
    assert grid.matches(gland.grid)
    channel_errors, max_sum_error = compute_errors(
        prepared.image, prepared.heatmap, reference_directory, gland.grid
    )
    assert (channel_errors < (0.02, 0.2, 0.02)).all()
    assert max_sum_error < 0.07


def test_prepare_study_is_invariant_to_axis_direction(study, prepared, recipe, zones):
    def mirror_volume(volume):
        first = volume.grid.to_lps((0, 0, volume.grid.shape[2] - 1))
        steps = volume.grid.steps_mm * [[1], [1], [-1]]
        return Volume(volume.array[..., ::-1], Grid.from_steps(volume.grid.shape, first, steps))

    mirrored_study = replace(
        study, **{name: mirror_volume(getattr(study, name)) for name in SEQUENCES}
    )
    actual = prepare_study(mirrored_study, recipe, zones)
    assert actual.grid.matches(prepared.grid)
    assert abs(actual.image - prepared.image).mean(dtype=float) < 1e-4


def test_normalize_sequences_omits_zone_weight_for_binary_mask(sequences, gland, recipe):
    _, zone_heatmap = normalize_sequences(sequences, gland, recipe, gland.array.size)
    _, binary_heatmap = normalize_sequences(
        sequences, Mask(gland.array > 0, gland.grid), recipe, gland.array.size
    )
    assert binary_heatmap.array.max() == 1
    np.testing.assert_array_equal(
        zone_heatmap.array, binary_heatmap.array * np.where(gland.array == 1, 2, 1)
    )


def test_prepare_study_preserves_fractional_dwi(study, prepared, recipe, zones):
    scaled_study = replace(study, dwi=Volume(study.dwi.array / 1000, study.dwi.grid))
    inside = prepared.gland.array > 0
    dwi = prepare_study(scaled_study, recipe, zones).image[inside, 1]
    assert np.corrcoef(dwi, prepared.image[inside, 1])[0, 1] > 0.95


def test_prepare_study_truncates_gland_to_ten_slices_with_warning(real_data, prepared, recipe):
    large_study = find_studies(real_data / "prostatex/dicom/ProstateX-0003", None)[0].load()
    mask = read_mask(real_data / "prostatex/zones/ProstateX-0003.nii.gz")
    truncated = prepare_study(large_study, recipe, mask)
    areas = np.sort(np.count_nonzero(mask.array, axis=(1, 2)))
    assert truncated.gland.get_volume_ml() == pytest.approx(
        areas[-10:].sum() * mask.grid.voxel_ml, rel=0.01
    )
    assert truncated.metadata.volumes.gland_ml == pytest.approx(mask.get_volume_ml(), abs=0.1)
    assert any("of the gland unscored" in warning for warning in truncated.metadata.warnings)
    assert not any("unscored" in warning for warning in prepared.metadata.warnings)


def test_normalize_sequences_rejects_excessive_field_of_view(sequences, gland, recipe):
    with pytest.raises(StudyError, match="clips the T2 to a constant"):
        normalize_sequences(sequences, gland, recipe, 201 * np.count_nonzero(gland.array))


@pytest.mark.parametrize("tilt_degrees", [0, 7])
def test_resample_cubic_matches_itk(tilt_degrees):
    steps = np.fliplr(np.diag([3.6, 2.0, 1.7]))
    noise = np.random.default_rng(0).uniform(0, 100, (7, 20, 24))
    volume = Volume(noise, Grid.from_steps(noise.shape, (0, 0, 0), steps))
    rotated_steps = Rotation.from_euler("x", tilt_degrees, degrees=True).apply(steps * 0.71)
    grid = Grid.from_steps((12, 34, 30), (-3.1, -2.2, -4.3), rotated_steps)
    expected = sitk.Resample(
        convert_to_itk(volume),
        grid.shape[::-1],
        sitk.Transform(),
        sitk.sitkBSpline,
        *get_itk_geometry(grid),
    )
    actual = resample_cubic(volume, grid).array
    np.testing.assert_allclose(actual, sitk.GetArrayFromImage(expected), atol=0.01)


def test_describe_differences_summarizes_changed_fields(recipe):
    other = recipe.model_copy(update={"adc_reference": Histogram(lowest=0, counts="1 2")})
    assert recipe.describe_differences(recipe) == ""
    assert recipe.describe_differences(other) == "adc_reference is a different histogram"
    assert Recipe().describe_differences(recipe) == "name is standard, not published"
