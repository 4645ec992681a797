"""Warnings for a study that is unlike the model's training data."""

from prostate_mil.data.prepared import PreparedStudyMetadata
from prostate_mil.model_store.manifest import Manifest

_RELATIVE_TOLERANCE = 0.15
_MEASUREMENT_LABELS = {
    "gland_ml": "a gland of {:.0f} mL",
    "median_adc": "a median ADC of {:.0f}",
    "t2_slice_mm": "a T2 slice spacing of {:.1f} mm",
    "t2_pixel_mm": "a T2 pixel of {:.2f} mm",
}


def get_measurements(metadata: PreparedStudyMetadata) -> dict[str, float]:
    """Return the known measurements of a study whose ranges a model records."""
    values = metadata.model_dump(include=set(_MEASUREMENT_LABELS), exclude_none=True)
    return {"gland_ml": metadata.volumes.gland_ml} | values


def get_domain_warnings(manifest: Manifest, metadata: PreparedStudyMetadata) -> list[str]:
    """Return a warning for each property that is over 15% outside the training data's."""
    warnings = []
    b_value, b_values = metadata.info.b_value, manifest.trained_on.b_values
    if (
        "dwi" in manifest.recipe.modalities
        and b_value is not None
        and b_values
        and all(abs(b_value / value - 1) > _RELATIVE_TOLERANCE for value in b_values)
    ):
        listed = ", ".join(f"{value:g}" for value in b_values)
        warnings.append(f"b = {b_value:g} is unlike the model's training data (b = {listed})")
    for name, value in get_measurements(metadata).items():
        low, high = manifest.trained_on.ranges.get(name, (value, value))
        if not low * (1 - _RELATIVE_TOLERANCE) <= value <= high * (1 + _RELATIVE_TOLERANCE):
            label = _MEASUREMENT_LABELS[name].format(value)
            warnings.append(f"{label} is unlike the model's training data ({low:g} to {high:g})")
    return warnings
