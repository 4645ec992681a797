from io import BytesIO

import pytest
from PIL import Image

from prostate_mil.errors import InputError, StudyError
from prostate_mil.image.io import write_image
from prostate_mil.inference.prediction import Prediction
from prostate_mil.pipeline.model import Model
from prostate_mil.readers.discovery import find_studies
from prostate_mil.workflows.predict import predict
from tests.readers.dicom_editing import save_datasets
from tests.reports import marked_study
from tests.support import read_csv_rows


@pytest.fixture(scope="module")
def loaded_model(model):
    return Model(str(model), device="cpu", precision="float32")


def test_model_matches_predict_for_path_and_study(loaded_model, model, tmp_path):
    study, zones = marked_study.create_study()
    scans, mask = (
        save_datasets(marked_study.convert_to_dicom(study), tmp_path / "scans"),
        tmp_path / "masks/P007.nii.gz",
    )
    mask.parent.mkdir()
    write_image(zones, mask)
    table = tmp_path / "psa.csv"
    table.write_text("patient_id,psa,age\nP007,7.5,66\n")
    options = {"masks": mask.parent, "clinical": table, "device": "cpu", "precision": "float32"}
    (stored,) = predict(scans, model, tmp_path / "results", **options)

    excluded = {"provenance": {"fingerprint", "origin"}}
    for source, gland in ((str(scans), str(mask)), (find_studies(scans)[0].load(), zones)):
        result = loaded_model(source, mask=gland, psa=7.5, age=66).result
        assert result.model_dump(exclude=excluded) == stored.model_dump(exclude=excluded)


def test_prediction_renders_image_and_caveat(loaded_model):
    study, zones = marked_study.create_study()
    prediction = loaded_model(study, mask=zones)
    assert isinstance(prediction, Prediction)
    assert Image.open(BytesIO(prediction._repr_png_())).tobytes() == prediction.picture().tobytes()
    assert f"PI-RADS {prediction.result.pirads}" in repr(prediction)
    assert "Phantoms are a simulation" in repr(prediction)


def test_model_recognizes_training_study(loaded_model, model, phantoms):
    sources = find_studies(phantoms / "images")
    seen = {
        row["study_id"] for row in read_csv_rows(model / "splits.csv") if row["split"] != "test"
    }
    study = next(source for source in sources if source.info.study_id in seen).load()
    (mask,) = (phantoms / "masks").glob(f"*_{study.info.study_id}.nii.gz")
    assert loaded_model(study, mask=mask).result.seen_in_training


def test_model_rejects_invalid_input_with_reason(loaded_model, phantoms, tmp_path):
    study, zones = marked_study.create_study()
    with pytest.raises(InputError, match="holds 12 studies"):
        loaded_model(phantoms / "images")
    with pytest.raises(InputError, match="psa"):
        loaded_model(study, mask=zones, psa=-1)
    with pytest.raises(StudyError, match=r"ADC|diffusion"):
        loaded_model(
            save_datasets(
                marked_study.convert_to_dicom(study)[: marked_study.SLICE_COUNT], tmp_path
            )
        )
    with pytest.raises(InputError, match="not a finished model"):
        Model(tmp_path)


def test_model_accepts_image_paths(loaded_model, phantoms):
    name = "100000_10000001"
    suffixes = {"t2": "t2w", "dwi": "hbv", "adc": "adc"}
    paths = {key: phantoms / "images" / f"{name}_{end}.nii.gz" for key, end in suffixes.items()}
    mask = phantoms / "masks" / f"{name}.nii.gz"
    expected = loaded_model(find_studies(phantoms / "images")[0].load(), mask=mask).result
    assert loaded_model(**paths, mask=mask).result == expected
    with pytest.raises(InputError, match="either study"):
        loaded_model(phantoms / "images", **paths)


def test_prediction_saves_every_output_of_predict(loaded_model, model, tmp_path):
    study, zones = marked_study.create_study()
    scans = save_datasets(marked_study.convert_to_dicom(study), tmp_path / "scans")
    (tmp_path / "masks").mkdir()
    write_image(zones, tmp_path / "masks/P007.nii.gz")
    options = {"masks": tmp_path / "masks", "dicom": True, "precision": "float32"}
    (result,) = predict(scans, model, tmp_path / "results", **options)
    prediction = loaded_model(scans, mask=zones)
    prediction.save(tmp_path / "saved", dicom=True)

    expected, actual = (
        {path.relative_to(directory).as_posix(): path for path in directory.rglob("*.*")}
        for directory in (tmp_path / "results" / result.study_id, tmp_path / "saved")
    )
    assert actual.keys() == expected.keys() - {"inputs.json"} >= {"dicom/report.dcm"}
    assert actual["attention.nii.gz"].read_bytes() == expected["attention.nii.gz"].read_bytes()
    with pytest.raises(InputError, match="not empty"):
        prediction.save(tmp_path / "saved")
