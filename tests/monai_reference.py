"""The parts of MONAI that tests and benchmarks use as their reference implementation."""

import torch

# MONAI 1.6 applies this decorator at import, and PyTorch 2.16 has removed it.
vars(torch.jit).setdefault("interface", lambda decorated_class: decorated_class)

from monai import transforms  # noqa: E402
from monai.data import MetaTensor  # noqa: E402
from monai.inferers import sliding_window_inference  # noqa: E402
from monai.networks import nets  # noqa: E402

__all__ = ["MetaTensor", "nets", "sliding_window_inference", "transforms"]
