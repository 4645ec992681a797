"""The on-disk cache of the frozen PI-RADS network's tokens, on which stage 2 trains."""

from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from prostate_mil.inference.scoring import explain_covering
from prostate_mil.networks.device import DeviceConfig
from prostate_mil.networks.folding import freeze_network
from prostate_mil.networks.mil import MILModel_3D
from prostate_mil.patches.covering import cover
from prostate_mil.training.bags import sample_training_bag
from prostate_mil.training.settings import TrainSettings
from prostate_mil.training.splits import LabeledStudy, MemberSplit
from prostate_mil.utils.files import write_atomically
from prostate_mil.utils.hashing import compute_fingerprint
from prostate_mil.utils.progress import track_progress


class FeatureStore:
    """Each study's tokens [bags, N, F], stored on disk so that memory use stays constant."""

    def __init__(self, directory: Path) -> None:
        self._directory = directory

    def __getitem__(self, labeled: LabeledStudy) -> Tensor:
        return torch.from_numpy(np.load(self._get_path(labeled)))

    @torch.no_grad()
    def encode_studies(
        self, network: MILModel_3D, split: MemberSplit, settings: TrainSettings, seed: Sequence[int]
    ) -> None:
        """Freeze `network`, and store its tokens for each study of `split` that has none yet.

        Training studies get random bags, and validation studies the covering bags of prediction.
        """
        device_config = DeviceConfig.select(settings.device, settings.precision)
        freeze_network(network.to(device_config.device))
        studies = [*split.train, *split.validation]
        for index, labeled in enumerate(track_progress(studies, "Features")):
            path = self._get_path(labeled)
            if path.exists():
                continue
            if index < len(split.train):
                rng = np.random.default_rng([*seed, index])
                features = _encode_and_mix_bags(network, labeled, settings, device_config, rng)
                output = network.aggregate(features)
            else:
                study = labeled.study.load()
                covering = cover(study, settings)
                output = explain_covering(network, study, covering, settings, device_config)
            with write_atomically(path) as temporary_path:
                np.save(temporary_path, output.tokens.cpu().numpy())

    def remove_studies(self, studies: Iterable[LabeledStudy]) -> None:
        """Delete the stored tokens of `studies`."""
        for labeled in studies:
            self._get_path(labeled).unlink()

    def _get_path(self, labeled: LabeledStudy) -> Path:
        # Hashed, because the file system encoding may be unable to represent the study ID.
        return self._directory / f"{compute_fingerprint(labeled.study.info.study_id)}.npy"


def _encode_and_mix_bags(
    network: MILModel_3D,
    labeled: LabeledStudy,
    settings: TrainSettings,
    device_config: DeviceConfig,
    rng: np.random.Generator,
) -> Tensor:
    """Return features [2 * stage2_bags, N, F]: of random bags, and of their patches reshuffled.

    Patches are sampled independently, so a reshuffled bag is a valid sample at no encoding cost.
    """
    bags = (
        sample_training_bag(labeled.study, settings, rng)[0] for _ in range(settings.stage2_bags)
    )
    with device_config.autocast():
        features = torch.cat([network.encode(bag.to(device_config.device)[None]) for bag in bags])
    patch_features = features.flatten(0, 1)
    order = torch.from_numpy(rng.permutation(len(patch_features)))
    return torch.cat([features, patch_features[order].view_as(features)])
