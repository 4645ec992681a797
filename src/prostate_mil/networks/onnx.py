"""Export of a model as ONNX graphs: its MIL networks, and any lesion detectors."""

import logging
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from prostate_mil.errors import InputError
from prostate_mil.model_store.manifest import EnsembleMember, Manifest
from prostate_mil.networks.detector import MASK_CHANNEL_COUNT, SIZE_MULTIPLE, LesionDetector
from prostate_mil.networks.weights import Networks, load_networks

INPUT_NAME = "patches"
OUTPUT_NAMES = ("pirads_probabilities", "attention", "cspca_risk")

_OPSET_VERSION = 18
_MAX_FILE_BYTES = 2**31


class _MemberGraph(nn.Module):
    """Computes `OUTPUT_NAMES` for one member, omitting `cspca_risk` without a csPCa network."""

    def __init__(self, networks: Networks, member: EnsembleMember) -> None:
        super().__init__()
        self.pirads_network, self.cspca_network = networks
        self.calibration = member.calibration

    def forward(self, patches: Tensor) -> tuple[Tensor, ...]:
        output = self.pirads_network.explain(patches)
        pirads_outputs = output.logits.softmax(dim=1), output.attention
        if self.cspca_network is None:
            return pirads_outputs
        if self.cspca_network.backbone is not self.pirads_network:
            output = self.cspca_network.backbone.explain(patches)
        logit = self.cspca_network.score_tokens(output.tokens)[0][:, 0]
        if self.calibration:
            logit = logit * self.calibration.weights[0] + self.calibration.intercept
        return *pirads_outputs, logit.sigmoid()


class _EnsembleGraph(nn.Module):
    """Averages each output over the members."""

    def __init__(self, model_directory: Path, manifest: Manifest) -> None:
        super().__init__()
        self.members = nn.ModuleList(
            _MemberGraph(
                load_networks(manifest.architecture, model_directory, member, torch.device("cpu")),
                member,
            )
            for member in manifest.members
        )

    def forward(self, patches: Tensor) -> tuple[Tensor, ...]:
        member_outputs = zip(*(member(patches) for member in self.members), strict=False)
        return tuple(torch.stack(values).mean(dim=0) for values in member_outputs)


class _DetectorGraph(nn.Module):
    """Maps [channels, D, H, W] to each member's logits, [members, D, H, W]."""

    def __init__(self, model_directory: Path, manifest: Manifest) -> None:
        super().__init__()
        self.members = nn.ModuleList(
            LesionDetector.from_file(model_directory / member.detector_weights.file)
            for member in manifest.members
            if member.detector_weights
        )

    def forward(self, image: Tensor) -> Tensor:
        mirrored_pair = torch.stack([image, image.flip(-1)])
        logits = torch.cat([member(mirrored_pair) for member in self.members], dim=1)
        return (logits[0] + logits[1].flip(-1)) / 2


def write_detector_onnx(model_directory: Path, manifest: Manifest, path: Path) -> None:
    """Export the lesion detectors in `model_directory` to the ONNX file `path`."""
    channel_count = len(manifest.recipe.modalities) + MASK_CHANNEL_COUNT
    shape = [step * count for step, count in zip(SIZE_MULTIPLE, (5, 6, 7), strict=True)]
    graph, example_input = (
        _DetectorGraph(model_directory, manifest),
        torch.zeros(channel_count, *shape),
    )
    dynamic_axes = {1: "depth", 2: "height", 3: "width"}
    _save_graph(graph, example_input, ("image", "lesion_logits"), dynamic_axes, manifest, path)


def write_onnx(model_directory: Path, manifest: Manifest, path: Path) -> None:
    """Export the MIL networks in `model_directory` to the ONNX file `path`.

    Raises:
        InputError: The weights exceed the 2 GB limit of an ONNX file.
    """
    ensemble = _EnsembleGraph(model_directory, manifest)
    if sum(weight.nbytes for weight in ensemble.parameters()) >= _MAX_FILE_BYTES:
        raise InputError(f"The weights in {model_directory} exceed the 2 GB limit of an ONNX file.")
    # Tracing treats a dimension of size 1 as constant, and dimensions of equal size as identical.
    channel_count = len(manifest.recipe.modalities) + manifest.has_detector
    example_input = torch.zeros(2, 5, channel_count, *manifest.bags.patch_shape)
    has_risk_output = manifest.has_risk and not manifest.has_detector
    names = (INPUT_NAME, *(OUTPUT_NAMES if has_risk_output else OUTPUT_NAMES[:-1]))
    _save_graph(ensemble, example_input, names, {0: "batch", 1: "patch_count"}, manifest, path)


def _save_graph(
    graph: nn.Module,
    example_input: Tensor,
    names: Sequence[str],
    dynamic_axes: dict[int, Any],
    manifest: Manifest,
    path: Path,
) -> None:
    """Trace and save `graph`. `names` lists its input, then its outputs."""
    with _suppress_exporter_warnings():
        program = torch.onnx.export(
            graph.eval(),
            (example_input,),
            input_names=names[:1],
            output_names=names[1:],
            dynamic_shapes=(dynamic_axes,),
            opset_version=_OPSET_VERSION,
            dynamo=True,
            verbose=False,
        )
    assert program
    for node in program.model.graph:
        node.metadata_props.clear()  # These hold stack traces with local file paths.
    program.model.metadata_props.update(
        model_id=manifest.model_id,
        caveat=manifest.caveat,
        recipe=manifest.recipe.model_dump_json(),
        bags=manifest.bags.model_dump_json(),
    )
    program.save(path, external_data=False)


@contextmanager
def _suppress_exporter_warnings() -> Iterator[None]:
    """Silence warnings about the exporter's internals, such as the absence of torchvision."""
    logger = logging.getLogger("torch.onnx")
    previous_level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logger.setLevel(previous_level)
