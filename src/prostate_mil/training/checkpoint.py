"""Atomic checkpoints of an unfinished stage."""

from collections.abc import Sequence
from pathlib import Path
from pickle import UnpicklingError
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from prostate_mil.errors import InputError
from prostate_mil.utils.files import write_atomically


def save_checkpoint(
    network: nn.Module, optimizers: Sequence[Optimizer], rows: list[dict[str, Any]], path: Path
) -> None:
    """Write the state of `network` and `optimizers`, and the history `rows`, to `path`."""
    state = {
        "network": network.state_dict(),
        "optimizers": [optimizer.state_dict() for optimizer in optimizers],
        "history": rows,
    }
    with write_atomically(path) as temporary_path, temporary_path.open("wb") as file:
        try:
            torch.save(state, file)
        except RuntimeError as error:  # PyTorch reports a full disk as a RuntimeError.
            raise OSError(f"Cannot write {path}: {error.__context__ or error}") from error


def restore_checkpoint(
    network: nn.Module, optimizers: Sequence[Optimizer], path: Path
) -> list[dict[str, Any]]:
    """Load the checkpoint at `path` into `network` and `optimizers`, and return its history rows.

    Raises:
        InputError: The file is corrupt, or does not match the network or optimizers.
    """
    try:
        state = torch.load(path, "cpu", weights_only=True)
        network.load_state_dict(state["network"])
        for optimizer, optimizer_state in zip(optimizers, state["optimizers"], strict=True):
            optimizer.load_state_dict(optimizer_state)
        return list(state["history"])
    except (torch.OutOfMemoryError, PermissionError):
        raise  # The checkpoint may be valid, so do not advise deleting it.
    except (EOFError, LookupError, OSError, RuntimeError, UnpicklingError, ValueError) as error:
        raise InputError(
            f"Cannot resume from {path}: the checkpoint is corrupt or from another version. "
            "Delete it to restart this stage."
        ) from error
