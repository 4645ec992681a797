"""T2 and ADC without a DWI, from the readers to the reports and the export."""

import shutil

import numpy as np
import onnxruntime
import pytest

from prostate_mil.cohort.store import Cohort
from prostate_mil.pipeline.model import Model
from prostate_mil.readers.discovery import find_studies
from prostate_mil.workflows.export import export
from prostate_mil.workflows.predict import predict
from prostate_mil.workflows.prepare import prepare
from prostate_mil.workflows.train import train
from tests.readers import dicom_editing
from tests.support import TINY_SETTINGS, invoke_cli, load_real_study, read_csv_rows


def copy_phantoms(phantoms, directory, count, dwi_count):
    directory.mkdir(exist_ok=True)
    for suffix, limit in (("t2w", count), ("adc", count), ("hbv", dwi_count)):
        for path in sorted((phantoms / "images").glob(f"*_{suffix}.nii.gz"))[:limit]:
            shutil.copy(path, directory)
    return directory


@pytest.fixture(scope="module")
def t2_adc_model(phantoms, tmp_path_factory):
    root = tmp_path_factory.mktemp("t2-adc")
    prepare(
        copy_phantoms(phantoms, root / "scans", 5, 0), root / "cohort", masks=phantoms / "masks"
    )
    train(root / "cohort", phantoms / "labels.csv", root / "model", **TINY_SETTINGS | {"epochs": 1})
    return root / "model"


@pytest.mark.parametrize(
    ("dwi_count", "options", "expected", "exit_code"),
    [
        (1, (), "T2, ADC", 0),
        (2, (), "T2, DWI, ADC", 1),
        (3, ("--modalities", "t2,adc"), "T2, ADC", 0),
        (0, ("--modalities", "t2,dwi,adc"), "T2, DWI, ADC", 1),
    ],
)
def test_prepare_selects_and_prints_modalities(
    phantoms, tmp_path, dwi_count, options, expected, exit_code
):
    scans = copy_phantoms(phantoms, tmp_path / "scans", 3, dwi_count)
    options = ("-o", tmp_path / "cohort", "--masks", phantoms / "masks", "--shard", "3/3", *options)
    result = invoke_cli("prepare", scans, *options)
    assert (f"Modalities: {expected}." in result.output, result.exit_code) == (True, exit_code)
    assert ("--modalities t2,adc" in result.output) == bool(exit_code)
    assert ", ".join(Cohort.open(tmp_path / "cohort").recipe.modalities).upper() == expected


def test_t2_adc_model_scores_alike_with_absent_present_or_corrupt_dwi(
    t2_adc_model, phantoms, tmp_path
):
    risks = set()
    for name, dwi_count in (("absent", 0), ("present", 1), ("corrupt", 1)):
        scans = copy_phantoms(phantoms, tmp_path / name, 1, dwi_count)
        if name == "corrupt":
            next(scans.glob("*hbv*")).write_bytes(b"")
        output = tmp_path / f"{name}-results"
        (result,) = predict(scans, t2_adc_model, output, masks=phantoms / "masks")
        report = (output / result.study_id / "report.html").read_text("utf-8")
        assert ('id="panel-DWI"' in report) == (name == "present")
        assert bool(result.warnings) == (name == "corrupt")
        assert read_csv_rows(output / "results.csv")[0]["diffusion_shift_mm"]
        risks.add(result.p_pirads_2)
    assert len(risks) == 1 and None not in risks

    (rerun,) = predict(tmp_path / "absent", t2_adc_model, tmp_path / "present-results")
    assert "DWI is now missing" in rerun.reason


def test_t2_adc_model_scores_dicom_without_dwi(t2_adc_model, real_data, tmp_path):
    datasets = dicom_editing.read_datasets(real_data / "prostatex" / "dicom" / "ProstateX-0005")
    study, zones = load_real_study(real_data, 5)
    series = (study.info.t2_series, study.info.adc_series)
    kept = [dataset for dataset in datasets if str(dataset.SeriesNumber) in series]
    scans = dicom_editing.save_datasets(kept, tmp_path / "scans")
    (source,) = find_studies(scans)
    assert (source.failure, source.has_dwi, source.info.adc_series) == (None, False, series[1])
    model = Model(t2_adc_model)
    prediction = model(scans, mask=zones)
    assert prediction.result.p_pirads_2 == model(study, mask=zones).result.p_pirads_2
    prediction.save(tmp_path / "saved", dicom=True)
    assert len(list((tmp_path / "saved" / "dicom").iterdir())) == 4


def test_export_takes_two_channels(t2_adc_model, tmp_path):
    manifest = export(t2_adc_model, tmp_path / "model.onnx")
    patches = np.zeros((1, 3, 2, *manifest.bags.patch_shape), np.float32)
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    (probabilities,) = session.run(["pirads_probabilities"], {"patches": patches})
    assert probabilities.sum() == pytest.approx(1, abs=1e-5)


def test_table_of_paths_needs_no_dwi_column_and_reports_missing_dwi_file(phantoms, tmp_path):
    prefix = phantoms / "images" / "100000_10000001"
    paths = f"{prefix}_t2w.nii.gz,{prefix}_adc.nii.gz"
    (tmp_path / "two.csv").write_text(f"t2,adc\n{paths}")
    (tmp_path / "three.csv").write_text(f"t2,adc,dwi\n{paths},gone.nii.gz")
    (two,), (three,) = (find_studies(tmp_path / name) for name in ("two.csv", "three.csv"))
    assert (two.failure, two.has_dwi) == (None, False)
    assert "gone.nii.gz does not exist" in three.failure
    assert "gone.nii.gz" in three.select_modalities(("t2", "adc")).load().warnings[0]
