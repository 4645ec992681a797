"""The networks of a model's members, and their raw scores for one study."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from prostate_mil.data.prepared import PreparedStudy
from prostate_mil.image.geometry import Volume
from prostate_mil.inference.detection import DetectorInput
from prostate_mil.inference.scoring import BagScores, score_bags
from prostate_mil.model_store.architecture import Architecture
from prostate_mil.model_store.manifest import EnsembleMember
from prostate_mil.networks.detector import LesionDetector
from prostate_mil.networks.device import DeviceConfig
from prostate_mil.networks.weights import load_networks
from prostate_mil.patches.bag import BagSettings
from prostate_mil.patches.covering import Covering, cover, smooth_heatmap


@dataclass(frozen=True, eq=False)
class EnsembleScores:
    """The outputs of each member, before calibration."""

    study: PreparedStudy
    """The study that the bags were cut from. With a detector, its heatmap is the lesion map."""
    smoothed_heatmap: Volume
    covering: Covering
    bag_scores: list[BagScores]
    """Empty for a model without a MIL network."""
    peak_logits: list[float]
    """Empty for a model without a detector."""


class Ensemble:
    """The networks of `members`, loaded from `model_directory`."""

    def __init__(
        self,
        model_directory: Path,
        members: Sequence[EnsembleMember],
        architecture: Architecture,
        bags: BagSettings,
        device_config: DeviceConfig,
    ) -> None:
        self._bags, self._device_config, device = bags, device_config, device_config.device
        self._networks = [
            load_networks(architecture, model_directory, member, device)
            for member in members
            if member.pirads_weights
        ]
        self._detectors = [
            LesionDetector.from_file(model_directory / member.detector_weights.file).to(device)
            for member in members
            if member.detector_weights
        ]

    def score_study(self, study: PreparedStudy) -> EnsembleScores:
        """Run every network. The mean of the detectors' logits guides all MIL networks."""
        peak_logits = []
        if self._detectors:
            detector_input = DetectorInput.from_study(study)
            maps = [detector_input.detect(net, self._device_config) for net in self._detectors]
            peak_logits = [detector_input.compute_peak_logit(logits) for logits in maps]
            study = detector_input.create_guided_study(np.mean(maps, axis=0))
        heatmap = smooth_heatmap(study)
        covering = cover(study, self._bags, heatmap)
        bag_scores = [
            score_bags(networks, study, covering, self._bags, self._device_config)
            for networks in self._networks
        ]
        return EnsembleScores(study, heatmap, covering, bag_scores, peak_logits)
