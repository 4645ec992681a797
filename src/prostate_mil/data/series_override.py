"""A user's manual selection of a study's series."""

from prostate_mil.data.study import StudyInfo
from prostate_mil.utils.serialization import FrozenModel


class SeriesOverride(FrozenModel):
    """The editable cells of one row of series.csv. An empty field is selected automatically."""

    t2_series: str = ""
    dwi_series: str = ""
    adc_series: str = ""
    b_value: float | None = None

    def differs_from(self, info: StudyInfo) -> bool:
        """Return whether any non-empty field differs from the selection in `info`."""
        return any(value and value != getattr(info, name) for name, value in self)
