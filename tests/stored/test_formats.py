"""The archives hold what each format version stored for one phantom: cohort, model and results.

The weights are patterned or rounded to compress well. Never rewrite an archive: add one.
"""

import json
import tarfile
from pathlib import Path

import pytest

from prostate_mil.data.recipe import Histogram, PublishedRecipe, Recipe
from prostate_mil.pipeline import format_1
from prostate_mil.pipeline.jobs import StudyJob
from prostate_mil.pipeline.study_inputs import GlandInput, StudyInputs
from prostate_mil.workflows.predict import predict

HISTOGRAM = Histogram(lowest=1, counts="2 3")


def extract_archives(version, directory):
    for path in Path(__file__).parent.glob(f"format-{version}*.tar.xz"):
        with tarfile.open(path) as archive:
            archive.extractall(directory, filter="data")
    return directory / "cohort", directory / "model"


@pytest.mark.parametrize("version", [1, 2])
def test_stored_cohort_and_model_give_stored_result(version, tmp_path):
    cohort, model = extract_archives(version, tmp_path)
    expected = json.loads((tmp_path / "expected.json").read_text())
    (result,) = predict(cohort, model, tmp_path / "out", precision="float32")
    assert result.status == "ok"
    assert result.model_dump(include=set(expected)) == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize("version", [1, 2])
def test_stored_results_stay_current_and_keep_clinical_values(version, tmp_path):
    cohort, model = extract_archives(version, tmp_path)
    (path,) = tmp_path.glob("results/*/result.json")
    modification_time = path.stat().st_mtime_ns
    (current,) = predict(cohort, model, tmp_path / "results", precision="float32", pages=False)
    assert path.stat().st_mtime_ns == modification_time

    (rescored,) = predict(cohort, model, tmp_path / "results", precision="float32")
    assert rescored.cspca_risk == pytest.approx(current.cspca_risk, abs=1e-3)
    inputs = json.loads(path.with_name("inputs.json").read_text())
    assert (rescored.psa, inputs["age"]) == (7.5, 66)


@pytest.mark.parametrize(
    ("recipe", "expected"),
    [
        (Recipe(), "2c1a095a65da3f632fe6268a05fb043c"),
        (
            PublishedRecipe(
                t2_reference=HISTOGRAM, dwi_reference=HISTOGRAM, adc_reference=HISTOGRAM
            ),
            "926becca0e535abf30c02ce99587cd59",
        ),
    ],
)
def test_format_1_fingerprint_of_scans_is_reproduced(recipe, expected):
    inputs = StudyInputs(source_fingerprint="abc", gland=GlandInput(kind="builtin", digest="new"))
    assert expected in format_1._compute_fingerprints(StudyJob(None, inputs, ""), recipe)
