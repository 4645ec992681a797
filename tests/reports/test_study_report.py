import json
import re
from dataclasses import replace
from io import BytesIO

import numpy as np
import pytest
from PIL import Image

from prostate_mil.image.geometry import Volume
from prostate_mil.preprocessing.display_images import create_display_images
from tests.readers.synthetic_dicom import BIRTH_DATE
from tests.reports import marked_study

HTML_INJECTION = "</script><script>alert(1)</script><img src=x>"


def capture_panel(page, name):
    return Image.open(BytesIO(page.locator(f"#panel-{name}").screenshot())).convert("RGB")


def get_displayed_slice_number(page):
    return int(page.inner_text("#slice"))


def replace_result_fields(prediction, **fields):
    return replace(prediction, result=prediction.result.model_copy(update=fields))


@pytest.mark.parametrize("variant", ["tilted", "flipped", "nifti"])
def test_report_shows_marker_in_correct_slice_and_side(scored, open_page, variant):
    page = open_page(scored(variant) / "report.html")
    assert (
        f"Slice {marked_study.MARKER_SLICE_NUMBER} of {marked_study.SLICE_COUNT}"
        in page.inner_text("output")
    )
    first_row = page.locator("#regions tbody tr").first.locator("th, td").all_inner_texts()
    assert first_row[1].startswith("Left peripheral zone")
    assert first_row[2] == str(marked_study.MARKER_SLICE_NUMBER)

    panel = page.locator("#panel-DWI")
    panel_bounds = panel.bounding_box()

    def get_offset_mm(locator):
        bounds = locator.bounding_box()
        axes = (("x", "width"), ("y", "height"))
        center = [
            (bounds[start] + bounds[size] / 2 - panel_bounds[start]) / panel_bounds[size]
            for start, size in axes
        ]
        return (np.array(center) - 0.5) * marked_study.VIEW_SIZE_MM

    assert get_offset_mm(panel.get_by_text("R", exact=True))[0] < -30
    assert get_offset_mm(panel.get_by_text("L", exact=True))[0] > 30
    assert get_offset_mm(panel.locator("circle").first) == pytest.approx((10, 7), abs=1.5)

    for key in "ora":
        page.keyboard.press(key)
    dwi, t2, adc = (
        np.array(capture_panel(page, name).convert("L")) for name in ("DWI", "T2", "ADC")
    )
    for plane in (dwi, 255 - t2, 255 - adc):
        assert marked_study.measure_marker_offset_mm(plane) == pytest.approx((10, 7), abs=1.5)
    for key in ("ArrowUp", "ArrowDown ArrowDown"):
        for press in key.split():
            page.keyboard.press(press)
        adjacent = np.array(capture_panel(page, "DWI").convert("L"))
        assert (adjacent > 200).sum() < 0.85 * (dwi > 200).sum()


def test_viewer_changes_slice_on_wheel_keys_slider_and_click(scored, open_page):
    page = open_page(scored("tilted") / "report.html")
    page.hover("#panel-ADC")
    page.mouse.wheel(0, 120)
    page.wait_for_function(
        f"document.getElementById('slice').innerText != {marked_study.MARKER_SLICE_NUMBER}"
    )
    assert get_displayed_slice_number(page) == marked_study.MARKER_SLICE_NUMBER - 1
    assert page.evaluate("scrollY") == 0
    page.locator("#slider").fill("0")
    min_slice_number = get_displayed_slice_number(page)
    page.keyboard.press("ArrowDown")
    assert get_displayed_slice_number(page) == min_slice_number
    page.keyboard.press("ArrowUp")
    assert get_displayed_slice_number(page) == min_slice_number + 1

    findings = json.loads((scored("tilted") / "result.json").read_text())["findings"]
    assert len({finding["slice"] for finding in findings}) > 1
    for finding, row in zip(findings, page.locator("#regions tbody tr").all(), strict=True):
        row.click()
        assert get_displayed_slice_number(page) == finding["slice"]
    page.keyboard.press("1")
    assert get_displayed_slice_number(page) == marked_study.MARKER_SLICE_NUMBER


def test_viewer_draws_each_overlay_at_expected_position(scored, open_page):
    page = open_page(scored("flipped") / "report.html")

    def measure_chroma(panel):
        return np.ptp(np.array(capture_panel(page, panel)), axis=-1)[40:-40, 40:-40]

    for label in ("Outline", "Regions", "Attention"):
        page.get_by_label(label, exact=True).uncheck()
    assert measure_chroma("T2").max() == measure_chroma("DWI").max() == 0
    for name, panel in (("region", "ADC"), ("attention", "T2"), ("heatmap", "DWI")):
        page.check(f"#show-{name}")
        chroma = measure_chroma(panel)
        middle = len(chroma) // 2
        assert chroma[middle:, middle:].sum() > 1.5 * chroma[middle:, :middle].sum()
        page.uncheck(f"#show-{name}")
    page.check("#show-gland")
    columns = np.flatnonzero(measure_chroma("ADC").max(axis=0) > 50)
    # The ellipsoid's width 6 mm above its center.
    width_mm = np.ptp(columns) / capture_panel(page, "ADC").width * marked_study.VIEW_SIZE_MM
    assert width_mm == pytest.approx(44 * np.sqrt(1 - (6 / 17) ** 2), abs=2)


def test_report_values_match_result(scored, open_page):
    result = json.loads((scored("tilted") / "result.json").read_text())
    page = open_page(scored("tilted") / "report.html")
    assert page.inner_text("#pirads") == str(result["pirads"])
    assert page.inner_text("#risk") == f"{round(100 * result['cspca_risk'])}%"
    gland_ml = 4 / 3 * np.pi * 17 * 18 * 22 / 1000
    assert float(page.inner_text("#density").split()[0]) == pytest.approx(7.5 / gland_ml, abs=0.01)
    assert "Phantoms are a simulation" in page.inner_text("#caveat")
    assert page.locator("dd").all_inner_texts()[:3] == ["3", "7, b = 1400 s/mm²", "6"]


def test_outputs_contain_patient_name_only_in_dicom(scored):
    files = [path for path in scored("tilted").parent.rglob("*.*") if path.is_file()]
    assert {".html", ".csv", ".json", ".dcm"} <= {path.suffix for path in files}
    for path in files:
        for identifier in ("Quixote", BIRTH_DATE):
            assert (identifier.encode() in path.read_bytes()) == (path.suffix == ".dcm"), path


@pytest.mark.parametrize("paper", ["A4", "Letter"])
def test_report_prints_on_one_page_with_warnings(prediction, open_page, tmp_path, paper):
    findings = prediction.result.findings[:1] * 5
    warnings = ("T2 and DWI have different frames of reference, so they may not line up",) * 4
    replace_result_fields(prediction, findings=findings, warnings=warnings).save_page(
        tmp_path / "a.html"
    )
    pdf = open_page(tmp_path / "a.html").pdf(format=paper)
    assert len(re.findall(rb"/Type\s*/Page\b", pdf)) == 1


def test_report_escapes_user_input(prediction, open_page, tmp_path):
    provenance = prediction.result.provenance.model_copy(update={"t2_series": HTML_INJECTION})
    texts = dict.fromkeys(("study_id", "patient_id", "accession", "model_caveat"), HTML_INJECTION)
    injected = replace_result_fields(
        prediction, **texts, warnings=(HTML_INJECTION,), provenance=provenance
    )
    injected.save_page(tmp_path / "a.html")
    page = open_page(tmp_path / "a.html")
    assert page.inner_text("body").count(HTML_INJECTION) == 6
    assert page.locator("script, img").count() == 1


def test_report_renders_without_risk_psa_or_findings(prediction, open_page, tmp_path):
    missing_fields = ("cspca_risk", "cspca_risk_low", "cspca_risk_high", "psa", "psa_density")
    minimal = replace_result_fields(prediction, **dict.fromkeys(missing_fields), findings=())
    minimal.save_page(tmp_path / "a.html")
    text = open_page(tmp_path / "a.html").inner_text("body")
    assert "This model gives no risk" in text
    assert "No PSA was given" in text
    assert minimal.picture().width > 900


def test_report_stays_under_two_megabytes_with_thin_noisy_slices(prediction, tmp_path):
    study, zones = marked_study.create_study(slice_mm=0.6, t2_pixel_mm=0.4)
    generate_noise = np.random.default_rng(0).random
    noisy = {
        name: Volume(2500 * generate_noise(volume.grid.shape), volume.grid)
        for name, volume in (("t2", study.t2), ("dwi", study.t2), ("adc", study.t2))
    }
    display_images = create_display_images(
        replace(study, **noisy), zones.crop_to_box(zones.get_bounding_box())
    )
    large = replace(prediction, study=replace(prediction.study, display_images=display_images))
    large.save_page(tmp_path / "a.html")
    assert (tmp_path / "a.html").stat().st_size < 2_000_000
