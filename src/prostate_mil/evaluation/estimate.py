"""A metric's value with its 95% confidence interval."""

from typing import Literal

from pydantic import Field

from prostate_mil.utils.serialization import FrozenModel

WithheldReason = Literal["too few patients", "all resamples agree"]

_MAX_DECIMALS = 10


class Estimate(FrozenModel):
    """A value and its 95% interval, computed from `n` studies.

    `value` is None where the metric is undefined. `low` and `high` are also None where the
    interval is withheld.
    """

    value: float | None
    low: float | None
    high: float | None
    n: int
    withheld_reason: WithheldReason | None = Field(default=None, exclude=True)

    def format_interval(self, decimals: int = 3, sign: Literal["+", "-"] = "-") -> str:
        """Return `low to high`, with more than `decimals` digits if both would round alike."""
        if self.low is None or self.high is None:
            return ""
        while round(self.low, decimals) == round(self.high, decimals) and decimals < _MAX_DECIMALS:
            decimals += 1
        return f"{self.low:{sign}.{decimals}f} to {self.high:{sign}.{decimals}f}"

    def format_value(self, sign: Literal["+", "-"] = "-") -> str:
        """Return the value, followed by its interval or by the reason that it has none."""
        if self.value is None:
            return "undefined"
        text = f"{self.value:{sign}.3f}"
        if self.low is not None:
            return f"{text} (95% CI {self.format_interval(sign=sign)})"
        return f"{text} (no interval: {self.withheld_reason})" if self.withheld_reason else text

    def __str__(self) -> str:
        return self.format_value()


UNDEFINED = Estimate(value=None, low=None, high=None, n=0)
