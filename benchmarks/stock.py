"""Baseline implementations, built from unmodified SimpleITK, MONAI and PyTorch components.

As a script, it reads a JSON list of (series files, mask path) pairs from standard input, scores
each study by the published recipe, and prints the seconds per study.
"""

import json
import sys
import time

import numpy as np
import SimpleITK as sitk
import torch
from torch import nn

from tests.monai_reference import MetaTensor, nets, sliding_window_inference, transforms

SPACING_MM = (0.4, 0.4, 3.0)


def create_stock_resnet():
    """Return MONAI's 3-D ResNet-18 without its classification layer."""
    return nets.resnet18(n_input_channels=3, feed_forward=False)


def create_weighted_crop():
    """Return MONAI's transform that samples 24 patches with probability given by `weight`."""
    return transforms.RandWeightedCropd(["image", "weight"], "weight", (3, 64, 64), 24)


class StockMIL(nn.Module):
    """The `att_trans` network with a PI-RADS head and a csPCa head."""

    def __init__(self):
        super().__init__()
        self.net = create_stock_resnet()
        layer = nn.TransformerEncoderLayer(512, 8, dropout=0.0, batch_first=True)
        self.transformer = nn.TransformerEncoder(layer, 4)
        self.attention = nn.Sequential(nn.Linear(512, 2048), nn.Tanh(), nn.Linear(2048, 1))
        self.pirads_head = nn.Linear(512, 4)
        self.cspca_head = nn.Sequential(
            nn.Linear(512, 256), nn.ReLU(), nn.Linear(256, 128), nn.ReLU(), nn.Linear(128, 1)
        )

    def encode_bags(self, bags, memory_format=torch.contiguous_format):
        """Return tokens [B, N, 512] for `bags` [B, N, C, D, H, W]."""
        patches = bags.flatten(0, 1).contiguous(memory_format=memory_format)
        return self.transformer(self.net(patches).unflatten(0, bags.shape[:2]))

    def pool_tokens(self, tokens):
        """Return the attention-weighted mean [B, 512] of `tokens`."""
        return (tokens * self.attention(tokens).softmax(dim=1)).sum(dim=1)


class StockPipeline:
    """The published preprocessing, a gland U-Net and `StockMIL`, with random weights."""

    def __init__(self):
        channels = (16, 32, 64, 128, 256, 512)
        self.unet = nets.UNet(3, 1, 3, channels, (2,) * 5, num_res_units=4, norm="batch").eval()
        self.model = StockMIL().eval()
        self.crop = create_weighted_crop()
        self.reference_values = np.sort(np.random.default_rng(0).gamma(9, 40, 60_000))

    @torch.no_grad()
    def __call__(self, series_files, mask_path):
        """Return the PI-RADS and csPCa logits for the T2, DWI and ADC in `series_files`."""
        t2, dwi, adc = (resample_to_spacing(sitk.ReadImage(files)) for files in series_files)
        dwi, adc = (
            sitk.Resample(pad_or_crop(image, t2.GetSize()), t2, interpolator=sitk.sitkBSpline)
            for image in (dwi, adc)
        )
        margin = [int(0.2 * t2.GetWidth()), int(0.2 * t2.GetHeight()), 0]
        t2, dwi, adc = (sitk.Crop(image, margin, margin) for image in (t2, dwi, adc))
        # The U-Net runs only for its cost. Its weights are random, so a real mask is used instead.
        self.segment_gland(t2)
        mask = sitk.Resample(sitk.ReadImage(mask_path), t2, interpolator=sitk.sitkNearestNeighbor)
        mask = sitk.GetArrayFromImage(mask)
        mask[np.argsort(np.count_nonzero(mask, axis=(1, 2)))[:-10]] = 0
        gland = mask > 0
        channels = np.stack(
            [self.match_histogram(sitk.GetArrayFromImage(image), gland) for image in (t2, dwi, adc)]
        )
        scaled_dwi, scaled_adc = (
            (channel - channel[gland].min()) / np.ptp(channel[gland]) for channel in channels[1:]
        )
        heatmap = scaled_dwi * (1 - scaled_adc) * gland
        channels[0] = channels[0].clip(*np.percentile(channels[0] * gland, (0, 99.5)))
        channels = np.stack(
            [(channel - channel[gland].mean()) / channel[gland].std() for channel in channels]
        )
        crops = self.crop({"image": channels, "weight": (heatmap / heatmap.max() * mask)[None]})
        bag = torch.stack([crop["image"].as_tensor() for crop in crops])[None]
        embedding = self.model.pool_tokens(self.model.encode_bags(bag))
        return self.model.pirads_head(embedding), self.model.cspca_head(embedding)

    def segment_gland(self, t2):
        """Return the U-Net's labels for `t2`, from sliding windows at 0.5 mm."""
        array = torch.from_numpy(sitk.GetArrayFromImage(t2).T.astype(np.float32))
        image = MetaTensor(array[None], affine=torch.diag(torch.tensor([*SPACING_MM, 1.0])))
        steps = [
            transforms.Spacing((0.5, 0.5, 0.5)),
            transforms.ScaleIntensity(),
            transforms.NormalizeIntensity(),
        ]
        volume = transforms.Compose(steps)(image).as_tensor()[None]
        logits = sliding_window_inference(volume, (96, 96, 96), 4, self.unet, overlap=0.5)
        return nn.functional.interpolate(logits.argmax(1, keepdim=True).float(), array.shape)

    def match_histogram(self, array, gland):
        """Return `array` with its values in `gland` matched to the reference distribution."""
        _, inverse, counts = np.unique(array[gland], return_inverse=True, return_counts=True)
        quantiles = np.linspace(0, 1, len(self.reference_values))
        matched = np.interp(counts.cumsum() / counts.sum(), quantiles, self.reference_values)
        array[gland] = matched[inverse]
        return array.astype(np.float32)


def resample_to_spacing(image):
    """Return `image` resampled to `SPACING_MM` with a cubic B-spline."""
    size = np.rint(np.multiply(image.GetSize(), image.GetSpacing()) / SPACING_MM).astype(int)
    geometry = image.GetOrigin(), SPACING_MM, image.GetDirection()
    return sitk.Resample(image, size.tolist(), sitk.Transform(), sitk.sitkBSpline, *geometry)


def pad_or_crop(image, size):
    """Return `image` symmetrically padded or cropped to `size`."""
    difference = np.subtract(size, image.GetSize())
    for resize, amount in (
        (sitk.ConstantPad, difference.clip(0)),
        (sitk.Crop, -difference.clip(None, 0)),
    ):
        image = resize(image, (amount // 2).tolist(), (amount - amount // 2).tolist())
    return image


if __name__ == "__main__":
    pipeline = StockPipeline()
    for job in json.load(sys.stdin):
        start = time.perf_counter()
        pipeline(*job)
        print(time.perf_counter() - start)
