"""Architecture and device settings, importable without PyTorch."""

from typing import Literal

from pydantic import Field

from prostate_mil.utils.serialization import FrozenModel

MilMode = Literal["mean", "max", "att", "att_trans", "att_trans_pyramid"]
BackboneName = Literal["resnet10", "resnet18", "resnet34", "resnet50", "resnet18_2d", "compact"]
PrecisionSetting = Literal["auto", "float32", "bfloat16"]
DeviceSetting = Literal["auto", "cpu", "cuda"]

GRADES = (2, 3, 4, 5)
"""The PI-RADS grade of each class index."""


class Architecture(FrozenModel):
    """The constructor arguments of `MILModel_3D` that a manifest stores."""

    mil_mode: MilMode = "att_trans"
    backbone: BackboneName = "resnet18"
    trans_blocks: int = Field(default=4, ge=1, le=64)
    trans_dropout: float = Field(default=0.0, ge=0, lt=1)

    @property
    def has_attention(self) -> bool:
        """Whether `mil_mode` pools by attention."""
        return self.mil_mode.startswith("att")
