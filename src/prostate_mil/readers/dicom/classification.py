"""Classification of a stack by its tags, with the series description as a fallback."""

import re
from collections.abc import Collection
from enum import StrEnum

from prostate_mil.readers.dicom.frames import Header


class SeriesType(StrEnum):
    T2 = "T2"
    DWI = "DWI"
    CALCULATED_DWI = "calculated DWI"
    ADC = "ADC"
    LOCALIZER = "localiser"
    UNKNOWN_MAP = "unidentified diffusion map"
    OTHER = "other"


_UNUSABLE_KEYWORDS = frozenset(
    {"EADC", "EXP", "EXPONENTIAL", "ATTNTD"}  # Exponential ADC, whose contrast is inverted
    | {"FA", "COLFA", "ANISO", "TENSOR", "KURTOSIS", "MAP"}
    | {"P", "PHASE", "R", "REAL", "I", "IMAGINARY", "not-magnitude"}
    | {"MIP", "SUB", "SUBTRACTION", "MOSAIC", "color"}
)
_CALCULATED_KEYWORDS = frozenset({"CALC", "CALCULATED", "COMPUTED", "SYNTHETIC", "calculated"})

_OTHER_MAP_DESCRIPTION = re.compile(r"(?<![a-z])(e[ _-]?adc|exp|fa(?![a-z]))|anisotrop|kurt", re.I)
_ADC_DESCRIPTION = re.compile(r"adc|apparent.diff", re.I)
_CALCULATED_DESCRIPTION = re.compile(r"calc|synth|computed|(?<![a-z])[cs]dwi", re.I)
_DWI_DESCRIPTION = re.compile(r"dwi|diff|trace|(?<![a-z])b[ =_-]?\d{3}", re.I)
_T2_DESCRIPTION = re.compile(r"t2(?!\*|.?star|.?map)", re.I)


def classify_image_type(keywords: frozenset[str]) -> SeriesType | None:
    """Return the type that the image type `keywords` determine on their own, or None.

    Images of such a type may share a series with images of another.
    """
    if keywords & (_UNUSABLE_KEYWORDS - {"MAP"} if "ADC" in keywords else _UNUSABLE_KEYWORDS):
        return SeriesType.OTHER
    if "ADC" in keywords:
        return SeriesType.ADC
    if "LOCALIZER" in keywords:
        return SeriesType.LOCALIZER
    return SeriesType.CALCULATED_DWI if keywords & _CALCULATED_KEYWORDS else None


def classify_stack(header: Header, b_values: Collection[float]) -> SeriesType:
    """Return the type of a stack with this `header` and these `b_values`."""
    keywords, description = header.acquisition.keywords, header.description
    if series_type := classify_image_type(keywords):
        return series_type
    # Philips gives every image a b-value, so b = 0 alone does not indicate diffusion.
    is_weighted = any(b_values)
    is_diffusion = is_weighted or bool(keywords & {"DIFFUSION", "TRACEW", "echo-planar"})
    if (
        len(b_values) > 1
        or keywords & {"TRACEW", "ISO", "ISOTROPIC"}
        or (is_weighted and "ORIGINAL" in keywords)
    ):
        return SeriesType.CALCULATED_DWI if _is_calculated(header, b_values) else SeriesType.DWI
    if not is_diffusion and _has_t2_timing(header):
        return SeriesType.T2

    # GE's maps inherit the tags of their source images, so only the description identifies them.
    if _OTHER_MAP_DESCRIPTION.search(description):
        return SeriesType.OTHER
    if _ADC_DESCRIPTION.search(description):
        return SeriesType.ADC
    if is_diffusion:
        if _is_calculated(header, b_values):
            return SeriesType.CALCULATED_DWI
        is_dwi = "ORIGINAL" in keywords or _DWI_DESCRIPTION.search(description)
        return SeriesType.DWI if is_dwi else SeriesType.UNKNOWN_MAP
    if header.acquisition.echo_ms is None and _T2_DESCRIPTION.search(description):
        return SeriesType.T2
    return SeriesType.OTHER


def parse_description_b_value(description: str) -> float | None:
    """Return the b-value in a `description` such as `DWI b=1500`, if it is high and unique."""
    matches = re.findall(r"(?<![a-z])b[ =_-]?(\d+)([ ,/_-]+\d\d)?", description, re.I)
    if len(matches) == 1 and not matches[0][1] and 1000 <= float(matches[0][0]) <= 5000:
        return float(matches[0][0])
    return None


def _is_calculated(header: Header, b_values: Collection[float]) -> bool:
    return len(b_values) <= 1 and bool(_CALCULATED_DESCRIPTION.search(header.description))


def _has_t2_timing(header: Header) -> bool:
    """Return whether it is a spin echo with long TE and TR. Above 300 ms only fluid has signal."""
    acquisition = header.acquisition
    return (
        "gradient-echo" not in acquisition.keywords
        and 60 <= (acquisition.echo_ms or 0) <= 300
        and (acquisition.repetition_ms is None or acquisition.repetition_ms >= 1000)
    )
