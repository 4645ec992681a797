"""Import of the published WSAttention-Prostate checkpoints, without executing their pickles."""

import pickle
import zipfile
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from prostate_mil.errors import InputError
from prostate_mil.model_store.architecture import Architecture
from prostate_mil.networks.cspca import csPCa_Model
from prostate_mil.networks.mil import MILModel_3D
from prostate_mil.networks.weights import create_empty_pirads_network

ARCHITECTURE = Architecture(
    mil_mode="att_trans", backbone="resnet18", trans_blocks=4, trans_dropout=0
)


class _PicklePlaceholder:
    """Replaces the unused NumPy metrics in a checkpoint, so NumPy never parses its bytes."""

    def __init__(self, *_: object) -> None: ...

    def __setstate__(self, _: object) -> None: ...


_ALLOWED_GLOBALS: list[Any] = [
    (_PicklePlaceholder, f"numpy.{name}")
    for core in ("core", "_core")
    for name in ("dtype", "ndarray", f"{core}.multiarray.scalar", f"{core}.multiarray._reconstruct")
]


def read_pirads_network(path: Path) -> MILModel_3D:
    """Read the PI-RADS network from `path`, converted to this package's axis order."""
    return _convert_and_load(
        create_empty_pirads_network(ARCHITECTURE), _read_state_dict(path), path
    )


def read_cspca_network(path: Path) -> csPCa_Model:
    """Read the csPCa network and its backbone from `path`, in this package's axis order."""
    state_dict = _read_state_dict(path)
    # The published model trains the backbone's attention in place; `csPCa_Model` has a copy.
    for key in [key for key in state_dict if key.startswith("backbone.attention.")]:
        state_dict[key.removeprefix("backbone.")] = state_dict[key].clone()
    return _convert_and_load(
        csPCa_Model(create_empty_pirads_network(ARCHITECTURE)), state_dict, path
    )


def _read_state_dict(path: Path) -> dict[str, Tensor]:
    _verify_archive(path)
    with torch.serialization.safe_globals(_ALLOWED_GLOBALS):
        try:
            unsafe_globals = torch.serialization.get_unsafe_globals_in_checkpoint(path)
            checkpoint = (
                None if unsafe_globals else torch.load(path, map_location="cpu", weights_only=True)
            )
        except (pickle.UnpicklingError, RuntimeError, ValueError, EOFError) as error:
            raise InputError(f"{path} is not a checkpoint of tensors and plain values.") from error
    if unsafe_globals:
        raise InputError(
            f"{path} was rejected without being executed: its pickle requires "
            f"{', '.join(map(ascii, sorted(unsafe_globals)))}, outside the allow-list."
        )
    state_dict = checkpoint.get("state_dict") if isinstance(checkpoint, dict) else None
    if not isinstance(state_dict, dict) or not all(
        isinstance(value, Tensor) for value in state_dict.values()
    ):
        raise InputError(f"{path} has no state_dict of tensors; expected a published checkpoint.")
    return {str(key): value for key, value in state_dict.items()}


def _verify_archive(path: Path) -> None:
    """Verify the zip checksums of the checkpoint at `path`, which `torch.load` ignores."""
    try:
        with zipfile.ZipFile(path) as archive:
            is_valid = archive.testzip() is None
    except (zipfile.BadZipFile, EOFError, ValueError, NotImplementedError):
        is_valid = False
    if not is_valid:
        raise InputError(
            f"{path} is truncated, corrupt or not a PyTorch checkpoint. Download it again."
        )


def _convert_and_load[M: nn.Module](module: M, state_dict: dict[str, Tensor], path: Path) -> M:
    """Validate `state_dict`, transpose its 3-D kernels, and load it into `module`."""
    expected = module.state_dict()
    mismatches = [f"it lacks {key}" for key in expected if key not in state_dict]
    for key, value in state_dict.items():
        if key not in expected:
            mismatches.append(f"it has the unexpected key {key!a}")
        elif value.shape != expected[key].shape:
            mismatches.append(f"{key} is {list(value.shape)}, not {list(expected[key].shape)}")
        elif not value.isfinite().all():
            raise InputError(f"{path} is corrupt: {key} contains NaN or infinity.")
    if mismatches:
        raise InputError(
            f"{path} has another architecture than the published model: {mismatches[0]} "
            f"({len(mismatches)} entries differ)."
        )
    # The published model takes patches with rows and columns swapped. Stride and padding are equal
    # on both axes, so transposing each kernel gives the same output for unswapped patches.
    converted = {
        key: (value.mT if value.ndim == 5 else value).to(expected[key].dtype)
        for key, value in state_dict.items()
    }
    module.load_state_dict(converted, assign=True)
    return module.eval()
