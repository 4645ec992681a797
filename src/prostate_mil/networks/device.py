"""Selection of the compute device and numeric precision."""

import os
from dataclasses import dataclass
from typing import Literal, Self

import torch

from prostate_mil.errors import InputError
from prostate_mil.model_store.architecture import DeviceSetting, PrecisionSetting

Precision = Literal["float32", "bfloat16"]


@dataclass(frozen=True)
class DeviceConfig:
    """A device and the precision that networks run at on it."""

    device: torch.device
    precision: Precision

    @classmethod
    def select(cls, device: DeviceSetting = "auto", precision: PrecisionSetting = "auto") -> Self:
        """Resolve `auto` to CUDA if available, and to bfloat16 if natively supported.

        Raises:
            InputError: `device` is `cuda`, but no CUDA GPU is available.
        """
        if device == "cuda" and not torch.cuda.is_available():
            raise InputError(
                "device is set to cuda, but PyTorch finds no CUDA GPU. Use cpu or auto."
            )
        use_gpu = device != "cpu" and torch.cuda.is_available()
        if precision == "auto":
            has_native_bfloat16 = _has_gpu_bfloat16() if use_gpu else _has_cpu_bfloat16()
            precision = "bfloat16" if has_native_bfloat16 else "float32"
        return cls(torch.device("cuda" if use_gpu else "cpu"), precision)

    @classmethod
    def select_for_inference(cls, device: DeviceSetting, precision: PrecisionSetting) -> Self:
        """Resolve the settings as `select` does, but `auto` precision is float32 on a GPU.

        bfloat16 has been shown to keep the risk within 0.01 of float32 only on a CPU.
        """
        config = cls.select(device, precision)
        is_unvalidated = precision == "auto" and config.device.type == "cuda"
        return cls(config.device, "float32") if is_unvalidated else config

    def autocast(self) -> torch.autocast:
        """Return a context manager that runs operations at `precision`."""
        enabled = self.precision == "bfloat16"
        return torch.autocast(self.device.type, torch.bfloat16, enabled=enabled)


def _has_gpu_bfloat16() -> bool:
    return bool(torch.cuda.is_bf16_supported(including_emulation=False))


def _has_cpu_bfloat16() -> bool:
    # oneDNN emulates bfloat16 slowly if ONEDNN_MAX_CPU_ISA excludes the native instructions.
    max_isa = os.environ.get("ONEDNN_MAX_CPU_ISA", "ALL").upper()
    is_allowed = any(isa in max_isa for isa in ("ALL", "DEFAULT", "BF16", "FP16", "AMX", "AVX10"))
    return is_allowed and bool(torch.cpu._is_avx512_bf16_supported())
