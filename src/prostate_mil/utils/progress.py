"""Progress bars, drawn on standard error in terminals and notebooks only."""

from collections.abc import Iterable

import rich.progress
from rich.console import Console

console = Console(stderr=True)


def is_interactive() -> bool:
    """Return whether standard error is a terminal or a notebook."""
    return console.is_terminal or console.is_jupyter


def track_progress[T](
    items: Iterable[T], description: str, total: int | None = None
) -> Iterable[T]:
    """Yield `items` under a progress bar that is removed at the end."""
    return rich.progress.track(
        items, description, total, console=console, transient=True, disable=not is_interactive()
    )
