"""Process setup for training on one device, or on several with DDP."""

import logging
import os
import warnings

import torch

# Not `lightning.fabric`: importing the `lightning` package also imports all of `lightning.pytorch`.
from lightning_fabric import Fabric
from lightning_fabric.plugins.environments.lightning import LightningEnvironment
from lightning_fabric.utilities.exceptions import MisconfigurationException
from lightning_fabric.utilities.warnings import PossibleUserWarning

from prostate_mil.errors import InputError

_RANK_VARIABLES = ("LOCAL_RANK", "RANK", "NODE_RANK", "SLURM_PROCID")


def launch_fabric(device: torch.device, devices: int, nodes: int) -> Fabric:
    """Return a launched Fabric for `devices` processes on each of `nodes` machines.

    Unless SLURM or torchrun started them, the other processes start here and rerun this program.

    Raises:
        InputError: `devices` or `nodes` does not match the machine or the SLURM job.
    """
    is_distributed = devices * nodes > 1
    logging.getLogger("lightning_fabric").setLevel(logging.WARNING)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", PossibleUserWarning)  # These are hints for developers.
        try:
            fabric = Fabric(
                accelerator=device.type,
                devices=devices,
                num_nodes=nodes,
                strategy="ddp" if is_distributed else "auto",
                # A single process must not treat a surrounding SLURM job as its cluster.
                plugins=None if is_distributed else [LightningEnvironment()],
            )
            if cluster := getattr(fabric.strategy, "cluster_environment", None):
                cluster.validate_settings(devices, nodes)
        except (MisconfigurationException, RuntimeError, ValueError) as error:
            raise InputError(
                f"devices and nodes do not fit this machine or job (devices={devices}, "
                f"nodes={nodes}): {error}"
            ) from error
        fabric.launch()
    return fabric


def is_rank_zero() -> bool:
    """Return whether the launcher's environment variables identify this process as rank 0."""
    return all(os.environ.get(name, "0") == "0" for name in _RANK_VARIABLES)


def destroy_process_group() -> None:
    """Destroy the DDP process group, if there is one, so that rank 0 can continue alone."""
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        torch.distributed.destroy_process_group()
