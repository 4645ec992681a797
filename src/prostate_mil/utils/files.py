"""Atomic writes: a reader finds either a complete output or the previous one."""

import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def write_atomically(target: Path) -> Iterator[Path]:
    """Yield a hidden path beside `target`, and rename it to `target` if the block succeeds.

    The block creates a file or a directory at that path. The path keeps the suffix of `target`,
    from which writers infer the format.
    """
    target.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = target.with_name(f".partial-{secrets.token_hex(4)}-{target.name}")
    backup_path = _get_backup_path(target)
    try:
        yield temporary_path
        if temporary_path.is_dir() and target.is_dir():
            # A rename cannot replace a directory, and deleting it first is not atomic.
            _remove_path(backup_path)
            target.rename(backup_path)
        temporary_path.replace(target)
    finally:
        restore_backup(target)
        _remove_path(temporary_path)
        _remove_path(backup_path)


def write_text(text: str, path: Path) -> None:
    """Write `text` to `path` atomically, as UTF-8."""
    with write_atomically(path) as temporary_path:
        temporary_path.write_text(text, encoding="utf-8")


def restore_backup(target: Path) -> None:
    """Restore the directory `target` if its replacement was interrupted between two renames."""
    if not target.exists() and (backup_path := _get_backup_path(target)).exists():
        backup_path.rename(target)


def list_temporary_paths(directory: Path) -> dict[Path, Path]:
    """Map each temporary path in `directory`, in use or abandoned, to its target."""
    return {path: directory / path.name.split("-", 2)[2] for path in directory.glob(".partial-*-*")}


def remove_temporary_paths(target: Path) -> None:
    """Delete the temporary paths that killed runs left for `target`. No run may be writing it."""
    restore_backup(target)
    for temporary_path, own_target in list_temporary_paths(target.parent).items():
        if own_target == target:
            _remove_path(temporary_path)


def encode_file_name(text: str) -> str:
    """Return the file name whose bytes are `text` in UTF-8, whatever the locale."""
    return os.fsdecode(text.encode())


def decode_file_name(name: str) -> str:
    """Return the text that `encode_file_name` turned into `name`."""
    return os.fsencode(name).decode(errors="replace")


def _get_backup_path(target: Path) -> Path:
    return target.with_name(f".partial-old-{target.name}")


def _remove_path(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path)
    path.unlink(missing_ok=True)
