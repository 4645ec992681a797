"""The index pages of results and of cohorts."""

import numpy as np
import pytest
from PIL import Image

from prostate_mil.cohort.store import Cohort, CohortEntry, StudyFailure
from prostate_mil.data.study import Study
from prostate_mil.image.geometry import Volume
from prostate_mil.image.io import write_image
from prostate_mil.preprocessing.study import prepare_study
from prostate_mil.reports import cohort_review
from prostate_mil.reports.results_index import write_index
from prostate_mil.utils.serialization import write_record
from prostate_mil.workflows.predict import predict
from prostate_mil.workflows.prepare import prepare
from tests.readers.dicom_editing import save_datasets
from tests.reports import marked_study
from tests.support import read_csv_rows

SCRIPT = "<script>alert(1)</script>"


def test_results_index_sorts_and_filters(prediction, open_page, tmp_path):
    def create_result(name, **fields):
        return prediction.result.model_copy(update={"study_id": name} | fields)

    results = [
        create_result("s9", cspca_risk=0.09, gland_ml=100, psa_density=None),
        create_result("s10", cspca_risk=0.8, gland_ml=30, psa_density=0.3, accession="A77"),
        create_result("s11", cspca_risk=0.4, gland_ml=9, psa_density=0.1),
        create_result("s12", status="failed", reason=f"no ADC in {SCRIPT}", cspca_risk=None),
    ]
    write_index(results, "Not validated.", tmp_path / "index.html")
    page = open_page(tmp_path / "index.html")

    def get_order(after=None):
        if after:
            page.get_by_role("button", name=after).click()
        return page.locator("#scored tbody th:visible").all_inner_texts()

    assert get_order() == ["s10", "s11", "s9"]
    assert get_order("csPCa risk") == ["s9", "s11", "s10"]
    assert get_order("Gland") == ["s9", "s10", "s11"]
    assert get_order("PSA density") == ["s10", "s11", "s9"]
    assert get_order("PSA density") == ["s11", "s10", "s9"]
    assert get_order("Study") == ["s9", "s10", "s11"]
    assert page.locator("#failed tr > *").all_inner_texts() == ["s12", f"No ADC in {SCRIPT}"]
    assert page.inner_text(".caveat") == "Not validated."
    assert page.locator("#scored a").count() == 0
    page.fill("#filter", "a77")
    assert get_order() == ["s10"]


@pytest.mark.parametrize("name", [SCRIPT, "=1+1", "../x"])
def test_predict_escapes_patient_id(model, open_page, tmp_path, name):
    study, zones = marked_study.create_study()
    scans = save_datasets(
        marked_study.convert_to_dicom(study, PatientID=name, AccessionNumber="=2+2"),
        tmp_path / "scans",
    )
    output, masks = tmp_path / "out/results", tmp_path / "masks"
    masks.mkdir()
    (failed,) = predict(scans, model, output, masks=masks)
    assert "no gland mask" in open_page(output / "index.html").inner_text("#failed")
    write_image(zones, masks / f"{failed.study_id}.nii.gz")
    predict(scans, model, output, masks=masks, dicom=name == "../x")

    assert {path.name for path in tmp_path.iterdir()} == {"scans", "masks", "out"}
    assert list((tmp_path / "out").iterdir()) == [output]
    (row,) = read_csv_rows(output / "results.csv")
    assert row["patient_id"].lstrip("'") == name
    assert not any(cell.startswith("=") for cell in row.values())
    page = open_page(output / "index.html")
    page.click("#scored tbody a")
    page.wait_for_selector("#viewer")
    assert f"Patient {name} " in page.inner_text("header")


def test_results_index_has_no_dead_links(scored, model, tmp_path):
    source = scored("nifti").parents[1]
    predict(source / "scans", model, tmp_path, masks=source / "masks", pages=False)
    assert not list(tmp_path.rglob("report.html"))
    assert "report.html" not in (tmp_path / "index.html").read_text(encoding="utf-8")


@pytest.mark.parametrize(
    "order", [marked_study.DEFAULT_AXES, marked_study.FLIPPED_AXES, marked_study.TRANSPOSED_AXES]
)
def test_thumbnails_use_radiological_orientation(prediction, tmp_path, order):
    study, zones = marked_study.create_study(order)
    prepared = prepare_study(study, prediction.manifest.recipe, zones)
    cohort_review.write_thumbnail(prepared, tmp_path)
    row = np.array(Image.open(tmp_path / "thumbnail.jpg").convert("L"))
    apex, _, base, *_ = (row[:, start : start + 176] for start in range(0, row.shape[1], 180))
    # The marker is dark on T2, and lies between the middle and the base.
    assert marked_study.measure_marker_offset_mm(255 - base) == pytest.approx((10, 7), abs=2)
    assert base[30:-30, 30:-30].min() < apex[30:-30, 30:-30].min() - 20

    cohort_review.write_failure_thumbnail(study, tmp_path)
    dwi = np.array(Image.open(tmp_path / "thumbnail.jpg").convert("L"))[:, 180:356]
    assert marked_study.measure_marker_offset_mm(dwi, side_mm=120) == pytest.approx((10, 7), abs=2)


@pytest.mark.parametrize("value", [0, np.nan, np.inf])
def test_failure_thumbnail_accepts_blank_image(tmp_path, value):
    study, _ = marked_study.create_study()
    blank = Volume(np.full(study.t2.grid.shape, value), study.t2.grid)
    cohort_review.write_failure_thumbnail(Study(study.info, blank, blank, study.adc), tmp_path)
    assert Image.open(tmp_path / "thumbnail.jpg").height == 176


def test_cohort_index_lists_flagged_studies_first_and_loads_lazily(scored, open_page, tmp_path):
    source = scored("nifti").parents[1]
    (metadata,) = prepare(source / "scans", tmp_path, masks=source / "masks")
    thumbnail = (tmp_path / "P007/thumbnail.jpg").read_bytes()
    for index in range(300):
        info = metadata.info.model_copy(update={"study_id": f"s{index:03d}"})
        warnings = ("thick slices",) * (index == 200)
        outcome = metadata.model_copy(update={"info": info, "warnings": warnings})
        if index == 250:
            outcome = StudyFailure(info=info, reason=SCRIPT)
        write_record(
            CohortEntry(fingerprint="", outcome=outcome), tmp_path / info.study_id / "study.json"
        )
        if index != 250:
            (tmp_path / info.study_id / "thumbnail.jpg").write_bytes(thumbnail)
    cohort_review.write_review(
        [s.entry.outcome for s in Cohort.open(tmp_path).list_studies()], tmp_path
    )

    page = open_page(tmp_path / "index.html")
    assert page.locator("article strong").all_text_contents()[:3] == ["s250", "s200", "P007"]
    assert page.locator(".flag").all_text_contents() == [SCRIPT, "thick slices"]
    page.wait_for_function("document.images[0].naturalWidth > 0")
    assert page.evaluate("[...document.images].filter(image => image.naturalWidth).length") < 50
    assert (tmp_path / "index.html").stat().st_size < 301 * 500
