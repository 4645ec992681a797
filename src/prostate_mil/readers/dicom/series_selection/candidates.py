"""Selection among stacks by an ordered list of criteria, with a record of each rejection."""

from collections.abc import Callable, Sequence

from prostate_mil.errors import StudyError
from prostate_mil.readers.dicom.classification import SeriesType
from prostate_mil.readers.dicom.stacks import Stack


class CandidateFilter:
    """A set of candidate stacks that filters narrow, but never empty."""

    def __init__(self, stacks: Sequence[Stack]) -> None:
        self.stacks = list(stacks)
        self._rejections: list[str] = []

    def prefer_matching(self, predicate: Callable[[Stack], object], rejection_reason: str) -> None:
        """Keep the stacks that satisfy `predicate`, if any do, and record the others' rejection."""
        preferred = [stack for stack in self.stacks if predicate(stack)]
        if preferred and len(preferred) < len(self.stacks):
            labels = dict.fromkeys(stack.label for stack in self.stacks if stack not in preferred)
            self._rejections.append(f"not {' or '.join(labels)} ({rejection_reason})")
            self.stacks = preferred

    def prefer_highest(self, score: Callable[[Stack], float], rejection_reason: str) -> None:
        """Keep the stacks with the highest `score`."""
        max_score = max(map(score, self.stacks))
        self.prefer_matching(lambda stack: score(stack) == max_score, rejection_reason)

    def select_latest(self) -> Stack:
        """Return the most recent candidate, since a sequence is repeated to replace a bad scan."""
        if all(stack.times_s for stack in self.stacks):
            self.prefer_highest(lambda stack: stack.times_s[0], "earlier")
        self.prefer_matching(
            lambda stack: "ND" not in stack.header.acquisition.keywords, "distorted"
        )
        self.prefer_highest(lambda stack: stack.header.series_number or 0, "earlier")
        return self.stacks[-1]

    def format_reason(self, selection: str) -> str:
        """Return `selection` followed by each rejection and its reason."""
        return ", ".join([selection, *self._rejections])


def find_requested_stacks(
    stacks: Sequence[Stack], label: str, *series_types: SeriesType
) -> list[Stack]:
    """Return the stacks of series `label`: those of `series_types` if any, else the largest.

    Any type is accepted, because an override is the remedy for a misclassified series.

    Raises:
        StudyError: No stack has `label`.
    """
    series = [stack for stack in stacks if stack.label == label]
    if not series:
        labels = ", ".join(dict.fromkeys(stack.label for stack in stacks))
        raise StudyError(f"the series table names series {label}, but the study has only {labels}.")
    matches = [stack for stack in series if stack.series_type in series_types]
    return matches or [max(series, key=lambda stack: len(stack.frames))]
