"""Fixtures shared by the tests of the reports and of the writers."""

import os

import pytest

from prostate_mil.image.io import write_image
from prostate_mil.pipeline.model import Model
from prostate_mil.workflows.predict import predict
from tests.readers.dicom_editing import convert_to_enhanced, save_datasets
from tests.reports import marked_study

# At module level because pytest instantiates a fixture once per conftest that imports it.
_output_directories = {}


def skip_or_fail_in_ci(dependency):
    """Skip the test because `dependency` is missing. In CI, fail it."""
    (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{dependency} is not installed")


def _predict_marked_study(model, variant, directory):
    axis_orders = {"flipped": marked_study.FLIPPED_AXES, "nifti": marked_study.TRANSPOSED_AXES}
    study, zones = marked_study.create_study(axis_orders.get(variant, marked_study.DEFAULT_AXES))
    scans, masks, clinical = directory / "scans", directory / "masks", directory / "psa.csv"
    scans.mkdir()
    masks.mkdir()
    write_image(zones, masks / "P007.nii.gz")
    if variant == "nifti":
        for name in ("t2", "dwi", "adc"):
            write_image(getattr(study, name), scans / f"P007_{name}.nii.gz")
    else:
        images = marked_study.convert_to_dicom(study)
        save_datasets(convert_to_enhanced(images) if variant == "enhanced" else images, scans)
    clinical.write_text("patient_id,psa\nP007,7.5\n")
    (result,) = predict(
        scans, model, directory / "results", masks=masks, clinical=clinical, dicom=True
    )
    assert result.status == "ok", result.reason
    return directory / "results" / result.study_id


@pytest.fixture(scope="session")
def scored(model, tmp_path_factory):
    """A function that returns the `predict --dicom` output directory of the marked study.

    Its argument is the input variant: `tilted`, `flipped`, `enhanced` or `nifti`.
    """

    def get_output_directory(variant):
        if variant not in _output_directories:
            directory = tmp_path_factory.mktemp(variant)
            _output_directories[variant] = _predict_marked_study(model, variant, directory)
        return _output_directories[variant]

    return get_output_directory


@pytest.fixture(scope="session")
def loaded_model(model):
    return Model(model)


@pytest.fixture(scope="session")
def prediction(loaded_model):
    study, zones = marked_study.create_study()
    return loaded_model(study, mask=zones, psa=7.5)
