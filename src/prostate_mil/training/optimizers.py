"""The Muon and AdamW optimizer pair for convolutional networks."""

import math
from collections.abc import Iterable

import torch
from torch import Tensor, nn, optim

_MOMENTUM = 0.95
_NEWTON_SCHULZ_COEFFICIENTS = (3.4445, -4.775, 2.0315)
_NEWTON_SCHULZ_ITERATIONS = 5
_ADAMW_UPDATE_RMS = 0.2


class Muon(optim.Optimizer):
    """Muon (Jordan et al. 2024) for kernels of any rank, with updates scaled to match AdamW's.

    `torch.optim.Muon` accepts only matrices, and orthogonalizes in bfloat16, which is slow on a CPU
    without native support. This class orthogonalizes in the dtype of the parameters.
    """

    def __init__(self, kernels: Iterable[Tensor], learning_rate: float, weight_decay: float):
        super().__init__(kernels, {"lr": learning_rate, "weight_decay": weight_decay})

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        """Update each kernel that has a gradient with its orthogonalized Nesterov momentum."""
        for group in self.param_groups:
            for kernel in group["params"]:
                if kernel.grad is None:
                    continue
                state = self.state[kernel]
                if not state:
                    state["momentum_buffer"] = torch.zeros_like(kernel)
                momentum = state["momentum_buffer"].lerp_(kernel.grad, 1 - _MOMENTUM)
                update = _orthogonalize_matrix(kernel.grad.lerp(momentum, _MOMENTUM).flatten(1))
                step_size = group["lr"] * _ADAMW_UPDATE_RMS * math.sqrt(max(update.shape))
                kernel.mul_(1 - group["lr"] * group["weight_decay"])
                kernel.sub_(update.reshape(kernel.shape), alpha=step_size)


def create_muon_optimizers(
    network: nn.Module,
    learning_rate: float,
    *,
    adamw_layers: Iterable[nn.Module],
    muon_weight_decay: float = 0.1,
    adamw_weight_decay: float = 0.05,
) -> list[optim.Optimizer]:
    """Return Muon for the hidden kernels of `network`, and AdamW for its other parameters.

    Args:
        network: The network to optimize.
        learning_rate: For both optimizers. Muon's updates are scaled to match AdamW's.
        adamw_layers: Layers whose kernels also use AdamW, normally the input and output layers.
        muon_weight_decay: For the hidden kernels.
        adamw_weight_decay: For the other parameters.
    """
    adamw_ids = {id(parameter) for layer in adamw_layers for parameter in layer.parameters()}
    kernels: list[Tensor] = []
    adamw_parameters: list[Tensor] = []
    for parameter in network.parameters():
        is_hidden_kernel = parameter.ndim > 1 and id(parameter) not in adamw_ids
        (kernels if is_hidden_kernel else adamw_parameters).append(parameter)
    adamw = optim.AdamW(
        adamw_parameters, learning_rate, (0.9, 0.98), weight_decay=adamw_weight_decay
    )
    return [Muon(kernels, learning_rate, muon_weight_decay), adamw]


def _orthogonalize_matrix(matrix: Tensor) -> Tensor:
    """Return `matrix` with its singular values moved close to 1, by Newton-Schulz iteration."""
    if matrix.shape[0] > matrix.shape[1]:  # The Gram matrix of the shorter axis is cheaper.
        return _orthogonalize_matrix(matrix.T).T
    linear, cubic, quintic = _NEWTON_SCHULZ_COEFFICIENTS
    matrix = matrix / matrix.norm().clamp(min=1e-7)
    for _ in range(_NEWTON_SCHULZ_ITERATIONS):
        gram = matrix @ matrix.T
        polynomial = torch.addmm(gram, gram, gram, beta=cubic, alpha=quintic)
        matrix = torch.addmm(matrix, polynomial, matrix, beta=linear)
    return matrix
