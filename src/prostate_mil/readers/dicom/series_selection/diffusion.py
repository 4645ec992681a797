"""Selection of the high-b DWI stack and of the ADC that corresponds to it."""

from collections.abc import Sequence
from typing import NamedTuple

from prostate_mil.errors import StudyError
from prostate_mil.readers.dicom.classification import SeriesType
from prostate_mil.readers.dicom.series_selection.candidates import (
    CandidateFilter,
    find_requested_stacks,
)
from prostate_mil.readers.dicom.stacks import Stack
from prostate_mil.readers.diffusion import CALCULATED_B_VALUE, MIN_HIGH_B_VALUE

_DWI_TYPES = (SeriesType.DWI, SeriesType.CALCULATED_DWI)
_MIN_SLICE_COUNT = 5
_TIME_TOLERANCE_S = 10

# PI-RADS fits ADC between these. Kurtosis and noise bias it low at higher b-values.
_MAX_FIT_LOW_B = 100
_FIT_HIGH_B_RANGE = (800, 1000)
_MIN_FIT_B_SPAN = 400

AdcFit = dict[float, Stack]
"""The b-values to fit ADC to, each with the stack that contains it."""


class HighBSelection(NamedTuple):
    stack: Stack
    stored_b: float | None
    """The b-value of the images to read, or None if the stack has no b-values."""
    b_value: float | None
    """The b-value of the result. It exceeds `stored_b` if the image must be calculated."""
    selection_reason: str


def select_high_b(
    stacks: Sequence[Stack], t2: Stack | None, label: str = "", b_value: float | None = None
) -> HighBSelection:
    """Select the highest b-value of at least 1000, else the best image to calculate b = 1400 from.

    `label` and `b_value` are the user's overrides.
    """
    candidates = (
        find_requested_stacks(stacks, label, *_DWI_TYPES) if label else _find_dwi_candidates(stacks)
    )
    candidate_filter = CandidateFilter(candidates)
    if b_value is not None:
        candidate_filter.prefer_matching(
            lambda stack: b_value in stack.b_values, f"no b={b_value:g}"
        )
    _prefer_gland_coverage(candidate_filter, t2)
    candidate_filter.prefer_highest(
        lambda stack: max(stack.b_values, default=-1), "lower or unknown b"
    )
    candidate_filter.prefer_matching(
        lambda stack: _find_acquisition_maps(stack, stacks), "no ADC from its acquisition"
    )
    stack = candidate_filter.select_latest()

    stored_b = b_value if b_value in stack.b_values else max(stack.b_values, default=None)
    if stored_b is None:
        result_b, basis = b_value, "states no b-value"
    elif stored_b >= MIN_HIGH_B_VALUE or stored_b == b_value:
        result_b, basis = stored_b, f"has b={stored_b:g}"
    else:
        result_b, basis = CALCULATED_B_VALUE, f"reaches only b={stored_b:g}"
    reason = candidate_filter.format_reason(
        f"DWI: {stack.label} {'as requested, ' if label else ''}{basis}"
    )
    return HighBSelection(stack, stored_b, result_b, reason)


def select_adc(
    stacks: Sequence[Stack], dwi: Stack | None, t2: Stack | None, label: str = ""
) -> tuple[Stack | AdcFit, str]:
    """Return an ADC map, or the images to fit one to, and the reason for the selection.

    The acquisition of `dwi` is preferred. `label` is the user's override.
    """
    if label:
        return find_requested_stacks(stacks, label, SeriesType.ADC)[0], f"ADC: {label} as requested"
    if dwi is None:
        return _select_map_without_dwi(stacks, t2)
    if acquisition_maps := _find_acquisition_maps(dwi, stacks):
        selected = _select_nearest_map(dwi, acquisition_maps)
        return selected, f"ADC: {selected.label} is from the same acquisition"
    acquisition_fit = _select_fit_b_values([_find_source_stack(dwi, stacks) or dwi])
    if _is_pirads_compliant(acquisition_fit):
        return acquisition_fit, "ADC: fitted, since the acquisition has no map"

    if maps := [stack for stack in stacks if stack.series_type is SeriesType.ADC]:
        candidate_filter = CandidateFilter(maps)
        _prefer_gland_coverage(candidate_filter, t2)
        candidate_filter.prefer_matching(dwi.has_common_slices, "different slice positions")
        selected = _select_nearest_map(dwi, candidate_filter.stacks)
        return selected, candidate_filter.format_reason(f"ADC: {selected.label} is the nearest map")

    acquired = [stack for stack in stacks if stack.series_type is SeriesType.DWI]
    overlapping = [stack for stack in acquired if stack.contains_position(dwi.center_lps_mm)]
    # Some exports store each b-value as a separate series.
    siblings = [s for s in acquired if s.has_common_slices(dwi) and _has_same_timing(s, dwi)]
    fits = [
        acquisition_fit,
        *(_select_fit_b_values([stack]) for stack in reversed(overlapping)),
        _select_fit_b_values(siblings),
    ]
    if best_fit := max(fits, key=lambda fit: (_is_pirads_compliant(fit), bool(fit))):
        return best_fit, "ADC: fitted, since the study has no map"
    raise StudyError(
        "no ADC map was found, and fitting one needs images at a low and a high b-value. "
        "Export the map too or, if `inspect` misclassifies it, select it with --series."
    )


def has_dwi(stacks: Sequence[Stack]) -> bool:
    """Return whether any of `stacks` is diffusion-weighted."""
    return any(stack.series_type in _DWI_TYPES for stack in stacks)


def _select_map_without_dwi(stacks: Sequence[Stack], t2: Stack | None) -> tuple[Stack, str]:
    if not (maps := [stack for stack in stacks if stack.series_type is SeriesType.ADC]):
        raise StudyError(
            "no ADC map was found, and no diffusion-weighted series to fit one to. Export one or, "
            "if `inspect` misclassifies it, select it with --series."
        )
    candidate_filter = CandidateFilter(maps)
    _prefer_gland_coverage(candidate_filter, t2)
    selected = candidate_filter.select_latest()
    return selected, candidate_filter.format_reason(f"ADC: {selected.label} is an ADC map")


def _find_dwi_candidates(stacks: Sequence[Stack]) -> list[Stack]:
    """Return the DWI stacks that have b-values or are calculated, which implies a high b-value."""
    dwi_stacks = [stack for stack in stacks if stack.series_type in _DWI_TYPES]
    if usable := [
        s for s in dwi_stacks if s.b_values or s.series_type is SeriesType.CALCULATED_DWI
    ]:
        return usable
    raise StudyError(
        f"the DWI series (number {dwi_stacks[-1].label}) states no b-values; anonymization may "
        "have removed them. Export it with the vendor's private tags or, if it contains only "
        "the high-b image, select it with --series."
    )


def _prefer_gland_coverage(candidate_filter: CandidateFilter, t2: Stack | None) -> None:
    candidate_filter.prefer_matching(
        lambda stack: len(stack.slices) >= _MIN_SLICE_COUNT, "too few slices"
    )
    if t2:
        candidate_filter.prefer_matching(
            lambda stack: stack.contains_position(t2.center_lps_mm),
            "does not cover the T2's center",
        )
    candidate_filter.prefer_matching(lambda stack: stack.view == "axial", "not axial")


def _find_acquisition_maps(dwi: Stack, stacks: Sequence[Stack]) -> list[Stack]:
    source = _find_source_stack(dwi, stacks)
    return [
        stack
        for stack in stacks
        if stack.series_type is SeriesType.ADC
        and stack.has_common_slices(dwi)
        and _find_source_stack(stack, stacks) is source
    ]


def _find_source_stack(stack: Stack, stacks: Sequence[Stack]) -> Stack | None:
    """Return the multi-b DWI stack that `stack` was derived from, or `stack` if it is one."""
    sources = [
        other
        for other in stacks
        if other.series_type is SeriesType.DWI
        and len(other.b_values) > 1
        and other.has_common_slices(stack)
    ]
    if stack in sources:
        return stack
    series_number = stack.header.series_number or 0

    def compute_distance(source: Stack) -> tuple[float, ...]:
        # A map has a higher number than its source. GE numbers the maps of series 9 from 900.
        number_offset = series_number - (source.header.series_number or 0)
        is_in_ge_block = series_number // 100 == source.header.series_number
        *mismatches, gap_s = _compute_separation(stack, source)
        is_acquired_later = gap_s > _TIME_TOLERANCE_S and source.times_s[0] > stack.times_s[0]
        return (
            *mismatches,
            is_acquired_later,
            gap_s,
            not is_in_ge_block,
            number_offset < 0,
            abs(number_offset),
        )

    return min(sources, key=compute_distance, default=None)


def _select_nearest_map(dwi: Stack, maps: Sequence[Stack]) -> Stack:
    series_number = dwi.header.series_number or 0
    return min(
        maps,
        key=lambda adc: (
            *_compute_separation(dwi, adc),
            abs((adc.header.series_number or 0) - series_number),
        ),
    )


def _compute_separation(first: Stack, other: Stack) -> tuple[bool, bool, float]:
    """Return whether the series differ, whether TE or TR differ, and the time gap in seconds."""
    gap_s = 0.0
    if first.times_s and other.times_s:
        gap_s = max(0, first.times_s[0] - other.times_s[-1], other.times_s[0] - first.times_s[-1])
    return first.label != other.label, not _has_same_timing(first, other), gap_s


def _has_same_timing(first: Stack, other: Stack) -> bool:
    a, b = first.header.acquisition, other.header.acquisition
    pairs = ((a.echo_ms, b.echo_ms), (a.repetition_ms, b.repetition_ms))
    return all(x is None or y is None or abs(x - y) < 1 for x, y in pairs)


def _select_fit_b_values(stacks: Sequence[Stack]) -> AdcFit:
    """Return the b-values up to 1000 plus any higher ones needed, or none if they cannot fit."""
    stacks_by_b = {
        b: stack for stack in stacks if stack.series_type is SeriesType.DWI for b in stack.b_values
    }
    fit: AdcFit = {}
    for b in sorted(stacks_by_b):
        if b > _FIT_HIGH_B_RANGE[1] and _has_min_b_span(fit):
            break
        fit[b] = stacks_by_b[b]
    return fit if _has_min_b_span(fit) and min(fit) < _FIT_HIGH_B_RANGE[0] / 2 else {}


def _has_min_b_span(fit: AdcFit) -> bool:
    return bool(fit) and max(fit) - min(fit) >= _MIN_FIT_B_SPAN


def _is_pirads_compliant(fit: AdcFit) -> bool:
    return (
        bool(fit)
        and min(fit) <= _MAX_FIT_LOW_B
        and _FIT_HIGH_B_RANGE[0] <= max(fit) <= _FIT_HIGH_B_RANGE[1]
    )
