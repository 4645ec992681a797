"""The recipe fields: modalities, registration, normalization and the gland margin."""

from dataclasses import replace

import numpy as np
import pytest
from scipy import ndimage
from sklearn.metrics import roc_auc_score

from prostate_mil.cohort.arrays import load_arrays, save_arrays
from prostate_mil.data.recipe import DEFAULT_RECIPE, Recipe
from prostate_mil.errors import StudyError
from prostate_mil.image.geometry import Volume
from prostate_mil.image.io import read_mask
from prostate_mil.image.resampling import resample_mask
from prostate_mil.preprocessing.study import prepare_study
from prostate_mil.readers.discovery import create_study_source
from tests.support import load_real_study, translate_image

T2_ADC_RECIPE = DEFAULT_RECIPE.model_copy(update={"modalities": ("t2", "adc")})


@pytest.fixture(scope="module")
def default_prepared(phantom):
    return prepare_study(phantom.study, DEFAULT_RECIPE, phantom.zones)


def translate_diffusion(study, offset_mm):
    volumes = {name: translate_image(study.volumes[name], offset_mm) for name in ("dwi", "adc")}
    return study.replace_volumes(volumes)


def flip_voxels(volume, axis):
    return Volume(np.flip(volume.array, axis), volume.grid)


@pytest.mark.parametrize("value", ["t2,adc", " ADC, T2", ["adc", "t2"]])
def test_recipe_puts_modalities_in_channel_order(value):
    assert Recipe(modalities=value).modalities == ("t2", "adc")


@pytest.mark.parametrize("value", ["t2", "t2,dwi", "t2,adc,dce", 3])
def test_recipe_rejects_unsupported_modalities(value):
    with pytest.raises(ValueError, match="expected t2,dwi,adc or t2,adc"):
        Recipe(modalities=value)


def test_t2_adc_recipe_shows_dwi_without_using_it(phantom):
    with_dwi, without_dwi = (
        prepare_study(replace(phantom.study, dwi=dwi), T2_ADC_RECIPE, phantom.zones)
        for dwi in (phantom.study.dwi, None)
    )
    assert with_dwi.voxels.shape[-1] == 2
    assert np.array_equal(with_dwi.voxels, without_dwi.voxels)
    assert np.array_equal(with_dwi.heatmap.array, without_dwi.heatmap.array)
    assert with_dwi.display_images.dwi and not without_dwi.display_images.dwi
    with pytest.raises(StudyError, match="no DWI"):
        prepare_study(replace(phantom.study, dwi=None), DEFAULT_RECIPE, phantom.zones)


def test_t2_adc_recipe_drops_unusable_dwi_but_detects_swap(phantom):
    study = phantom.study
    blank = replace(study, dwi=Volume(0 * study.dwi.array, study.dwi.grid))
    (warning,) = prepare_study(blank, T2_ADC_RECIPE, phantom.zones).metadata.warnings
    assert "DWI is not shown: the DWI is blank" in warning
    with pytest.raises(StudyError, match="swapped"):
        prepare_study(replace(study, dwi=study.adc, adc=study.dwi), T2_ADC_RECIPE, phantom.zones)


def test_t2_adc_heatmap_ranks_real_cancers_highly(real_data):
    directory, aurocs = real_data / "prostatex-cohort", []
    for name in ("ProstateX-0000", "ProstateX-0014", "ProstateX-0018"):
        t2, adc = (directory / "images" / f"{name}_{end}.nii.gz" for end in ("t2", "adc"))
        prepared = prepare_study(create_study_source(t2, None, adc).load(), T2_ADC_RECIPE)
        lesion = resample_mask(read_mask(directory / "lesions" / f"{name}.nii.gz"), prepared.grid)
        in_region = prepared.region.array > 0
        aurocs.append(roc_auc_score(lesion.array[in_region] > 0, prepared.heatmap.array[in_region]))
    assert np.mean(aurocs) >= 0.7


def test_median_ratio_removes_adc_scale_but_display_keeps_it(phantom, default_prepared):
    adc = phantom.study.adc
    for factor in (0.6, 2.0):
        study = replace(phantom.study, adc=Volume(adc.array * factor, adc.grid))
        scaled = prepare_study(study, DEFAULT_RECIPE, phantom.zones)
        assert np.abs(scaled.image - default_prepared.image).mean() < 0.005
        displayed = [each.display_images.adc.array.mean() for each in (scaled, default_prepared)]
        assert displayed[0] / displayed[1] == pytest.approx(factor, rel=0.01)
    assert "median ADC" in prepare_study(study, Recipe(), phantom.zones).metadata.warnings[0]


def test_t2_median_ratio_maps_half_the_median_to_minus_one_and_a_half(phantom):
    recipe = Recipe(t2_normalization="median_ratio")
    t2, zones = phantom.study.t2, phantom.zones
    array, in_gland = t2.array.copy(), zones.array > 0
    center = np.argwhere(in_gland).mean(axis=0).round().astype(int)
    box = tuple(map(slice, center - (0, 3, 3), center + (1, 4, 4)))  # noqa: RUF005
    array[box] = np.median(array[in_gland]) / 2
    prepared = prepare_study(replace(phantom.study, t2=Volume(array, t2.grid)), recipe, zones)
    index = np.rint(prepared.grid.to_index(t2.grid.to_lps(center))).astype(int)
    assert prepared.image[(*index, 0)] == pytest.approx(-1.5, abs=0.1)


def test_margin_extends_region_and_heatmap_by_4_mm(default_prepared, prepared, tmp_path):
    gland, region = default_prepared.gland.array, default_prepared.region.array
    distance_mm = ndimage.distance_transform_edt(gland == 0, default_prepared.grid.spacing_mm)
    assert np.mean(region[distance_mm <= 3.2] > 0) > 0.995
    assert not region[distance_mm > 4.7].any()
    assert np.array_equal(region[gland > 0], gland[gland > 0])
    heatmap = default_prepared.heatmap.array
    assert heatmap[region > gland].any() and not heatmap[region == 0].any()
    assert default_prepared.metadata.volumes == prepared.metadata.volumes

    save_arrays(default_prepared, tmp_path / "arrays")
    loaded = load_arrays(default_prepared.metadata, tmp_path / "arrays")
    assert np.array_equal(loaded.gland.array, gland) and np.array_equal(loaded.region.array, region)


def test_registration_undoes_shift_that_old_recipe_rejects(real_data):
    study, zones = load_real_study(real_data, 5)
    shifted_study = translate_diffusion(study, (0, 10, 0))
    expected, actual = (prepare_study(s, DEFAULT_RECIPE, zones) for s in (study, shifted_study))
    in_gland = expected.gland.array > 0
    assert np.corrcoef(actual.image[in_gland].T, expected.image[in_gland].T)[2, 5] > 0.99
    assert (
        abs(actual.metadata.diffusion_shift_mm - 10) <= expected.metadata.diffusion_shift_mm + 0.2
    )
    assert actual.grid.matches(expected.grid)
    with pytest.raises(StudyError, match="without registration"):
        prepare_study(shifted_study, Recipe(), zones)


@pytest.mark.parametrize("recipe", [Recipe(), DEFAULT_RECIPE], ids=["unregistered", "default"])
def test_prepare_study_rejects_misaligned_real_studies(real_data, recipe):
    study, zones = load_real_study(real_data, 5)
    other, other_zones = load_real_study(real_data, 14)
    centers = [m.grid.to_lps(np.argwhere(m.array).mean(axis=0)) for m in (zones, other_zones)]
    swapped = replace(translate_diffusion(other, centers[0] - centers[1]), t2=study.t2)
    flipped = study.replace_volumes({n: flip_voxels(v, 1) for n, v in study.volumes.items()})
    for invalid_study, mask, message in [
        (swapped, zones, "another patient"),
        (replace(study, adc=flip_voxels(study.adc, 2)), zones, "mirrored"),
        (flipped, None, "flipped front to back"),
        (study, translate_image(zones, (30, 0, 0)), "not on the gland"),
        (study, type(zones)(zones.array == 1, zones.grid), "only a part"),
    ]:
        with pytest.raises(StudyError, match=message):
            prepare_study(invalid_study, recipe, mask)
