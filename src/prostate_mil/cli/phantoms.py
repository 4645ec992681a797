"""The `demo` and `simulate` commands, which need no input data."""

from pathlib import Path
from typing import Annotated

from typer import Option, echo

from prostate_mil.cli import options


def demo(output: options.OutputDirectory = Path("demo")) -> None:
    """Train a small model on phantoms and evaluate it on others, in a few minutes."""
    from prostate_mil.workflows.demo import demo as run_workflow

    echo(run_workflow(output).summary())
    echo(
        f"Open {output / 'results' / 'index.html'} and {output / 'evaluation' / 'evaluation.html'}."
    )


def simulate(
    count: Annotated[int, Option("--count", "-n", help="The number of phantoms.")],
    output: options.OutputDirectory,
    seed: Annotated[int, Option(help="The random seed. Different seeds share no patient.")] = 0,
    workers: options.Workers = None,
) -> None:
    """Write phantom studies with masks and labels."""
    from prostate_mil.workflows.simulate import simulate as run_workflow

    run_workflow(count, output, seed=seed, workers=workers)
    echo(
        f"Wrote {count} phantoms to {output / 'images'}, and their labels to "
        f"{output / 'labels.csv'}."
    )
