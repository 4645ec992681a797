"""Normalization and validation of path arguments."""

from collections.abc import Sequence
from pathlib import Path

from prostate_mil.errors import InputError

Paths = Path | str | Sequence[Path | str]


def to_path_list(paths: Paths) -> list[Path]:
    """Return one path or a sequence of paths as a list."""
    return [Path(paths)] if isinstance(paths, Path | str) else [Path(path) for path in paths]


def check_paths_differ(source: Path, output: Path) -> None:
    """Raise `InputError` if `output` resolves to `source`."""
    if source.resolve() == output.resolve():
        raise InputError(f"{output} is the input. Choose another output directory.")


def check_directory_empty(directory: Path, purpose: str) -> None:
    """Raise `InputError` unless `directory` is absent or empty. `purpose` names its content."""
    if directory.exists() and (directory.is_file() or any(directory.iterdir())):
        raise InputError(f"{directory} is not empty. Choose a new directory for the {purpose}.")
