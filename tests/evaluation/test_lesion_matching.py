import gzip
import struct

import numpy as np
import picai_eval
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from picai_eval.eval import evaluate_case
from scipy import ndimage

from prostate_mil.errors import StudyError
from prostate_mil.evaluation.bootstrap import BootstrapConfig
from prostate_mil.evaluation.lesions import sparse_image
from prostate_mil.evaluation.lesions.matching import match_lesions
from prostate_mil.evaluation.lesions.outcome import LesionMatches
from prostate_mil.evaluation.lesions.scoring import LesionData
from prostate_mil.evaluation.lesions.sparse_image import (
    SparseImage,
    read_detection_map,
    read_lesion_mask,
)
from prostate_mil.image.geometry import Grid
from tests.evaluation.detection_maps import CONNECTIVITY, GRID, draw_boxes, write_map

LESION = np.s_[2:4, 10:20, 10:20]


def match_arrays(detection, mask, mask_grid=GRID, map_grid=GRID):
    return match_lesions(
        SparseImage.from_array(detection, map_grid), SparseImage.from_array(mask, mask_grid)
    )


def draw_random_study(generator):
    """Return a map and a mask whose many small components overlap ambiguously."""
    shared_noise = generator.normal(size=GRID.shape)
    foreground, mask = (
        ndimage.gaussian_filter(shared_noise + generator.normal(size=GRID.shape), (0.5, 1, 1))
        > generator.uniform(0.6, 1.2)
        for _ in range(2)
    )
    candidates, count = ndimage.label(foreground, CONNECTIVITY)
    confidences = np.r_[0, generator.uniform(0.1, 1, count).round(2)].astype(np.float32)
    return confidences[candidates], mask


@settings(max_examples=25)
@given(st.integers(0, 2**32 - 1))
def test_match_lesions_equals_picai_eval_on_random_components(seed):
    detection, mask = draw_random_study(np.random.default_rng(seed))
    expected, max_confidence, *_ = evaluate_case(detection, mask)
    matches = match_arrays(detection, mask)
    assert sorted(row[:2] for row in expected) == sorted(
        [(1, confidence) for confidence in matches.true_positives]
        + [(1, 0)] * matches.missed_count
        + [(0, confidence) for confidence in matches.false_positives]
    )
    assert matches.max_confidence == max_confidence


@pytest.mark.parametrize(
    ("boxes", "true_positives", "false_positives"),
    [
        pytest.param([(np.s_[2:4, 10:20, 10], 0.5)], (0.5,), (), id="iou-exactly-0.1"),
        pytest.param([(np.s_[2:4, 10:19, 10], 0.5)], (), (0.5,), id="iou-below-0.1"),
        pytest.param(
            [(np.s_[2:4, 10:20, 10:16], 0.25), (np.s_[2:4, 10:20, 17:20], 0.75)],
            (0.25,),
            (),
            id="split-keeps-best-overlap-and-ignores-the-rest",
        ),
        pytest.param(
            [(np.s_[5, 30, 30], 0.5), (np.s_[6, 31, 31], 0.5)], (), (0.5,), id="corner-contact"
        ),
        pytest.param([], (), (), id="empty-map"),
    ],
)
def test_match_lesions_classifies_candidates(boxes, true_positives, false_positives):
    matches = match_arrays(draw_boxes(*boxes), draw_boxes((LESION, 1)))
    assert (matches.true_positives, matches.false_positives) == (true_positives, false_positives)
    assert matches.lesion_count == 1


def test_match_lesions_credits_merged_candidate_with_one_lesion():
    mask = draw_boxes((LESION, 1), (np.s_[2:4, 10:20, 22:30], 3))
    matches = match_arrays(draw_boxes((np.s_[2:4, 10:20, 10:30], 0.5)), mask)
    assert (matches.true_positives, matches.missed_count) == ((0.5,), 1)


def test_match_lesions_aligns_flipped_permuted_and_finer_mask():
    # The first candidate has an IoU of exactly 0.1, so an offset of one voxel would lose the hit.
    detection = draw_boxes((np.s_[2:4, 10:20, 10], 0.5), (np.s_[5:7, 25:30, 3:9], 0.25))
    mask = draw_boxes((LESION, 1))
    fine = mask.repeat(3, axis=1).repeat(3, axis=2)
    fine_grid = GRID.resize_to_shape(fine.shape)
    steps = fine_grid.steps_mm
    reoriented = fine[::-1].transpose(2, 0, 1)
    grid = Grid.from_steps(
        reoriented.shape, fine_grid.to_lps((7, 0, 0)), [steps[2], -steps[0], steps[1]]
    )
    matches = match_arrays(detection, reoriented, grid)
    assert (matches.true_positives, matches.false_positives) == ((0.5,), (0.25,))
    assert matches.is_resampled


def test_match_lesions_uses_patient_space_when_shapes_are_equal():
    detection, shifted_grid = draw_boxes((LESION, 0.5)), GRID.crop_to_shape((0, -15, 0), GRID.shape)
    assert match_arrays(detection, draw_boxes((LESION, 1)), shifted_grid).true_positives == ()
    aligned_mask = draw_boxes((np.s_[2:4, 25:35, 10:20], 1))
    assert match_arrays(detection, aligned_mask, shifted_grid).true_positives == (0.5,)


def test_match_lesions_counts_lesion_voxels_outside_the_map():
    mask = draw_boxes((np.s_[2:4, 10:20, 19:39], 1), (np.s_[6, 30:35, 30:35], 1))
    # The map covers one of the first lesion's 20 columns, and none of the second lesion.
    detection = mask[:, :, :20] / 2
    matches = match_arrays(detection, mask, map_grid=GRID.crop_to_shape((0, 0, 0), detection.shape))
    assert (matches.missed_count, matches.false_positives) == (2, (0.5,))


def test_match_lesions_rejects_disjoint_fields_of_view():
    distant_grid = GRID.crop_to_shape((100, 0, 0), GRID.shape)
    with pytest.raises(StudyError, match="do not overlap in patient space"):
        match_arrays(draw_boxes((LESION, 0.5)), draw_boxes((LESION, 1)), distant_grid)


def test_match_lesions_rejects_probability_map():
    probabilities = np.random.default_rng(0).random(GRID.shape, np.float32)
    with pytest.raises(StudyError, match="is a probability map"):
        match_arrays(probabilities, draw_boxes((LESION, 1)))


def test_lesion_metrics_equal_picai_eval_under_resampling():
    generator = np.random.default_rng(0)
    studies = [draw_random_study(generator) for _ in range(8)]
    studies += [(detection, np.zeros_like(mask)) for detection, mask in studies[:2]]
    studies += [(np.zeros(GRID.shape, np.float32), np.zeros(GRID.shape))] * 3
    data = LesionData.from_matches([match_arrays(*study) for study in studies], range(len(studies)))
    weights = np.r_[generator.integers(0, 4, 8), 1, 2, 0, 3, 1]
    resample = [study for study, count in zip(studies, weights, strict=True) for _ in range(count)]
    expected = picai_eval.evaluate(*zip(*resample, strict=True), num_parallel_calls=1)
    values = {
        name: metric.statistic(weights[:, None].astype(float))[0]
        for name, metric in data.define_metrics().items()
    }
    assert values == pytest.approx(
        {
            "average_precision": expected.AP,
            "sensitivity_at_0_5_fp": expected.lesion_TPR_at_FPR(0.5),
            "sensitivity_at_1_fp": expected.lesion_TPR_at_FPR(1),
            "auroc": expected.auroc,
            "picai_score": expected.score,
        }
    )


@pytest.mark.parametrize(("true_positives", "expected"), [((1.0,), 1), ((), 0)])
def test_lesion_metrics_handle_perfect_and_empty_detections(true_positives, expected):
    data = LesionData.from_matches([LesionMatches(1, true_positives, (), expected)] * 12, range(12))
    estimates = BootstrapConfig(resamples=50).estimate_metrics(data.define_metrics(), data.patients)
    for name in ("average_precision", "sensitivity_at_0_5_fp", "sensitivity_at_1_fp"):
        assert (estimates[name].value, estimates[name].low) == (expected, None)
    assert estimates["picai_score"].value is None


@pytest.fixture
def map_path(tmp_path):
    write_map(draw_boxes((LESION, 0.5)), GRID, tmp_path / "detection.nii.gz")
    return tmp_path / "detection.nii.gz"


def patch_header(path, offset, layout, *values):
    content = bytearray(gzip.decompress(path.read_bytes()))
    struct.pack_into(layout, content, offset, *values)
    path.write_bytes(gzip.compress(content))


@pytest.mark.parametrize("qform_code", [1, 0])
def test_read_detection_map_decompresses_plain_nifti_once(map_path, monkeypatch, qform_code):
    patch_header(map_path, 252, "<h", qform_code)
    monkeypatch.setattr(sparse_image, "read_volume", None)
    image = read_detection_map(map_path)
    assert image.grid.matches(GRID)
    np.testing.assert_array_equal(image.flat_indices, np.flatnonzero(draw_boxes((LESION, 1))))


def test_read_detection_map_applies_nifti_scaling(map_path):
    patch_header(map_path, 112, "<f", 0.5)
    assert set(read_detection_map(map_path).values) == {0.25}


@pytest.mark.parametrize("corruption", ["truncated", "checksum", "empty", "no-geometry"])
def test_read_detection_map_rejects_corrupt_file(map_path, corruption):
    content = map_path.read_bytes()
    if corruption == "no-geometry":
        patch_header(map_path, 252, "<2h", 0, 0)
    elif corruption == "checksum":
        map_path.write_bytes(content[:-8] + bytes(4) + content[-4:])
    else:
        map_path.write_bytes(content[: -40 if corruption == "truncated" else 0])
    with pytest.raises(StudyError, match=r"detection\.nii\.gz"):
        read_detection_map(map_path)


@pytest.mark.parametrize(("value", "suffix"), [(-1, "nii.gz"), (np.nan, "mha")])
def test_read_detection_map_rejects_invalid_confidence(tmp_path, value, suffix):
    write_map(draw_boxes((LESION, value)), GRID, tmp_path / f"map.{suffix}")
    with pytest.raises(StudyError, match="must be finite and not negative"):
        read_detection_map(tmp_path / f"map.{suffix}")


def test_read_lesion_mask_rejects_probabilities(map_path):
    with pytest.raises(StudyError, match="is not a mask"):
        read_lesion_mask(map_path)
