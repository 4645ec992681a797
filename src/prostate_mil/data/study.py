"""A study before preprocessing: its identifiers and its images."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from datetime import date
from typing import Self

from prostate_mil.data.modality import Modality
from prostate_mil.image.geometry import Volume
from prostate_mil.utils.serialization import FrozenModel


class StudyInfo(FrozenModel):
    """Metadata from headers and file names. It excludes the patient name and birth date."""

    study_id: str
    """Stable across runs and machines, and safe as a file name."""
    patient_id: str
    aliases: tuple[str, ...] = ()
    """Other IDs that a mask or a table row may use, such as PI-CAI's `10000_1000000`."""
    accession: str | None = None
    study_date: date | None = None
    t2_series: str = ""
    """Each `*_series` field is a SeriesNumber, or a file name for non-DICOM input."""
    dwi_series: str = ""
    adc_series: str = ""
    b_value: float | None = None
    """The b-value of the high-b image in s/mm2, or None if the input does not record it."""
    derived: tuple[str, ...] = ()
    """A description of each sequence that was computed because the study lacked it."""
    same_frame_of_reference: bool = True
    simulated: bool = False
    """Whether the images are a phantom from `simulate`."""


def parse_picai_ids(name: str) -> tuple[str, str] | None:
    """Return the patient ID and study ID in a `name` such as `10000_1000000`, or None.

    In PI-CAI and in phantoms, the study ID has two more digits than the patient ID.
    """
    match = re.fullmatch(r"(\d{5,})_(\d{7,})", name)
    return (match[1], match[2]) if match and len(match[2]) == len(match[1]) + 2 else None


@dataclass(frozen=True, eq=False)
class Study:
    """T2, ADC and any high-b DWI, each on its source grid. The ADC is in its source unit."""

    info: StudyInfo
    t2: Volume
    dwi: Volume | None
    adc: Volume
    warnings: tuple[str, ...] = ()

    @property
    def volumes(self) -> dict[Modality, Volume]:
        """The modalities that the study has, in channel order."""
        if self.dwi is None:
            return {"t2": self.t2, "adc": self.adc}
        return {"t2": self.t2, "dwi": self.dwi, "adc": self.adc}

    def replace_volumes(self, volumes: Mapping[Modality, Volume]) -> Self:
        """Return a copy with `volumes` in place of those modalities."""
        merged = {**self.volumes, **volumes}
        return replace(self, t2=merged["t2"], dwi=merged.get("dwi"), adc=merged["adc"])

    def drop_dwi(self, reason: str) -> Self:
        """Return a copy without the DWI, and with a warning that gives the `reason`."""
        info = self.info.model_copy(update={"dwi_series": "", "b_value": None})
        warning = f"the DWI is not shown: {reason.rstrip('.')}"
        return replace(self, info=info, dwi=None, warnings=(*self.warnings, warning))
