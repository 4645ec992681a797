"""A study's result, with the images that it was computed from."""

from dataclasses import dataclass

from prostate_mil.data.prepared import PreparedStudy
from prostate_mil.image.geometry import Volume
from prostate_mil.inference.result import Result
from prostate_mil.patches.covering import Covering


@dataclass(frozen=True, eq=False)
class Prediction:
    """The complete output of a model for one study."""

    result: Result
    """Grade, risk, findings, warnings and provenance."""
    study: PreparedStudy
    attention: Volume
    """The attention map on `study.grid`, with a maximum of 1 and 0 outside `study.region`."""
    covering: Covering
    """The patch positions on `study.grid`."""
    detection: Volume | None
    """Each lesion's confidence inside its outline, on `study.grid`. None without a detector."""
