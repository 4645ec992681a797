"""A preprocessed study and its metadata."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from prostate_mil.data.quantization import Values, Voxels, dequantize_image
from prostate_mil.data.recipe import StoredRecipe
from prostate_mil.data.study import StudyInfo
from prostate_mil.image.geometry import Grid, Mask, Volume
from prostate_mil.utils.serialization import FrozenModel

PERIPHERAL_ZONE = 1
TRANSITION_ZONE = 2


class GlandVolumes(FrozenModel):
    """The gland's volumes. The zone volumes are None if the mask has no zones."""

    gland_ml: float
    peripheral_zone_ml: float | None = None
    transition_zone_ml: float | None = None

    @classmethod
    def from_mask(cls, gland: Mask) -> "GlandVolumes":
        """Measure `gland`, rounding to 0.1 mL."""
        total, peripheral, transition = (
            round(gland.get_volume_ml(label), 1)
            for label in (None, PERIPHERAL_ZONE, TRANSITION_ZONE)
        )
        if not transition:
            return cls(gland_ml=total)
        return cls(gland_ml=total, peripheral_zone_ml=peripheral, transition_zone_ml=transition)


class PreparedStudyMetadata(FrozenModel):
    """The fields of a prepared study that are stored separately from its arrays."""

    info: StudyInfo
    recipe: StoredRecipe
    volumes: GlandVolumes
    gland_source: str
    """`segmenter`, or `supplied` for the user's mask."""
    warnings: tuple[str, ...] = ()
    t2_digest: str = ""
    """A hash of the T2's voxels, used to detect duplicate studies."""
    diffusion_shift_mm: float = 0
    """The length of the translation by which the diffusion was registered to the T2."""
    median_adc: float | None = None
    """In the gland, in the scanner's 1e-6 mm2/s."""
    t2_slice_mm: float | None = None
    t2_pixel_mm: float | None = None
    lesion_ml: float | None = None
    """The volume of the supplied csPCa mask inside the analyzed region. None without a mask."""


@dataclass(frozen=True, eq=False)
class DisplayImages:
    """Crops around the gland for reports, in LPS order and at the source resolution."""

    t2: Volume
    """Gray levels from 0 to 255."""
    dwi: Volume | None
    """Gray levels from 0 to 255, or None if the study has no DWI."""
    adc: Volume
    """The scanner's values in 1e-6 mm2/s, rounded."""
    gland: Mask
    """On the T2's lattice, cropped to the gland."""
    source_grid: Grid
    """The grid of the uncropped source T2, on which output maps are written."""

    def get_slice_number(self, position_lps_mm: ArrayLike) -> int:
        """Return the source T2 slice at a position, counted from 1 at the inferior end."""
        superior_components = self.source_grid.directions @ self.t2.grid.directions[0]
        axis = int(abs(superior_components).argmax())
        slice_count = self.source_grid.shape[axis]
        index = int(
            np.rint(self.source_grid.to_index(position_lps_mm)[axis]).clip(0, slice_count - 1)
        )
        return index + 1 if superior_components[axis] > 0 else slice_count - index


@dataclass(frozen=True, eq=False)
class PreparedStudy:
    """The network input of one study, with its heatmap and gland mask on the same grid."""

    metadata: PreparedStudyMetadata
    voxels: Voxels
    """[slice, row, column, channel] on `grid`. The recipe's modalities, then any lesion map."""
    heatmap: Volume
    """High where the images suggest restricted diffusion, and zero outside `region`."""
    gland: Mask
    region: Mask
    """The analyzed voxels: `gland` and the recipe's margin, labeled by the nearest zone."""
    display_images: DisplayImages
    lesions: Mask | None = None
    """The supplied csPCa mask, for training."""

    def __post_init__(self) -> None:
        has_one_grid = self.heatmap.grid.matches(self.grid) and self.region.grid.matches(self.grid)
        if self.voxels.shape[:-1] != self.grid.shape or not has_one_grid:
            raise ValueError("voxels, heatmap, gland and region must share one grid")

    @property
    def grid(self) -> Grid:
        return self.gland.grid

    @property
    def image(self) -> Values:
        """`voxels` dequantized to float32, as the network receives them."""
        return dequantize_image(self.voxels)
