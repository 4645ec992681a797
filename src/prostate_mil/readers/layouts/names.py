"""Parsing of the names of image files, directories and channels."""

import re
from typing import NamedTuple

from prostate_mil.data.modality import Modality

_EXTENSION = re.compile(r"\.(nii|nii\.gz|nrrd|mha)$", re.IGNORECASE)
_SEPARATORS = "_-. "


def _compile_word_pattern(pattern: str) -> re.Pattern[str]:
    return re.compile(rf"(?<![^_\-. ])(?:{pattern})(?![^_\-. ])", re.IGNORECASE)


_HIGH_B_WORDS = "hbv|high[_-]?b(?:val(?:ue)?)?|calc[_-]?bval"
_SEQUENCE_PATTERNS: dict[Modality, re.Pattern[str]] = {
    # ADC comes first, since a map is often named after its diffusion series.
    "adc": _compile_word_pattern("adc(?:map)?"),
    "dwi": _compile_word_pattern(f"dwi|diff|diffusion|tracew?|bval|{_HIGH_B_WORDS}"),
    "t2": _compile_word_pattern("t2(?:w|wi|ax|tra)?"),
}
_B_VALUE_PATTERN = _compile_word_pattern(r"b[=_-]?(\d{1,4})")
_MASK_WORDS = "mask|seg|segmentation|label|gland|prostate|zones"
_EXCLUDED_WORDS = (
    "sag|sagittal|cor|coronal|eadc|exp|fa|masks?|segs?|segmentations?|labels?(?:t[rs])?"
    "|lesions?|tumou?rs?|anatomy|gland|zones|heatmaps?"
)
_GENERIC_WORDS = r"tra|ax|axial|tse|fse|ep2d|map|images?|img|volume|b[=_-]?\d{1,4}"


class ParsedFilename(NamedTuple):
    modality: Modality
    prefix: str
    """The text before the sequence keyword, which names the study."""
    suffix: str
    """The text after it, without words such as `axial`: a study, or a variant such as `repeat`."""
    b_value: float | None
    has_high_b_keyword: bool


def is_image(name: str) -> bool:
    """Return whether `name` has a NIfTI, NRRD or MHA extension."""
    return bool(_EXTENSION.search(name[-8:]))


def get_image_stem(name: str) -> str:
    """Return `name` without its NIfTI, NRRD or MHA extension."""
    return _EXTENSION.sub("", name)


def parse_name(stem: str) -> ParsedFilename | None:
    """Parse a `stem` such as `case7_t2_tra`. Return None if it names no sequence."""
    matches = {
        modality: match
        for modality, pattern in _SEQUENCE_PATTERNS.items()
        if (match := pattern.search(stem))
    }
    b_value = _B_VALUE_PATTERN.search(stem)
    if not matches and b_value and b_value.end() == len(stem) and int(b_value[1]) % 50 == 0:
        matches = {"dwi": b_value}
    if not matches:
        return None
    # Next to a diffusion keyword, T2 denotes a timepoint: `case7_T2_adc`.
    if "t2" in matches and len(matches) > 1:
        del matches["t2"]
    elif "t2" in matches:
        matches["t2"] = list(_SEQUENCE_PATTERNS["t2"].finditer(stem))[-1]
    start = min(match.start() for match in matches.values())
    suffix = stem[start:]
    b_value = _B_VALUE_PATTERN.search(suffix)
    for pattern in (*_SEQUENCE_PATTERNS.values(), _compile_word_pattern(_GENERIC_WORDS)):
        suffix = pattern.sub("", suffix)
    return ParsedFilename(
        next(iter(matches)),
        _strip_trailing_words("tra|ax|axial|ep2d", stem[:start]),
        suffix.strip(_SEPARATORS),
        float(b_value[1]) if b_value else None,
        bool(_compile_word_pattern(_HIGH_B_WORDS).search(stem)),
    )


def is_excluded_image(name: ParsedFilename) -> bool:
    """Return whether `name` denotes a non-axial plane, a map other than ADC, or a segmentation."""
    is_prefixed = _strip_trailing_words(_EXCLUDED_WORDS, name.prefix) != name.prefix
    return is_prefixed or bool(_compile_word_pattern(_EXCLUDED_WORDS).search(name.suffix))


def is_excluded_directory(directory_name: str) -> bool:
    """Return whether `directory_name` is a word such as `masks` or `sag`."""
    return bool(_compile_word_pattern(_EXCLUDED_WORDS).fullmatch(directory_name))


def is_generic_stem(stem: str) -> bool:
    """Return whether `stem` is a word such as `image`, so that the directory names the study."""
    return stem.lower() in ("image", "img", "volume")


def strip_mask_words(stem: str) -> str:
    """Return `stem` without trailing words such as `_gland_mask`."""
    return _strip_trailing_words(_MASK_WORDS, stem)


def _strip_trailing_words(alternatives: str, text: str) -> str:
    pattern = rf"(?:(?:^|[_\-. ]+)(?:{alternatives}))+$"
    return re.sub(pattern, "", text.rstrip(_SEPARATORS), flags=re.IGNORECASE)
