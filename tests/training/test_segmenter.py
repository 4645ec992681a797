import subprocess
import sys

import numpy as np
import pytest
import torch
from scipy import ndimage

from prostate_mil.image.geometry import Grid, Mask
from prostate_mil.networks.unet import UNet
from prostate_mil.training import loop
from prostate_mil.training.segmenter import stage as stage_module
from prostate_mil.training.segmenter.augmentation import add_capsular_lesion
from prostate_mil.training.segmenter.inputs import create_sample
from prostate_mil.training.segmenter.scoring import compute_lesion_coverage
from prostate_mil.training.segmenter.stage import SegmenterStage


@pytest.fixture(scope="module")
def sample(phantom):
    return create_sample(phantom.study.t2, phantom.zones)


def create_network():
    torch.manual_seed(0)
    return UNet((4, 8, 8, 8))


def test_segmenter_stage_updates_every_weight_and_resumes_exactly(sample, tmp_path, monkeypatch):
    monkeypatch.setattr(stage_module, "_MAX_STEPS_PER_EPOCH", 2)

    def train_network(name):
        stage = SegmenterStage(create_network(), [sample], is_fine=True, steps=4, seed=[0])
        loop.fit_stage(stage, stage.create_loop_config(), tmp_path / name)
        return stage.network.state_dict()

    def save_and_interrupt(*arguments, save_checkpoint=loop.save_checkpoint):
        save_checkpoint(*arguments)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(loop, "save_checkpoint", save_and_interrupt)
        with pytest.raises(KeyboardInterrupt):
            train_network("resumed")
    resumed, uninterrupted = train_network("resumed"), train_network("uninterrupted")
    for name, initial in create_network().state_dict().items():
        assert not torch.equal(uninterrupted[name], initial.to(resumed[name].device)), name
        assert torch.equal(uninterrupted[name], resumed[name]), name


@pytest.mark.parametrize("steps", [1, 200, 201, 1799, 6000])
def test_segmenter_stage_divides_steps_into_checkpoint_intervals(sample, steps):
    stage = SegmenterStage(create_network(), [sample], is_fine=True, steps=steps, seed=[0])
    config = stage.create_loop_config()
    lengths = [len(stage.create_dataset(epoch)) for epoch in range(config.epochs)]
    assert sum(lengths) == steps * config.batch_size
    assert max(lengths) <= 100 * config.batch_size


def test_segmenter_stage_imports_without_simpleitk_and_pydicom():
    script = (
        "import sys; sys.modules.update(SimpleITK=None, pydicom=None); "
        "from prostate_mil.training.segmenter import augmentation, sample, stage"
    )
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize("center", [(9, 70, 80), (0, -3, 170), (-40, 500, 80)])
def test_sample_interpolation_matches_scipy(sample, center):
    index = np.random.default_rng(0).normal(center, (2, 9, 9), (4, 8, 8, 3)).astype(np.float32)
    image, labels = sample.image.float().numpy(), sample.labels.numpy()
    expected = [
        ndimage.map_coordinates(
            channel, np.moveaxis(index, -1, 0), np.float32, order=1, mode="grid-constant"
        )
        for channel in np.float32([image, labels > 0, labels == 1, np.ones_like(image)])
    ]
    np.testing.assert_allclose(sample.interpolate(torch.from_numpy(index)), expected, atol=1e-4)


def test_add_capsular_lesion_extends_targets_over_bulge():
    spacing_mm = np.array([3, 0.8, 0.8])
    offsets_mm = (np.moveaxis(np.indices((16, 96, 96)), 0, -1) - (8, 48, 48)) * spacing_mm
    radius_mm = torch.from_numpy(np.linalg.norm(offsets_mm, axis=-1))
    gland = (radius_mm < 22).float()
    peripheral = gland * torch.from_numpy(offsets_mm[..., 1] > 10)
    bulge_count = 0
    for seed in range(12):
        image, new_gland, new_peripheral = add_capsular_lesion(
            torch.full_like(gland, 3), gland, peripheral, spacing_mm, np.random.default_rng(seed)
        )
        is_dark = image < 1.5
        assert is_dark.any()
        assert (new_gland[is_dark] > 0.5).all()
        assert (new_gland >= gland).all()
        assert (new_peripheral <= new_gland).all()
        assert radius_mm[new_gland > 0.5].max() < 32
        bulge_count += bool((is_dark & (gland == 0)).any())
    assert 3 <= bulge_count <= 9


def test_add_capsular_lesion_ignores_window_without_gland():
    image, empty = torch.ones(16, 96, 96), torch.zeros(16, 96, 96)
    result = add_capsular_lesion(image, empty, empty, np.ones(3), np.random.default_rng(0))
    assert torch.equal(torch.stack(result), torch.stack([image, empty, empty]))


def test_compute_lesion_coverage_uses_euclidean_distance_in_mm():
    gland, lesions, empty = np.zeros((3, 3, 8, 8), np.uint8)
    grid = Grid.from_steps(gland.shape, (0, 0, 0), np.eye(3)[::-1] * [[3], [1], [1]])
    gland[0, 0, 0] = 1
    lesions[0, 0, 0] = lesions[1, 0, 0] = lesions[1, 0, 4] = lesions[2, 0, 0] = 1  # 0, 3, 5, 6 mm.
    lesion_mask, margins_mm = Mask(lesions, grid), [0, 3, 4, 5]
    assert compute_lesion_coverage(Mask(gland, grid), lesion_mask, margins_mm) == [
        0.25,
        0.5,
        0.5,
        0.75,
    ]
    assert compute_lesion_coverage(Mask(empty, grid), lesion_mask, margins_mm) == [0, 0, 0, 0]
