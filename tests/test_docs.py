"""Runs the `prostate-mil` commands and the Python in the docs, on phantoms."""

import re
import shlex
import shutil
from functools import partial
from pathlib import Path

import pytest
import yaml

from prostate_mil.data.recipe import DEFAULT_RECIPE
from prostate_mil.image.io import write_image
from prostate_mil.preprocessing.study import DEFAULT_SEGMENTER_PATH
from prostate_mil.simulation.patient import make_phantom
from prostate_mil.training.settings import DETECTOR_DEFAULTS, TrainSettings
from prostate_mil.workflows import demo, train, train_segmenter
from prostate_mil.workflows.prepare import prepare
from tests.published_clone import build_clone
from tests.readers.dicom_editing import save_datasets
from tests.reports.marked_study import convert_to_dicom
from tests.support import TINY_SETTINGS, invoke_cli, read_csv_rows

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
SHORT_SETTINGS = TINY_SETTINGS | {
    "epochs": 1,
    "tile_count": 2,
    "stage2_bags": 1,
    "devices": 1,
    "nodes": 1,
}


def find_code_blocks(page, *languages):
    matches = re.findall(r"^```(\w*)\n(.*?)^```", page.read_text("utf-8"), re.DOTALL | re.MULTILINE)
    return [(language, text) for language, text in matches if language in languages]


def find_commands(text):
    return re.findall(
        r"^(?:srun |\.venv/bin/)?prostate-mil (.*)",
        text.replace("$SLURM_ARRAY_TASK_ID", "1"),
        re.MULTILINE,
    )


@pytest.fixture(scope="module")
def user_files(phantoms, model, tmp_path_factory):
    """A directory with every file that the docs assume."""
    directory = tmp_path_factory.mktemp("user")
    (directory / "masks").mkdir()
    labels = ["patient_id,pirads,cspca,psa,age"]
    for index, phantom in enumerate(make_phantom(n, seed=2) for n in (0, 1, 2)):
        tags = {"PatientID": f"P{index}", "StudyInstanceUID": f"2.25.{index + 1}"}
        save_datasets(convert_to_dicom(phantom.study, **tags), directory / "scans" / f"P{index}")
        write_image(phantom.zones, directory / "masks" / f"P{index}.nii.gz")
        labels.append(f"P{index},{phantom.pirads},{index % 2},{phantom.psa},{phantom.age}")
    (directory / "labels.csv").write_text("\n".join(labels))
    prepare(directory / "scans", directory / "cohort", masks=directory / "masks")
    (directory / "ddp.yaml").write_text("devices: 4\nnodes: 2")
    (directory / "model").symlink_to(model)

    sheet = ["patient_id,study_id,lesion_PIRADS,case_csPCa,center"]
    for index, row in enumerate(read_csv_rows(phantoms / "labels.csv")[:6]):
        name, case = f"{row['patient_id']}_{row['study_id']}", f"1000{index}_100000{index}"
        copies = {
            f"images/{name}_{kind}": f"picai/images/1000{index}/{case}_{kind}"
            for kind in ("t2w", "hbv", "adc")
        }
        for source, target in [
            *copies.items(),
            (f"images/{name}_t2w", f"outlines/images/case{index}"),
            (f"masks/{name}", f"outlines/masks/case{index}"),
        ]:
            (directory / target).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(phantoms / f"{source}.nii.gz", directory / f"{target}.nii.gz")
        cancer = "YES" if index % 2 else "NO"
        sheet.append(f"1000{index},100000{index},{row['pirads']},{cancer},{row['site']}")
    (directory / "picai" / "marksheet.csv").write_text("\n".join(sheet))
    return directory


@pytest.fixture
def short_training(monkeypatch):
    read, fit = train.read_settings, train_segmenter.train_segmenter

    def read_short_settings(model_class, path, **flags):
        return read(
            model_class,
            path,
            **flags | (SHORT_SETTINGS | {"test_fraction": 0.3, "validation_fraction": 0}),
        )

    def train_short_segmenter(*arguments, **options):
        return fit(*arguments, **options | {"steps": 1, "start_from": DEFAULT_SEGMENTER_PATH})

    # Starting worker processes would be most of the time, and other tests cover them.
    for module in ("pipeline.output_store", "workflows.simulate"):
        name = f"prostate_mil.{module}.run_jobs"
        monkeypatch.setattr(name, lambda run_job, jobs, *_, **__: map(run_job, jobs))
    monkeypatch.setattr(train, "read_settings", read_short_settings)
    monkeypatch.setattr(train_segmenter, "train_segmenter", train_short_segmenter)
    monkeypatch.setattr(demo, "demo", partial(demo.demo, training=4, unseen=2))


RUNNABLE_PAGES = [
    page
    for page in PAGES
    if find_code_blocks(page, "python")
    or any(find_commands(text) for _, text in find_code_blocks(page, "sh"))
]


@pytest.mark.parametrize("page", RUNNABLE_PAGES, ids=lambda page: page.name)
@pytest.mark.usefixtures("short_training")
def test_docs_commands_and_snippets_run(page, user_files, tmp_path, monkeypatch):
    shutil.copytree(user_files, tmp_path, symlinks=True, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    if page.name == "published-model.md":
        build_clone(Path("WSAttention-Prostate"))
        for study in ("P1", "P2"):
            shutil.rmtree(Path("scans", study))
    if page.name == "evaluation.md":
        invoke_cli("predict", "cohort", "--model", "model", "-o", "results")
    for language, text in find_code_blocks(page, "sh", "python"):
        if language == "python":
            exec(compile(text, page.name, "exec"), {})
            continue
        for line in find_commands(text):
            result = invoke_cli(*shlex.split(line, comments=True))
            assert result.exit_code == 0, f"{line}\n{result.output}"


def test_docs_list_every_setting_with_default():
    rows = re.findall(
        r"^\| `(\w+)` \| `(.*?)` \|", (ROOT / "docs/settings.md").read_text("utf-8"), re.MULTILINE
    )
    defaults = TrainSettings().model_dump(mode="json") | DEFAULT_RECIPE.model_dump(
        mode="json", exclude={"name"}
    )
    assert {name: yaml.safe_load(value) for name, value in rows} == defaults
    _, detector_text = find_code_blocks(ROOT / "docs/settings.md", "yaml")[-1]
    assert yaml.safe_load(detector_text) == DETECTOR_DEFAULTS | {"method": "detector"}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_docs_links_and_sample_settings_are_valid(page):
    for _, text in find_code_blocks(page, "yaml"):
        TrainSettings(**yaml.safe_load(text))
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        linked = page.parent / (target or page.name)
        assert linked.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", linked.read_text("utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]
