"""The labels and clinical values of one study."""

from typing import Literal

from pydantic import Field

from prostate_mil.utils.serialization import FrozenModel

Split = Literal["train", "validation", "test"]


class ClinicalRecord(FrozenModel):
    """Values from the label tables. None means unknown, not a negative label."""

    patient_id: str | None = None
    """The table's patient ID, which identifies patients when the images do not."""
    pirads: int | None = Field(default=None, ge=2, le=5)
    """The highest reported grade, with PI-RADS 1 merged into 2."""
    cspca: bool | None = None
    isup: int | None = Field(default=None, ge=0, le=5)
    """The highest grade group; 0 is benign."""
    psa: float | None = Field(default=None, ge=0)
    """In ng/mL."""
    psa_density: float | None = Field(default=None, ge=0)
    """As reported, in ng/mL per mL."""
    age: float | None = Field(default=None, ge=0)
    site: str | None = None
    split: Split | None = None
    fold: int | None = Field(default=None, ge=0)
