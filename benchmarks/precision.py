"""Effect of bfloat16 and int8 on a trained model's csPCa risk, and on its speed.

python -m benchmarks.precision MODEL COHORT
"""

import sys
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import torch
from onnxruntime import quantization
from torch import nn

from benchmarks.network import run_network
from benchmarks.stock import create_stock_resnet
from benchmarks.timing import print_timings, time_interleaved
from prostate_mil.cohort.store import Cohort
from prostate_mil.inference.scoring import score_bags
from prostate_mil.model_store.manifest import Manifest
from prostate_mil.networks.device import DeviceConfig
from prostate_mil.networks.weights import load_networks
from prostate_mil.patches.covering import cover
from prostate_mil.patches.sampling import sample_bag

FLOAT32_CONFIG = DeviceConfig.select("cpu", "float32")
BFLOAT16_CONFIG = DeviceConfig.select("cpu", "bfloat16")
MAX_ONNX_STUDIES = 12
MAX_CALIBRATION_STUDIES = 9


class CalibrationBags(quantization.CalibrationDataReader):
    """Supplies the bags from which the quantizer estimates activation ranges."""

    def __init__(self, bags):
        self.bags = iter(bags)

    def get_next(self):
        """Return the next input, or None after the last."""
        return next(({"patches": bag.numpy()} for bag in self.bags), None)


class OnnxBackbone(nn.Module):
    """The folded ResNet in ONNX Runtime, with optional per-channel int8 quantization.

    `quantized_convolutions` is a slice of the network's convolutions, or None for float32.
    """

    def __init__(self, backbone, bags, work_directory, quantized_convolutions):
        super().__init__()
        float32_path, int8_path = work_directory / "float32.onnx", work_directory / "int8.onnx"
        if not float32_path.exists():
            with torch.no_grad():
                backbone(bags[0])  # Caches the fused kernels, which are then traced as constants.
                torch.onnx.export(
                    backbone,
                    (bags[0],),
                    float32_path,
                    input_names=["patches"],
                    dynamic_shapes=({0: "count"},),
                    external_data=False,
                    verbose=False,
                )
        if quantized_convolutions:
            nodes = onnx.load(float32_path).graph.node
            all_indices = [index for index, node in enumerate(nodes) if node.op_type == "Conv"]
            indices = all_indices[quantized_convolutions]
            selected_nodes = nodes[indices[0] : indices[-1] + 2]
            quantization.quantize_static(
                float32_path,
                int8_path,
                CalibrationBags(bags),
                per_channel=True,
                activation_type=quantization.QuantType.QUInt8,
                nodes_to_quantize=[
                    node.name for node in selected_nodes if node.op_type in ("Conv", "Relu")
                ],
            )
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = torch.get_num_threads()
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        onnx_path = int8_path if quantized_convolutions else float32_path
        self.session = onnxruntime.InferenceSession(onnx_path, options)

    def forward(self, patches):
        """Return the features of `patches`."""
        (features,) = self.session.run(None, {"patches": patches.contiguous().numpy()})
        return torch.from_numpy(features)


def main(model_directory, cohort_directory):
    """Print the change in risk relative to float32, and the forward time, for each precision."""
    manifest, rng = Manifest.read(model_directory), np.random.default_rng(0)
    member, settings = manifest.members[0], manifest.bags
    networks = load_networks(manifest.architecture, model_directory, member, FLOAT32_CONFIG.device)
    stored_studies = Cohort.open(cohort_directory).usable_studies()
    studies = [study.load() for study in stored_studies]
    # Calibrating on the evaluated studies biases the result in favor of int8.
    bags = [
        torch.from_numpy(sample_bag(study.load_patch_source(), settings, rng).patches)
        for study in stored_studies[:MAX_CALIBRATION_STUDIES]
    ]
    torch_backbone = networks.pirads_network.net
    with tempfile.TemporaryDirectory() as work_directory:
        create_backbone = partial(OnnxBackbone, torch_backbone, bags, Path(work_directory))
        variants = {
            "float32": (torch_backbone, FLOAT32_CONFIG),
            "bfloat16": (torch_backbone, BFLOAT16_CONFIG),
            "ONNX Runtime, float32": (create_backbone(None), FLOAT32_CONFIG),
            "int8": (create_backbone(slice(None)), FLOAT32_CONFIG),
            "int8 after the stem": (create_backbone(slice(1, None)), FLOAT32_CONFIG),
            "int8 in the first stage only": (create_backbone(slice(1, 5)), FLOAT32_CONFIG),
        }
    print("| Risk against float32 | studies | mean change | maximum |\n|---|---|---|---|")
    risks = {}
    for name, (backbone, device_config) in variants.items():
        networks.pirads_network.net = backbone
        subset = studies if backbone is torch_backbone else studies[:MAX_ONNX_STUDIES]
        scores = (
            score_bags(networks, study, cover(study, settings), settings, device_config)
            for study in subset
        )
        risks[name] = np.array(
            [
                member.compute_risk(score.cspca_logits.mean(), study.metadata.volumes.gland_ml)
                for score, study in zip(scores, subset, strict=True)
            ]
        )
        change = abs(risks[name] - risks["float32"][: len(subset)])
        print(f"| {name} | {len(subset)} | {change.mean():.4f} | {change.max():.4f} |", flush=True)
    tuned_network = create_stock_resnet().to(memory_format=torch.channels_last_3d)
    tuned_bag = bags[0].contiguous(memory_format=torch.channels_last_3d)
    functions = {"tuned": partial(run_network, tuned_network, BFLOAT16_CONFIG, tuned_bag, False)}
    functions |= {
        name: partial(run_network, *variant, bags[0], False) for name, variant in variants.items()
    }
    print_timings("Forward", time_interleaved(functions, 7), "tuned")


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
