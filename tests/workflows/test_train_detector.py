"""`train` with the default method, on phantoms with lesion masks."""

import shutil

import numpy as np
import pytest

from prostate_mil.cohort.store import Cohort
from prostate_mil.errors import InputError
from prostate_mil.image.io import read_mask, read_volume
from prostate_mil.tables.sheets import write_csv
from prostate_mil.workflows.evaluate import evaluate
from prostate_mil.workflows.predict import predict
from prostate_mil.workflows.prepare import prepare
from prostate_mil.workflows.train import train
from tests.support import read_csv_rows


@pytest.fixture(scope="module")
def masked_cohort(phantoms, tmp_path_factory):
    directory = tmp_path_factory.mktemp("masked-cohort")
    prepare(
        phantoms / "images", directory, masks=phantoms / "masks", lesion_masks=phantoms / "lesions"
    )
    return directory


@pytest.fixture(scope="module")
def cspca_labels(phantoms, tmp_path_factory):
    path = tmp_path_factory.mktemp("labels") / "labels.csv"
    columns = ("study_id", "cspca")
    rows = read_csv_rows(phantoms / "labels.csv")
    write_csv(({name: row[name] for name in columns} for row in rows), columns, path)
    return path


@pytest.fixture(scope="module")
def detector_model(masked_cohort, cspca_labels, tmp_path_factory):
    directory = tmp_path_factory.mktemp("detector-model")
    train(masked_cohort, cspca_labels, directory, folds=2, epochs=12)
    return directory


def test_prepare_stores_lesion_masks(masked_cohort, phantoms):
    for stored in Cohort.open(masked_cohort).usable_studies():
        (path,) = phantoms.glob(f"lesions/*_{stored.info.study_id}.nii.gz")
        expected_ml = read_mask(path).get_volume_ml()
        assert stored.load().lesions.get_volume_ml() == pytest.approx(expected_ml, rel=0.2)


def test_detector_learns_to_find_held_out_lesions(detector_model, phantoms):
    hits = []
    for path in detector_model.glob("held-out/*/detection.nii.gz"):
        (mask_path,) = phantoms.glob(f"lesions/*_{path.parent.name}.nii.gz")
        is_lesion, detection = read_mask(mask_path).array > 0, read_volume(path).array
        if is_lesion.any():
            hits.append(0 < detection.max() == detection[is_lesion].max())
    assert len(hits) >= 3
    assert np.mean(hits) >= 0.5


def test_evaluate_reads_held_out_detections(detector_model, cspca_labels, phantoms, tmp_path):
    splits_path, lesion_masks = detector_model / "splits.csv", phantoms / "lesions"
    evaluate(splits_path, cspca_labels, tmp_path, lesion_masks=lesion_masks)
    assert "average_precision" in (tmp_path / "metrics.json").read_text()


def test_model_from_cspca_alone_gives_risk_and_no_grade(detector_model, phantoms, tmp_path):
    (tmp_path / "scans").mkdir()
    for path in phantoms.glob("images/100000_*"):
        (tmp_path / "scans" / path.name).symlink_to(path)
    output = tmp_path / "results"
    (result,) = predict(tmp_path / "scans", detector_model, output, masks=phantoms / "masks")
    assert (result.status, result.pirads, result.findings) == ("ok", None, ())
    assert 0 < result.cspca_risk < 1
    page = (output / result.study_id / "report.html").read_text("utf-8")
    assert "This model gives no grade" in page
    assert "None" not in page.split("<body>")[1].split('<section id="viewer"')[0]


def test_model_from_pirads_alone_gives_grade_and_no_risk(cohort, phantoms, tmp_path):
    rows, columns = read_csv_rows(phantoms / "labels.csv")[:6], ("study_id", "pirads")
    write_csv(({name: row[name] for name in columns} for row in rows), columns, tmp_path / "l.csv")
    manifest = train(cohort, tmp_path / "l.csv", tmp_path / "model", folds=2, epochs=1)
    assert (manifest.has_grade, manifest.has_detector, manifest.has_risk) == (True, True, False)
    for row in read_csv_rows(tmp_path / "model" / "splits.csv"):
        assert (int(row["pirads"]) >= 2, row["cspca_risk"]) == (True, "")


def test_recalibration_rejects_training_patients_of_parent(
    detector_model, masked_cohort, cspca_labels, tmp_path
):
    with pytest.raises(InputError, match="that the starting model was not trained on"):
        train(masked_cohort, cspca_labels, tmp_path, start_from=detector_model, stage2_only=True)


def test_prepare_keeps_lesion_file_that_it_did_not_write(cohort, phantoms, tmp_path):
    shutil.copytree(cohort, tmp_path, dirs_exist_ok=True)
    (tmp_path / "10000001" / "lesions.nii.gz").write_text("own outline")
    with pytest.raises(InputError, match="did not write it"):
        prepare(phantoms / "images", tmp_path, overwrite=True)
