"""Evaluation of 3-D layers on thin patches as equivalent 2-D layers.

In a patch of three slices, most of a 3-D kernel only overlaps padding. With the slices stacked into
channels, a 2-D kernel built from the planes that overlap data gives the same result at half the
cost. Folding adds no parameters: it only changes how the layers are applied.

A stacked tensor is [N, D * C, H, W], channels last. Conversion to and from [N, C, D, H, W] is a
view.
"""

from itertools import product
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

_MAX_FOLDED_DEPTH = 4


def _is_foldable(x: Tensor) -> bool:
    return x.ndim == 5 and x.shape[2] <= _MAX_FOLDED_DEPTH


def _stack_slices(x: Tensor) -> Tensor:
    return x.permute(0, 3, 4, 2, 1).flatten(3).contiguous().permute(0, 3, 1, 2)


def _unstack_slices(x: Tensor, channels: int) -> Tensor:
    return torch.unflatten(x.permute(0, 2, 3, 1), 3, (-1, channels)).permute(0, 4, 3, 1, 2)


def _reshape_channels(x: Tensor, channels: int) -> Tensor:
    """Return a view of `x` with `channels` channels and a correspondingly scaled width."""
    return x.permute(0, 2, 3, 1).reshape(x.shape[0], x.shape[2], -1, channels).permute(0, 3, 1, 2)


def build_banded_kernel(conv: nn.Conv3d, depth: int, dtype: torch.dtype) -> Tensor:
    """Return the 2-D equivalent of the kernel of `conv`, for an input of `depth` slices.

    Block (o, i) is the kernel plane that connects input slice i to output slice o.
    """
    kernel_depth, stride, padding = conv.kernel_size[0], conv.stride[0], int(conv.padding[0])
    output_depth = (depth + 2 * padding - kernel_depth) // stride + 1
    plane_indices = [[i - o * stride + padding for i in range(depth)] for o in range(output_depth)]
    first, last = max(plane_indices[-1][0], 0), min(plane_indices[0][-1], kernel_depth - 1)
    used_planes = conv.weight.permute(0, 2, 3, 4, 1)[:, first : last + 1].to(dtype).unbind(1)
    if output_depth == depth == 1:
        return used_planes[0].permute(0, 3, 1, 2)
    zero = torch.zeros_like(used_planes[0])
    blocks = [
        [used_planes[plane - first] if first <= plane <= last else zero for plane in row]
        for row in plane_indices
    ]
    return torch.cat([torch.cat(row, dim=3) for row in blocks]).permute(0, 3, 1, 2)


def apply_conv_norm(
    x: Tensor, conv: Any, norm: Any, *, residual: Tensor | None = None, relu: bool = True
) -> Tensor:
    """Apply `conv` and the BatchNorm `norm` to `x`, add `residual`, and apply ReLU if `relu`."""
    if not _is_foldable(x):
        y: Tensor = norm(conv(x))
        if residual is not None:
            y += residual
        return y.relu_() if relu else y
    device, depth = x.device.type, int(x.shape[2])
    dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else x.dtype
    is_frozen = hasattr(conv, "fused_kernels") and not (norm.training or torch.is_grad_enabled())
    if is_frozen:
        if (depth, dtype) not in conv.fused_kernels:
            conv.fused_kernels[depth, dtype] = _fuse_conv_norm(conv, norm, depth, dtype)
        kernel, bias = conv.fused_kernels[depth, dtype]
    else:
        kernel = build_banded_kernel(conv, depth, dtype)
        bias = None if conv.bias is None else conv.bias.repeat(len(kernel) // conv.out_channels)
    x, stride, padding = _stack_slices(x), conv.stride[1:], conv.padding[1:]
    if is_frozen and device == "cpu" and dtype == torch.bfloat16:
        # conv2d would round the bias too, and that error does not average out over a patch.
        y = torch.mkldnn_convolution(x.to(dtype), kernel, bias, padding, stride, (1, 1), 1)
    else:
        y = functional.conv2d(x, kernel, bias, stride, padding)
    # BatchNorm statistics span all slices, so move the slices from the channel to the width axis.
    y = _reshape_channels(y, conv.out_channels)
    if not is_frozen:
        if norm.training:
            norm.num_batches_tracked += 1
        y = functional.batch_norm(
            y,
            *(norm.running_mean, norm.running_var, norm.weight, norm.bias),
            *(norm.training, norm.momentum, norm.eps),
        )
    # Run in-place operations before unstacking: on a view, autograd would copy the whole tensor.
    if residual is not None:
        y += _reshape_channels(_stack_slices(residual), conv.out_channels)
    return _unstack_slices(
        _reshape_channels(y.relu_() if relu else y, len(kernel)), conv.out_channels
    )


def _fuse_conv_norm(conv: Any, norm: Any, depth: int, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Return the banded kernel and bias that equal `conv` followed by the BatchNorm `norm`."""
    scale = norm.weight * (norm.running_var + norm.eps).rsqrt()
    shift = norm.bias + scale * ((0 if conv.bias is None else conv.bias) - norm.running_mean)
    kernel = build_banded_kernel(conv, depth, conv.weight.dtype)
    output_depth = len(kernel) // conv.out_channels
    kernel = kernel * scale.repeat(output_depth)[:, None, None, None]
    return _round_with_error_diffusion(kernel, dtype), shift.repeat(output_depth)


def _round_with_error_diffusion(kernel: Tensor, dtype: torch.dtype) -> Tensor:
    """Round `kernel` to `dtype`, adding each weight's rounding error to the next weight.

    Adjacent activations are correlated, so the errors largely cancel. Plain rounding to bfloat16
    changes the predicted risk three times as much.
    """
    if kernel.dtype == dtype:
        return kernel.contiguous(memory_format=torch.channels_last)
    rounded = torch.empty_like(kernel, dtype=dtype, memory_format=torch.channels_last)
    residual_error = torch.zeros_like(kernel[..., 0, 0])
    for row, column in product(*map(range, kernel.shape[2:])):
        residual_error += kernel[..., row, column]
        rounded[..., row, column] = residual_error
        residual_error -= rounded[..., row, column]
    return rounded


def freeze_network(network: nn.Module) -> None:
    """Enable caching of fused kernels. The weights and their device must not change afterward."""
    for layer in network.modules():
        if isinstance(layer, nn.Conv3d):
            vars(layer)["fused_kernels"] = {}


class MaxPool(nn.Module):
    """Max pooling with size 3 and stride 2. Thin patches are pooled in-plane, then in depth."""

    def forward(self, x: Tensor) -> Tensor:
        """Return the pooled 2-D or 3-D feature maps `x`."""
        if not _is_foldable(x):
            return (functional.max_pool3d if x.ndim == 5 else functional.max_pool2d)(x, 3, 2, 1)
        channels, x = x.shape[1], functional.max_pool2d(_stack_slices(x), 3, 2, 1)
        batch_size, _, height, width = x.shape
        columns = (
            x.permute(0, 2, 3, 1)
            .reshape(batch_size, height * width, -1, channels)
            .permute(0, 3, 1, 2)
        )
        pooled = functional.max_pool2d(columns, (1, 3), (1, 2), (0, 1)).permute(0, 2, 3, 1)
        return pooled.reshape(batch_size, height, width, -1, channels).permute(0, 4, 3, 1, 2)
