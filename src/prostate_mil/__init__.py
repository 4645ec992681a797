"""PI-RADS grade and cancer risk from bi-parametric prostate MRI. For research only.

Public names are imported lazily, so that importing the package does not load PyTorch.
"""

import os
from importlib import import_module
from typing import TYPE_CHECKING, Any

from prostate_mil.version import __version__ as __version__

if TYPE_CHECKING:
    from prostate_mil.inference.prediction import Prediction as Prediction
    from prostate_mil.networks.cspca import SimpleNN as SimpleNN
    from prostate_mil.networks.cspca import csPCa_Model as csPCa_Model
    from prostate_mil.networks.mil import MILModel_3D as MILModel_3D
    from prostate_mil.pipeline.model import Model as Model

# Enables transparent huge pages in PyTorch. Without them, page faults in newly allocated tensors
# take a sixth of a training step on a Linux CPU.
os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")

_LAZY_IMPORTS = {
    "MILModel_3D": "networks.mil",
    "Model": "pipeline.model",
    "Prediction": "inference.prediction",
    "SimpleNN": "networks.cspca",
    "csPCa_Model": "networks.cspca",
}


def __getattr__(name: str) -> Any:
    if name not in _LAZY_IMPORTS:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_LAZY_IMPORTS[name]}"), name)
