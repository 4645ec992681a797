"""The result of one study: result.json, and its row of results.csv."""

from datetime import date
from typing import Literal, Self

from prostate_mil.data.study import StudyInfo
from prostate_mil.utils.serialization import FrozenModel


class Location(FrozenModel):
    """The rank and position of a finding or a lesion."""

    rank: int
    position_lps_mm: tuple[float, float, float]
    slice: int
    """The slice number in the source T2, counted from 1 at the feet."""
    side: Literal["right", "left", "midline"]
    """The patient's side."""
    zone: Literal["peripheral", "transition"] | None
    """None where the mask has no zones."""
    level: Literal["base", "mid", "apex"]


class Finding(Location):
    """A region of attention. It is not a detected lesion."""

    size_mm: float
    """The diameter of a sphere with the volume of the region around the heatmap peak."""
    mean_adc: int
    """The mean ADC of that region, in 1e-6 mm2/s."""
    attention_share: float


class Lesion(Location):
    """A lesion that the detector outlined."""

    confidence: float
    """The peak of the lesion map, from 0 to 1. It ranks lesions, and is not calibrated."""
    max_diameter_mm: float
    """The longest diameter in any axial slice."""
    volume_ml: float
    mean_adc: int
    """In the scanner's 1e-6 mm2/s."""
    sector: str
    """The side, level and PI-RADS v2.1 sector, such as `left mid PZpl`."""

    @property
    def size_mm(self) -> float:
        """`max_diameter_mm`, under the name that a `Finding` has for its diameter."""
        return self.max_diameter_mm


type Region = Finding | Lesion


class Provenance(FrozenModel):
    software_version: str
    model_id: str
    precision: str = ""
    device: str = ""
    fingerprint: str = ""
    """A hash of the result's inputs."""
    origin: str = ""
    """A hash of the path of the INPUT in which the study was found."""
    t2_digest: str = ""
    t2_series: str = ""
    dwi_series: str = ""
    adc_series: str = ""
    b_value: float | None = None
    derived: tuple[str, ...] = ()
    gland_source: str = ""
    members: int = 0
    bags: int = 0
    patches: int = 0


class Result(FrozenModel):
    study_id: str
    patient_id: str
    status: Literal["ok", "failed"]
    reason: str = ""
    pirads: int | None = None
    """The most probable grade."""
    p_pirads_2: float | None = None
    p_pirads_3: float | None = None
    p_pirads_4: float | None = None
    p_pirads_5: float | None = None
    cspca_risk: float | None = None
    cspca_risk_low: float | None = None
    """The lowest risk from any bag and member: a spread, not a confidence interval."""
    cspca_risk_high: float | None = None
    pirads_agreement: float | None = None
    """The fraction of bags and members whose own grade is `pirads`."""
    cspca_threshold: float | None = None
    cspca_target_sensitivity: float | None = None
    """The sensitivity that `cspca_threshold` was selected for."""
    cspca_risk_clinical: float | None = None
    gland_ml: float | None = None
    peripheral_zone_ml: float | None = None
    transition_zone_ml: float | None = None
    diffusion_shift_mm: float | None = None
    psa: float | None = None
    psa_density: float | None = None
    seen_in_training: bool | None = None
    """Whether the model was trained on this patient. None if it has no splits.csv."""
    warnings: tuple[str, ...] = ()
    accession: str | None = None
    study_date: date | None = None
    model_caveat: str = ""
    findings: tuple[Finding, ...] = ()
    lesions: tuple[Lesion, ...] | None = None
    """None for a model without a detector."""
    provenance: Provenance

    @classmethod
    def from_info(cls, info: StudyInfo, **fields: object) -> Self:
        """Create a result from the identifiers in `info` and the other `fields`."""
        identifiers = info.model_dump(include={"study_id", "patient_id", "accession", "study_date"})
        return cls.model_validate(identifiers | fields)

    @property
    def regions(self) -> tuple[Region, ...]:
        """What reports mark on the images: the lesions or, without a detector, the findings."""
        return self.findings if self.lesions is None else self.lesions

    def to_csv_row(self) -> dict[str, object]:
        """Return the values of `COLUMNS`."""
        return self.model_dump(include=set(COLUMNS)) | {"warnings": "; ".join(self.warnings)}


COLUMNS = tuple(
    name for name in Result.model_fields if name not in ("findings", "lesions", "provenance")
)
