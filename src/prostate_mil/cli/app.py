"""The `prostate-mil` command. Commands import their work when they run, so help is instant."""

from collections import Counter
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

from prostate_mil.cli import evaluation, exchange, phantoms, scans, training
from prostate_mil.cli.output import handle_cli_errors
from prostate_mil.version import __version__

_PATH_METAVARS = {"CSV", "DIR", "FILE", "MODEL", "YAML"}

app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)


class _Command(TyperCommand):
    """Rejects a repeated path option, of which Typer would silently use the last."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        parameters: list[Any] = self.make_parser(ctx).parse_args(list(args))[2]
        for parameter, count in Counter(parameters).items():
            if count > 1 and not parameter.multiple and parameter.metavar in _PATH_METAVARS:
                ctx.fail(f"{parameter.opts[0]} takes one path, and was given {count} times.")
        return super().parse_args(ctx, args)


def _show_version(is_requested: bool) -> None:
    if is_requested:
        typer.echo(f"prostate-mil {__version__}")
        raise typer.Exit


@app.callback()
def main(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Show the version.")
    ] = False,
) -> None:
    """PI-RADS grade and cancer risk from bi-parametric prostate MRI. For research only."""


for command in (
    phantoms.demo,
    phantoms.simulate,
    scans.inspect,
    scans.prepare,
    training.train,
    scans.predict,
    evaluation.evaluate,
    training.train_segmenter,
    exchange.import_model,
    exchange.export,
):
    app.command(cls=_Command)(handle_cli_errors(command))
