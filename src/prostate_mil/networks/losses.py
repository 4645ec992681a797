"""Loss functions of the PI-RADS network."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from prostate_mil.networks.mil import compute_attention_weights


def compute_attention_target(heatmap_sums: Tensor, class_indices: Tensor) -> Tensor:
    """Return the attention target [B, N] for the per-patch `heatmap_sums` [B, N].

    Squaring sharpens the distribution. The target is uniform for class index 0 (PI-RADS 2), which
    has no lesion, and for a bag whose sums are all zero.
    """
    weights = heatmap_sums.float().square()
    is_uniform = (class_indices == 0) | (weights.sum(dim=1) == 0)
    weights = torch.where(is_uniform[:, None], 1.0, weights)
    return weights / weights.sum(dim=1, keepdim=True)


def compute_attention_loss(attention: nn.Module, tokens: Tensor, target: Tensor) -> Tensor:
    """Return one minus the mean cosine similarity of the attention weights and `target`.

    `tokens` is detached, so only `attention` receives gradients.
    """
    weights = compute_attention_weights(attention, tokens.detach())
    return 1 - functional.cosine_similarity(weights, target, dim=1).mean()


def get_attention_loss_weight(
    epoch: int, final_weight: float = 2.0, warmup_epochs: int = 25
) -> float:
    """Return the loss weight, which rises linearly from 0 to `final_weight` during warmup."""
    return final_weight if epoch >= warmup_epochs else final_weight * epoch / warmup_epochs


def compute_ordinal_loss(logits: Tensor, class_indices: Tensor) -> Tensor:
    """Return the binary cross-entropy of `class > k`, summed over k, to penalize large errors."""
    log_probabilities = logits.log_softmax(dim=1)
    log_at_most = log_probabilities.logcumsumexp(dim=1)[:, :-1]
    log_above = log_probabilities.flip(1).logcumsumexp(dim=1).flip(1)[:, 1:]
    is_above = class_indices[:, None] > torch.arange(logits.shape[1] - 1, device=logits.device)
    return -torch.where(is_above, log_above, log_at_most).sum(dim=1).mean()
