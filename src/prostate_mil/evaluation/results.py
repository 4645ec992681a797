"""The results of an evaluation. Their JSON form is metrics.json."""

from typing import Literal

from pydantic import Field

from prostate_mil.evaluation.bootstrap import BootstrapConfig
from prostate_mil.evaluation.estimate import Estimate
from prostate_mil.utils.serialization import FrozenModel

ThresholdSource = Literal["option", "model", "convention"]

METRIC_LABELS = {
    "cspca.auroc": "csPCa AUROC",
    "cspca.average_precision": "csPCa average precision",
    "cspca.brier": "Brier score",
    "cspca.sensitivity": "Sensitivity",
    "cspca.specificity": "Specificity",
    "pirads.qwk": "PI-RADS QWK",
    "lesions.average_precision": "Lesion average precision",
    "lesions.sensitivity_at_0_5_fp": "Lesion sensitivity at 0.5 FP",
    "lesions.sensitivity_at_1_fp": "Lesion sensitivity at 1 FP",
    "lesions.picai_score": "PI-CAI score",
}
"""The metrics on which tables are compared, by their keys in metrics.json."""

SIMULATION_WARNING = "Simulation: these figures say nothing about patients."

_SUMMARY_COMPARISON_METRICS = (
    *("cspca.auroc", "pirads.qwk", "lesions.average_precision", "lesions.picai_score"),
)
_EXCLUSION_LABELS = {
    "seen_in_training": "seen in training",
    "other_split": "outside the chosen split",
    "failed": "failed",
    "unlabelled": "unlabelled",
}
_LESION_EXCLUSION_LABELS = {
    "missing_mask": "without a lesion mask",
    "missing_map": "without a detection map",
    "invalid": "with an invalid mask or map",
}
_THRESHOLD_SOURCE_LABELS = {
    "option": "as given",
    "model": "stored with the model",
    "convention": "by convention",
}


class Counts(FrozenModel):
    """The rows of a predictions table. `scored` and the four exclusions add up to `rows`."""

    rows: int
    scored: int
    patients: int
    seen_in_training: int = 0
    other_split: int = 0
    failed: int = 0
    unlabelled: int = 0

    def format_exclusions(self) -> str:
        """Return the non-zero exclusion counts, as in `3 failed, 4 unlabelled`."""
        return _format_counts(self, _EXCLUSION_LABELS)

    def __str__(self) -> str:
        text = f"Scored {self.scored:,} of {self.rows:,} studies, from {self.patients:,} patients."
        exclusions = self.format_exclusions()
        return f"{text} Left out: {exclusions}." if exclusions else text


class Curve(FrozenModel):
    """A named polyline to plot."""

    name: str
    x: tuple[float, ...]
    y: tuple[float, ...]


class CalibrationBin(FrozenModel):
    """The mean predicted risk and the observed csPCa fraction in one quantile bin."""

    mean_risk: float
    observed: Estimate


class ReferenceComparison(FrozenModel):
    """The model's AUROC and that of a reference score, on the studies that have both."""

    name: str
    model_auroc: Estimate
    auroc: Estimate
    difference: Estimate
    """`model_auroc` minus `auroc`, on the same resamples."""
    p_value: float | None


class Threshold(FrozenModel):
    """The lowest score that is called positive. It never depends on the scored labels."""

    source: ThresholdSource
    lowest: float
    highest: float
    """Exceeds `lowest` if the rows come from several folds, each with its own threshold."""
    target_sensitivity: float | None = None
    """The sensitivity for which training selected the threshold, if the table states it."""

    def __str__(self) -> str:
        text = f"{self.lowest:.3g}"
        if self.highest > self.lowest:
            text += f" to {self.highest:.3g} by row"
        return f"{text}, {_THRESHOLD_SOURCE_LABELS[self.source]}"


class CspcaResults(FrozenModel):
    """Study-level csPCa metrics."""

    score_column: str
    positives: int
    negatives: int
    auroc: Estimate
    average_precision: Estimate
    brier: Estimate
    """Undefined unless the score is a probability, as are `calibration` and `net_benefit`."""
    threshold: Threshold | None
    sensitivity: Estimate
    specificity: Estimate
    ppv: Estimate
    npv: Estimate
    comparisons: tuple[ReferenceComparison, ...]
    calibration: tuple[CalibrationBin, ...]
    roc: tuple[Curve, ...] = Field(default=(), exclude=True, repr=False)
    net_benefit: tuple[Curve, ...] = Field(default=(), exclude=True, repr=False)

    def format_threshold(self) -> str:
        """Return the threshold, with its target and achieved sensitivity if it has a target."""
        target = self.threshold.target_sensitivity if self.threshold else None
        if target is None:
            return str(self.threshold)
        text = f"{self.threshold}; chosen for a sensitivity of {target:.2f}"
        achieved = self.sensitivity.value
        return text if achieved is None else f"{text}, reached {achieved:.2f}"


class PiradsResults(FrozenModel):
    """Agreement between predicted and reported PI-RADS."""

    qwk: Estimate
    exact: Estimate
    within_one: Estimate
    confusion: tuple[tuple[int, ...], ...]
    """Rows are reported PI-RADS 2 to 5, and columns are predicted."""


class LesionCounts(FrozenModel):
    """The studies, lesions and candidates behind the lesion metrics."""

    studies: int
    """The scored studies that have a valid mask and a valid map."""
    patients: int
    missing_mask: int
    missing_map: int
    """A study that lacks both files is also counted in `missing_mask`."""
    invalid: int
    resampled: int
    """Studies whose lesions were resampled, because the mask is on another grid than the map."""
    label_conflicts: int
    """Studies whose mask is empty although the csPCa label is positive, or the reverse."""
    lesions: int
    detected: int
    false_positives: int

    def format_exclusions(self) -> str:
        """Return the non-zero counts of the studies that are left out of the lesion metrics."""
        return _format_counts(self, _LESION_EXCLUSION_LABELS)

    def __str__(self) -> str:
        return (
            f"{self.detected:,} of {self.lesions:,} lesions detected and "
            f"{self.false_positives:,} false positives in {self.studies:,} studies"
        )


class FrocCurve(FrozenModel):
    """One operating point for each distinct candidate confidence, in descending order."""

    thresholds: tuple[float, ...]
    false_positives_per_study: tuple[float, ...]
    sensitivity: tuple[float, ...]
    precision: tuple[float, ...]


class LesionResults(FrozenModel):
    """Lesion detection metrics, by the rules of picai_eval."""

    min_iou: float
    counts: LesionCounts
    average_precision: Estimate
    sensitivity_at_0_5_fp: Estimate
    sensitivity_at_1_fp: Estimate
    auroc: Estimate
    """Of each map's highest confidence, against whether the mask contains a lesion."""
    picai_score: Estimate
    """The mean of `auroc` and `average_precision`."""
    froc: FrocCurve = Field(repr=False)


class SubgroupMetrics(FrozenModel):
    """The main metrics on a subset of the scored studies."""

    studies: int
    positives: int
    negatives: int
    auroc: Estimate
    sensitivity: Estimate
    specificity: Estimate
    qwk: Estimate
    lesion_average_precision: Estimate


class SiteResults(SubgroupMetrics):
    """The metrics of one site."""

    site: str


class GroupResults(SubgroupMetrics):
    """The metrics of one value, or one bin of values, of a label column."""

    column: str
    name: str


class ComparedTable(FrozenModel):
    """One predictions table in a comparison."""

    name: str
    counts: Counts
    """Of the whole table, before the restriction to common studies."""
    lesion_counts: LesionCounts | None
    threshold: Threshold | None
    metrics: dict[str, Estimate]
    """On the common studies, by the keys of `METRIC_LABELS`."""
    roc: Curve | None = Field(default=None, exclude=True, repr=False)
    froc: FrocCurve | None = Field(default=None, exclude=True, repr=False)


class PairedDifference(FrozenModel):
    """A metric of the table `first` minus that of the table `second`."""

    metric: str
    first: str
    second: str
    difference: Estimate
    p_value: float | None
    p_value_holm: float | None
    """Adjusted for the number of table pairs that are tested on this metric."""

    def __str__(self) -> str:
        text = self.difference.format_value(sign="+")
        if self.p_value is not None:
            text += f", p = {format_p_value(self.p_value)}"
        if self.p_value_holm is not None and self.p_value_holm != self.p_value:
            text += f" (Holm {format_p_value(self.p_value_holm)})"
        return text


class TableComparison(FrozenModel):
    """Several predictions tables, on the studies that are scored in all of them."""

    studies: int
    patients: int
    tables: tuple[ComparedTable, ...]
    differences: tuple[PairedDifference, ...]

    @property
    def metric_keys(self) -> set[str]:
        """The keys of the metrics that at least one table has."""
        return {key for table in self.tables for key in table.metrics}


class Evaluation(FrozenModel):
    """All results of an evaluation. It contains no study or patient ID.

    Every metric outside `comparison` describes the first predictions table.
    """

    format_version: Literal[2] = 2
    counts: Counts
    cspca: CspcaResults
    pirads: PiradsResults
    lesions: LesionResults | None
    sites: tuple[SiteResults, ...]
    groups: tuple[GroupResults, ...]
    comparison: TableComparison | None
    simulation: bool
    """Whether a model was trained on phantoms, so that no metric measures clinical accuracy."""
    model_caveats: tuple[str, ...]
    notes: tuple[str, ...]
    bootstrap: BootstrapConfig

    def summary(self) -> str:
        """Return the main metrics and all notes as text for the terminal."""
        lines = [SIMULATION_WARNING] if self.simulation else []
        lines += self.model_caveats
        prefix = f"{self.comparison.tables[0].name}: " if self.comparison else ""
        lines.append(f"{prefix}{self.counts}")
        lines += [f"{label:14} {text}" for label, text in self._list_main_metrics()]
        lines += [
            f"{group.column} {group.name}: AUROC {group.auroc}; {group.studies:,} studies"
            if self.cspca.auroc.n
            else f"{group.column} {group.name}: QWK {group.qwk}; {group.studies:,} studies"
            for group in self.groups
        ]
        if self.comparison:
            lines.append(f"Paired differences on {self.comparison.studies:,} common studies:")
            lines += [
                f"  {METRIC_LABELS[pair.metric]}, {pair.first} minus {pair.second}: {pair}"
                for pair in self.comparison.differences
                if pair.metric in _SUMMARY_COMPARISON_METRICS
            ]
        return "\n".join([*lines, *self.notes])

    def _list_main_metrics(self) -> list[tuple[str, str]]:
        cspca, qwk, lesions = self.cspca, self.pirads.qwk, self.lesions
        rows = []
        if cspca.auroc.n:
            classes = f"{cspca.positives:,} with csPCa, {cspca.negatives:,} without"
            rows.append(("csPCa AUROC", f"{cspca.auroc}; {classes}"))
        if cspca.threshold:
            rows.append(
                ("Sensitivity", f"{cspca.sensitivity}; threshold {cspca.format_threshold()}")
            )
            rows.append(("Specificity", str(cspca.specificity)))
        if qwk.n:
            rows.append(("PI-RADS QWK", f"{qwk}; {qwk.n:,} studies"))
        if lesions and lesions.counts.studies:
            rows += [
                ("Lesion AP", f"{lesions.average_precision}; {lesions.counts}"),
                ("FROC at 0.5 FP", str(lesions.sensitivity_at_0_5_fp)),
                ("FROC at 1 FP", str(lesions.sensitivity_at_1_fp)),
                ("PI-CAI score", str(lesions.picai_score)),
            ]
        return rows


def format_p_value(p_value: float) -> str:
    """Return `p_value` with three decimals, or with one significant digit below 0.0005."""
    return f"{p_value:.3f}" if p_value >= 0.0005 else f"{p_value:.0e}"


def _format_counts(counts: FrozenModel, labels: dict[str, str]) -> str:
    values = {label: getattr(counts, name) for name, label in labels.items()}
    return ", ".join(f"{count:,} {label}" for label, count in values.items() if count)
