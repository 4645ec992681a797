"""Hashes that identify what an output was computed from."""

import hashlib
from pathlib import Path


class Verbatim(str):
    """Text that `repr` emits without quotes, to pin how an object is fingerprinted."""

    __repr__ = str.__str__


def compute_fingerprint(*parts: object) -> str:
    """Return a hash of the `repr` of `parts`.

    Fingerprints are stored, so pass built-in values only: the `repr` of a class holds its name.
    """
    return hashlib.sha256(ascii(parts).encode()).hexdigest()[:32]


def compute_file_digest(path: Path) -> str:
    """Return the SHA-256 of the file at `path`."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
