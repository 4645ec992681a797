import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest
import SimpleITK as sitk
import torch
from typer.testing import CliRunner

from prostate_mil.cli.app import app
from prostate_mil.cohort.store import Cohort
from prostate_mil.errors import InputError
from prostate_mil.image.io import read_mask, read_volume
from prostate_mil.model_store.manifest import Manifest
from prostate_mil.networks.mil import MILModel_3D
from prostate_mil.networks.weights import load_networks
from prostate_mil.workflows.import_model import import_model
from prostate_mil.workflows.predict import predict
from prostate_mil.workflows.prepare import prepare
from tests.published_clone import build_clone, save_checkpoint, write_reference


@pytest.fixture(scope="module")
def work_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("published")
    yield directory
    shutil.rmtree(directory)  # It contains 750 MB, and pytest would keep it.


@pytest.fixture(scope="module")
def reference_networks(work_directory):
    return build_clone(work_directory / "clone")


@pytest.fixture(scope="module")
def imported_model(work_directory, reference_networks):
    arguments = ["import-model", str(work_directory / "clone"), "-o", str(work_directory / "model")]
    assert CliRunner().invoke(app, arguments).exit_code == 0
    return work_directory / "model"


@pytest.fixture
def clone(tmp_path):
    """A small clone that passes every check except the comparison of state-dict entries."""
    write_reference(tmp_path / "clone")
    for name in ("pirads.pt", "cspca_model.pth"):
        save_checkpoint({"state_dict": {"w": torch.ones(9999)}}, tmp_path / "clone/models" / name)
    return tmp_path / "clone"


def get_import_error(clone):
    """Return the import's error message, checking that it is one line and no output remains."""
    with pytest.raises(InputError) as exception_info:
        import_model(clone, clone.parent / "model")
    assert [path.name for path in clone.parent.iterdir()] == ["clone"]
    assert "\n" not in str(exception_info.value)
    return str(exception_info.value)


@torch.no_grad()
def test_import_model_matches_reference_logits_on_transposed_patches(
    work_directory, imported_model, reference_networks
):
    reference_pirads, reference_cspca = reference_networks
    assert len(reference_pirads.state_dict()) == 177
    assert (
        b"numpy.core.multiarray\nscalar"
        in (work_directory / "clone/models/cspca_model.pth").read_bytes()
    )
    manifest = Manifest.read(imported_model)
    pirads_network, cspca_network = load_networks(
        manifest.architecture, imported_model, manifest.members[0], torch.device("cpu")
    )
    bags = torch.randn(2, 3, 3, 3, 64, 64, generator=torch.Generator().manual_seed(0))
    expected_logits = reference_pirads(bags.mT)
    cspca_logits, _ = cspca_network.score_tokens(cspca_network.backbone.explain(bags).tokens)
    errors = (
        (pirads_network(bags) - expected_logits).abs().max(),
        (cspca_logits - reference_cspca(bags.mT)).abs().max(),
    )
    print("PI-RADS logits differ by {:.1e}, and csPCa logits by {:.1e}".format(*errors))
    assert max(errors) < 1e-4
    assert (pirads_network(bags.mT) - expected_logits).abs().max() > 1e-3, (
        "transposing must change the logits"
    )


def test_import_model_stores_no_image_or_pickle(imported_model):
    assert sorted(path.suffix for path in imported_model.iterdir()) == [
        *(".json", ".md", ".safetensors", ".safetensors")
    ]
    assert (imported_model / "model.json").stat().st_size < 20_000
    assert "Its risk is uncalibrated." in (imported_model / "model-card.md").read_text(
        encoding="utf-8"
    )


def test_imported_model_localizes_real_lesion(imported_model, real_data, tmp_path):
    data = real_data / "prostatex"
    dicom_directory = data / "dicom/ProstateX-0000"
    prepare(
        dicom_directory, tmp_path / "cohort", masks=data / "zones", like=imported_model, workers=1
    )
    assert Cohort.open(tmp_path / "cohort").recipe == Manifest.read(imported_model).recipe
    (result,) = predict(
        tmp_path / "cohort", imported_model, tmp_path / "out", pages=False, workers=1
    )
    assert 0 < result.cspca_risk < 1
    assert "uncalibrated" in result.model_caveat

    lesion = read_mask(data / "lesions/ProstateX-0000.nii.gz")
    gland = read_mask(data / "zones/ProstateX-0000.nii.gz")
    heatmap = read_volume(tmp_path / "out" / result.study_id / "heatmap.nii.gz").array
    assert heatmap[lesion.array > 0].mean() > 2 * heatmap[gland.array > 0].mean()
    lesion_mm, gland_mm = (
        mask.grid.to_lps(np.argwhere(mask.array).mean(0)) for mask in (lesion, gland)
    )
    distances_mm = [
        np.linalg.norm(finding.position_lps_mm - lesion_mm) for finding in result.findings
    ]
    assert min(distances_mm) < 8
    nearest = result.findings[np.argmin(distances_mm)]
    assert nearest.side == ("left" if lesion_mm[0] > gland_mm[0] else "right")


def test_imported_model_rejects_standard_recipe_cohort(imported_model, cohort, tmp_path):
    with pytest.raises(InputError, match=r"name is standard, not published\. .* --like MODEL"):
        predict(cohort, imported_model, tmp_path)


def test_import_model_does_not_overwrite_existing_model(work_directory, imported_model):
    with pytest.raises(InputError, match="not empty"):
        import_model(work_directory / "clone", imported_model)


class FileCreatingPayload:
    """Creates `path` when it is unpickled."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


@pytest.mark.parametrize(
    ("save_file", "message"),
    [
        (save_checkpoint, "outside the allow-list"),
        (lambda contents, path: path.write_bytes(pickle.dumps(contents)), "not a PyTorch"),
    ],
)
def test_import_model_rejects_unsafe_pickle_without_executing_it(clone, save_file, message):
    contents = {"best_acc": FileCreatingPayload(clone / "ran"), "state_dict": {}}
    save_file(contents, clone / "models/pirads.pt")
    assert message in get_import_error(clone)
    assert not (clone / "ran").exists()
    pickle.loads(pickle.dumps(contents))
    assert (clone / "ran").exists(), "an unrestricted load must create the file"


@pytest.mark.parametrize("relative_path", ["models/cspca_model.pth", "dataset/dwi_reference.nrrd"])
def test_import_model_reports_git_lfs_pointer(clone, relative_path):
    (clone / relative_path).write_text(
        "version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n"
    )
    assert f"{clone / relative_path} is a Git LFS pointer" in get_import_error(clone)


@pytest.mark.parametrize("relative_path", ["models/pirads.pt", "dataset/adc_reference.nrrd"])
@pytest.mark.parametrize("size_bytes", [0, 20_000])
def test_import_model_reports_truncated_file(clone, relative_path, size_bytes):
    (clone / relative_path).write_bytes((clone / relative_path).read_bytes()[:size_bytes])
    message = get_import_error(clone)
    assert Path(relative_path).name in message
    assert "truncated" in message


def test_import_model_detects_corrupt_weight_by_checksum(clone):
    contents = bytearray((clone / "models/pirads.pt").read_bytes())
    contents[20_000] ^= 1
    (clone / "models/pirads.pt").write_bytes(contents)
    assert "corrupt" in get_import_error(clone)


def test_import_model_reports_architecture_mismatch(clone):
    state = MILModel_3D(4, "att", pretrained=False, backbone="resnet18_2d").state_dict()
    save_checkpoint({"state_dict": state}, clone / "models/pirads.pt")
    assert (
        "another architecture than the published model: it lacks transformer."
        in get_import_error(clone)
    )


def test_import_model_reports_class_count_mismatch(clone, reference_networks):
    # Each entry is a broadcast scalar, which keeps the file small.
    shapes = {key: value.shape for key, value in reference_networks[0].state_dict().items()}
    shapes |= {"myfc.weight": (5, 512), "myfc.bias": (5,)}
    state = {key: torch.zeros(()).expand(shape) for key, shape in shapes.items()}
    save_checkpoint({"state_dict": state}, clone / "models/pirads.pt")
    assert "myfc.weight is [5, 512], not [4, 512]" in get_import_error(clone)


def test_import_model_reports_missing_file(clone):
    (clone / "dataset/t2_reference.nrrd").unlink()
    assert "it lacks dataset/t2_reference.nrrd" in get_import_error(clone)


def test_import_model_rejects_reference_grid_mismatch(clone):
    path = clone / "dataset/t2_reference.nrrd"
    sitk.WriteImage(sitk.ReadImage(path)[1:], path)
    assert "must share one grid" in get_import_error(clone)
