"""Preprocessing recipes, which are stored with both cohorts and models."""

from typing import Annotated, Literal

from pydantic import Field

from prostate_mil.data.modality import ALL_MODALITIES, Modalities
from prostate_mil.utils.serialization import FrozenModel

_Spacing = Annotated[float, Field(ge=0.2, le=6)]
_PatchSize = Annotated[int, Field(ge=8, le=256)]


class Recipe(FrozenModel):
    """The parameters that determine how a study is converted to network input.

    A stored recipe that lacks a field gets its default, so each default is the behavior from before
    that field existed. New cohorts start from `DEFAULT_RECIPE`.
    """

    name: Literal["standard"] = "standard"
    spacing_mm: tuple[_Spacing, _Spacing, _Spacing] = (3.0, 0.4, 0.4)
    """The spacing between slices, rows and columns."""
    largest_patch: tuple[Annotated[int, Field(ge=1, le=32)], _PatchSize, _PatchSize] = (3, 64, 64)
    """The crop fits a patch of this shape centered on any gland voxel."""
    modalities: Modalities = ALL_MODALITIES
    """The network's input channels."""
    registration: Literal["none", "correlation"] = "none"
    """How the diffusion is aligned to the T2: by headers alone, or by image correlation too."""
    t2_normalization: Literal["iqr", "median_ratio"] = "iqr"
    adc_normalization: Literal["fixed", "median_ratio"] = "fixed"
    gland_margin_mm: float = Field(default=0, ge=0, le=10)
    """How far patches, the heatmap and findings extend past the gland's outline."""

    def describe_differences(self, other: "Recipe") -> str:
        """Describe the fields that differ from `other`, or return an empty string if none do."""
        actual, expected = dict(self), dict(other)
        keys = (
            ["name"]
            if self.name != other.name
            else [key for key in actual if actual[key] != expected[key]]
        )
        return "; ".join(
            f"{key} is a different histogram"
            if isinstance(actual[key], Histogram)
            else f"{key} is {actual[key]}, not {expected[key]}"
            for key in keys
        )


DEFAULT_RECIPE = Recipe(
    registration="correlation", adc_normalization="median_ratio", gland_margin_mm=4
)


class Histogram(FrozenModel):
    """The voxel count of each integer value, starting at `lowest`."""

    lowest: int
    counts: str = Field(pattern=r"^[1-9][0-9]{0,8}( [0-9]{1,9})+$")
    """Space-separated, since a JSON list would add thousands of lines to every record."""


class PublishedRecipe(Recipe):
    """The recipe of the WSAttention-Prostate weights, with histogram matching to a reference."""

    name: Literal["published"] = "published"  # type: ignore[assignment]
    t2_reference: Histogram
    dwi_reference: Histogram
    adc_reference: Histogram


StoredRecipe = Annotated[Recipe | PublishedRecipe, Field(discriminator="name")]
"""The field type that deserializes to the recipe class that was serialized."""
