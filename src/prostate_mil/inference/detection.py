"""The lesion map of a study, and the study that it guides the MIL network with."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import torch
from scipy.special import expit

from prostate_mil.data.prepared import PERIPHERAL_ZONE, PreparedStudy
from prostate_mil.data.quantization import Values, quantize_image
from prostate_mil.image.geometry import Mask, Volume
from prostate_mil.networks.detector import LesionDetector
from prostate_mil.networks.device import DeviceConfig

DETECTOR_PIXEL_MM = 0.8

_BACKGROUND_LOGIT = -12.0
_PEAK_VOLUME_ML = 0.1
_LOGIT_CHANNEL_GAIN = 0.5


@dataclass(frozen=True, eq=False)
class DetectorInput:
    """A study at the detector's resolution."""

    study: PreparedStudy
    channels: Values
    """[modalities + 2, slice, row, column]: the images, the gland and the peripheral zone."""

    @classmethod
    def from_study(cls, study: PreparedStudy) -> Self:
        """Average blocks of in-plane voxels, to about `DETECTOR_PIXEL_MM`."""
        step = max(round(DETECTOR_PIXEL_MM / study.grid.spacing_mm[1]), 1)
        depth, height, width = study.grid.shape
        height, width = height // step, width // step
        grid = study.grid.crop_to_shape((0, 0, 0), (depth, height * step, width * step))
        grid = grid.resize_to_shape((depth, height, width))
        blocks = [
            np.s_[:, row : height * step : step, column : width * step : step]
            for row in range(step)
            for column in range(step)
        ]
        full_image = study.image
        image = np.mean([full_image[block] for block in blocks], axis=0)

        def downsample_mask(mask: Mask) -> Mask:
            return Mask(mask.array[blocks[-1]], grid)

        gland = downsample_mask(study.gland)
        coarse = replace(
            study,
            voxels=quantize_image(image),
            heatmap=Volume(study.heatmap.array[blocks[-1]], grid),
            gland=gland,
            region=downsample_mask(study.region),
            lesions=study.lesions and downsample_mask(study.lesions),
        )
        has_zones = study.metadata.volumes.transition_zone_ml is not None
        masks = [gland.array > 0, (gland.array == PERIPHERAL_ZONE) & has_zones]
        return cls(coarse, np.concatenate([np.moveaxis(image, -1, 0), masks], dtype=np.float32))

    @torch.no_grad()
    def detect(self, detector: LesionDetector, device_config: DeviceConfig) -> Values:
        """Return the csPCa logit of each voxel. It is very low outside the analyzed region."""
        with device_config.autocast():
            channels = torch.from_numpy(self.channels).to(device_config.device)
            logits = detector.predict_symmetric(channels).cpu().numpy()
        return np.where(self.study.region.array > 0, logits, np.float32(_BACKGROUND_LOGIT))

    def compute_peak_logit(self, logits: Values) -> float:
        """Return the mean of the highest `logits`, over a volume smaller than most cancers."""
        count = count_peak_voxels(self.study.grid.voxel_ml)
        return float(np.partition(logits, -count, axis=None)[-count:].mean())

    def create_guided_study(self, logits: Values) -> PreparedStudy:
        """Return the study with the lesion map as its heatmap, and as one more image channel."""
        study = self.study
        channel = quantize_image(logits * np.float32(_LOGIT_CHANNEL_GAIN))[..., None]
        return replace(
            study,
            voxels=np.concatenate([study.voxels, channel], axis=-1),
            heatmap=Volume(expit(logits) * (study.region.array > 0), study.grid),
        )


def count_peak_voxels(voxel_ml: float) -> int:
    """Return how many voxels of `voxel_ml` the peak logit is averaged over."""
    return max(round(_PEAK_VOLUME_ML / voxel_ml), 1)
