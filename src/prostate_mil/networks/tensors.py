"""Writing safetensors files."""

from collections.abc import Mapping
from pathlib import Path

from safetensors.torch import save
from torch import Tensor

from prostate_mil.utils.files import write_atomically


def write_tensors(state_dict: Mapping[str, Tensor], path: Path) -> None:
    """Write `state_dict` to `path` atomically, in the safetensors format."""
    # `safetensors.torch.save_file` would create a file that only its owner can read.
    with write_atomically(path) as temporary_path:
        temporary_path.write_bytes(
            save({key: value.cpu().contiguous() for key, value in state_dict.items()})
        )
