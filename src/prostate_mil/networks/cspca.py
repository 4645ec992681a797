"""The csPCa network: a trainable attention module and head on a frozen PI-RADS network."""

from copy import deepcopy
from typing import Self

import torch
from torch import Tensor, nn

from prostate_mil.networks.mil import MILModel_3D, compute_attention_weights, pool_tokens


class SimpleNN(nn.Module):
    """A multilayer perceptron from features [B, input_dim] to a probability [B, 1]."""

    def __init__(self, input_dim: int) -> None:
        super().__init__()
        self.net = nn.Sequential(
            nn.Linear(input_dim, 256),
            nn.ReLU(),
            nn.Linear(256, 128),
            nn.ReLU(),
            nn.Dropout(0.3),
            nn.Linear(128, 1),
            nn.Sigmoid(),
        )

    def forward(self, x: Tensor) -> Tensor:
        """Return probabilities [B, 1] for the features `x`."""
        return self.net(x)  # type: ignore[no-any-return]

    def compute_logit(self, x: Tensor) -> Tensor:
        """Return the output before the sigmoid, for a numerically stable loss."""
        return self.net[:-1](x)  # type: ignore[no-any-return]


class csPCa_Model(nn.Module):
    """Predicts the probability of csPCa [B, 1] from bags [B, N, C, D, H, W].

    It freezes `backbone`, including BatchNorm statistics and dropout, and trains a copy of its
    attention module. The backbone's PI-RADS outputs therefore never change, and both tasks share
    one forward pass.
    """

    def __init__(self, backbone: nn.Module) -> None:
        super().__init__()
        if not isinstance(backbone, MILModel_3D):
            raise TypeError(f"backbone must be a MILModel_3D, got {type(backbone).__name__}.")
        if backbone.attention is None:
            raise ValueError(
                f"csPCa_Model requires attention, but mil_mode {backbone.mil_mode!r} has none. "
                "Use att, att_trans or att_trans_pyramid."
            )
        self.attention = deepcopy(backbone.attention).requires_grad_(True)
        self.backbone = backbone.requires_grad_(False).eval()
        self.fc_dim = backbone.myfc.in_features
        self.fc_cspca = SimpleNN(self.fc_dim).to(backbone.myfc.weight)

    def train(self, mode: bool = True) -> Self:
        """Set the training mode of the head. The backbone stays in evaluation mode."""
        super().train(mode)
        self.backbone.eval()
        return self

    def forward(self, x: Tensor) -> Tensor:
        """Return csPCa probabilities [B, 1] for the bags `x`."""
        logit, _ = self.score_tokens(self.backbone.explain(x).tokens)
        return logit.sigmoid()

    def score_tokens(self, tokens: Tensor) -> tuple[Tensor, Tensor]:
        """Return the csPCa logit [B, 1] and attention [B, N] for the backbone's `tokens`."""
        with torch.autocast(tokens.device.type, enabled=False):
            weights = compute_attention_weights(self.attention, tokens)
            return self.fc_cspca.compute_logit(pool_tokens(tokens, weights)), weights

    def get_head(self) -> nn.Module:
        """Return the trainable modules, without the backbone."""
        return nn.ModuleDict({"attention": self.attention, "fc_cspca": self.fc_cspca})
