"""inputs.json: what a finished study was computed from, for the next run to compare and reuse."""

from pathlib import Path
from typing import Literal, get_args

from prostate_mil.data.series_override import SeriesOverride
from prostate_mil.errors import InputError
from prostate_mil.utils.hashing import compute_fingerprint
from prostate_mil.utils.serialization import FrozenModel, read_record

INPUTS_FILE = "inputs.json"
OPTIONAL_FIELDS = ("psa", "age", "table_patient_id", "lesion_digest")
"""A run that has None for one of these inherits the stored value."""

GlandKind = Literal["builtin", "segmenter", "mask"]
"""The built-in segmenter, the user's segmenter or the user's mask, in rising order of priority."""


class GlandInput(FrozenModel):
    kind: GlandKind
    digest: str = ""
    """The SHA-256 of the mask or the weights. Empty where it is unknown."""

    def has_priority_over(self, other: "GlandInput") -> bool:
        """Return whether this gland would be used in a run that was given both."""
        return get_args(GlandKind).index(self.kind) > get_args(GlandKind).index(other.kind)


class StudyInputs(FrozenModel):
    source_fingerprint: str = ""
    """A hash of the images' paths, sizes and modification times, which is fast to compare."""
    source_digest: str = ""
    """A hash of the images' content, which stays the same when they are moved."""
    series: SeriesOverride | None = None
    gland: GlandInput
    lesion_digest: str | None = None
    """The SHA-256 of the supplied lesion mask."""
    pipeline_digest: str = ""
    """A hash of the recipe or, for a prediction, of the model and the precision."""
    psa: float | None = None
    age: float | None = None
    table_patient_id: str | None = None

    @property
    def fingerprint(self) -> str:
        """A hash of all inputs that does not depend on where they are stored."""
        return compute_fingerprint(self.model_dump_json(exclude={"source_fingerprint"}))


def read_inputs(study_directory: Path) -> StudyInputs | None:
    """Return the inputs of a finished study, or None if it has no readable inputs.json."""
    try:
        return read_record(StudyInputs, study_directory / INPUTS_FILE)
    except InputError:
        return None
