"""No run loses a finished study. Each test runs for `prepare` and for `predict`."""

import json
import os
import shutil
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
import torch

from prostate_mil.image.io import read_mask, read_volume, write_image
from prostate_mil.preprocessing.study import DEFAULT_SEGMENTER_PATH
from prostate_mil.segmentation.segmenter import load_networks, save_networks
from prostate_mil.simulation.patient import make_phantom
from tests.readers.dicom_editing import save_datasets
from tests.reports.marked_study import convert_to_dicom
from tests.support import invoke_cli, read_csv_rows, start_cli_process

PATIENTS = ("100000_10000001", "100001_10000101")


@dataclass
class Workspace:
    """A directory with `inbox` and `masks`, and a command that writes to its `out`."""

    root: Path
    command: tuple
    table_name: str
    phantoms: Path

    @property
    def output(self):
        return self.root / "out"

    def copy_patient(self, index, name="case1", inbox="inbox", masks="masks"):
        for source, target in (("images", inbox), ("masks", masks)):
            (self.root / target).mkdir(exist_ok=True)
            for path in (self.phantoms / source).glob(f"{PATIENTS[index]}*"):
                shutil.copy(path, self.root / target / path.name.replace(PATIENTS[index], name))

    def run(self, *options, source="inbox", masks="masks"):
        mask_options = ("--masks", self.root / masks) if masks else ()
        arguments = (self.root / source, "-o", self.output, *mask_options, *options)
        return invoke_cli(*self.command, *arguments)

    def snapshot_studies(self):
        files = (path for path in self.output.glob("[!.]*/**/*") if path.is_file())
        return {path: (path.stat().st_mtime_ns, path.read_bytes()) for path in files}

    def read_table(self):
        return read_csv_rows(self.output / self.table_name)

    def read_gland(self):
        return read_mask(self.output / "case1" / "gland.nii.gz").array

    def change_adc(self):
        path = self.root / "inbox" / "case1_adc.nii.gz"
        adc = read_volume(path)
        write_image(type(adc)(adc.array * 1.01, adc.grid), path)


@pytest.fixture(params=["prepare", "predict"])
def workspace(request, phantoms, tmp_path):
    if request.param == "prepare":
        return Workspace(tmp_path, ("prepare",), "cohort.csv", phantoms)
    command = ("predict", "--model", request.getfixturevalue("model"))
    return Workspace(tmp_path, command, "results.csv", phantoms)


@pytest.fixture
def finished(workspace):
    workspace.copy_patient(0)
    assert workspace.run().exit_code == 0
    return workspace


only_predict = pytest.mark.parametrize("workspace", ["predict"], indirect=True)


@pytest.mark.parametrize("inbox", ["inbox", "other-hospital"])
def test_store_rejects_other_scan_under_finished_id(finished, inbox):
    snapshot, (first_row,) = finished.snapshot_studies(), finished.read_table()
    finished.copy_patient(1, inbox=inbox)
    result = finished.run(source=inbox)
    assert (result.exit_code, "different scan under this ID" in result.output) == (1, True)
    assert finished.snapshot_studies() == snapshot

    rejected_row, kept_row = finished.read_table()
    assert kept_row == first_row
    assert (rejected_row["study_id"], rejected_row["status"]) == ("case1", "failed")
    assert "different scan" in rejected_row["reason"]
    index = (finished.output / "index.html").read_text("utf-8")
    assert "different scan under this ID" in index
    assert index.count("./case1/") == 1

    assert finished.run("--overwrite", source=inbox).exit_code == 0
    (row,) = finished.read_table()
    assert row["gland_ml"] != first_row["gland_ml"]


def test_store_drops_rejection_once_scan_is_stored_under_another_id(finished):
    finished.copy_patient(1, inbox="other")
    finished.run(source="other")
    finished.copy_patient(1, name="case2", inbox="renamed")
    assert finished.run(source="renamed").exit_code == 0
    assert [row["status"] for row in finished.read_table()] == ["ok", "ok"]


def test_store_keeps_study_whose_input_is_gone(workspace):
    workspace.copy_patient(0)
    paths = ",".join(f"inbox/case1_{name}.nii.gz" for name in ("t2w", "hbv", "adc"))
    (workspace.root / "paths.csv").write_text(f"study_id,t2,dwi,adc\ncase1,{paths}")
    assert workspace.run(source="paths.csv").exit_code == 0
    snapshot, table = workspace.snapshot_studies(), workspace.read_table()

    (workspace.root / "inbox").rename(workspace.root / "archive")
    result = workspace.run(source="paths.csv")
    assert result.exit_code == 1
    assert "does not exist" in result.output and "is kept" in result.output
    assert workspace.snapshot_studies() == snapshot
    (row,) = workspace.read_table()
    assert (row["status"], "does not exist" in row["warnings"]) == ("ok", True)

    assert workspace.run(source="archive").exit_code == 0
    assert workspace.read_table() == table


def test_store_replaces_study_with_failure_only_on_overwrite(finished):
    snapshot, inbox = finished.snapshot_studies(), finished.root / "inbox"
    shutil.copy(inbox / "case1_hbv.nii.gz", inbox / "case1_adc.nii.gz")
    assert finished.run().exit_code == 1
    assert finished.snapshot_studies() == snapshot
    assert finished.run("--overwrite").exit_code == 1
    assert [row["status"] for row in finished.read_table()] == ["failed"]
    assert not (finished.output / "case1" / "gland.nii.gz").exists()


def test_store_does_not_reprocess_moved_or_copied_input(finished):
    snapshot = finished.snapshot_studies()
    finished.copy_patient(0, inbox="copy", masks="copied-masks")
    shutil.make_archive(finished.root / "archive", "zip", finished.root / "copy")
    for source in ("copy", "archive.zip"):
        result = finished.run(source=source, masks="copied-masks")
        assert (result.exit_code, "1 of 1 studies are already" in result.output) == (0, True)
    assert finished.snapshot_studies() == snapshot


def test_store_keeps_supplied_mask_until_overwrite(finished):
    snapshot, supplied = finished.snapshot_studies(), finished.read_gland()
    assert finished.run(masks=None).exit_code == 0
    assert finished.snapshot_studies() == snapshot

    shutil.rmtree(finished.root / "masks")
    finished.change_adc()
    assert finished.run(masks=None).exit_code == 0
    assert finished.snapshot_studies() != snapshot
    assert np.array_equal(finished.read_gland(), supplied)

    assert finished.run("--overwrite", masks=None).exit_code == 0
    assert not np.array_equal(finished.read_gland(), supplied)


def test_store_keeps_outline_of_custom_segmenter(workspace):
    networks = load_networks(DEFAULT_SEGMENTER_PATH)
    with torch.no_grad():
        for network in networks.outliners:
            network.head.bias[0] += 1
    save_networks(networks, workspace.root / "custom.safetensors")
    workspace.copy_patient(0)
    workspace.run("--segmenter", workspace.root / "custom.safetensors", masks=None)
    custom = workspace.read_gland()
    workspace.change_adc()
    assert workspace.run(masks=None).exit_code == 0
    assert np.array_equal(workspace.read_gland(), custom)
    assert not any(b"supplied" in content for _, content in workspace.snapshot_studies().values())
    workspace.run("--overwrite", masks=None)
    assert not np.array_equal(workspace.read_gland(), custom)


def test_store_keeps_series_selection(finished):
    inbox = finished.root / "inbox"
    write_image(read_volume(inbox / "case1_adc.nii.gz"), inbox / "case1_adc.nii")
    finished.change_adc()
    (finished.root / "series.csv").write_text("study_id,adc_series\ncase1,case1_adc.nii.gz")
    assert finished.run("--series", finished.root / "series.csv").exit_code == 0
    snapshot = finished.snapshot_studies()
    assert finished.run().exit_code == 0
    assert finished.snapshot_studies() == snapshot


def test_store_rejects_other_scan_despite_series_table(finished):
    snapshot, inbox = finished.snapshot_studies(), finished.root / "other"
    finished.copy_patient(1, inbox="other")
    for old, new in (("t2w", "t2"), ("adc", "adc_a")):
        (inbox / f"case1_{old}.nii.gz").rename(inbox / f"case1_{new}.nii.gz")
    shutil.copy(inbox / "case1_adc_a.nii.gz", inbox / "case1_adc_b.nii.gz")
    rows = "study_id,t2_series,adc_series\ncase1,case1_t2.nii.gz,case1_adc_a.nii.gz"
    (finished.root / "series.csv").write_text(rows)
    result = finished.run("--series", finished.root / "series.csv", source="other")
    assert "different scan under this ID" in result.output
    assert finished.snapshot_studies() == snapshot


@only_predict
def test_predict_reports_cohort_that_lost_its_supplied_mask(workspace):
    workspace.copy_patient(0)
    arguments = ("prepare", workspace.root / "inbox", "-o", workspace.root / "cohort")
    invoke_cli(*arguments, "--masks", workspace.root / "masks")
    assert workspace.run(source="cohort", masks=None).exit_code == 0
    invoke_cli(*arguments, "--overwrite")
    assert "scored with your mask" in workspace.run(source="cohort", masks=None).output


def test_store_uses_every_masks_directory(workspace):
    workspace.copy_patient(0)
    workspace.copy_patient(1, name="case2", masks="more-masks")
    result = workspace.run("--masks", workspace.root / "more-masks")
    assert (result.exit_code, "2 of 2" in result.output) == (0, True)


def test_cli_rejects_repeated_single_path_option(workspace):
    result = workspace.run("--series", "a.csv", "--series", "b.csv")
    assert (result.exit_code, "--series takes one path" in result.output) == (2, True)


def test_store_rejects_masks_directory_without_finished_study(finished):
    snapshot = finished.snapshot_studies()
    finished.copy_patient(1, name="case2", inbox="other", masks="other-masks")
    result = finished.run(masks="other-masks")
    assert (result.exit_code, "--segment-missing" in result.output) == (2, True)
    assert finished.run("--segment-missing", masks="other-masks").exit_code == 0
    assert finished.snapshot_studies() == snapshot


def save_dicom_phantom(workspace, patient_id):
    phantom = make_phantom(0)
    datasets = convert_to_dicom(
        phantom.study, PatientID=patient_id, SpecificCharacterSet="ISO_IR 192"
    )
    save_datasets(datasets, workspace.root / "inbox")
    (workspace.root / "masks").mkdir()
    write_image(phantom.zones, workspace.root / "masks" / f"{patient_id}.nii.gz")


@only_predict
def test_store_keeps_dicom_and_clinical_values(workspace):
    save_dicom_phantom(workspace, "P1")
    (workspace.root / "psa.csv").write_text("patient_id,psa,age\nP1,7.5,66")
    assert workspace.run("--dicom", "--clinical", workspace.root / "psa.csv").exit_code == 0
    snapshot = workspace.snapshot_studies()
    assert workspace.run().exit_code == workspace.run("--no-pages").exit_code == 0
    assert workspace.snapshot_studies() == snapshot

    assert workspace.run("--no-pages", "--precision", "float32").exit_code == 0
    rescored = workspace.snapshot_studies()
    assert rescored.keys() == snapshot.keys() and rescored != snapshot
    (inputs_path,) = workspace.output.glob("*/inputs.json")
    assert (workspace.read_table()[0]["psa"], json.loads(inputs_path.read_bytes())["age"]) == (
        "7.5",
        66,
    )

    root = workspace.root
    invoke_cli("prepare", root / "inbox", "-o", root / "cohort", "--masks", root / "masks")
    result = workspace.run(source="cohort", masks=None)
    assert (result.exit_code, "dicom output cannot be written" in result.output) == (1, True)
    assert workspace.snapshot_studies() == rescored

    assert workspace.run("--overwrite").exit_code == 0
    assert workspace.read_table()[0]["psa"] == ""
    assert not any(workspace.output.glob("*/dicom"))


@pytest.mark.parametrize("workspace", ["prepare"], indirect=True)
def test_prepare_keeps_recipe_of_cohort(workspace):
    workspace.copy_patient(0)
    (workspace.root / "recipe.yaml").write_text("spacing_mm: [3, 0.8, 0.8]")
    workspace.run("--config", workspace.root / "recipe.yaml")
    snapshot = workspace.snapshot_studies()
    header = (workspace.output / "cohort.json").read_bytes()
    assert workspace.run().exit_code == workspace.run("--overwrite").exit_code == 0
    workspace.copy_patient(1, inbox="other")
    (workspace.root / "recipe.yaml").write_text("spacing_mm: [3, 1, 1]")
    assert workspace.run("--config", workspace.root / "recipe.yaml", source="other").exit_code == 1
    assert workspace.snapshot_studies() == snapshot
    assert (workspace.output / "cohort.json").read_bytes() == header


@pytest.mark.skipif(os.name != "posix", reason="sets the C locale")
def test_store_accepts_non_ascii_patient_id_in_c_locale(workspace):
    save_dicom_phantom(workspace, "René")
    environment = os.environ | {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    arguments = (*workspace.command, workspace.root / "inbox", "-o", workspace.output)
    process = start_cli_process(*arguments, "--masks", workspace.root / "masks", env=environment)
    stderr = process.communicate()[1]
    assert process.returncode == 0, stderr
    (row,) = workspace.read_table()
    assert (row["patient_id"], row["status"]) == ("René", "ok")
    assert "./Ren%C3%A9_" in (workspace.output / "index.html").read_text("utf-8")
    assert "1 of 1 studies are already" in workspace.run().output
