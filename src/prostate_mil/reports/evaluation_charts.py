"""The plots of an evaluation."""

import textwrap
from collections.abc import Iterator, Mapping, Sequence
from itertools import cycle
from typing import Any, Literal, NamedTuple

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from prostate_mil.evaluation.curves import BIOPSY_ALL, MODEL
from prostate_mil.evaluation.estimate import Estimate
from prostate_mil.evaluation.results import (
    METRIC_LABELS,
    CspcaResults,
    Evaluation,
    FrocCurve,
    GroupResults,
    LesionResults,
    TableComparison,
)
from prostate_mil.reports.evaluation_figures import (
    ACCENT,
    GRAY,
    LIGHT_GRAY,
    PLOT_STYLE,
    Chart,
    create_axes,
    export_chart,
)

Style = Mapping[str, Any]

# Line styles differ as well as colors, so that the curves can be told apart in grayscale.
_STYLES: tuple[Style, ...] = (
    {"color": ACCENT, "linewidth": 1.8, "zorder": 3},
    {"color": "#d97706", "linewidth": 1.3, "linestyle": "--"},
    {"color": "#8a5fb0", "linewidth": 1.3, "linestyle": "-."},
    {"color": "#3a9d6b", "linewidth": 1.3, "linestyle": (0, (1, 1))},
    {"color": "#c2456b", "linewidth": 1.3, "linestyle": (0, (6, 1, 1, 1, 1, 1))},
    {"color": "#1b2733", "linewidth": 1.0},
)
# Keyed by the first word of the name, so that a reference score has one style in every plot.
_REFERENCE_STYLES = {"Reported": _STYLES[1], "PSA": _STYLES[2], MODEL: _STYLES[3]}
_UNIT_LIMITS = (-0.02, 1.02)
_MIN_FROC_LIMIT, _MAX_FROC_LIMIT = 1.25, 5.0
_MAX_LABEL_LENGTH = 36


class _Plot(NamedTuple):
    axes: Axes
    name: str
    title: str
    caption: str


def draw_charts(result: Evaluation) -> list[Chart]:
    """Return every plot for which `result` has data."""
    with matplotlib.rc_context(PLOT_STYLE):
        return [export_chart(*plot, result.simulation) for plot in _draw_plots(result)]


def _draw_plots(result: Evaluation) -> Iterator[_Plot]:
    if result.cspca.roc:
        yield _draw_roc(result.cspca)
    if result.cspca.calibration:
        yield _draw_calibration(result.cspca)
    if result.cspca.net_benefit:
        yield _draw_decision_curves(result.cspca)
    if result.lesions and result.lesions.froc.thresholds:
        yield _draw_froc(result.lesions)
        yield _draw_lesion_precision_recall(result.lesions)
    if result.comparison:
        yield from _draw_comparison_curves(result.comparison)
        yield from _draw_differences(result.comparison)
    yield from _draw_groups(result.groups)


def _draw_roc(cspca: CspcaResults) -> _Plot:
    axes = _create_roc_axes()
    aurocs = {MODEL: cspca.auroc} | {other.name: other.auroc for other in cspca.comparisons}
    for curve in cspca.roc:
        label = _format_legend_label(curve.name, aurocs[curve.name])
        axes.plot(curve.x, curve.y, label=label, **_get_style(curve.name))
    _add_legend(axes, "lower right", "AUROC")
    caption = "Each curve uses the studies that have its score."
    if cspca.sensitivity.value is not None and cspca.specificity.value is not None:
        _plot_estimate(axes, 1 - cspca.specificity.value, cspca.sensitivity)
        caption += " The dot marks the threshold, with the 95% interval of its sensitivity."
    return _Plot(axes, "roc", "ROC curve", caption)


def _draw_calibration(cspca: CspcaResults) -> _Plot:
    axes = _create_diagonal_axes("Predicted risk", "Observed fraction with csPCa")
    risks = [group.mean_risk for group in cspca.calibration]
    axes.plot(risks, [group.observed.value or 0 for group in cspca.calibration], color=ACCENT)
    for group in cspca.calibration:
        _plot_estimate(axes, group.mean_risk, group.observed)
    caption = (
        "Quantile bins of risk, with 95% intervals where a bin has enough patients. A calibrated "
        "risk follows the diagonal."
    )
    return _Plot(axes, "calibration", "Calibration", caption)


def _draw_decision_curves(cspca: CspcaResults) -> _Plot:
    axes = create_axes("Risk threshold for biopsy", "Net benefit")
    for curve in cspca.net_benefit:
        axes.plot(curve.x, curve.y, label=curve.name, **_get_style(curve.name))
    axes.axhline(0, color=LIGHT_GRAY, linewidth=1.2, label="Biopsy none", zorder=1)
    _add_legend(axes, "upper right")
    prevalence = cspca.positives / cspca.auroc.n
    axes.set(xlim=(0, cspca.net_benefit[0].x[-1]), ylim=(-0.15 * prevalence, 1.5 * prevalence))
    caption = "True positives minus false positives weighted by the threshold's odds, per study."
    return _Plot(axes, "decision-curve", "Decision curve", caption)


def _draw_froc(lesions: LesionResults) -> _Plot:
    axes = _create_froc_axes([lesions.froc])
    _plot_froc(axes, lesions.froc, **_STYLES[0])
    _plot_estimate(axes, 0.5, lesions.sensitivity_at_0_5_fp)
    _plot_estimate(axes, 1, lesions.sensitivity_at_1_fp)
    caption = "The dots mark 0.5 and 1 false positives per study, with 95% intervals."
    return _Plot(axes, "froc", "FROC curve", caption)


def _draw_lesion_precision_recall(lesions: LesionResults) -> _Plot:
    axes = create_axes("Lesion sensitivity (recall)", "Lesion precision")
    recall, precision = lesions.froc.sensitivity, lesions.froc.precision
    label = _format_legend_label(MODEL, lesions.average_precision)
    axes.step((0, *recall), (precision[0], *precision), where="pre", label=label, **_STYLES[0])
    axes.set(xlim=_UNIT_LIMITS, ylim=_UNIT_LIMITS)
    _add_legend(axes, "lower left", "Average precision")
    caption = "Average precision is the area under the curve. Missed lesions limit the recall."
    return _Plot(axes, "lesion-precision-recall", "Lesion precision and recall", caption)


def _draw_comparison_curves(comparison: TableComparison) -> Iterator[_Plot]:
    styled_tables = list(zip(comparison.tables, cycle(_STYLES)))
    caption = "On the studies that are common to the tables."
    if any(table.roc for table in comparison.tables):
        axes = _create_roc_axes()
        for table, style in styled_tables:
            if table.roc:
                label = _format_legend_label(table.name, table.metrics["cspca.auroc"])
                axes.plot(table.roc.x, table.roc.y, label=label, **style)
        _add_legend(axes, "lower right", "AUROC")
        yield _Plot(axes, "comparison-roc", "ROC curves", caption)
    if curves := [t.froc for t in comparison.tables if t.froc and t.froc.thresholds]:
        axes = _create_froc_axes(curves)
        for table, style in styled_tables:
            if table.froc:
                estimate = table.metrics["lesions.average_precision"]
                _plot_froc(
                    axes, table.froc, label=_format_legend_label(table.name, estimate), **style
                )
        _add_legend(axes, "best", "Average precision")
        yield _Plot(axes, "comparison-froc", "FROC curves", caption)


def _draw_differences(comparison: TableComparison) -> Iterator[_Plot]:
    sections: dict[str, list[tuple[str, Estimate]]] = {}
    for pair in comparison.differences:
        if pair.difference.value is not None:
            heading = f"{_shorten_label(pair.first)} minus\n{_shorten_label(pair.second)}"
            sections.setdefault(heading, []).append((METRIC_LABELS[pair.metric], pair.difference))
    if sections:
        axes = _draw_forest_plot(sections, "Paired difference", reference=0)
        caption = "With 95% intervals. A lower Brier score is better."
        yield _Plot(axes, "comparison-differences", "Paired differences", caption)


def _draw_groups(groups: Sequence[GroupResults]) -> Iterator[_Plot]:
    has_auroc = any(group.auroc.value is not None for group in groups)
    sections: dict[str, list[tuple[str, Estimate]]] = {}
    for group in groups:
        estimate = group.auroc if has_auroc else group.qwk
        if estimate.value is not None:
            label = f"{_shorten_label(group.name).replace('>=', '≥')}, n = {estimate.n:,}"
            sections.setdefault(_shorten_label(group.column), []).append((label, estimate))
    if sections:
        metric = METRIC_LABELS["cspca.auroc" if has_auroc else "pirads.qwk"]
        axes = _draw_forest_plot(sections, metric, reference=0.5 if has_auroc else 0)
        caption = "With 95% intervals. An open dot has no interval. The dotted line is chance."
        yield _Plot(axes, "groups", f"{metric} by subgroup", caption)


def _draw_forest_plot(
    sections: Mapping[str, Sequence[tuple[str, Estimate]]], x_label: str, reference: float
) -> Axes:
    """Draw one row for each estimate, under a bold heading for each section."""
    rows: list[tuple[str, Estimate | None]] = []
    for heading, estimates in sections.items():
        rows += [*((line, None) for line in heading.splitlines()), *estimates]
    axes = Figure(figsize=(5.2, 0.8 + 0.22 * len(rows)), layout="constrained").add_subplot()
    axes.axvline(reference, color=GRAY, linestyle=":", linewidth=1)
    axes.set_yticks(range(len(rows)), [label for label, _ in rows])
    for index, (tick, (_, estimate)) in enumerate(zip(axes.get_yticklabels(), rows, strict=True)):
        if estimate is None or estimate.value is None:
            tick.set(fontweight="bold", color="black")
        elif estimate.low is None or estimate.high is None:
            axes.plot(
                estimate.value, index, "o", color=ACCENT, markerfacecolor="white", markersize=5
            )
        else:
            axes.hlines(index, estimate.low, estimate.high, color=ACCENT, linewidth=1.3)
            axes.plot(estimate.value, index, "o", color=ACCENT, markersize=5)
    axes.set(xlabel=x_label, ylim=(len(rows) - 0.4, -0.6))
    axes.locator_params(axis="x", nbins=7, steps=[1, 2, 5, 10])
    axes.tick_params(axis="y", length=0)
    axes.spines["left"].set_visible(False)
    return axes


def _create_diagonal_axes(x_label: str, y_label: str) -> Axes:
    axes = create_axes(x_label, y_label)
    axes.set(xlim=_UNIT_LIMITS, ylim=_UNIT_LIMITS)
    axes.plot([0, 1], [0, 1], ":", color=LIGHT_GRAY)
    return axes


def _create_roc_axes() -> Axes:
    return _create_diagonal_axes("1 \N{MINUS SIGN} specificity", "Sensitivity")


def _create_froc_axes(curves: Sequence[FrocCurve]) -> Axes:
    axes = create_axes("False positives per study", "Lesion sensitivity")
    max_rate = max(curve.false_positives_per_study[-1] for curve in curves)
    limit = min(max(1.05 * max_rate, _MIN_FROC_LIMIT), _MAX_FROC_LIMIT)
    axes.set(xlim=(-0.02 * limit, limit), ylim=_UNIT_LIMITS)
    return axes


def _plot_froc(axes: Axes, curve: FrocCurve, **style: Any) -> None:
    """Draw `curve` as steps from the origin, continued at its last sensitivity to the axis end."""
    rates, sensitivities = (0, *curve.false_positives_per_study), (0, *curve.sensitivity)
    end = max(rates[-1], axes.get_xlim()[1])
    axes.step((*rates, end), (*sensitivities, sensitivities[-1]), where="post", **style)


def _plot_estimate(axes: Axes, x: float, estimate: Estimate) -> None:
    if estimate.low is not None and estimate.high is not None:
        axes.vlines(x, estimate.low, estimate.high, color=ACCENT, alpha=0.45, linewidth=1.2)
    if estimate.value is not None:
        axes.plot(x, estimate.value, "o", color=ACCENT, markeredgecolor="white", zorder=4)


def _add_legend(
    axes: Axes,
    location: Literal["lower right", "lower left", "upper right", "best"],
    title: str | None = None,
) -> None:
    # Matplotlib's automatic legend would skip a table whose name starts with an underscore.
    lines: list[Line2D] = [
        line for line in axes.get_lines() if not str(line.get_label()).startswith("_child")
    ]
    labels = [str(line.get_label()) for line in lines]
    axes.legend(lines, labels, loc=location, title=title, title_fontsize=8, alignment="left")


def _get_style(curve_name: str) -> Style:
    if curve_name == BIOPSY_ALL:
        return {"color": GRAY, "linewidth": 1, "linestyle": ":"}
    return _STYLES[0] if curve_name == MODEL else _REFERENCE_STYLES[curve_name.split()[0]]


def _format_legend_label(name: str, estimate: Estimate) -> str:
    label = "\n".join(textwrap.wrap(_shorten_label(name), 24))
    return label if estimate.value is None else f"{label}: {estimate.value:.3f}"


def _shorten_label(text: str) -> str:
    """Return `text` on one line, with an ellipsis in the middle if it is too long to plot."""
    text, half = " ".join(text.split()), _MAX_LABEL_LENGTH // 2
    return text if len(text) <= _MAX_LABEL_LENGTH else f"{text[:half]}…{text[1 - half :]}"
