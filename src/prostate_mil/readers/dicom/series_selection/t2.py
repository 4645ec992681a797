"""Selection of the diagnostic axial T2 stack."""

from collections.abc import Sequence

from prostate_mil.errors import StudyError
from prostate_mil.readers.dicom.classification import SeriesType
from prostate_mil.readers.dicom.series_selection.candidates import (
    CandidateFilter,
    find_requested_stacks,
)
from prostate_mil.readers.dicom.stacks import Stack

# A stack outside these limits is a localizer, even if the study has no other T2.
_MIN_SLICE_COUNT = 5
_MAX_THICKNESS_MM = 6.5

_MIN_STACK_LENGTH_MM = 40
_MAX_FOV_RATIO = 1.4
"""A field of view this many times the narrowest one targets the pelvis, not the gland."""
_VARIANT_KEYWORDS = {
    "fat-suppressed": {"fat-suppressed", "WATER", "FAT", "W", "F"},
    "reformatted": {"MPR", "REFORMATTED", "PROJECTION", "RESAMPLED"},
}


def select_t2(stacks: Sequence[Stack], label: str = "") -> tuple[Stack, str]:
    """Return the T2 stack and the reason for its selection. `label` is the user's override."""
    axial = [
        stack for stack in stacks if stack.series_type is SeriesType.T2 and stack.view == "axial"
    ]
    candidates = (
        find_requested_stacks(stacks, label, SeriesType.T2)
        if label
        else list(filter(_is_diagnostic, axial))
    )
    if axial and not candidates:
        raise StudyError(
            f"the only axial T2 series (number {axial[-1].label}) has too few or too thick slices: "
            f"{len(axial[-1].slices)} of {_get_thickness_mm(axial[-1]):g} mm. Export the complete "
            "diagnostic T2, or select this one with --series."
        )
    if not candidates:
        raise StudyError(
            "no axial T2 series was found. Export it too or, if `inspect` misclassifies it, "
            "select it with --series."
        )
    candidate_filter = CandidateFilter(candidates)
    candidate_filter.prefer_matching(
        lambda stack: stack.size_mm[0] >= _MIN_STACK_LENGTH_MM, "too few slices"
    )
    candidate_filter.prefer_matching(lambda stack: stack.header.acquisition.echo_ms, "no echo time")
    for variant, keywords in _VARIANT_KEYWORDS.items():
        _deprioritize_variant(candidate_filter, keywords, variant)
    candidate_filter.prefer_matching(lambda stack: stack.series_echo_count <= 1, "several echoes")
    candidate_filter.prefer_matching(lambda stack: _get_thickness_mm(stack) < 5, "thick slices")
    candidate_filter.prefer_matching(
        lambda stack: max(stack.header.plane.spacing_mm) <= 1, "coarse pixels"
    )
    min_fov_mm = min(map(_get_fov_mm, candidate_filter.stacks))
    candidate_filter.prefer_matching(
        lambda stack: _get_fov_mm(stack) < _MAX_FOV_RATIO * min_fov_mm, "wide field"
    )
    _deprioritize_variant(candidate_filter, {"single-shot"}, "single-shot")
    _deprioritize_variant(candidate_filter, {"3d"}, "3-D")
    selected = candidate_filter.select_latest()
    if label:
        basis = "as requested"
    else:
        basis = "by its timing" if selected.header.acquisition.echo_ms else "by its description"
    return selected, candidate_filter.format_reason(f"T2: {selected.label} {basis}")


def _is_diagnostic(stack: Stack) -> bool:
    return len(stack.slices) >= _MIN_SLICE_COUNT and _get_thickness_mm(stack) <= _MAX_THICKNESS_MM


def _deprioritize_variant(
    candidate_filter: CandidateFilter, keywords: set[str], variant: str
) -> None:
    candidate_filter.prefer_matching(
        lambda stack: not stack.header.acquisition.keywords & keywords, variant
    )


def _get_thickness_mm(stack: Stack) -> float:
    return stack.header.acquisition.thickness_mm or 0


def _get_fov_mm(stack: Stack) -> float:
    return float(stack.size_mm[1:].max())
