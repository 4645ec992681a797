"""The figures of the gland segmenter's model card."""

import csv
import time
from collections import defaultdict
from pathlib import Path
from statistics import mean, median

import numpy as np

from benchmarks.inputs import Inputs
from prostate_mil.image.geometry import Mask
from prostate_mil.image.io import read_mask, read_volume
from prostate_mil.image.resampling import resample_mask
from prostate_mil.preprocessing.study import DEFAULT_SEGMENTER_PATH
from prostate_mil.readers.discovery import find_studies
from prostate_mil.segmentation.segmenter import Segmenter
from prostate_mil.simulation.patient import make_phantom
from prostate_mil.training.segmenter.scoring import (
    Overlap,
    compute_lesion_coverage,
    predict_mask_or_empty,
)

HELD_OUT_FOLD = "0"
MARGINS_MM = (0, 3, 4, 5)
PHANTOM_COUNT = 60


def main(inputs: Inputs) -> None:
    """Print the accuracy, rejection counts and speed of the built-in segmenter."""
    segmenter = Segmenter.from_file(DEFAULT_SEGMENTER_PATH)
    data_directory = inputs.prostatex.parent
    cohort_directory = data_directory / "prostatex-cohort"
    folds = read_column(cohort_directory / "labels.csv", "fold")
    masks = segment_cohort(segmenter, cohort_directory, list(folds))
    held_out_masks = {key: mask for key, mask in masks.items() if folds[key] == HELD_OUT_FOLD}
    print_overlaps(
        {f"PROSTATEx fold {HELD_OUT_FOLD}": score_cohort(held_out_masks, cohort_directory)}
        | score_picai_sample(segmenter, data_directory / "picai")
    )
    print_lesion_coverage(held_out_masks, cohort_directory)
    print_dicom_agreement(segmenter, inputs.prostatex / "dicom", masks, cohort_directory)
    rejected_count = sum(not mask.array.any() for mask in masks.values())
    print(f"Rejected {rejected_count} of {len(masks)} PROSTATEx patients.")
    rejected_count = sum(
        not predict_mask_or_empty(segmenter, make_phantom(index).study.t2).array.any()
        for index in range(PHANTOM_COUNT)
    )
    print(f"Rejected {rejected_count} of {PHANTOM_COUNT} phantoms.")


def read_column(path: Path, column: str) -> dict[str, str]:
    """Return `column` of the CSV file at `path`, by study ID."""
    with path.open(newline="") as file:
        return {row["study_id"]: row[column] for row in csv.DictReader(file)}


def segment_cohort(segmenter: Segmenter, directory: Path, study_ids: list[str]) -> dict[str, Mask]:
    """Return the predicted mask of each of `study_ids`. That of a rejected study is empty."""
    return {
        study_id: predict_mask_or_empty(
            segmenter, read_volume(directory / "images" / f"{study_id}_t2.nii.gz")
        )
        for study_id in study_ids
    }


def compare_with_file(predicted: Mask, reference_path: Path) -> Overlap:
    """Return the overlap of `predicted` with the mask at `reference_path`."""
    return Overlap.from_masks(predicted, resample_mask(read_mask(reference_path), predicted.grid))


def score_cohort(masks: dict[str, Mask], directory: Path) -> list[Overlap]:
    """Return the overlap of each of `masks` whose study has a zone mask in `directory`."""
    return [
        compare_with_file(mask, path)
        for study_id, mask in masks.items()
        if (path := directory / "zones" / f"{study_id}.nii.gz").exists()
    ]


def score_picai_sample(segmenter: Segmenter, directory: Path) -> dict[str, list[Overlap]]:
    """Return the overlaps with the gland masks of the PI-CAI sample, by hospital."""
    hospitals = read_column(directory / "marksheet.csv", "center")
    overlaps = defaultdict(list)
    for path in sorted((directory / "sample" / "gland").iterdir()):
        name = path.name.removesuffix(".nii.gz")
        t2 = read_volume(directory / "sample" / "images" / f"{name}_t2w.mha")
        overlap = compare_with_file(predict_mask_or_empty(segmenter, t2), path)
        overlaps[f"PI-CAI {hospitals[name.split('_')[1]]}"].append(overlap)
    return overlaps


def print_overlaps(overlaps_by_dataset: dict[str, list[Overlap]]) -> None:
    """Print a Markdown table with one row for each dataset."""
    print(
        "\n| Test set | Scans | Mean Dice | Lowest | Median absolute volume error "
        "| Mean volume error | Peripheral-zone Dice |\n|---|---|---|---|---|---|---|"
    )
    for name, overlaps in overlaps_by_dataset.items():
        dice, errors, peripheral = zip(*overlaps, strict=True)
        zones = (
            "" if None in peripheral else f"{mean(peripheral):.3f} (lowest {min(peripheral):.2f})"
        )
        print(
            f"| {name} | {len(dice)} | {mean(dice):.3f} | {min(dice):.3f} "
            f"| {median(map(abs, errors)):.1%} | {mean(errors):+.1%} | {zones} |"
        )


def print_lesion_coverage(masks: dict[str, Mask], directory: Path) -> None:
    """Print the fraction of cancer volume within each of `MARGINS_MM` of the predicted gland."""
    fractions, volumes_ml = [], []
    for study_id, mask in masks.items():
        lesions = resample_mask(read_mask(directory / "lesions" / f"{study_id}.nii.gz"), mask.grid)
        if lesions.array.any():
            fractions.append(compute_lesion_coverage(mask, lesions, MARGINS_MM))
            volumes_ml.append(lesions.get_volume_ml())
    headers = " | ".join(f"{margin} mm" for margin in MARGINS_MM)
    print(f"\n| Cancer volume of {len(fractions)} patients within | {headers} |")
    print("|---" * (1 + len(MARGINS_MM)) + "|")
    for name, row in {
        "Pooled": np.average(fractions, axis=0, weights=volumes_ml),
        "Mean per patient": np.mean(fractions, axis=0),
        "Lowest": np.min(fractions, axis=0),
    }.items():
        print(f"| {name} | {' | '.join(f'{fraction:.1%}' for fraction in row)} |", flush=True)


def print_dicom_agreement(
    segmenter: Segmenter, dicom_directory: Path, masks: dict[str, Mask], cohort_directory: Path
) -> None:
    """Compare segmentations of whole DICOM scans with `masks`, those of their cropped copies."""
    dicom_masks, seconds = {}, []
    for study in find_studies(dicom_directory):
        t2, study_id = study.load().t2, study.info.patient_id
        start = time.process_time()
        predicted = predict_mask_or_empty(segmenter, t2)
        seconds.append(time.process_time() - start)
        dicom_masks[study_id] = resample_mask(predicted, masks[study_id].grid)
    cropped_masks = {study_id: masks[study_id] for study_id in dicom_masks}
    print_overlaps(
        {
            "DICOM": score_cohort(dicom_masks, cohort_directory),
            "Cropped": score_cohort(cropped_masks, cohort_directory),
            "DICOM against cropped": [
                Overlap.from_masks(mask, masks[study_id]) for study_id, mask in dicom_masks.items()
            ],
        }
    )
    print(f"\nMedian CPU time of a DICOM scan: {median(seconds):.2f} s.")
