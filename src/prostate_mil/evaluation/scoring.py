"""Assembly of all results of an evaluation."""

from collections.abc import Mapping, Sequence
from typing import Any

from prostate_mil.evaluation.bootstrap import BootstrapConfig, Metric
from prostate_mil.evaluation.comparison import compare_tables
from prostate_mil.evaluation.cspca import CspcaData, score_cspca
from prostate_mil.evaluation.estimate import UNDEFINED, Estimate
from prostate_mil.evaluation.groups import MISSING_GROUP
from prostate_mil.evaluation.lesions.scoring import LesionData, score_lesions
from prostate_mil.evaluation.notes import generate_notes
from prostate_mil.evaluation.pirads import PiradsData, score_pirads
from prostate_mil.evaluation.results import Evaluation, GroupResults, SiteResults
from prostate_mil.evaluation.samples import EvaluationSample, LabeledTable
from prostate_mil.model_store.manifest import SIMULATION_CAVEAT


def score_tables(
    tables: Sequence[LabeledTable],
    bootstrap: BootstrapConfig,
    group_names: Mapping[str, Sequence[str]],
) -> Evaluation:
    """Score the first of `tables` in full, and compare all of them if there are several.

    Args:
        tables: The predictions with their labels and lesion outcomes.
        bootstrap: The resampling settings.
        group_names: For each `group_by` column, its groups in display order.
    """
    table = tables[0]
    samples = table.scored_samples
    caveats = _collect_caveats(tables)
    result = Evaluation(
        counts=table.counts,
        cspca=score_cspca(CspcaData.from_samples(table.predictions, samples), bootstrap),
        pirads=score_pirads(PiradsData.from_samples(samples), bootstrap),
        lesions=score_lesions(samples, bootstrap),
        sites=_score_sites(table, bootstrap),
        groups=tuple(
            GroupResults(column=column, name=name, **_score_subgroup(table, members, bootstrap))
            for column, names in group_names.items()
            for name in names
            if (members := [sample for sample in samples if sample.groups[column] == name])
        ),
        comparison=compare_tables(tables, bootstrap) if len(tables) > 1 else None,
        simulation=any(SIMULATION_CAVEAT in caveat for caveat in caveats),
        model_caveats=caveats,
        notes=(),
        bootstrap=bootstrap,
    )
    return result.model_copy(update={"notes": tuple(generate_notes(tables, result))})


def _collect_caveats(tables: Sequence[LabeledTable]) -> tuple[str, ...]:
    return tuple(
        f"{table.predictions.name}: {caveat}" if len(tables) > 1 else caveat
        for table in tables
        for caveat in table.predictions.caveats
    )


def _score_sites(table: LabeledTable, bootstrap: BootstrapConfig) -> tuple[SiteResults, ...]:
    samples_by_site: dict[str, list[EvaluationSample]] = {}
    for sample in table.scored_samples:
        samples_by_site.setdefault(sample.record.site or MISSING_GROUP, []).append(sample)
    if len(samples_by_site) < 2:
        return ()
    return tuple(
        SiteResults(site=site, **_score_subgroup(table, members, bootstrap))
        for site, members in sorted(samples_by_site.items())
    )


def _score_subgroup(
    table: LabeledTable, samples: Sequence[EvaluationSample], bootstrap: BootstrapConfig
) -> dict[str, Any]:
    """Return the fields of `SubgroupMetrics` for `samples`."""

    def estimate_selected(
        data: CspcaData | PiradsData | LesionData, *names: str
    ) -> dict[str, Estimate]:
        metrics: dict[str, Metric] = data.define_metrics()
        selected = {name: metrics[name] for name in names if name in metrics}
        return dict.fromkeys(names, UNDEFINED) | bootstrap.estimate_metrics(selected, data.patients)

    cspca = CspcaData.from_samples(table.predictions, samples)
    lesion_estimates = estimate_selected(LesionData.from_samples(samples), "average_precision")
    return {
        "studies": len(samples),
        "positives": cspca.positives,
        "negatives": cspca.negatives,
        **estimate_selected(cspca, "auroc", "sensitivity", "specificity"),
        **estimate_selected(PiradsData.from_samples(samples), "qwk"),
        "lesion_average_precision": lesion_estimates["average_precision"],
    }
