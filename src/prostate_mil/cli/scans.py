"""The commands that take scans: inspect, prepare and predict."""

from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Option, echo

from prostate_mil.cli import options as o
from prostate_mil.cli.output import reduce_gc_frequency, report_batch_outcome

_MAX_LISTED_STUDIES = 30


def inspect(
    source: o.Source,
    output: Annotated[
        Path | None, Option("--output", "-o", metavar="CSV", help="Write a table to edit.")
    ] = None,
) -> None:
    """Show which series would be used and why, from headers alone."""
    from prostate_mil.workflows.inspect import inspect as run

    studies = run(source, output)
    usable = [study for study in studies if not study.failure]
    for study in usable[: _MAX_LISTED_STUDIES if output else None]:
        info = study.info
        b_value = f" (b = {info.b_value:g})" if info.b_value else ""
        series = f"T2 {info.t2_series}, DWI {info.dwi_series or 'none'}{b_value}"
        echo(f"{info.study_id}: {series}, ADC {info.adc_series or 'fitted'}")
        for line in filter(None, (study.selection_reason, *info.derived)):
            echo(f"    {line}")
    failures = {study.info.study_id: study.failure for study in studies if study.failure}
    report_batch_outcome("can be used", len(studies), failures, f"See {output}." if output else "")


def prepare(
    source: o.Source,
    output: o.OutputDirectory,
    masks: o.Masks = None,
    segment_missing: o.SegmentMissing = False,
    segmenter: o.SegmenterWeights = None,
    series: o.Series = None,
    lesion_masks: Annotated[
        list[Path] | None, Option(metavar="DIR", help="csPCa masks to train the detector on.")
    ] = None,
    modalities: Annotated[
        str | None,
        Option(metavar="LIST", help="t2,dwi,adc or t2,adc. By default, what the input has."),
    ] = None,
    config: o.Config = None,
    like: Annotated[
        Path | None, Option(metavar="MODEL", help="Use the recipe of this model, or of builtin.")
    ] = None,
    overwrite: o.Overwrite = False,
    shard: o.Shard = None,
    workers: o.Workers = None,
) -> None:
    """Find the gland, check each study, and store a cohort to train on."""
    reduce_gc_frequency()
    from prostate_mil.cohort.store import StudyFailure
    from prostate_mil.workflows.prepare import prepare as run

    outcomes = run(
        source,
        output,
        masks=masks,
        segment_missing=segment_missing,
        segmenter=segmenter,
        series=series,
        lesion_masks=lesion_masks,
        modalities=modalities,
        config=config,
        like=like,
        overwrite=overwrite,
        shard=shard,
        workers=workers,
    )
    failures = {
        outcome.info.study_id: outcome.reason
        for outcome in outcomes
        if isinstance(outcome, StudyFailure)
    }
    report_batch_outcome(
        "prepared", len(outcomes), failures, f"Check them in {output / 'index.html'}."
    )


def predict(
    source: Annotated[Path, Argument(metavar="INPUT", help="Scans, as for prepare, or a cohort.")],
    output: o.OutputDirectory,
    model: Annotated[
        Path | None, Option(metavar="DIR", help="A model directory, in place of the built-in one.")
    ] = None,
    masks: o.Masks = None,
    segment_missing: o.SegmentMissing = False,
    segmenter: o.SegmenterWeights = None,
    series: o.Series = None,
    clinical: Annotated[
        list[Path] | None, Option(metavar="TABLE", help="PSA and age, for PSA density.")
    ] = None,
    columns: o.Columns = None,
    pages: Annotated[bool, Option(help="Write a viewer page for each study.")] = True,
    dicom: Annotated[bool, Option("--dicom", help="Also write DICOM objects.")] = False,
    device: o.Device = "auto",
    precision: Annotated[
        Literal["auto", "float32", "bfloat16"], Option(help="auto: bfloat16 on CPUs with it.")
    ] = "auto",
    overwrite: o.Overwrite = False,
    shard: o.Shard = None,
    workers: o.Workers = None,
) -> None:
    """Give each study a PI-RADS grade, a csPCa risk, and the lesions behind them."""
    reduce_gc_frequency()
    from prostate_mil.workflows.predict import predict as run

    results = run(
        source,
        model,
        output,
        masks=masks,
        segment_missing=segment_missing,
        segmenter=segmenter,
        series=series,
        clinical=clinical or (),
        columns=o.parse_column_map(columns),
        pages=pages,
        dicom=dicom,
        device=device,
        precision=precision,
        overwrite=overwrite,
        shard=shard,
        workers=workers,
    )
    scored = [result for result in results if result.status == "ok"]
    for result in scored if len(scored) <= _MAX_LISTED_STUDIES else []:
        grade = f"PI-RADS {result.pirads}, " if result.pirads else ""
        risk = "" if result.cspca_risk is None else f"csPCa risk {result.cspca_risk:.2f}, "
        lesions = "" if result.lesions is None else f", lesions {len(result.lesions)}"
        echo(f"{result.study_id}: {grade}{risk}gland {result.gland_ml:.0f} mL{lesions}")
        for warning in result.warnings:
            echo(f"    Warning: {warning}")
    if results:
        echo(results[0].model_caveat)
    failures = {result.study_id: result.reason for result in results if result.status != "ok"}
    report_batch_outcome("scored", len(results), failures, f"Open {output / 'index.html'}.")
