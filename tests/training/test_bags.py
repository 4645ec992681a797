import numpy as np
import torch

from prostate_mil.cohort.store import Cohort
from prostate_mil.data.clinical import ClinicalRecord
from prostate_mil.data.recipe import Recipe
from prostate_mil.training.bags import PiradsDataset, augment_patches
from prostate_mil.training.settings import TrainSettings
from prostate_mil.training.splits import LabeledStudy


def test_pirads_dataset_depends_only_on_seed_and_index(cohort):
    studies = [
        LabeledStudy(Cohort.open(cohort).list_studies()[0], ClinicalRecord(pirads=4), "a")
    ] * 2

    def load_example(epoch, index):
        return PiradsDataset(studies, TrainSettings(), [0, epoch])[index]

    assert torch.equal(load_example(0, 0).patches, load_example(0, 0).patches)
    assert not torch.equal(load_example(0, 0).heatmap_sums, load_example(1, 0).heatmap_sums)
    assert not torch.equal(load_example(0, 0).heatmap_sums, load_example(0, 1).heatmap_sums)
    assert load_example(0, 0).class_index == 2


def test_augment_patches_flips_only_left_right_and_shifts_dwi_with_adc():
    patches = torch.zeros(1, 3, 3, 64, 64)
    patches[:, :, 0, 12:20, 12:20] = 100
    flips, shifts_mm = [], []
    for seed in range(40):
        augmented = augment_patches(patches, Recipe(), np.random.default_rng(seed))[0]
        t2, dwi, adc = (
            torch.argwhere(channel > channel.max() / 2).float().mean(0) for channel in augmented
        )
        assert t2[0] == 0
        assert 8 < t2[1] < 24
        assert (dwi - adc).norm() < 0.3
        flips.append(t2[2] > 32)
        shifts_mm.append(0.4 * (dwi - t2).norm())
    assert 10 < sum(flips) < 30
    assert 0.5 < np.mean(shifts_mm) < 1.5
