"""Saving and loading the safetensors files of a model directory."""

from pathlib import Path
from typing import NamedTuple

import torch
from safetensors.torch import load_file
from torch import Tensor, nn

from prostate_mil.errors import InputError
from prostate_mil.model_store.architecture import Architecture
from prostate_mil.model_store.manifest import EnsembleMember
from prostate_mil.networks.backbones import STEM_KEY, count_input_channels
from prostate_mil.networks.cspca import csPCa_Model
from prostate_mil.networks.folding import freeze_network
from prostate_mil.networks.mil import MILModel_3D
from prostate_mil.networks.tensors import write_tensors


class Networks(NamedTuple):
    """The networks of one ensemble member."""

    pirads_network: MILModel_3D
    cspca_network: csPCa_Model | None = None


def save_weights(module: nn.Module, path: Path) -> None:
    """Write the state dict of `module` to `path`."""
    write_tensors(module.state_dict(), path)


def load_pirads_network(architecture: Architecture, path: Path) -> MILModel_3D:
    """Load a trainable PI-RADS network, with its own copy of the weights in `path`."""
    state_dict = load_file(path)
    network = _create_matching_network(architecture, state_dict).to_empty(device="cpu")
    return _load_state_dict(network, state_dict, path)


def load_networks(
    architecture: Architecture, model_directory: Path, member: EnsembleMember, device: torch.device
) -> Networks:
    """Load the networks of `member` onto `device`, for inference only.

    The weights stay memory-mapped, so worker processes share one copy.

    Raises:
        InputError: The weights do not match `architecture`.
    """
    assert member.pirads_weights
    path = model_directory / member.pirads_weights.file
    pirads_state = load_file(path)
    pirads_network = _load_state_dict(
        _create_matching_network(architecture, pirads_state), pirads_state, path, assign=True
    ).to(device)
    freeze_network(pirads_network)
    if member.cspca_weights is None:
        return Networks(pirads_network)
    path = model_directory / member.cspca_weights.file
    state_dict = load_file(path)
    if any(key.startswith("backbone.") for key in state_dict):
        cspca_network = _load_state_dict(
            csPCa_Model(_create_matching_network(architecture, pirads_state)),
            state_dict,
            path,
            assign=True,
        )
        freeze_network(cspca_network.to(device))
    else:
        cspca_network = csPCa_Model(pirads_network).eval()
        _load_state_dict(cspca_network.get_head(), state_dict, path)
    return Networks(pirads_network, cspca_network)


def create_empty_pirads_network(architecture: Architecture, channel_count: int = 3) -> MILModel_3D:
    """Create the network on the meta device, which saves half a second of initialization."""
    with torch.device("meta"):
        return MILModel_3D.from_architecture(architecture, channel_count=channel_count)


def _create_matching_network(
    architecture: Architecture, state_dict: dict[str, Tensor]
) -> MILModel_3D:
    channel_count = count_input_channels(architecture.backbone, state_dict[STEM_KEY])
    return create_empty_pirads_network(architecture, channel_count)


def _load_state_dict[M: nn.Module](
    module: M, state_dict: dict[str, Tensor], path: Path, assign: bool = False
) -> M:
    try:
        module.load_state_dict(state_dict, assign=assign)
    except RuntimeError as error:
        raise InputError(f"{path} does not match the architecture in model.json.") from error
    return module.eval()
