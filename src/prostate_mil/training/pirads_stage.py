"""Stage 1: the PI-RADS network."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from prostate_mil.inference.scoring import explain_covering
from prostate_mil.model_store.architecture import GRADES
from prostate_mil.networks import losses
from prostate_mil.networks.device import DeviceConfig
from prostate_mil.networks.mil import MILModel_3D
from prostate_mil.patches.covering import Covering, cover
from prostate_mil.training.bags import PiradsDataset, PiradsExample
from prostate_mil.training.settings import TrainSettings
from prostate_mil.training.splits import LabeledStudy, MemberSplit
from prostate_mil.training.stage import Stage


class PiradsStage(Stage[PiradsExample]):
    """Trains the MIL network on the studies of `split` that have a PI-RADS grade."""

    network: MILModel_3D

    def __init__(
        self, network: MILModel_3D, split: MemberSplit, settings: TrainSettings, seed: Sequence[int]
    ) -> None:
        super().__init__(network, DeviceConfig.select(settings.device, settings.precision), seed)
        self._settings = settings
        self._split = split.select_labeled("pirads")
        self._coverings: dict[LabeledStudy, Covering] = {}
        self._compute_class_loss = (
            losses.compute_ordinal_loss if settings.ordinal else functional.cross_entropy
        )

    def create_dataset(self, epoch: int) -> PiradsDataset:
        """Return one random bag of each training study."""
        return PiradsDataset(self._split.train, self._settings, [*self.seed, epoch])

    def create_optimizers(self) -> list[torch.optim.Optimizer]:
        """Return AdamW, with a separate learning rate and weight decay for the transformer."""
        settings = self._settings
        default_group: dict[str, Any] = {"params": []}
        transformer_group: dict[str, Any] = {
            "params": [],
            "lr": settings.transformer_learning_rate,
            "weight_decay": settings.transformer_weight_decay,
        }
        for name, parameter in self.network.named_parameters():
            group = transformer_group if name.startswith("transformer.") else default_group
            group["params"].append(parameter)
        optimizer = torch.optim.AdamW(
            [default_group, transformer_group],
            settings.learning_rate,
            weight_decay=settings.weight_decay,
            fused=True,
        )
        return [optimizer]

    def get_learning_rate_factor(self, progress: float) -> float:
        """Return the cosine decay from 1 to 0."""
        return (1 + math.cos(math.pi * progress)) / 2

    def compute_losses(self, batch: PiradsExample, epoch: int) -> dict[str, Tensor]:
        """Return the class loss, plus the weighted attention loss if attention is guided."""
        with self.device_config.autocast():
            output = self.network.explain(batch.patches)
        class_loss = self._compute_class_loss(output.logits, batch.class_index)
        settings, attention = self._settings, self.network.attention
        if attention is None or not settings.has_attention_loss:
            return {"loss": class_loss, "class_loss": class_loss}
        target = losses.compute_attention_target(batch.heatmap_sums, batch.class_index)
        attention_loss = losses.compute_attention_loss(attention, output.tokens, target)
        weight = losses.get_attention_loss_weight(
            epoch, settings.attention_weight, settings.warmup_epochs
        )
        total = class_loss + weight * attention_loss
        return {"loss": total, "class_loss": class_loss, "attention_loss": attention_loss}

    def iter_validation_losses(self, shard: slice) -> Iterator[Tensor]:
        """Yield each study's class loss, with probabilities averaged over its covering bags."""
        for labeled in self._split.validation[shard]:
            study = labeled.study.load()
            if labeled not in self._coverings:
                self._coverings[labeled] = cover(study, self._settings)
            output = explain_covering(
                self.network, study, self._coverings[labeled], self._settings, self.device_config
            )
            logits = output.logits.log_softmax(dim=1).logsumexp(dim=0, keepdim=True)
            class_index = torch.tensor([GRADES.index(labeled.record.pirads)], device=logits.device)
            yield self._compute_class_loss(logits, class_index)
