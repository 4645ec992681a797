import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from prostate_mil.data.prepared import PERIPHERAL_ZONE, TRANSITION_ZONE
from prostate_mil.errors import StudyError
from prostate_mil.image.geometry import Mask, Volume
from prostate_mil.image.io import read_mask, read_volume
from prostate_mil.preprocessing.anatomy import (
    check_orientation,
    check_supplied_mask,
    compute_orientation_score,
)
from tests.support import load_real_study, permute_axes, translate_image


def crop_mask(mask):
    return mask.crop_to_labels().reorient_to_lps()


def flip_rows(image):
    image = image.reorient_to_lps()
    return type(image)(image.array[:, ::-1], image.grid)


def fail_segmentation(t2):
    raise StudyError("no plausible prostate was found in the T2.")


def forbid_segmentation(t2):
    pytest.fail("the segmenter was called")


def select_slices(mask, count):
    start = (len(mask.array) - count) // 2
    return mask.crop_to_box((slice(start, start + count), slice(0, None), slice(0, None)))


@pytest.fixture(scope="module")
def patient(real_data):
    """The T2 and the cropped zones of a real study."""
    study, zones = load_real_study(real_data, 5)
    return study.t2, crop_mask(zones)


@settings(max_examples=10)
@given(order=st.permutations(range(3)), flips=st.sets(st.integers(0, 2)))
def test_orientation_score_ignores_axis_order_and_gain(phantom, order, flips):
    t2, gland = phantom.study.t2, crop_mask(phantom.zones)
    stored = permute_axes(Volume(t2.array * 0.01, t2.grid), order, tuple(flips))
    expected = compute_orientation_score(t2, gland)
    assert compute_orientation_score(stored, gland) == pytest.approx(expected, abs=0.05)


def test_orientation_score_changes_sign_when_flipped(phantom):
    score = compute_orientation_score(phantom.study.t2, crop_mask(phantom.zones))
    t2, gland = flip_rows(phantom.study.t2), crop_mask(flip_rows(phantom.zones))
    assert score > 0.5
    assert compute_orientation_score(t2, gland) == pytest.approx(-score, abs=0.05)


def test_orientation_score_is_zero_for_uniform_image(phantom):
    uniform = Volume(np.ones(phantom.zones.grid.shape), phantom.zones.grid)
    assert compute_orientation_score(uniform, crop_mask(phantom.zones)) == 0


@pytest.mark.parametrize("name", ["promise12/{}/Case00", "promise12/{}/Case26"])
def test_check_orientation_rejects_only_flipped_copy(real_data, name):
    """Case00 has an endorectal coil, and both have binary masks."""
    t2 = read_volume(real_data / "gland" / f"{name.format('images')}.nii.gz")
    mask = read_mask(real_data / "gland" / f"{name.format('masks')}.nii.gz")
    check_orientation(t2, crop_mask(mask))
    with pytest.raises(StudyError, match=r"flipped front to back.*under the limit"):
        check_orientation(flip_rows(t2), crop_mask(flip_rows(mask)))


def test_check_orientation_segments_flipped_copy_only_for_low_score(phantom):
    t2, zones = phantom.study.t2, phantom.zones
    check_orientation(t2, crop_mask(zones), forbid_segmentation)
    check_orientation(t2, None, fail_segmentation)
    check_orientation(t2, None, lambda _: flip_rows(zones))
    with pytest.raises(StudyError, match=r"flipped front to back.*for a flipped copy"):
        check_orientation(flip_rows(t2), None, lambda _: zones)


def test_check_supplied_mask_accepts_typical_mask_without_segmenting(phantom, patient):
    assert check_supplied_mask(*patient, forbid_segmentation) == []
    gland = crop_mask(phantom.zones)
    assert check_supplied_mask(phantom.study.t2, gland, forbid_segmentation) == []


@pytest.mark.parametrize("offset", [(30, 0, 0), (-30, 0, 0), (0, 30, 0), (0, -30, 0)])
def test_check_supplied_mask_rejects_misplaced_mask(patient, offset):
    t2, zones = patient
    with pytest.raises(StudyError, match=r"not on the gland.*under the limit of 55%"):
        check_supplied_mask(t2, translate_image(zones, offset), lambda _: zones)


@pytest.mark.parametrize("label", [PERIPHERAL_ZONE, TRANSITION_ZONE])
def test_check_supplied_mask_rejects_single_zone(patient, label):
    t2, zones = patient
    with pytest.raises(StudyError, match="only a part of the gland"):
        check_supplied_mask(t2, crop_mask(Mask(zones.array == label, zones.grid)), lambda _: zones)


def test_check_supplied_mask_rejects_impossible_mask_when_segmenter_fails(phantom):
    t2, zones = phantom.study.t2, crop_mask(phantom.zones)
    with pytest.raises(StudyError, match=r"not on the gland: its center is (29|30|31) mm"):
        check_supplied_mask(t2, translate_image(zones, (30, 0, 0)), fail_segmentation)
    with pytest.raises(StudyError, match="only a part of the gland: its height"):
        check_supplied_mask(t2, select_slices(zones, 3), fail_segmentation)


def test_check_supplied_mask_accepts_atypical_correct_mask(real_data):
    """The surroundings of this large gland give a low orientation score."""
    study, zones = load_real_study(real_data, 3)
    t2, gland = study.t2, crop_mask(zones)
    assert check_supplied_mask(t2, gland, lambda _: zones) == []
    for segment in (fail_segmentation, lambda _: translate_image(zones, (45, 0, 0))):
        (warning,) = check_supplied_mask(t2, gland, segment)
        assert "atypical (unusual surroundings" in warning
