"""The `import-model` and `export` commands, which convert between model formats."""

from pathlib import Path
from typing import Annotated

from typer import Argument, echo

from prostate_mil.cli import options


def import_model(
    clone: Annotated[
        Path, Argument(metavar="DIR", help="A clone of WSAttention-Prostate, with its LFS files.")
    ],
    output: options.OutputDirectory,
) -> None:
    """Convert the published WSAttention-Prostate weights to a model directory."""
    from prostate_mil.workflows.import_model import import_model as run_workflow

    manifest = run_workflow(clone, output)
    echo(f"{manifest.caveat}\nUse it with --model {output}.")


def export(
    model: Annotated[Path, Argument(help="A model directory, or builtin.")],
    output: options.OutputFile,
) -> None:
    """Write a model as ONNX: one file for the MIL networks, and one for any detectors."""
    from prostate_mil.workflows.export import export as run_workflow
    from prostate_mil.workflows.export import get_export_paths

    manifest = run_workflow(model, output)
    paths = " and ".join(map(str, get_export_paths(manifest, output).values()))
    echo(f"{manifest.caveat}\nWrote {paths}.")
