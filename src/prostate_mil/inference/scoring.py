"""Scoring of one study by one ensemble member, shared by validation and prediction."""

import math
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from prostate_mil.data.prepared import PreparedStudy
from prostate_mil.networks.device import DeviceConfig
from prostate_mil.networks.mil import BagOutput, MILModel_3D
from prostate_mil.networks.weights import Networks
from prostate_mil.patches.bag import BagSettings, cut
from prostate_mil.patches.covering import Covering

_PATCH_BATCH_SIZE = 16
"""Bounds peak memory, regardless of the size of the gland."""


@dataclass(frozen=True, eq=False)
class BagScores:
    """The outputs of one ensemble member for the bags of a covering."""

    probabilities: NDArray[np.float32]
    """[bags, grades]."""
    cspca_logits: NDArray[np.float32] | None
    """[bags], or None if the member has no csPCa network."""
    attention: NDArray[np.float64]
    """[P]: the attention weight of each patch of the covering, averaged over bags."""


@torch.no_grad()
def explain_covering(
    pirads_network: MILModel_3D,
    study: PreparedStudy,
    covering: Covering,
    settings: BagSettings,
    device_config: DeviceConfig,
) -> BagOutput:
    """Return the network's output for each bag of `covering`, encoding each patch once."""
    features: list[Tensor] = []
    batch_count = math.ceil(len(covering.corners) / _PATCH_BATCH_SIZE)
    for corners in np.array_split(covering.corners, batch_count):
        patches = torch.from_numpy(cut(study.voxels, corners, settings.patch_shape))
        with device_config.autocast():
            features.append(pirads_network.encode(patches.to(device_config.device)[None])[0])
    return pirads_network.aggregate(torch.cat(features)[torch.from_numpy(covering.bags)])


@torch.no_grad()
def score_bags(
    networks: Networks,
    study: PreparedStudy,
    covering: Covering,
    settings: BagSettings,
    device_config: DeviceConfig,
) -> BagScores:
    """Return the grade probabilities, csPCa logits and attention for the bags of `covering`."""
    pirads_network, cspca_network = networks
    output = explain_covering(pirads_network, study, covering, settings, device_config)
    cspca_logits = None
    if cspca_network is not None:
        tokens = output.tokens
        if cspca_network.backbone is not pirads_network:
            tokens = explain_covering(
                cspca_network.backbone, study, covering, settings, device_config
            ).tokens
        cspca_logits = cspca_network.score_tokens(tokens)[0][:, 0].cpu().numpy()
    attention = np.bincount(covering.bags.ravel(), output.attention.cpu().numpy().ravel())
    probabilities = output.logits.softmax(dim=1).cpu().numpy()
    return BagScores(probabilities, cspca_logits, attention / len(covering.bags))
