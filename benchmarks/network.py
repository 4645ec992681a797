"""Speed of the ResNet on one bag of 24 patches."""

from functools import partial

import torch

from benchmarks.stock import create_stock_resnet
from benchmarks.timing import print_timings, time_interleaved
from prostate_mil import MILModel_3D
from prostate_mil.networks.device import DeviceConfig
from prostate_mil.networks.folding import freeze_network


def run_network(network, device_config, bag, backward):
    """Run a forward pass of `network` on `bag`, and a backward pass if `backward` is set."""
    with torch.set_grad_enabled(backward), device_config.autocast():
        features = network.train(backward)(bag)
    if backward:
        network.zero_grad()
        features.float().sum().backward()


def main(_inputs):
    """Print the forward and backward times of the stock, tuned and folded ResNets."""
    default_config, float32_config = DeviceConfig.select(), DeviceConfig.select(precision="float32")
    device, channels_last = default_config.device, torch.channels_last_3d
    bag = torch.randn(24, 3, 3, 64, 64, device=device)
    tuned_network = create_stock_resnet().to(device, memory_format=channels_last)
    folded_network = MILModel_3D(4, pretrained=False).net.to(device)
    freeze_network(folded_network)
    variants = {
        "stock": (create_stock_resnet().to(device), float32_config, bag),
        "tuned": (tuned_network, default_config, bag.contiguous(memory_format=channels_last)),
        "prostate-mil, float32": (folded_network, float32_config, bag),
        "prostate-mil, default": (folded_network, default_config, bag),
    }
    for title, backward, round_count in (("Forward", False, 11), ("Forward and backward", True, 5)):
        functions = {
            name: partial(run_network, *variant, backward) for name, variant in variants.items()
        }
        print_timings(title, time_interleaved(functions, round_count), "stock", "tuned")
