import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from prostate_mil.errors import StudyError
from prostate_mil.image.geometry import Mask, Volume
from prostate_mil.image.io import read_mask, read_volume
from prostate_mil.image.resampling import resample_mask, resample_volume
from prostate_mil.preprocessing.alignment import Alignment, align_diffusion, check_unregistered
from prostate_mil.simulation.patient import make_phantom
from tests.support import load_real_study, permute_axes, translate_image


def crop_mask(mask):
    return mask.crop_to_labels().reorient_to_lps()


def flip_voxels(volume, axis):
    volume = volume.reorient_to_lps()
    return Volume(np.flip(volume.array, axis), volume.grid)


def get_centroid(mask):
    return mask.grid.to_lps(np.argwhere(mask.array).mean(axis=0))


@pytest.fixture(scope="module")
def patient(real_data):
    """The T2, ADC, DWI and gland of a real study."""
    study, zones = load_real_study(real_data, 5)
    return study.t2, study.adc, study.dwi, crop_mask(zones)


@pytest.mark.parametrize("index", [0, 9, 30, 40])
def test_align_diffusion_accepts_phantom_with_small_shift(index):
    phantom = make_phantom(index)
    study = phantom.study
    alignment = align_diffusion(study.t2, study.adc, study.dwi, crop_mask(phantom.zones))
    assert alignment.shift_mm < 1.5
    assert check_unregistered(alignment) == []


@settings(max_examples=15)
@given(offset=st.tuples(*[st.floats(-12, 12)] * 3))
def test_align_diffusion_recovers_added_shift(phantom, offset):
    study = phantom.study
    adc, dwi = (translate_image(volume, offset) for volume in (study.adc, study.dwi))
    alignment = align_diffusion(study.t2, adc, dwi, crop_mask(phantom.zones))
    assert np.linalg.norm(alignment.shift_lps_mm + offset) < 1.5


def test_align_diffusion_ignores_axis_order_unit_and_zones(phantom):
    study, gland = phantom.study, crop_mask(phantom.zones)
    expected = align_diffusion(study.t2, study.adc, study.dwi, gland)
    alignment = align_diffusion(
        permute_axes(study.t2, (2, 0, 1), (0,)),
        permute_axes(Volume(study.adc.array * 1e-6, study.adc.grid), (1, 2, 0), (1, 2)),
        None,
        Mask(gland.array > 0, gland.grid),
    )
    np.testing.assert_allclose(alignment.shift_lps_mm, expected.shift_lps_mm, atol=0.2)
    assert alignment.correlation == pytest.approx(expected.correlation, abs=0.03)


def test_align_diffusion_handles_partial_coverage(phantom):
    study = phantom.study
    adc = study.adc.crop_to_box((slice(8, None), slice(0, None), slice(0, None)))
    moved = translate_image(adc, (5, -5, 6))
    alignment = align_diffusion(study.t2, moved, None, crop_mask(phantom.zones))
    np.testing.assert_allclose(alignment.shift_lps_mm, (-5, 5, -6), atol=1)


def test_align_diffusion_rejects_adc_outside_gland(phantom):
    adc = translate_image(phantom.study.adc, (0, 0, 300))
    with pytest.raises(StudyError, match="the ADC misses 100% of the gland"):
        align_diffusion(phantom.study.t2, adc, None, crop_mask(phantom.zones))


def test_align_diffusion_accepts_dwi_of_pure_noise(phantom):
    study, gland = phantom.study, crop_mask(phantom.zones)
    noise = Volume(np.random.default_rng(0).rayleigh(9, study.dwi.grid.shape), study.dwi.grid)
    assert align_diffusion(study.t2, study.adc, noise, gland).shift_mm < 1.5


def test_apply_restores_shifted_real_diffusion(patient):
    t2, adc, dwi, gland = patient
    moved_adc, moved_dwi = (translate_image(volume, (0, 10, 0)) for volume in (adc, dwi))
    original = align_diffusion(t2, adc, dwi, gland)
    alignment = align_diffusion(t2, moved_adc, moved_dwi, gland)
    np.testing.assert_allclose(alignment.shift_lps_mm, original.shift_lps_mm - (0, 10, 0), atol=0.2)
    actual, expected = (
        resample_volume(volume, gland.grid).array[gland.array > 0]
        for volume in (alignment.apply(moved_dwi), original.apply(dwi))
    )
    assert np.corrcoef(actual, expected)[0, 1] > 0.99
    with pytest.raises(StudyError, match="without registration"):
        check_unregistered(alignment)


def test_apply_leaves_nothing_to_correct(real_data):
    study, zones = load_real_study(real_data, 8)
    first = align_diffusion(study.t2, study.adc, None, crop_mask(zones))
    second = align_diffusion(study.t2, first.apply(study.adc), None, crop_mask(zones))
    assert first.shift_mm > 2
    assert second.shift_mm < 0.5
    first_size, second_size = (
        np.linalg.norm(a.distortion.coefficients_mm) for a in (first, second)
    )
    assert second_size < first_size / 2


@pytest.mark.parametrize(
    ("name", "low_mm", "high_mm"), [("10002_1000002", 9, 13), ("10015_1000015", 0, 6)]
)
def test_align_diffusion_accepts_other_hospitals(real_data, name, low_mm, high_mm):
    directory = real_data / "picai" / "sample"
    t2, adc, dwi = (
        read_volume(directory / f"images/{name}_{m}.mha") for m in ("t2w", "adc", "hbv")
    )
    gland = crop_mask(resample_mask(read_mask(directory / f"gland/{name}.nii.gz"), t2.grid))
    assert low_mm < align_diffusion(t2, adc, dwi, gland).shift_mm < high_mm


def test_align_diffusion_rejects_other_patient(patient, real_data):
    t2, _, _, gland = patient
    other, other_zones = load_real_study(real_data, 14)
    offset = get_centroid(gland) - get_centroid(other_zones)
    adc, dwi = (translate_image(volume, offset) for volume in (other.adc, other.dwi))
    with pytest.raises(StudyError, match=r"stays misaligned.*under the limit.*another patient's"):
        align_diffusion(t2, adc, dwi, gland)


@pytest.mark.parametrize(("axis", "direction"), [(2, "left to right"), (1, "front to back")])
def test_align_diffusion_rejects_mirrored_adc(patient, axis, direction):
    t2, adc, dwi, gland = patient
    with pytest.raises(StudyError, match=f"mirrored {direction} against the T2"):
        align_diffusion(t2, flip_voxels(adc, axis), dwi, gland)


def test_align_diffusion_rejects_mirrored_or_displaced_dwi(real_data):
    study, zones = load_real_study(real_data, 7)
    gland = crop_mask(zones)
    with pytest.raises(StudyError, match="mirrored left to right against the DWI"):
        align_diffusion(study.t2, study.adc, flip_voxels(study.dwi, 2), gland)
    with pytest.raises(StudyError, match=r"displaced by 1[1-3] mm against the DWI"):
        align_diffusion(study.t2, study.adc, translate_image(study.dwi, (12, 0, 0)), gland)


def test_check_unregistered_warns_then_rejects():
    assert check_unregistered(Alignment(np.array([0, 3.0, 0]), 0.7)) == []
    (warning,) = check_unregistered(Alignment(np.array([3.0, 4, 0]), 0.7))
    assert "5.0 mm" in warning
    with pytest.raises(StudyError, match=r"10\.0 mm, over the limit of 7 mm"):
        check_unregistered(Alignment(np.array([6.0, 0, 8]), 0.7))
