"""File locks that let concurrent runs share an output directory."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import BaseFileLock, FileLock, Timeout

from prostate_mil.errors import InputError


def lock_output(target: Path) -> BaseFileLock:
    """Return the lock of `target`. The operating system releases it if its process dies."""
    lock_directory = target.parent / ".locks"
    lock_directory.mkdir(parents=True, exist_ok=True)
    return FileLock(lock_directory / target.name)


@contextmanager
def lock_training(model_directory: Path) -> Iterator[None]:
    """Lock `model_directory`, or raise `InputError` if another run holds the lock."""
    try:
        lock = lock_output(model_directory / "training").acquire(timeout=0)
    except Timeout:
        raise InputError(f"Another run is training into {model_directory}.") from None
    with lock:
        yield
