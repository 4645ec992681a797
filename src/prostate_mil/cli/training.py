"""The `train` and `train-segmenter` commands."""

from pathlib import Path
from statistics import mean, median
from typing import Annotated, Literal

from typer import Argument, Option, echo

from prostate_mil.cli import options as o


def train(
    cohort: Annotated[Path, Argument(help="A directory written by prepare.")],
    labels: o.Labels,
    output: o.OutputDirectory,
    method: Annotated[
        Literal["detector", "two_stage"] | None,
        Option(help="detector by default. two_stage is the published method."),
    ] = None,
    epochs: Annotated[int | None, Option(help="Maximum epochs of each stage.")] = None,
    folds: Annotated[int | None, Option(help="Cross-validate, and keep the ensemble.")] = None,
    leave_one_site_out: Annotated[
        bool | None, Option("--leave-one-site-out", help="Make each site a fold.")
    ] = None,
    pretrained: Annotated[bool | None, Option(help="Start from ImageNet weights.")] = None,
    start_from: Annotated[
        Path | None, Option(metavar="MODEL", help="Fine-tune this model, or builtin.")
    ] = None,
    stage2_only: Annotated[
        bool | None, Option("--stage2-only", help="Refit only the risk of that model.")
    ] = None,
    seed: Annotated[int | None, Option(help="Seed of splits, weights and sampling.")] = None,
    config: o.Config = None,
    columns: o.Columns = None,
) -> None:
    """Train a model for the PI-RADS grade, the csPCa risk and lesions. Run it again to resume."""
    from prostate_mil.reports.model_card import CARD_FILE, format_metric_lines
    from prostate_mil.workflows.train import train as run_training

    manifest = run_training(
        cohort,
        labels,
        output,
        config=config,
        columns=o.parse_column_map(columns),
        method=method,
        epochs=epochs,
        folds=folds,
        leave_one_site_out=leave_one_site_out,
        pretrained=pretrained,
        start_from=start_from,
        stage2_only=stage2_only,
        seed=seed,
    )
    if manifest:
        lines = [*format_metric_lines(manifest), manifest.caveat, f"See {output / CARD_FILE}."]
        echo("\n".join(lines))


def train_segmenter(
    directories: Annotated[list[Path], Argument(help="Each with images/ (T2) and masks/.")],
    output: o.OutputFile,
    steps: Annotated[int, Option(min=1, help="Optimizer steps of each fine network.")] = 6000,
    start_from: Annotated[
        str | None, Option(metavar="FILE|builtin", help="Initial weights, instead of random ones.")
    ] = None,
    fine_only: Annotated[
        bool, Option("--fine-only", help="Keep the coarse network, as for cropped images.")
    ] = False,
    hold_out: Annotated[
        list[str] | None, Option(metavar="PATTERN", help="Images to score instead of train on.")
    ] = None,
    seed: Annotated[int, Option(min=0, help="Seed of weights and augmentation.")] = 0,
) -> None:
    """Train the gland segmenter on your own masks. Run it again to resume."""
    from prostate_mil.workflows.train_segmenter import train_segmenter as run_training

    overlaps = run_training(
        directories,
        output,
        steps=steps,
        start_from=start_from,
        fine_only=fine_only,
        hold_out=hold_out or (),
        seed=seed,
    )
    for image_path, overlap in overlaps.items():
        echo(f"{image_path}: Dice {overlap.dice:.3f}, volume {overlap.volume_error:+.0%}")
    if overlaps:
        mean_dice = mean(overlap.dice for overlap in overlaps.values())
        median_error = median(abs(overlap.volume_error) for overlap in overlaps.values())
        echo(f"Held out: mean Dice {mean_dice:.3f}, median volume error {median_error:.1%}.")
    echo(f"Use it with --segmenter {output}.")
