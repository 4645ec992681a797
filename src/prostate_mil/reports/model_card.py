"""model-card.md, generated from a model's manifest."""

from collections.abc import Iterable
from pathlib import Path

from prostate_mil.model_store.manifest import Manifest
from prostate_mil.reports.formatting import METRIC_LABELS
from prostate_mil.utils.files import write_text

CARD_FILE = "model-card.md"

_VALIDATION_NOTE = (
    "Held-out patients were not used for training, checkpoint selection, calibration or "
    "threshold selection. Intervals come from a bootstrap over patients."
)
_SHARING_NOTE = (
    "`model.json` holds every setting. Omit `splits.csv` and any `held-out/` when you share this "
    "directory: only they contain patient IDs."
)


def format_metric_lines(manifest: Manifest) -> list[str]:
    """Return one line per metric that applies to the model: its estimate, or `not validated`."""
    is_expected = {"cspca_auroc": manifest.has_risk, "pirads_qwk": manifest.has_grade}
    label = " (simulation)" if manifest.trained_on.simulated else ""
    lines = []
    for key, name in METRIC_LABELS.items():
        if estimate := manifest.validation.get(key):
            interval = ""
            if estimate.low is not None and estimate.high is not None:
                interval = f"95% interval {estimate.low:.3f} to {estimate.high:.3f}, "
            lines.append(
                f"{name}{label}: {estimate.value:.3f} ({interval}{estimate.n} held-out studies)"
            )
        elif is_expected.get(key):
            reason = ", as too few studies were held out" if manifest.trained_on.counts else ""
            lines.append(f"{name}: not validated{reason}")
    return lines


def write_model_card(manifest: Manifest, model_directory: Path) -> None:
    """Write the model card of `manifest` into `model_directory`."""
    bags, architecture, counts = manifest.bags, manifest.architecture, manifest.trained_on.counts
    spacing = " x ".join(f"{step:g}" for step in reversed(manifest.recipe.spacing_mm))
    b_values = ", ".join(f"{b:g}" for b in manifest.trained_on.b_values) or "not recorded"
    network = f"`{architecture.backbone}`, pooled by `{architecture.mil_mode}`"
    paragraphs = [
        f"# prostate-mil model {manifest.model_id}",
        f"**{manifest.caveat}**",
        "## Metrics",
        "\n".join(f"- {line}" for line in format_metric_lines(manifest)),
        _VALIDATION_NOTE if manifest.validation else "",
        "Metrics do not transfer to other scanners, protocols or populations: validate the model "
        "on your own data.",
        "## Data",
        _format_counts_table(counts)
        if counts
        else "Not recorded: the model was trained elsewhere.",
        f"High b-values, in s/mm²: {b_values}." if "dwi" in manifest.recipe.modalities else "",
        "## Model",
        _format_table(
            ["Part", "Value"],
            ["Lesion detector", "a U-Net" if manifest.has_detector else "none"],
            ["PI-RADS network", network if manifest.has_grade else "none"],
            ["Members", len(manifest.members)],
            [
                "Bag",
                f"{bags.tile_count} patches of {bags.tile_size} x {bags.tile_size} x {bags.depth}",
            ],
            ["Heatmap guidance", "on" if bags.use_heatmap else "off"],
            ["Modalities", ", ".join(manifest.recipe.modalities).upper()],
            ["Recipe", f"`{manifest.recipe.name}`, at {spacing} mm"],
            ["csPCa risk", _describe_risk(manifest)],
            ["Written by", f"prostate-mil {manifest.software_version}"],
        ),
        _SHARING_NOTE if counts else "",
    ]
    write_text("\n\n".join(filter(None, paragraphs)) + "\n", model_directory / CARD_FILE)


def _describe_risk(manifest: Manifest) -> str:
    if not manifest.has_risk:
        return "none"
    is_calibrated = all(member.calibration for member in manifest.members)
    source = "out-of-fold predictions" if manifest.has_detector else "the validation studies"
    phrases = [f"calibrated on {source}" if is_calibrated else "uncalibrated"]
    if threshold := manifest.threshold:
        phrases.append(
            f"threshold {threshold.risk:.3f} for {threshold.sensitivity:.0%} sensitivity"
        )
    if any(member.clinical for member in manifest.members):
        phrases.append("a second risk adds PSA density and age")
    return "; ".join(phrases)


def _format_counts_table(counts: dict[str, dict[str, int]]) -> str:
    header = ["", *next(iter(counts.values()))]
    return _format_table(
        header, *([role, *role_counts.values()] for role, role_counts in counts.items())
    )


def _format_table(header: list[str], *rows: Iterable[object]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join(f"| {' | '.join(map(str, line))} |" for line in lines)
