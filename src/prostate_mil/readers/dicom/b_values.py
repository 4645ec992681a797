"""Reading of b-values, in s/mm2, from standard and vendor tags. Unknown is None, never zero."""

import re
import struct

from prostate_mil.readers.dicom.tags import Tags

_MAX_B_VALUE = 20_000
_GE_OFFSET = 10**9

# `*ep_b800t` has b = 800, whereas `*ep_b50_800` was calculated from that range.
_SEQUENCE_NAME_B_VALUE = re.compile(r"_b(\d+)(?![\d_])")
_SEQUENCE_NAME_B_RANGE = re.compile(r"_b\d+_\d")
# A CSA entry is a 64-byte name, 12 bytes of type, an item count, and 20 bytes before the value.
_CSA_B_VALUE = re.compile(rb"B_value\0.{68}[^\0].{23}(\d+)", re.DOTALL)


def read_b_value(tags: Tags, *, echo_planar: bool) -> float | None:
    """Return the frame's rounded b-value. GE's private tag is read only if `echo_planar`."""
    b_value = tags.get_number("DiffusionBValue")
    if b_value is None:
        b_value = _read_siemens_b_value(tags)
    if b_value is None:
        b_value = _read_philips_b_value(tags)
    # On other sequences GE stores an unrelated value in this tag.
    if b_value is None and echo_planar:
        b_value = tags.get_number(_find_private_tag(tags, 0x0043, 0x39, "GEMS_PARM_01", "GE"))
    if b_value is None or b_value < 0 or b_value % _GE_OFFSET > _MAX_B_VALUE:
        return None
    # Philips writes zero as 0.001, and one nominal b may vary by a few units between directions.
    b_value %= _GE_OFFSET
    return float(round(b_value, -1 if b_value > 200 else 0))


def is_zero_b_omitted(tags: Tags) -> bool:
    """Return whether the vendor omits the b-value from the b = 0 images of a diffusion series."""
    return tags.get_text("Manufacturer").upper().startswith(("GE", "CANON", "TOSHIBA"))


def has_b_range(tags: Tags) -> bool:
    """Return whether the Siemens sequence name marks an image calculated from several b-values."""
    return bool(_SEQUENCE_NAME_B_RANGE.search(tags.get_text("SequenceName")))


def _read_siemens_b_value(tags: Tags) -> float | None:
    b_value = tags.get_number(_find_private_tag(tags, 0x0019, 0x0C, "SIEMENS MR HEADER", "SIEMENS"))
    if b_value is not None:
        return b_value
    for header in tags.get_values(
        _find_private_tag(tags, 0x0029, 0x10, "SIEMENS CSA HEADER", "SIEMENS")
    ):
        if isinstance(header, bytes) and (entry := _CSA_B_VALUE.search(header)):
            return float(entry[1])
    name_match = _SEQUENCE_NAME_B_VALUE.search(tags.get_text("SequenceName"))
    return float(name_match[1]) if name_match else None


def _read_philips_b_value(tags: Tags) -> float | None:
    tag = _find_private_tag(tags, 0x2001, 0x03, "PHILIPS IMAGING DD 001", "PHILIPS")
    match tags.get_values(tag):
        case (bytes() as raw_value,) if len(raw_value) == 4:
            b_value: float = struct.unpack("<f", raw_value)[0]
            return b_value if b_value < _MAX_B_VALUE else None
    return tags.get_number(tag)


def _find_private_tag(tags: Tags, group: int, element: int, creator: str, manufacturer: str) -> int:
    """Return the tag of a private element of `creator`, or -1 if `group` has no such block."""
    block = 0x10
    while (creator_tag := group << 16 | block) in tags:
        if tags.get_text(creator_tag).upper() == creator:
            return group << 16 | block << 8 | element
        block += 1
    # Anonymizers may remove the private creator but keep the element.
    tag = group << 16 | 0x1000 | element
    if tag in tags and tags.get_text("Manufacturer").upper().startswith(manufacturer):
        return tag
    return -1
