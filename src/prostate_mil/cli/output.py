"""Terminal output and exit codes."""

import atexit
import functools
import gc
import logging
import sys
from collections.abc import Callable, Mapping
from typing import Any

import typer

from prostate_mil.errors import ProstateMilError

EXIT_PARTIAL_FAILURE, EXIT_FATAL_ERROR, EXIT_INTERRUPTED = 1, 2, 130

_MAX_LISTED_FAILURES = 20


class _TerminalHandler(logging.Handler):
    """Resolves `sys.stderr` for each record, because a progress bar redirects it."""

    def emit(self, record: logging.LogRecord) -> None:
        prefix = "Warning: " if record.levelno >= logging.WARNING else ""
        print(prefix + record.getMessage(), file=sys.stderr)


def handle_cli_errors(command: Callable[..., None]) -> Callable[..., None]:
    """Wrap `command` to print the package's log, and an input error as one line."""

    @functools.wraps(command)
    def run_command(*args: Any, **kwargs: Any) -> None:
        logger, handler = logging.getLogger("prostate_mil"), _TerminalHandler()
        logger.setLevel(logging.INFO)
        logger.addHandler(handler)
        try:
            command(*args, **kwargs)
        except (ProstateMilError, OSError) as error:
            typer.echo(f"Error: {error}", err=True)
            raise typer.Exit(EXIT_FATAL_ERROR) from None
        except KeyboardInterrupt:
            typer.echo("Interrupted. Run the same command again to resume.", err=True)
            raise typer.Exit(EXIT_INTERRUPTED) from None
        finally:
            logger.removeHandler(handler)

    return run_command


def reduce_gc_frequency() -> None:
    """Run the garbage collector less often, for commands whose own process allocates little.

    Importing PyTorch creates so many objects that collecting takes a sixth of a short run.
    """
    gc.set_threshold(100_000)
    atexit.register(gc.freeze)


def report_batch_outcome(verb: str, total: int, failures: Mapping[str, str], hint: str) -> None:
    """Print the reason for each of `failures` and a count, and exit with 1 if there are any."""
    for study_id, reason in list(failures.items())[:_MAX_LISTED_FAILURES]:
        typer.echo(f"{study_id}: {reason}", err=True)
    if len(failures) > _MAX_LISTED_FAILURES:
        typer.echo(f"... and {len(failures) - _MAX_LISTED_FAILURES} more.", err=True)
    failed = f", {len(failures)} failed" if failures else ""
    typer.echo(f"{total - len(failures)} of {total} studies {verb}{failed}. {hint}".strip())
    if failures:
        raise typer.Exit(EXIT_PARTIAL_FAILURE)
