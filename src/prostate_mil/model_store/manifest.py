"""model.json: the description of a model, without its weights or any patient ID.

Field names are stored JSON keys, and `Manifest.model_id` hashes that JSON. A renamed field must
keep its stored key as an alias, as in `EnsembleMember`.
"""

import hashlib
import math
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import Field

from prostate_mil.data.recipe import Recipe, StoredRecipe
from prostate_mil.errors import InputError
from prostate_mil.model_store.architecture import Architecture
from prostate_mil.patches.bag import BagSettings
from prostate_mil.utils.hashing import compute_file_digest
from prostate_mil.utils.serialization import FrozenModel, read_record

MANIFEST_FILE = "model.json"
RESEARCH_ONLY_CAVEAT = "For research only, not for clinical decisions."
SIMULATION_CAVEAT = "Phantoms are a simulation: its scores say nothing about patients."

MetricName = Literal[
    "cspca_auroc", "clinical_auroc", "psa_density_auroc", "reported_pirads_auroc", "pirads_qwk"
]


class WeightsFile(FrozenModel):
    """The name and checksum of a safetensors file in the model directory."""

    file: str = Field(pattern=r"^[\w-]+\.safetensors$")
    sha256: str

    @classmethod
    def from_path(cls, path: Path) -> Self:
        """Return the name and checksum of the file at `path`."""
        return cls(file=path.name, sha256=compute_file_digest(path))

    def verify(self, model_directory: Path) -> None:
        """Raise `InputError` unless the file is in `model_directory` and matches `sha256`."""
        path = model_directory / self.file
        if not path.is_file():
            raise InputError(f"{path} is missing. Copy the complete model directory.")
        reject_lfs_pointer(path)
        if WeightsFile.from_path(path) != self:
            raise InputError(
                f"{path} is truncated or corrupt: its checksum differs from the one in "
                f"{MANIFEST_FILE}. Copy it again."
            )


def reject_lfs_pointer(path: Path) -> None:
    """Raise `InputError` if `path` is a Git LFS pointer file."""
    with path.open("rb") as file:
        if file.read(40).startswith(b"version https://git-lfs"):
            raise InputError(f"{path} is a Git LFS pointer, not the file. Run `git lfs pull`.")


class LogisticModel(FrozenModel):
    """The coefficients of a logistic regression."""

    weights: tuple[float, ...]
    intercept: float

    def __call__(self, *features: float) -> float:
        """Return the predicted probability for `features`, one value per weight."""
        logit = self.intercept + sum(
            weight * value for weight, value in zip(self.weights, features, strict=True)
        )
        return 0.5 + 0.5 * math.tanh(logit / 2)


def compute_clinical_features(psa_density: float, age: float) -> tuple[float, float]:
    """Return the inputs of `EnsembleMember.clinical` that follow the image features."""
    return math.log(max(psa_density, 0.005)), age / 10


class EnsembleMember(FrozenModel):
    """The weights files and calibration of one member of an ensemble."""

    pirads_weights: WeightsFile | None = Field(
        default=None, validation_alias="grader", serialization_alias="grader"
    )
    """The state dict of a `MILModel_3D`. None for a model that was trained without grades."""
    cspca_weights: WeightsFile | None = Field(
        default=None, validation_alias="risk", serialization_alias="risk"
    )
    """The state dict of a `csPCa_Model`, without `backbone.*` if that is the PI-RADS network."""
    calibration: LogisticModel | None = None
    """Maps `get_image_features` to a probability."""
    clinical: LogisticModel | None = None
    """Maps `get_image_features` and `compute_clinical_features` to a probability."""
    detector_weights: WeightsFile | None = None
    """The state dict of a `LesionDetector`."""
    detects_cspca: bool = False
    """Whether that detector was trained on csPCa, and not on PI-RADS 4 and 5."""

    @property
    def has_risk(self) -> bool:
        """Whether the member gives a csPCa risk."""
        return self.detects_cspca or self.cspca_weights is not None

    def get_image_features(self, logit: float, gland_ml: float) -> tuple[float, ...]:
        """Return the csPCa head's `logit`, or the detector's peak `logit` and the log volume."""
        return (logit, math.log(gland_ml)) if self.detector_weights else (logit,)

    def compute_risk(self, logit: float, gland_ml: float) -> float:
        """Return the calibrated probability, or the sigmoid of `logit` without calibration."""
        if self.calibration is None:
            return LogisticModel(weights=(1,), intercept=0)(logit)
        return self.calibration(*self.get_image_features(logit, gland_ml))


class Threshold(FrozenModel):
    """An operating point: a study is positive if its risk is at least `risk`."""

    risk: float
    sensitivity: float
    """The minimum sensitivity that this threshold reached on the validation studies."""


class MetricEstimate(FrozenModel):
    """A metric on `n` held-out studies, with its 95% confidence interval."""

    value: float
    low: float | None
    high: float | None
    n: int


class TrainingDataSummary(FrozenModel):
    """Aggregate information about the training data."""

    description: str
    """The text that follows "Trained on" in the caveat."""
    simulated: bool = False
    may_include_held_out: bool = False
    """Whether training started from a model whose training patients are unknown."""
    b_values: tuple[float, ...] = ()
    counts: dict[str, dict[str, int]] = Field(default_factory=dict)
    """The study, patient and label counts of each data split."""
    limits: str = ""
    """The trainer's own statement of the data's limits, which the caveat repeats."""
    ranges: dict[str, tuple[float, float]] = Field(default_factory=dict)
    """The range of each measurement in `inference.domain`."""


class Manifest(FrozenModel):
    """The contents of model.json."""

    format_version: Literal[1, 2] = 2
    software_version: str
    recipe: StoredRecipe
    architecture: Architecture
    bags: BagSettings
    members: tuple[EnsembleMember, ...] = Field(min_length=1)
    threshold: Threshold | None = None
    prevalence: float | None = None
    """The fraction of csPCa among the studies that a detector's risk was calibrated on."""
    trained_on: TrainingDataSummary
    validation: dict[MetricName, MetricEstimate] = Field(default_factory=dict)
    """Only metrics with enough held-out studies."""
    training: dict[str, Any] = Field(default_factory=dict)
    """The training settings, and a fingerprint of the settings and data."""

    @classmethod
    def read(cls, model_directory: Path) -> Self:
        """Read the manifest in `model_directory`, and verify the checksums of its weights.

        Raises:
            InputError: A file is missing or corrupt, or the format version is unsupported.
        """
        if not (model_directory / MANIFEST_FILE).is_file():
            raise InputError(
                f"{model_directory} is not a finished model: it has no {MANIFEST_FILE}. If its "
                "training was interrupted, run the same `train` command again."
            )
        manifest = read_record(cls, model_directory / MANIFEST_FILE)
        for member in manifest.members:
            for weights in filter(
                None, (member.pirads_weights, member.cspca_weights, member.detector_weights)
            ):
                weights.verify(model_directory)
        return manifest

    @property
    def model_id(self) -> str:
        """A SHA-256 prefix of the manifest's JSON, which includes the weights' checksums."""
        # Defaults are excluded so that a field added in a later version keeps existing IDs.
        text = self.model_dump_json(exclude_defaults=True, exclude={"format_version"})
        return hashlib.sha256(text.encode()).hexdigest()[:12]

    @property
    def has_risk(self) -> bool:
        """Whether every member gives a csPCa risk."""
        return all(member.has_risk for member in self.members)

    @property
    def has_grade(self) -> bool:
        """Whether every member has a PI-RADS network."""
        return all(member.pirads_weights for member in self.members)

    @property
    def has_detector(self) -> bool:
        """Whether every member has a lesion detector."""
        return all(member.detector_weights for member in self.members)

    @property
    def caveat(self) -> str:
        """The statement on training data and validation that every output must include."""
        sentences = [
            f"Trained on {self.trained_on.description}.",
            *filter(None, [self.trained_on.limits]),
        ]
        if self.trained_on.simulated:
            sentences.append(SIMULATION_CAVEAT)
        elif not self.validation:
            sentences.append("Not validated.")
        elif self.has_grade and "pirads_qwk" not in self.validation:
            sentences.append("Its PI-RADS grade is not validated.")
        elif self.has_risk and "cspca_auroc" not in self.validation:
            sentences.append("Its risk is not validated.")
        if self.validation and self.trained_on.may_include_held_out:
            sentences.append("The model that it started from may have seen its held-out patients.")
        if self.has_risk and not all(member.calibration for member in self.members):
            sentences.append("Its risk is uncalibrated.")
        elif self.prevalence is not None:
            sentences.append(f"Its risk assumes that {self.prevalence:.0%} of men have csPCa.")
        return " ".join([*sentences, RESEARCH_ONLY_CAVEAT])

    def check_recipe(self, recipe: Recipe, source_name: str) -> None:
        """Raise `InputError` unless `recipe` is the model's. `source_name` is for the message."""
        if differences := recipe.describe_differences(self.recipe):
            raise InputError(
                f"{source_name} was prepared by another recipe than the model's: {differences}. "
                "Prepare it again with --like MODEL."
            )
