"""Stage 2: the csPCa head, trained on cached tokens of the frozen PI-RADS network."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional
from torch.utils.data import Dataset

from prostate_mil.networks.cspca import csPCa_Model
from prostate_mil.networks.device import DeviceConfig
from prostate_mil.training.features import FeatureStore
from prostate_mil.training.settings import TrainSettings
from prostate_mil.training.splits import LabeledStudy, MemberSplit
from prostate_mil.training.stage import Stage


class CspcaExample(NamedTuple):
    """The tokens [N, F] of one bag, and its study's csPCa label [1]."""

    tokens: Tensor
    label: Tensor


class CspcaDataset(Dataset[CspcaExample]):
    """One cached bag of each study. Successive epochs cycle through a study's bags."""

    def __init__(self, studies: Sequence[LabeledStudy], features: FeatureStore, epoch: int) -> None:
        self._studies, self._features, self._epoch = studies, features, epoch

    def __len__(self) -> int:
        return len(self._studies)

    def __getitem__(self, index: int) -> CspcaExample:
        labeled = self._studies[index]
        bags, label = self._features[labeled], torch.tensor([labeled.record.cspca]).float()
        return CspcaExample(bags[self._epoch % len(bags)], label)


class CspcaStage(Stage[CspcaExample]):
    """Trains the head of `cspca_network` on `split`, whose studies must all have a csPCa label."""

    def __init__(
        self,
        cspca_network: csPCa_Model,
        split: MemberSplit,
        features: FeatureStore,
        settings: TrainSettings,
        seed: Sequence[int],
    ) -> None:
        device_config = DeviceConfig.select(settings.device, settings.precision)
        # Only the head is passed, so that checkpoints do not contain the frozen backbone.
        super().__init__(cspca_network.get_head(), device_config, seed)
        self._score_tokens = cspca_network.score_tokens
        self._split, self._features, self._settings = split, features, settings

    def create_dataset(self, epoch: int) -> CspcaDataset:
        """Return one cached bag of each training study."""
        return CspcaDataset(self._split.train, self._features, epoch)

    def create_optimizers(self) -> list[torch.optim.Optimizer]:
        """Return AdamW for the head."""
        optimizer = torch.optim.AdamW(
            self.network.parameters(),
            self._settings.stage2_learning_rate,
            weight_decay=self._settings.weight_decay,
            fused=True,
        )
        return [optimizer]

    def compute_losses(self, batch: CspcaExample, epoch: int) -> dict[str, Tensor]:
        """Return the binary cross-entropy."""
        logits = self._score_tokens(batch.tokens)[0]
        return {"loss": functional.binary_cross_entropy_with_logits(logits, batch.label)}

    def iter_validation_losses(self, shard: slice) -> Iterator[Tensor]:
        """Yield the binary cross-entropy of each study's mean logit over its covering bags."""
        for labeled in self._split.validation[shard]:
            tokens = self._features[labeled].to(self.device_config.device)
            logit = self._score_tokens(tokens)[0].mean()
            label = logit.new_tensor(labeled.record.cspca)
            yield functional.binary_cross_entropy_with_logits(logit, label)
