"""The MRI modalities that a study can have."""

from typing import Annotated, Literal, get_args

from pydantic import BeforeValidator

Modality = Literal["t2", "dwi", "adc"]

ALL_MODALITIES: tuple[Modality, ...] = get_args(Modality)
"""In channel order."""
REQUIRED_MODALITIES: tuple[Modality, ...] = ("t2", "adc")


def _parse_modalities(value: object) -> tuple[Modality, ...]:
    """Accept a sequence or comma-separated text, in any order and letter case."""
    items = value if isinstance(value, list | tuple) else str(value).split(",")
    names = {str(item).strip().lower() for item in items}
    for modalities in (ALL_MODALITIES, REQUIRED_MODALITIES):
        if names == set(modalities):
            return modalities
    raise ValueError(f"expected t2,dwi,adc or t2,adc, got {value!r}")


Modalities = Annotated[tuple[Modality, ...], BeforeValidator(_parse_modalities)]
"""A field that holds a supported set of modalities, in channel order."""
