"""The in-memory form of one training scan of the segmenter."""

from dataclasses import dataclass

import torch
from torch import Tensor

from prostate_mil.data.prepared import PERIPHERAL_ZONE
from prostate_mil.image.geometry import Floats
from prostate_mil.segmentation import transforms


@dataclass(frozen=True)
class SegmentationSample:
    """A preprocessed T2 and its mask, at three bytes per voxel because all stay in memory.

    Attributes:
        image: The T2 [D, H, W] in float16.
        labels: The mask [D, H, W] in uint8, either binary or with zone labels.
        spacing_mm: The voxel spacing of both.
        center_index: The centroid of the gland, as a fractional index.
        roi_side_mm: The side of the square region of interest around the gland.
        top_slice: The index of the most superior slice that contains gland.
        has_zones: Whether `labels` distinguishes the two zones.
    """

    image: Tensor
    labels: Tensor
    spacing_mm: Floats
    center_index: Floats
    roi_side_mm: float
    top_slice: int
    has_zones: bool

    def interpolate(self, index: Tensor) -> Tensor:
        """Return the image, gland, peripheral zone and scan coverage at `index` [D, H, W, 3]."""
        bounds = torch.stack(index.flatten(0, -2).aminmax(dim=0)).long()
        first, last = bounds.clamp(min=0).minimum(torch.tensor(self.image.shape) - 1)
        box = tuple(map(slice, first.tolist(), (last + 2).tolist()))
        image, labels = self.image[box].float(), self.labels[box]
        channels = [image, labels > 0, labels == PERIPHERAL_ZONE, torch.ones_like(image)]
        return transforms.sample_volume(torch.stack(channels), index - first)
