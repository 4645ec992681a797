"""The PI-RADS network, which classifies a bag of patches."""

from contextlib import ExitStack
from typing import NamedTuple, Self, get_args

import torch
from torch import Tensor, nn

from prostate_mil.model_store.architecture import GRADES, Architecture, MilMode
from prostate_mil.networks.backbones import create_backbone

_STAGE_NAMES = ("layer1", "layer2", "layer3", "layer4")


class BagOutput(NamedTuple):
    """The logits of a batch of bags, with the intermediate values that explain them."""

    logits: Tensor
    """[B, classes]."""
    attention: Tensor
    """[B, N], summing to one. For `mean` and `max`, a softmax of the predicted class's logits."""
    embedding: Tensor
    """[B, F]: the attention-weighted sum of `tokens`."""
    tokens: Tensor
    """[B, N, F]: the patch features that are pooled, after the transformer if there is one."""


def compute_attention_weights(attention: nn.Module, tokens: Tensor) -> Tensor:
    """Return attention weights [B, N] for `tokens` [B, N, F]. Each row sums to one."""
    return torch.softmax(attention(tokens).squeeze(-1), dim=1)


def pool_tokens(tokens: Tensor, weights: Tensor) -> Tensor:
    """Return the sum [B, F] of `tokens` [B, N, F], weighted by `weights` [B, N]."""
    return (tokens * weights.unsqueeze(-1)).sum(dim=1)


class MILModel_3D(nn.Module):
    """Multiple-instance network over bags [B, N, C, D, H, W].

    Args:
        num_classes: The number of logits.
        mil_mode: How patches are pooled: `mean`, `max`, `att`, `att_trans` or `att_trans_pyramid`.
        pretrained: Download ImageNet weights for a named backbone. Ignored for a module.
        backbone: A name, a module from patches to features, or None for the 3-D ResNet-18.
        backbone_num_features: The feature count of a backbone given as a module.
        trans_blocks: The number of layers in each transformer encoder.
        trans_dropout: The dropout rate of those layers.
    """

    def __init__(
        self,
        num_classes: int,
        mil_mode: str = "att",
        pretrained: bool = True,
        backbone: str | nn.Module | None = None,
        backbone_num_features: int | None = None,
        trans_blocks: int = 4,
        trans_dropout: float = 0.0,
    ) -> None:
        super().__init__()
        if num_classes < 1:
            raise ValueError(f"num_classes must be positive, got {num_classes}.")
        self.mil_mode = mil_mode.lower()
        if self.mil_mode not in get_args(MilMode):
            choices = ", ".join(get_args(MilMode))
            raise ValueError(f"mil_mode must be one of {choices}, got {mil_mode!r}.")
        self.net, width = _resolve_backbone(backbone, backbone_num_features, pretrained)

        def create_encoder(feature_count: int) -> nn.Module:
            if feature_count % 8:
                raise ValueError(
                    f"backbone_num_features must be divisible by the 8 attention heads, "
                    f"got a transformer width of {feature_count}."
                )
            layer = nn.TransformerEncoderLayer(
                feature_count, 8, dropout=trans_dropout, batch_first=True
            )
            return nn.TransformerEncoder(layer, trans_blocks, enable_nested_tensor=False)

        self.transformer: nn.Module | None = None
        if self.mil_mode == "att_trans":
            self.transformer = create_encoder(width)
        elif self.mil_mode == "att_trans_pyramid":
            if not all(hasattr(self.net, stage) for stage in _STAGE_NAMES):
                raise ValueError(
                    "att_trans_pyramid requires a ResNet backbone, with layer1 to layer4."
                )
            base_width = width // 8  # Each stage of a ResNet is twice as wide as the one before.
            levels = [
                create_encoder(base_width),
                nn.Sequential(nn.Linear(3 * base_width, base_width), create_encoder(base_width)),
                nn.Sequential(nn.Linear(5 * base_width, base_width), create_encoder(base_width)),
                create_encoder(base_width + width),
            ]
            self.transformer = nn.ModuleList(levels)
            self._stage_widths = [base_width, 2 * base_width, 4 * base_width, width]
            width += base_width
        self.attention: nn.Module | None = None
        if self.mil_mode.startswith("att"):
            self.attention = nn.Sequential(nn.Linear(width, 2048), nn.Tanh(), nn.Linear(2048, 1))
        self.myfc = nn.Linear(width, num_classes)
        self._early_stage_features: Tensor | None = None

    @classmethod
    def from_architecture(
        cls, architecture: Architecture, pretrained: bool = False, channel_count: int = 3
    ) -> Self:
        """Create a PI-RADS network for patches with `channel_count` modalities."""
        net, feature_count = create_backbone(architecture.backbone, pretrained, channel_count)
        options = architecture.model_dump(exclude={"backbone"})
        return cls(len(GRADES), backbone=net, backbone_num_features=feature_count, **options)

    def forward(self, x: Tensor, no_head: bool = False) -> Tensor:
        """Return logits [B, classes] or, with `no_head`, the backbone's features [B, N, F]."""
        features = self.encode(x)
        if not no_head:
            return self.aggregate(features).logits
        if isinstance(self.transformer, nn.ModuleList):
            # The pyramid also needs the earlier stages, so cache them for `calc_head`.
            last_width = self._stage_widths[-1]
            self._early_stage_features, features = (
                features[..., :-last_width],
                features[..., -last_width:],
            )
        return features

    def calc_head(self, x: Tensor) -> Tensor:
        """Return logits for `x`, the features returned by `forward(..., no_head=True)`."""
        if isinstance(self.transformer, nn.ModuleList):
            if (
                self._early_stage_features is None
                or self._early_stage_features.shape[:2] != x.shape[:2]
            ):
                raise ValueError(
                    "In att_trans_pyramid, calc_head takes the features of the latest "
                    "forward(x, no_head=True). Use encode and aggregate for any others."
                )
            x = torch.cat([self._early_stage_features, x], dim=-1)
        return self.aggregate(x).logits

    def explain(self, x: Tensor) -> BagOutput:
        """Return the logits, attention, embedding and tokens of the bags `x`."""
        return self.aggregate(self.encode(x))

    def encode(self, x: Tensor) -> Tensor:
        """Return per-patch features [B, N, F]. The pyramid concatenates all four stages."""
        if x.ndim != 6:
            raise ValueError(f"x must be [B, N, C, D, H, W], got {list(x.shape)}.")
        stage_features: list[Tensor] = []
        with ExitStack() as hooks:
            if isinstance(self.transformer, nn.ModuleList):
                for name in _STAGE_NAMES:
                    hook = getattr(self.net, name).register_forward_hook(
                        lambda _, __, output: stage_features.append(
                            output.mean(tuple(range(2, output.ndim)))
                        )
                    )
                    hooks.callback(hook.remove)
            features: Tensor = self.net(x.flatten(0, 1))
        if stage_features:
            features = torch.cat(stage_features, dim=1)
        return features.reshape(x.shape[0], x.shape[1], -1).to(self.myfc.weight.dtype)

    def aggregate(self, features: Tensor) -> BagOutput:
        """Pool the `features` from `encode`. This step is cheap, so autocast is disabled."""
        with torch.autocast(features.device.type, enabled=False):
            tokens = self._apply_transformer(features)
            if self.attention is not None:
                weights = compute_attention_weights(self.attention, tokens)
                embedding = pool_tokens(tokens, weights)
                return BagOutput(self.myfc(embedding), weights, embedding, tokens)
            patch_logits = self.myfc(tokens)
            logits = (
                patch_logits.mean(dim=1) if self.mil_mode == "mean" else patch_logits.amax(dim=1)
            )
            predicted_class = logits.argmax(dim=1)[:, None, None].expand(-1, tokens.shape[1], 1)
            weights = patch_logits.gather(2, predicted_class).squeeze(2).softmax(dim=1)
            return BagOutput(logits, weights, pool_tokens(tokens, weights), tokens)

    def _apply_transformer(self, features: Tensor) -> Tensor:
        if not isinstance(self.transformer, nn.ModuleList):
            return features if self.transformer is None else self.transformer(features)
        tokens = features[..., :0]
        stage_features = features.split(self._stage_widths, dim=-1)
        for level, stage in zip(self.transformer, stage_features, strict=True):
            tokens = level(torch.cat([tokens, stage], dim=-1))
        return tokens


def _resolve_backbone(
    backbone: str | nn.Module | None, num_features: int | None, pretrained: bool
) -> tuple[nn.Module, int]:
    """Return the backbone module and its feature count."""
    if isinstance(backbone, nn.Module):
        if num_features is None:
            raise ValueError("A backbone given as a module needs backbone_num_features.")
        return backbone, num_features
    net, width = create_backbone("resnet18" if backbone is None else backbone, pretrained)
    if num_features not in (None, width):
        raise ValueError(
            f"backbone_num_features is {num_features}, but the backbone outputs {width}."
        )
    return net, width
