from dataclasses import replace

import numpy as np
import pydicom
import pytest
from scipy import ndimage

from prostate_mil.data.recipe import Recipe
from prostate_mil.errors import StudyError
from prostate_mil.image.geometry import Grid, Volume
from prostate_mil.image.io import read_mask, read_volume
from prostate_mil.image.resampling import resample_mask
from prostate_mil.preprocessing.study import DEFAULT_SEGMENTER_PATH, prepare_study
from prostate_mil.segmentation.segmenter import Segmenter
from prostate_mil.segmentation.transforms import resize_to_spacing
from prostate_mil.training.segmenter.scoring import Overlap, compute_lesion_coverage
from tests.support import compute_dice, load_real_study, permute_axes, read_csv_rows


@pytest.fixture(scope="module")
def segmenter():
    return Segmenter.from_file(DEFAULT_SEGMENTER_PATH)


def pad_volume(t2, before_mm, after_mm):
    before, after = (np.rint(mm / t2.grid.spacing_mm).astype(int) for mm in (before_mm, after_mm))
    array = np.pad(t2.array, np.column_stack([before, after]))
    return Volume(array, t2.grid.crop_to_shape(-before, array.shape))


def crop_volume(t2, before_mm, after_mm):
    before, after = (np.rint(mm / t2.grid.spacing_mm).astype(int) for mm in (before_mm, after_mm))
    return t2.crop_to_box(tuple(map(slice, before, t2.grid.shape - after)))


def scale_spacing(image, factor):
    grid = image.grid
    return type(image)(image.array, Grid.from_steps(grid.shape, (0, 0, 0), grid.steps_mm * factor))


def test_default_weights_fit_size_limit():
    assert DEFAULT_SEGMENTER_PATH.stat().st_size <= 8_000_000


def test_prepare_study_segments_phantom_without_mask(phantom):
    prepared = prepare_study(phantom.study, Recipe())
    predicted = resample_mask(prepared.display_images.gland, phantom.zones.grid).array
    assert compute_dice(predicted, phantom.zones.array) > 0.9
    assert compute_dice(predicted == 1, phantom.zones.array == 1) > 0.7
    assert prepared.metadata.gland_source == "segmenter"


@pytest.mark.parametrize("pattern", ["white noise", "smooth noise", "sphere", "stripes", "corner"])
def test_segmenter_rejects_image_without_prostate(phantom, pattern):
    t2, rng = phantom.study.t2, np.random.default_rng(0)
    noise = rng.random(t2.grid.shape)
    offsets_mm = (np.moveaxis(np.indices(noise.shape), 0, -1) - (10, 88, 88)) * t2.grid.spacing_mm
    array = {
        "white noise": noise,
        "smooth noise": ndimage.gaussian_filter(noise, (1, 5, 5)),
        "sphere": 1 + 3 * (np.linalg.norm(offsets_mm, axis=-1) < 24) + 0.3 * noise,
        "stripes": 2 + np.sin(offsets_mm[..., 2] / 6) + noise,
        "corner": np.tile(t2.array[:, :44, :44], (1, 4, 4)),
    }[pattern]
    with pytest.raises(StudyError, match="no plausible prostate"):
        prepare_study(replace(phantom.study, t2=Volume(array, t2.grid)), Recipe())


@pytest.mark.parametrize("directory", ["ge-dwi", "philips-dwi", "siemens-xa-enhanced-dwi"])
def test_segmenter_rejects_other_body_part(real_data, segmenter, directory):
    with pytest.raises(StudyError, match="no plausible prostate"):
        segmenter(read_b0_volume(real_data / "vendors" / directory))


def read_b0_volume(directory):
    """Stack the brightest image at each position, which has b = 0 and is T2-weighted."""
    images = [pydicom.dcmread(path) for path in directory.iterdir()]
    if "NumberOfFrames" in images[0]:
        brightest = max(images, key=lambda image: image.pixel_array.mean())
        array, measures = (
            brightest.pixel_array,
            brightest.PerFrameFunctionalGroupsSequence[0].PixelMeasuresSequence[0],
        )
    else:
        images.sort(key=lambda image: image.pixel_array.mean())
        images_by_z = {round(image.ImagePositionPatient[2]): image.pixel_array for image in images}
        array, measures = np.stack([images_by_z[z] for z in sorted(images_by_z)]), images[0]
    array = array.repeat(-(-16 // len(array)), axis=0)
    steps = np.eye(3)[::-1] * np.array([3, *measures.PixelSpacing], float)[:, None]
    return Volume(array, Grid.from_steps(array.shape, (0, 0, 0), steps))


def test_segmenter_matches_readers_on_held_out_patients(real_data, segmenter):
    """Guard the model card's figures on the first six patients of fold 0 with cancer and zones."""
    directory = real_data / "prostatex-cohort"
    study_ids = [
        row["study_id"]
        for row in read_csv_rows(directory / "labels.csv")
        if (row["fold"], row["cspca"]) == ("0", "1")
        and (directory / "zones" / f"{row['study_id']}.nii.gz").exists()
    ]
    overlaps, coverages = [], []
    for study_id in study_ids[:6]:
        predicted = segmenter(read_volume(directory / "images" / f"{study_id}_t2.nii.gz"))
        zones, lesions = (
            resample_mask(read_mask(directory / name / f"{study_id}.nii.gz"), predicted.grid)
            for name in ("zones", "lesions")
        )
        overlaps.append(Overlap.from_masks(predicted, zones))
        coverages += compute_lesion_coverage(predicted, lesions, [4])
    # These six score 0.891 and 0.807; the first release's weights score 0.874 and 0.768.
    assert np.mean([overlap.dice for overlap in overlaps]) >= 0.885
    assert np.mean([overlap.peripheral_dice for overlap in overlaps]) >= 0.795
    assert np.mean(coverages) >= 0.95


def test_segmenter_agrees_on_dicom_and_cropped_copy(real_data, segmenter):
    path = real_data / "prostatex-cohort" / "images" / "ProstateX-0000_t2.nii.gz"
    cropped = segmenter(read_volume(path))
    uncropped = resample_mask(segmenter(load_real_study(real_data, 0)[0].t2), cropped.grid)
    assert compute_dice(cropped.array, uncropped.array) >= 0.97


def test_segmenter_matches_picai_masks(real_data, segmenter):
    dice_scores, volume_errors = [], []
    for patient_index in (0, 1, 3, 4, 5, 7, 8, 10, 14):
        predicted = segmenter(load_real_study(real_data, patient_index)[0].t2)
        path = real_data / "prostatex" / "gland" / f"ProstateX-{patient_index:04}.nii.gz"
        reference = resample_mask(read_mask(path), predicted.grid)
        dice_scores.append(compute_dice(predicted.array, reference.array))
        volume_errors.append(abs(predicted.get_volume_ml() / reference.get_volume_ml() - 1))
    assert np.mean(dice_scores) >= 0.9
    assert min(dice_scores) >= 0.85
    assert np.median(volume_errors) <= 0.1


@pytest.mark.parametrize(
    ("transform", "min_dice"),
    [
        pytest.param(lambda t2: permute_axes(t2, (0, 1, 2), (0, 1, 2)), 0.99, id="flipped"),
        pytest.param(lambda t2: permute_axes(t2, (2, 0, 1), (1,)), 0.99, id="permuted"),
        pytest.param(lambda t2: pad_volume(t2, (15, 104, 104), (15, 104, 104)), 0.97, id="400 mm"),
        pytest.param(lambda t2: pad_volume(t2, (3, 7, 121), (24, 90, 0)), 0.97, id="off center"),
        pytest.param(lambda t2: crop_volume(t2, (0, 55, 0), (0, 0, 58)), 0.97, id="in a corner"),
        pytest.param(lambda t2: crop_volume(t2, (0, 36, 36), (0, 36, 36)), 0.97, id="120 mm"),
        pytest.param(lambda t2: resize_to_spacing(t2, (1, 0.8, 0.8)), 0.94, id="1 mm slices"),
        pytest.param(lambda t2: resize_to_spacing(t2, (5, 0.5, 0.5)), 0.9, id="5 mm slices"),
    ],
)
def test_segmenter_is_invariant_to_orientation_and_field_of_view(
    real_data, segmenter, transform, min_dice
):
    t2 = load_real_study(real_data, 0)[0].t2
    assert (
        compute_dice(resample_mask(segmenter(transform(t2)), t2.grid).array, segmenter(t2).array)
        >= min_dice
    )


@pytest.mark.parametrize("gland_ml", [15, 300])
def test_segmenter_handles_extreme_gland_size(real_data, segmenter, gland_ml):
    study, zones = load_real_study(real_data, 8)
    predicted = segmenter(scale_spacing(study.t2, np.cbrt(gland_ml / zones.get_volume_ml())))
    assert compute_dice(predicted.array, resample_mask(zones, study.t2.grid).array) > 0.85


def test_segmenter_handles_endorectal_coil(real_data, segmenter):
    """Test the preprocessing, not the accuracy: this scan is in the training set."""
    directory = real_data / "gland" / "promise12"
    predicted = segmenter(read_volume(directory / "images" / "Case04.nii.gz"))
    assert (
        compute_dice(predicted.array, read_mask(directory / "masks" / "Case04.nii.gz").array) > 0.85
    )
