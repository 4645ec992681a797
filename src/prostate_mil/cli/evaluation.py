"""The `evaluate` command."""

from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Option, echo

from prostate_mil.cli import options


def evaluate(
    predictions: Annotated[
        list[Path],
        Argument(help="A table with IDs and cspca_risk or pirads. Several tables are compared."),
    ],
    labels: options.Labels,
    output: options.OutputDirectory,
    lesion_masks: Annotated[
        list[Path] | None,
        Option(metavar="DIR", help="csPCa masks, to score the detection maps beside each table."),
    ] = None,
    group_by: Annotated[
        list[str] | None,
        Option(metavar="COLUMN", help="Report subgroups by this label column. Repeatable."),
    ] = None,
    risk_column: Annotated[
        str | None, Option(help="The column to score instead of cspca_risk.")
    ] = None,
    threshold: Annotated[
        float | None, Option(help="The lowest score that is called positive.")
    ] = None,
    split: Annotated[
        Literal["train", "validation", "test"] | None, Option(help="Score only this split.")
    ] = None,
    columns: options.Columns = None,
    prediction_columns: Annotated[
        list[str] | None,
        Option("--prediction-column", metavar="OURS=YOURS", help="Map a column of PREDICTIONS."),
    ] = None,
    resamples: Annotated[int, Option(help="Bootstrap resamples of patients.")] = 2000,
    seed: Annotated[int, Option(help="The random seed of the bootstrap.")] = 0,
    workers: Annotated[
        int | None, Option(min=1, help="Threads that read maps and masks. Default: one per core.")
    ] = None,
) -> None:
    """Score predictions against labels, with intervals over patients."""
    from prostate_mil.workflows.evaluate import evaluate as run_workflow

    result = run_workflow(
        predictions,
        labels,
        output,
        lesion_masks=lesion_masks,
        group_by=group_by,
        columns=options.parse_column_map(columns),
        prediction_columns=options.parse_column_map(prediction_columns),
        risk_column=risk_column,
        threshold=threshold,
        split=split,
        resamples=resamples,
        seed=seed,
        workers=workers,
    )
    echo(f"{result.summary()}\nOpen {output / 'evaluation.html'}.")
