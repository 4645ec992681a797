"""A fake clone of WSAttention-Prostate, with the published file formats and random weights.

The networks use only MONAI and PyTorch modules, so they are an independent reference.
"""

import pickle
from types import SimpleNamespace

import numpy as np
import SimpleITK as sitk
import torch
from torch import nn

from tests.monai_reference import nets


class ReferencePiradsNetwork(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = nets.resnet18(spatial_dims=3, n_input_channels=3, feed_forward=False)
        layer = nn.TransformerEncoderLayer(512, 8, dropout=0.0)
        self.transformer = nn.TransformerEncoder(layer, 4, enable_nested_tensor=False)
        self.attention = nn.Sequential(nn.Linear(512, 2048), nn.Tanh(), nn.Linear(2048, 1))
        self.myfc = nn.Linear(512, 4)
        for module in self.modules():
            if isinstance(module, nn.BatchNorm3d):
                module.running_mean.normal_(0, 0.1)
                module.running_var.uniform_(0.5, 1.5)

    def embed_bags(self, bags):
        features = self.net(bags.flatten(0, 1)).unflatten(0, bags.shape[:2])
        tokens = self.transformer(features.transpose(0, 1)).transpose(0, 1)
        return (tokens * self.attention(tokens).softmax(dim=1)).sum(dim=1)

    def forward(self, bags):
        return self.myfc(self.embed_bags(bags))


class ReferenceCspcaNetwork(nn.Module):
    """The csPCa network. `forward` returns the logit."""

    def __init__(self):
        super().__init__()
        self.backbone = ReferencePiradsNetwork()
        layers = [nn.Linear(512, 256), nn.ReLU(), nn.Linear(256, 128), nn.ReLU(), nn.Dropout(0.3)]
        self.fc_cspca = nn.ModuleDict({"net": nn.Sequential(*layers, nn.Linear(128, 1))})

    def forward(self, bags):
        return self.fc_cspca["net"](self.backbone.embed_bags(bags))


class _NumPy1Pickler(pickle._Pickler):
    """Writes NumPy's functions under the module names that they had before NumPy 2."""

    def save_global(self, obj, name=None):
        if not obj.__module__.startswith("numpy._core"):
            return super().save_global(obj, name)
        self.write(pickle.GLOBAL + f"numpy.core.multiarray\n{obj.__name__}\n".encode())
        return self.memoize(obj)


def save_checkpoint(contents, path):
    path.parent.mkdir(parents=True, exist_ok=True)
    pickle_module = SimpleNamespace(__name__="pickle", Pickler=_NumPy1Pickler)
    torch.save(contents, path, pickle_module=pickle_module)


def write_reference(clone_directory):
    """Write a mask, and noise images with the mean and deviation of a real T2, DWI and ADC."""
    (clone_directory / "dataset").mkdir(parents=True)
    rng, mask = np.random.default_rng(0), np.zeros((8, 48, 48), np.uint8)
    mask[1:7, 8:40, 8:30], mask[1:7, 8:40, 30:40] = 1, 2
    arrays = {"prostate_segmentation": mask}
    for name, mean, deviation in (("t2", 280, 90), ("dwi", 20, 5), ("adc", 1300, 300)):
        arrays[name] = rng.normal(mean, deviation, mask.shape).clip(0).astype(np.uint16)
    for name, array in arrays.items():
        image = sitk.GetImageFromArray(array)
        image.SetSpacing((0.4, 0.4, 3.0))
        sitk.WriteImage(image, clone_directory / "dataset" / f"{name}_reference.nrrd")


def build_clone(clone_directory):
    """Write the six files that `import_model` reads, and return the PI-RADS and csPCa networks."""
    write_reference(clone_directory)
    with torch.random.fork_rng():
        torch.manual_seed(0)
        pirads_network, cspca_network = (
            ReferencePiradsNetwork().eval(),
            ReferenceCspcaNetwork().eval(),
        )
    save_checkpoint(
        {
            "epoch": 40,
            "best_acc": np.array(0.6, np.float32),
            "state_dict": pirads_network.state_dict(),
        },
        clone_directory / "models" / "pirads.pt",
    )
    metrics = dict.fromkeys(("loss", "auc", "sensitivity", "specificity"), np.float64(0.7))
    save_checkpoint(
        {"epoch": 20, **metrics, "state_dict": cspca_network.state_dict()},
        clone_directory / "models" / "cspca_model.pth",
    )
    return pirads_network, cspca_network
