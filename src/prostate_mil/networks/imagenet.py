"""ImageNet weights for the named backbones."""

import torch
from safetensors.torch import load_file
from torch import Tensor, nn

from prostate_mil.errors import InputError

_REPOSITORIES = {
    "resnet18": "timm/resnet18.a1_in1k",
    "resnet18_2d": "timm/resnet18.a1_in1k",
    "resnet34": "timm/resnet34.a1_in1k",
    "resnet50": "timm/resnet50.a1_in1k",
}
_COLOR_COUNT = 3
_REMEDY = "Pass pretrained=False (--no-pretrained) to start from random weights."


def load_imagenet(net: nn.Module, backbone_name: str, channel_count: int = 3) -> None:
    """Download the ImageNet weights of `backbone_name`, and load them into `net`.

    Raises:
        InputError: The backbone has no pretrained weights, or the download failed.
    """
    imagenet_state = _download_weights(backbone_name)
    if channel_count < _COLOR_COUNT:
        # The omitted color's kernel is shared out, so that a gray image gives the same output.
        stem, omitted = imagenet_state["conv1.weight"].tensor_split([channel_count], dim=1)
        imagenet_state["conv1.weight"] = stem + omitted.sum(dim=1, keepdim=True) / channel_count
    elif channel_count > _COLOR_COUNT:
        padding = (0, 0, 0, 0, 0, channel_count - _COLOR_COUNT)
        imagenet_state["conv1.weight"] = nn.functional.pad(imagenet_state["conv1.weight"], padding)
    state_dict = {}
    for key, tensor in net.state_dict().items():
        # MONAI's shortcut convolutions have a bias, and those of the ImageNet models have none.
        if key.endswith("downsample.0.bias"):
            state_dict[key] = torch.zeros_like(tensor)
        else:
            state_dict[key] = _inflate_kernel(imagenet_state[key], tensor.shape)
    net.load_state_dict(state_dict)


def _download_weights(backbone_name: str) -> dict[str, Tensor]:
    if backbone_name not in _REPOSITORIES:
        raise InputError(f"There are no pretrained weights for {backbone_name}. {_REMEDY}")
    from huggingface_hub import hf_hub_download

    try:
        return load_file(hf_hub_download(_REPOSITORIES[backbone_name], "model.safetensors"))
    except Exception as error:  # The hub client propagates any error of its HTTP library.
        raise InputError(
            f"Cannot download the pretrained weights {_REPOSITORIES[backbone_name]} from "
            f"huggingface.co ({type(error).__name__}). {_REMEDY}"
        ) from error


def _inflate_kernel(weight: Tensor, shape: torch.Size) -> Tensor:
    """Expand `weight` to `shape` such that identical slices give the 2-D network's output."""
    if len(shape) == 5:
        # The input of deep layers is one slice, so the outer planes would only overlap padding.
        kernel = weight.new_zeros(shape)
        kernel[:, :, shape[2] // 2] = weight
        return kernel
    if weight.shape != shape:
        slice_count = shape[1] // weight.shape[1]
        return weight.repeat_interleave(slice_count, dim=1) / slice_count
    return weight
