"""The lesion detector: a small U-Net from the images and zones to a csPCa logit per voxel."""

from pathlib import Path
from typing import Self

from safetensors.torch import load_file
from torch import Tensor, nn
from torch.nn import functional

from prostate_mil.networks.unet import UNet

MASK_CHANNEL_COUNT = 2
"""The gland and the peripheral zone, which follow the modalities in the input."""
SIZE_MULTIPLE = (2, 8, 8)

_WIDTHS = (16, 32, 48)
_INITIAL_LOGIT = -4.0


class LesionDetector(UNet):
    """Maps [B, modalities + 2, D, H, W] to logits [B, 1, D, H, W]."""

    def __init__(self, modality_count: int) -> None:
        super().__init__(_WIDTHS, modality_count + MASK_CHANNEL_COUNT, 1)
        nn.init.constant_(self.head.get_parameter("bias"), _INITIAL_LOGIT)

    @classmethod
    def from_file(cls, path: Path) -> Self:
        """Load a detector in evaluation mode, on the CPU."""
        state_dict = load_file(path)
        detector = cls(state_dict[STEM_KEY].shape[1] - MASK_CHANNEL_COUNT)
        detector.load_state_dict(state_dict)
        return detector.eval()

    def predict_symmetric(self, image: Tensor) -> Tensor:
        """Return the logits [D, H, W] of `image` [C, D, H, W], averaged with its mirror image's."""
        depth, height, width = image.shape[1:]
        padding = [-size % step for size, step in zip(image.shape[1:], SIZE_MULTIPLE, strict=True)]
        padded = functional.pad(image, (0, padding[2], 0, padding[1], 0, padding[0]))[None]
        logits: Tensor = (self(padded) + self(padded.flip(-1)).flip(-1)) / 2
        return logits[0, 0, :depth, :height, :width]


STEM_KEY = "stem.0.0.weight"
