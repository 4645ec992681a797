"""Text formatting of a result, shared by the HTML reports, images and DICOM objects."""

from prostate_mil.inference.result import Lesion, Location, Region, Result
from prostate_mil.model_store.architecture import GRADES
from prostate_mil.model_store.manifest import MetricName

FINDINGS_DISCLAIMER = "They show where the model looked, and are not detected lesions."
LESIONS_DISCLAIMER = "Confidence ranks them, and is not a probability of cancer."
NO_LESION_TEXT = "No lesion was detected. This does not exclude cancer."
METRIC_LABELS: dict[MetricName, str] = {
    "cspca_auroc": "csPCa AUROC",
    "clinical_auroc": "csPCa AUROC with PSA density and age",
    "pirads_qwk": "PI-RADS quadratic weighted kappa",
    "psa_density_auroc": "Baseline AUROC of PSA density",
    "reported_pirads_auroc": "Baseline AUROC of the reported PI-RADS",
}


def format_percent(fraction: float) -> str:
    """Format `fraction` as a percentage, avoiding 0% and 100%, which imply certainty."""
    return "<1%" if fraction < 0.01 else ">99%" if fraction > 0.99 else f"{fraction:.0%}"


def format_location(finding: Location) -> str:
    """Return the location of `finding`, such as `Left peripheral zone, mid-gland`."""
    zone = f" {finding.zone} zone" if finding.zone else ""
    level = "mid-gland" if finding.level == "mid" else finding.level
    return f"{finding.side.capitalize()}{zone}, {level}"


def format_region(region: Region) -> str:
    """Return the rank, location and measurements of `region` on one line."""
    strength = (
        f"confidence {region.confidence:.2f}"
        if isinstance(region, Lesion)
        else f"{format_percent(region.attention_share)} of attention"
    )
    return (
        f"{region.rank}   {format_location(region)} · slice {region.slice} · "
        f"{region.size_mm:.0f} mm · ADC {region.mean_adc} · {strength}"
    )


def get_grade_probabilities(result: Result) -> dict[int, float]:
    """Return the predicted probabilities of `result`, keyed by PI-RADS grade, if it has any."""
    return {grade: getattr(result, f"p_pirads_{grade}") for grade in GRADES if result.pirads}


def format_identifiers(result: Result) -> str:
    """Return the patient ID, accession number and study date of `result`, where present."""
    parts = {"Patient": result.patient_id, "Accession": result.accession, "Date": result.study_date}
    return " · ".join(f"{name} {value}" for name, value in parts.items() if value)


def format_key_metrics(result: Result) -> dict[str, str]:
    """Return the main values of a scored `result`, keyed by display label."""
    metrics = {"PI-RADS": str(result.pirads)} if result.pirads else {}
    if result.cspca_risk is not None:
        metrics["csPCa risk"] = format_percent(result.cspca_risk)
    metrics["Gland"] = f"{result.gland_ml:.0f} mL"
    if result.psa_density is not None:
        metrics["PSA density"] = f"{result.psa_density:.2f} ng/mL²"
    return metrics


def format_warnings(result: Result) -> list[str]:
    """Return the warnings of `result` as sentences, plus one if it was seen in training."""
    sentences = [f"{_capitalize_warning(warning)}." for warning in result.warnings]
    if result.seen_in_training:
        sentences.append(
            "The model was trained on this patient, so this is not an independent test."
        )
    return sentences


def _capitalize_warning(text: str) -> str:
    """Capitalize the first letter of `text`, unless it is the symbol of the b-value."""
    return text if text.startswith("b =") else text[:1].upper() + text[1:]
