"""The settings of `train`."""

from pathlib import Path
from typing import Any, Literal, Self

from pydantic import Field, model_validator

from prostate_mil.model_store.architecture import Architecture, DeviceSetting, PrecisionSetting
from prostate_mil.patches.bag import BagSettings
from prostate_mil.utils.serialization import FrozenModel, read_settings

HARDWARE_SETTINGS = {"device", "devices", "nodes", "workers", "precision", "tensorboard"}
"""The settings that may change when a run is resumed."""


DETECTOR_DEFAULTS: dict[str, Any] = {
    "backbone": "compact",
    "mil_mode": "att",
    "pretrained": False,
    "tile_count": 8,
    "tile_size": 32,
    "epochs": 30,
    "batch_size": 8,
    "learning_rate": 1e-3,
    "weight_decay": 0.05,
    "warmup_epochs": 2,
    "ordinal": True,
}
"""The defaults that differ for the detector method."""
_TWO_STAGE_SETTINGS = {
    *Architecture.model_fields,
    *BagSettings.model_fields,
    *("pretrained", "transformer_learning_rate", "transformer_weight_decay", "stage2_bags"),
    *("stage2_batch_size", "stage2_learning_rate", "test_fraction", "validation_fraction"),
    "patience",
}
"""Setting any of these without `method` selects the two-stage method."""


class TrainSettings(BagSettings, Architecture):
    """The settings of `train`, each described in docs/settings.md."""

    method: Literal["detector", "two_stage"] | None = None
    """None until `resolve_method` selects one."""
    limits: str = ""
    """Text about the training data, which every output of the model repeats."""
    pretrained: bool = True
    start_from: Path | None = None
    """The model directory to fine-tune. Its architecture and bag settings are inherited."""
    stage2_only: bool = False

    epochs: int = Field(default=50, ge=1)
    batch_size: int = Field(default=4, ge=1)
    learning_rate: float = Field(default=2e-4, gt=0)
    weight_decay: float = Field(default=1e-5, ge=0)
    transformer_learning_rate: float = Field(default=6e-5, gt=0)
    transformer_weight_decay: float = Field(default=0.1, ge=0)
    attention_weight: float = Field(default=2.0, ge=0)
    warmup_epochs: int = Field(default=25, ge=0)
    patience: int = Field(default=10, ge=1)
    ordinal: bool = False
    augment: bool = True

    stage2_bags: int = Field(default=2, ge=1)
    stage2_batch_size: int = Field(default=16, ge=1)
    stage2_learning_rate: float = Field(default=2e-4, gt=0)
    sensitivity: float = Field(default=0.9, gt=0, le=1)
    clinical: bool = False

    folds: int | None = Field(default=None, ge=2)
    leave_one_site_out: bool = False
    test_fraction: float = Field(default=0.15, ge=0, le=0.5)
    validation_fraction: float = Field(default=0.15, ge=0, le=0.5)
    seed: int = Field(default=0, ge=0)

    device: DeviceSetting = "auto"
    devices: int = Field(default=1, ge=1)
    nodes: int = Field(default=1, ge=1)
    workers: int | None = Field(default=None, ge=0)
    precision: PrecisionSetting = "auto"
    tensorboard: bool = False

    @model_validator(mode="after")
    def _validate_combinations(self) -> Self:
        if self.backbone in ("resnet18_2d", "compact") and self.depth != 3:
            raise ValueError(f"{self.backbone} needs a depth of 3, got {self.depth}")
        if self.folds and self.leave_one_site_out:
            raise ValueError("set either folds or leave_one_site_out, not both")
        if self.stage2_only and self.start_from is None:
            raise ValueError("stage2_only needs a model to start from; set start_from")
        return self

    def resolve_method(self) -> "TrainSettings":
        """Return these settings with a `method`, and with that method's defaults."""
        explicit = self.model_dump(exclude_unset=True)
        method = self.method or (
            "two_stage" if _TWO_STAGE_SETTINGS & explicit.keys() else "detector"
        )
        defaults = DETECTOR_DEFAULTS if method == "detector" else {}
        return read_settings(TrainSettings, None, **defaults | explicit | {"method": method})

    def extract_settings[M: FrozenModel](self, model_class: type[M]) -> M:
        """Return an instance of `model_class`, such as `Architecture`, from these settings."""
        return model_class(**self.model_dump(include=set(model_class.model_fields)))

    @property
    def is_distributed(self) -> bool:
        """Whether stage 1 runs in more than one process."""
        return self.devices * self.nodes > 1

    @property
    def has_attention_loss(self) -> bool:
        """Whether stage 1 guides the attention with the heatmap."""
        return self.use_heatmap and self.has_attention and self.attention_weight > 0
