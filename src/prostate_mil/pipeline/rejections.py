"""Failures that cannot be stored in their study's directory, because a finished study is there."""

import shutil
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from prostate_mil.data.study import StudyInfo
from prostate_mil.errors import InputError
from prostate_mil.utils.serialization import FrozenModel, read_record, write_record


class Rejection(FrozenModel):
    info: StudyInfo
    reason: str
    other_t2_digest: str | None = None
    """Set where the rejected scan is known to differ from the finished one."""


@dataclass(frozen=True)
class RejectionLog:
    """The latest rejection for each study directory and INPUT, in a hidden directory."""

    output_directory: Path

    def add(self, study_directory: Path, origin: str, rejection: Rejection) -> None:
        """Store `rejection` in place of any earlier one from `origin`."""
        write_record(rejection, self._get_directory(study_directory) / f"{origin}.json")

    def remove(self, study_directory: Path, origin: str) -> None:
        """Remove the rejection from `origin`, and those that were not about another scan."""
        for path, rejection in _read_rejections(self._get_directory(study_directory), "*.json"):
            if path.stem == origin or rejection.other_t2_digest is None:
                path.unlink(missing_ok=True)

    def clear(self, study_directory: Path) -> None:
        """Remove all rejections that `study_directory` caused."""
        shutil.rmtree(self._get_directory(study_directory), ignore_errors=True)

    def __iter__(self) -> Iterator[Rejection]:
        for path, rejection in _read_rejections(self._root, "*/*.json"):
            if (self.output_directory / path.parent.name).exists():
                yield rejection

    @property
    def _root(self) -> Path:
        return self.output_directory / ".rejections"

    def _get_directory(self, study_directory: Path) -> Path:
        return self._root / study_directory.name


def _read_rejections(directory: Path, pattern: str) -> Iterator[tuple[Path, Rejection]]:
    for path in sorted(directory.glob(pattern)):
        with suppress(InputError):  # A concurrent run may be writing or removing it.
            yield path, read_record(Rejection, path)
