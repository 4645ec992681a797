"""Listing of, and access to, the files under an input path, in directories or zip archives."""

import errno
import hashlib
import logging
import os
import shutil
import stat
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import IO, NamedTuple, Self
from zipfile import BadZipFile, ZipFile, ZipInfo

from prostate_mil.image import limits

log = logging.getLogger(__name__)

_CHUNK_BYTES = 2**20


class SourceFile(NamedTuple):
    """A file or a zip member. Paths are strings, because an export may have millions of files."""

    path: str
    size_bytes: int
    change_token: int
    """The file's modification time in ns, or the zip member's CRC."""
    member: str = ""

    @classmethod
    def from_path(cls, path: Path) -> Self:
        """Return the file at `path`, with its current size and modification time."""
        status = path.stat()
        return cls(str(path), status.st_size, status.st_mtime_ns)

    @property
    def location(self) -> Path:
        """The file's path, or a member's if the zip were extracted to a directory of its name."""
        if not self.member:
            return Path(self.path)
        return Path(self.path).with_suffix("") / self.member.replace("\\", "/").lstrip("/")

    def open(self) -> IO[bytes]:
        """Open the file for binary reading."""
        if not self.member:
            return open(self.path, "rb")  # noqa: PTH123 (constructing a Path is slower)
        archive = _open_archive(SourceFile.from_path(Path(self.path)), os.getpid())
        try:
            return archive.open(self.member)
        except KeyError:  # The zip was replaced after it was listed.
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT)) from None

    def read(self, max_bytes: int) -> bytes:
        """Return the start of the file, up to `max_bytes` long."""
        with self.open() as stream:
            return stream.read(min(max_bytes, self.size_bytes))

    def compute_digest(self) -> str:
        """Return the SHA-256 of the file's bytes, or of a zip member's uncompressed bytes."""
        digest = hashlib.sha256()
        with self.open() as stream:
            while chunk := stream.read(_CHUNK_BYTES):
                digest.update(chunk)
        return digest.hexdigest()

    @contextmanager
    def open_as_path(self) -> Iterator[Path]:
        """Yield a path for libraries that accept no stream, extracting a zip member temporarily."""
        if not self.member:
            yield Path(self.path)
            return
        with TemporaryDirectory() as directory:
            path = Path(directory) / self.location.name
            with self.open() as stream, path.open("wb") as target:
                shutil.copyfileobj(stream, target)
            yield path


type FileHasher = Callable[[SourceFile], str]


@dataclass
class FileListing:
    files: list[SourceFile] = field(default_factory=list)
    rejected_archives: dict[SourceFile, str] = field(default_factory=dict)
    """The reason that each unusable zip was rejected, as the predicate of a sentence."""


def list_files(source: Path) -> FileListing:
    """Return every non-hidden file under `source`, listing zip members and following symlinks."""
    listing = FileListing()
    for file in _walk_directory(source) if source.is_dir() else [SourceFile.from_path(source)]:
        if not file.path.lower().endswith(".zip"):
            listing.files.append(file)
            continue
        try:
            with ZipFile(file.path) as archive:
                members = [member for member in archive.infolist() if _is_visible(member)]
            rejection_reason = _get_rejection_reason(members, file.size_bytes)
        except (BadZipFile, OSError, ValueError, NotImplementedError):
            rejection_reason = "is corrupt or truncated. Copy or export it again."
        if rejection_reason:
            listing.rejected_archives[file] = rejection_reason
        else:
            listing.files += [
                SourceFile(file.path, member.file_size, member.CRC, member.filename)
                for member in members
            ]
    return listing


def _walk_directory(root: Path) -> Iterator[SourceFile]:
    visited: set[str] = set()
    errors: list[OSError] = []
    for directory, subdirectories, names in os.walk(root, onerror=errors.append, followlinks=True):
        real_path = os.path.realpath(directory)
        # A link to an ancestor of `root` would include all the siblings of `root`.
        if real_path in visited or (visited and Path(real_path) in root.resolve().parents):
            subdirectories.clear()
            continue
        visited.add(real_path)
        subdirectories[:] = sorted(name for name in subdirectories if not name.startswith("."))
        for name in sorted(name for name in names if not name.startswith(".")):
            path = f"{directory}{os.sep}{name}"
            try:
                status = os.stat(path)  # noqa: PTH116
            except OSError as error:
                errors.append(error)
                continue
            if stat.S_ISREG(status.st_mode):
                yield SourceFile(path, status.st_size, status.st_mtime_ns)
    if errors:
        log.warning(
            "Skipped %d files or directories that cannot be opened (%s).",
            len(errors),
            errors[0].strerror,
        )


def _is_visible(member: ZipInfo) -> bool:
    return not member.is_dir() and not member.filename.rpartition("/")[2].startswith(".")


def _get_rejection_reason(members: list[ZipInfo], compressed_bytes: int) -> str | None:
    """Return why a zip with these `members` is unusable, or None.

    The declared sizes are sufficient, because `zipfile` never extracts more than a member declares.
    """
    sizes = [member.file_size for member in members]
    max_plausible_bytes = max(
        limits.MAX_HEADER_BYTES, limits.MAX_COMPRESSION_RATIO * compressed_bytes
    )
    if (
        sum(sizes) > min(max_plausible_bytes, limits.MAX_ARCHIVE_BYTES)
        or max(sizes, default=0) > limits.MAX_FILE_BYTES
    ):
        return (
            f"would extract to {sum(sizes):,} bytes, which exceeds the limits for a zip. "
            "If you trust it, extract it manually."
        )
    if any(member.flag_bits & 1 for member in members):
        return "is password-protected. Extract it first."
    if any(member.filename.lower().endswith(".zip") for member in members):
        return "contains other zips. Extract the outer one first."
    return None


@lru_cache(maxsize=2)
def _open_archive(file: SourceFile, process_id: int) -> ZipFile:
    """Open a zip once per `process_id`: opening is slow, and forks must not share the handle."""
    return ZipFile(file.path)
