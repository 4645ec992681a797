"""Speed of bag sampling, of one stage 1 step, and of stage 2, on real studies."""

import itertools
import time
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch.nn import functional
from torch.utils.data import default_collate

from benchmarks.stock import StockMIL, create_weighted_crop
from benchmarks.timing import print_timings, time_interleaved
from prostate_mil import MILModel_3D, csPCa_Model
from prostate_mil.cohort.store import Cohort
from prostate_mil.data.clinical import ClinicalRecord
from prostate_mil.image.resampling import resample_volume
from prostate_mil.model_store.architecture import Architecture
from prostate_mil.networks.device import DeviceConfig
from prostate_mil.patches.sampling import sample_bag
from prostate_mil.training.bags import PiradsDataset
from prostate_mil.training.cspca_stage import CspcaStage
from prostate_mil.training.features import FeatureStore
from prostate_mil.training.loop import LoopConfig, fit_stage
from prostate_mil.training.pirads_stage import PiradsStage
from prostate_mil.training.settings import TrainSettings
from prostate_mil.training.splits import LabeledStudy, MemberSplit

SETTINGS = TrainSettings(epochs=30, patience=30, warmup_epochs=0)
STAGE2_COPY_COUNT = 4
"""Stage 2 uses each study several times, so that the trainer's startup does not dominate."""


def load_stock_sample(stored_study):
    """Return arrays of the size that the stock recipe caches: the central 60% of each slice."""
    study = stored_study.load()
    t2_grid = study.display_images.source_grid
    shape = np.rint(t2_grid.shape * t2_grid.spacing_mm * (1, 0.6, 0.6) / study.grid.spacing_mm)
    grid = study.grid.crop_to_shape((study.grid.shape - shape) // 2, shape)
    weight = resample_volume(study.heatmap, grid).array[None]
    return {"image": np.repeat(weight, 3, axis=0), "weight": weight}


def sample_stock_bag(weighted_crop, sample):
    """Return the patches that `weighted_crop` draws from `sample`, and their heatmap sums."""
    crops = weighted_crop(sample)
    heatmap_sums = torch.stack([crop["weight"].as_tensor().sum() for crop in crops])
    return torch.stack([crop["image"].as_tensor() for crop in crops]), heatmap_sums


def create_stock_step(samples, device_config, memory_format):
    """Return a function that runs one optimizer step of `StockMIL` on `samples`."""
    model, weighted_crop = StockMIL().to(device_config.device), create_weighted_crop()
    model.net.to(memory_format=memory_format)
    optimizer = torch.optim.AdamW(model.parameters(), 2e-4)

    def run_step():
        batch = default_collate([sample_stock_bag(weighted_crop, sample) for sample in samples])
        bags, heatmap_sums = (tensor.to(device_config.device) for tensor in batch)
        with device_config.autocast():
            tokens = model.encode_bags(bags, memory_format)
            logits = model.pirads_head(model.pool_tokens(tokens))
            attention_logits = model.attention(tokens.detach())
        loss = functional.cross_entropy(logits.float(), torch.ones_like(heatmap_sums[:, 0]).long())
        attention = attention_logits[..., 0].softmax(1)
        loss += 2 * (1 - functional.cosine_similarity(attention, heatmap_sums**2).mean())
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()

    return run_step


def create_pirads_network():
    """Return the default PI-RADS network with random weights."""
    return MILModel_3D.from_architecture(SETTINGS.extract_settings(Architecture))


def create_pirads_step(split):
    """Return a function that runs one optimizer step of `PiradsStage` on `split`."""
    network = create_pirads_network()
    stage = PiradsStage(network, split, SETTINGS, [0])
    device = stage.device_config.device
    network.to(device)
    (optimizer,), epochs = stage.create_optimizers(), itertools.count()

    def run_step():
        dataset = PiradsDataset(split.train, SETTINGS, [next(epochs)])
        batch = default_collate([dataset[index] for index in range(SETTINGS.batch_size)])
        batch = type(batch)(*(tensor.to(device) for tensor in batch))
        loss = stage.compute_losses(batch, 0)["loss"]
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()

    return run_step


def copy_with_new_id(labeled_study, copy_index):
    """Return `labeled_study` with `copy_index` appended to its study ID."""
    stored_study = labeled_study.study
    metadata = stored_study.metadata
    info = metadata.info.model_copy(update={"study_id": f"{metadata.info.study_id}-{copy_index}"})
    outcome = metadata.model_copy(update={"info": info})
    entry = stored_study.entry.model_copy(update={"outcome": outcome})
    return replace(labeled_study, study=replace(stored_study, entry=entry))


def measure_sampling(stored_studies, stock_samples):
    """Print the time to sample one bag."""
    weighted_crop, rng = create_weighted_crop(), np.random.default_rng(0)
    functions = {
        "stock": lambda: [sample_stock_bag(weighted_crop, sample) for sample in stock_samples],
        "prostate-mil": lambda: [
            sample_bag(study.load_patch_source(), SETTINGS, rng) for study in stored_studies
        ],
    }
    totals = time_interleaved(functions, 15)
    seconds = {name: total / len(stored_studies) for name, total in totals.items()}
    print_timings("Sampling a bag", seconds, "stock")


def measure_stage1(labeled_studies, stock_samples):
    """Print the time of one stage 1 step, including data loading and the optimizer."""
    float32_config = DeviceConfig.select(precision="float32")
    batch = stock_samples[: SETTINGS.batch_size]
    steps = {
        "stock": create_stock_step(batch, float32_config, torch.contiguous_format),
        "tuned": create_stock_step(batch, DeviceConfig.select(), torch.channels_last_3d),
        "prostate-mil": create_pirads_step(MemberSplit(labeled_studies, [], [])),
    }
    title = f"A stage 1 step of {len(batch)} studies"
    print_timings(title, time_interleaved(steps, 3), "stock", "tuned")


def measure_stage2(labeled_studies, stock_sample, work_directory):
    """Print the time of stage 2, and an estimate for running the stock backbone in every epoch."""
    studies = [
        copy_with_new_id(study, copy_index)
        for copy_index in range(STAGE2_COPY_COUNT)
        for study in labeled_studies
    ]
    split, features = MemberSplit(studies, [], []), FeatureStore(work_directory / "features")
    cspca_network = csPCa_Model(create_pirads_network())
    start = time.perf_counter()
    features.encode_studies(cspca_network.backbone, split, SETTINGS, [0])
    stage = CspcaStage(cspca_network, split, features, SETTINGS, [0])
    config = LoopConfig(epochs=SETTINGS.epochs, batch_size=SETTINGS.stage2_batch_size, workers=0)
    fit_stage(stage, config, work_directory / "stage2")
    stage2_seconds = time.perf_counter() - start

    device = DeviceConfig.select(precision="float32").device
    stock_model = StockMIL().eval().to(device)
    bag = sample_stock_bag(create_weighted_crop(), stock_sample)[0][None].to(device)
    with torch.no_grad():
        pass_seconds = time_interleaved({"stock": partial(stock_model.encode_bags, bag)}, 5)[
            "stock"
        ]
    baseline = "stock backbone in every epoch (extrapolated from one pass)"
    seconds = {
        baseline: pass_seconds * len(studies) * SETTINGS.epochs,
        "prostate-mil": stage2_seconds,
    }
    print_timings(f"Stage 2, {len(studies)} studies, {SETTINGS.epochs} epochs", seconds, baseline)


def main(inputs):
    """Print the three training benchmarks."""
    stored_studies = Cohort.open(inputs.cohort).usable_studies()
    labeled_studies = [
        LabeledStudy(study, ClinicalRecord(pirads=3, cspca=index % 2 == 1), str(index))
        for index, study in enumerate(stored_studies)
    ]
    stock_samples = list(map(load_stock_sample, stored_studies))
    measure_sampling(stored_studies, stock_samples)
    measure_stage1(labeled_studies, stock_samples)
    measure_stage2(labeled_studies, stock_samples[0], inputs.work_directory)
