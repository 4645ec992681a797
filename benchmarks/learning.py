"""Accuracy of models trained on phantoms. The results are a simulation, not accuracy on patients.

    python benchmarks/learning.py WORK full       the full-size network
    python benchmarks/learning.py WORK modes      each MIL mode, with and without the heatmap
    python benchmarks/learning.py WORK shuffles   randomly permuted labels

The directory WORK caches the phantoms and models, so an interrupted run resumes.
"""

import argparse
import logging
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from sklearn.metrics import cohen_kappa_score, roc_auc_score

from prostate_mil.cohort.store import Cohort
from prostate_mil.data.clinical import ClinicalRecord
from prostate_mil.evaluation import metrics
from prostate_mil.image.io import read_mask
from prostate_mil.image.resampling import resample_mask
from prostate_mil.inference.aggregation import aggregate_scores
from prostate_mil.inference.findings import find_regions
from prostate_mil.inference.scoring import score_bags
from prostate_mil.model_store.manifest import Manifest
from prostate_mil.networks.device import DeviceConfig
from prostate_mil.networks.weights import load_networks
from prostate_mil.patches.bag import get_patch_box
from prostate_mil.patches.covering import cover, smooth_heatmap
from prostate_mil.patches.sampling import sample_bag
from prostate_mil.workflows.prepare import prepare
from prostate_mil.workflows.simulate import simulate
from prostate_mil.workflows.train import train

COUNT_AND_SEED_BY_DATASET = {"training": (360, 0), "unseen": (160, 1)}
FULL_MODEL_SETTINGS = {"epochs": 6, "warmup_epochs": 2, "test_fraction": 0}
SMALL_MODEL_SETTINGS = FULL_MODEL_SETTINGS | {
    "backbone": "resnet18_2d",
    "trans_blocks": 2,
    "tile_count": 16,
}
SMALL_MODEL_STUDY_COUNT = 160
RANDOM_BAG_COUNT = 10


def read_labels(work_directory, dataset_name):
    """Return the label table of the dataset `dataset_name`."""
    path = work_directory / dataset_name / "labels.csv"
    return pd.read_csv(path, dtype={"study_id": str, "patient_id": str})


def train_and_score(work_directory, model_name, labels, random_bag_count=0, **settings):
    """Train a model on `labels`, and return its measurements and the labels per unseen phantom."""
    model_directory = work_directory / "models" / model_name
    scores_path = work_directory / "models" / f"{model_name}.csv"
    if not scores_path.exists():
        model_directory.parent.mkdir(exist_ok=True)
        labels_path = work_directory / "labels.csv"
        labels.to_csv(labels_path, index=False)
        train(
            work_directory / "training-cohort",
            labels_path,
            model_directory,
            method="two_stage",
            **settings,
        )
        rows = score_unseen_phantoms(work_directory, model_directory, random_bag_count)
        pd.DataFrame(rows).to_csv(scores_path, index=False)
    return pd.read_csv(scores_path, dtype={"study_id": str}).merge(
        read_labels(work_directory, "unseen"), on="study_id", suffixes=("_predicted", "")
    )


def score_unseen_phantoms(work_directory, model_directory, random_bag_count):
    """Yield the predictions, ADC baselines and localization errors of each unseen phantom."""
    manifest, device_config = Manifest.read(model_directory), DeviceConfig.select()
    settings, rng = manifest.bags, np.random.default_rng(0)
    networks = load_networks(
        manifest.architecture, model_directory, manifest.members[0], device_config.device
    )
    for stored_study in Cohort.open(work_directory / "unseen-cohort").usable_studies():
        study, info = stored_study.load(), stored_study.info
        heatmap = smooth_heatmap(study)
        covering = cover(study, settings, heatmap)
        scores = score_bags(networks, study, covering, settings, device_config)
        row = aggregate_scores(
            manifest.members, [scores], [], ClinicalRecord(), study.metadata.volumes.gland_ml
        )
        adc = study.image[..., 2][study.gland.array > 0].astype(float)
        row |= {"study_id": info.study_id, "min_adc": adc.min(), "low_adc": np.percentile(adc, 1)}
        lesion_file = f"{info.patient_id}_{info.study_id}.nii.gz"
        lesion = read_mask(work_directory / "unseen" / "lesions" / lesion_file)
        if lesion.array.any():
            corners, patch_shape = covering.corners, settings.patch_shape
            top_box = get_patch_box(corners[scores.attention.argmax()], patch_shape)
            row["top_patch_hits"] = int(resample_mask(lesion, study.grid).array[top_box].any())
            top_finding = find_regions(study, heatmap, corners, patch_shape, scores.attention)[0]
            offsets = lesion.grid.to_lps(np.argwhere(lesion.array)) - top_finding.position_lps_mm
            row["finding_mm"] = np.linalg.norm(offsets, axis=1).min()
        for bag_index in range(random_bag_count):
            bag = sample_bag(stored_study.load_patch_source(), settings, rng)
            patches = torch.from_numpy(bag.patches)[None].to(device_config.device)
            with torch.no_grad(), device_config.autocast():
                row[f"random_{bag_index}"] = networks.cspca_network(patches).item()
        yield row


def format_estimate(estimate):
    """Return the value of `estimate` with its confidence interval."""
    return str(estimate)


def evaluate_full_model(work_directory):
    """Print the metrics of the full-size model, and of random bags and ADC baselines."""
    labels = read_labels(work_directory, "training")
    rows = train_and_score(work_directory, "full", labels, RANDOM_BAG_COUNT, **FULL_MODEL_SETTINGS)
    auroc = metrics.compute_auroc(rows.cspca, rows.cspca_risk, rows.patient_id)
    qwk = metrics.compute_qwk(rows.pirads, rows.pirads_predicted, rows.patient_id)
    print("csPCa AUROC", format_estimate(auroc))
    print("QWK", format_estimate(qwk))
    aurocs = [
        roc_auc_score(rows.cspca, rows[f"random_{index}"]) for index in range(RANDOM_BAG_COUNT)
    ]
    print(
        f"AUROC with one random bag {np.mean(aurocs):.3f} ({min(aurocs):.3f} to {max(aurocs):.3f})"
    )
    print(f"AUROC of the lowest ADC {roc_auc_score(rows.cspca, -rows.min_adc):.3f}")
    print(f"AUROC of its first percentile {roc_auc_score(rows.cspca, -rows.low_adc):.3f}")
    is_hit = rows[rows.cspca == 1].finding_mm <= 5
    print(f"Top finding within 5 mm of the lesion: {is_hit.sum()} of {len(is_hit)} with csPCa")


def compare_mil_modes(work_directory):
    """Print the PI-RADS agreement and localization rate of each MIL mode."""
    labels = read_labels(work_directory, "training").head(SMALL_MODEL_STUDY_COUNT)
    labels = labels.drop(columns="cspca")
    variants = [(mode, True) for mode in ("mean", "max", "att", "att_trans", "att_trans_pyramid")]
    print("| Mode | Heatmap | QWK | Top patch contains the lesion |\n|---|---|---|---|")
    for mode, use_heatmap in [*variants, ("att", False), ("att_trans", False)]:
        settings = SMALL_MODEL_SETTINGS | {"mil_mode": mode, "use_heatmap": use_heatmap}
        rows = train_and_score(work_directory, f"{mode}-{use_heatmap}", labels, **settings)
        qwk = cohen_kappa_score(rows.pirads, rows.pirads_predicted, weights="quadratic")
        heatmap_state, hit_rate = "on" if use_heatmap else "off", rows.top_patch_hits.mean()
        print(f"| `{mode}` | {heatmap_state} | {qwk:.2f} | {hit_rate:.0%} |", flush=True)


def evaluate_shuffled_labels(work_directory):
    """Print the AUROC of five models trained on permuted labels, which should be at chance."""
    labels = read_labels(work_directory, "training").head(SMALL_MODEL_STUDY_COUNT)
    label_columns, aurocs = ["pirads", "cspca"], []
    for seed in range(5):
        shuffled = labels.copy()
        shuffled[label_columns] = labels[label_columns].sample(frac=1, random_state=seed).to_numpy()
        rows = train_and_score(
            work_directory, f"shuffle-{seed}", shuffled, **SMALL_MODEL_SETTINGS, seed=seed
        )
        aurocs.append(roc_auc_score(rows.cspca, rows.cspca_risk))
    print(
        "AUROC", ", ".join(f"{auroc:.2f}" for auroc in aurocs), f"with mean {np.mean(aurocs):.2f}"
    )


EXPERIMENTS = {
    "full": evaluate_full_model,
    "modes": compare_mil_modes,
    "shuffles": evaluate_shuffled_labels,
}


def main():
    """Simulate and prepare the datasets that are not cached, and run the selected experiments."""
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("work_directory", type=Path, metavar="WORK")
    parser.add_argument("experiments", nargs="+", choices=EXPERIMENTS)
    arguments = parser.parse_args()
    logging.basicConfig(level="INFO", format="%(asctime)s %(message)s")
    for name, (count, seed) in COUNT_AND_SEED_BY_DATASET.items():
        dataset_directory = arguments.work_directory / name
        if not (dataset_directory / "labels.csv").exists():
            simulate(count, dataset_directory, seed=seed)
        cohort_directory = arguments.work_directory / f"{name}-cohort"
        prepare(dataset_directory / "images", cohort_directory, masks=dataset_directory / "masks")
    for name in arguments.experiments:
        EXPERIMENTS[name](arguments.work_directory)


if __name__ == "__main__":
    main()
