"""`train-segmenter`: from T2 volumes and their masks to gland segmenter weights."""

import logging
import shutil
from collections.abc import Sequence
from pathlib import Path

import torch

from prostate_mil.errors import InputError
from prostate_mil.networks.unet import GlandNetworks
from prostate_mil.preprocessing.study import DEFAULT_SEGMENTER_PATH
from prostate_mil.segmentation.segmenter import Segmenter, load_networks, save_networks
from prostate_mil.training.segmenter.inputs import (
    create_sample,
    read_image_and_mask,
    split_image_paths,
)
from prostate_mil.training.segmenter.scoring import Overlap, score_segmenter
from prostate_mil.training.segmenter.stage import (
    DEFAULT_LEARNING_RATE,
    FINE_TUNING_LEARNING_RATE,
    train_gland_networks,
)
from prostate_mil.utils.hashing import compute_fingerprint
from prostate_mil.utils.paths import Paths, to_path_list
from prostate_mil.utils.progress import track_progress

log = logging.getLogger(__name__)


def train_segmenter(
    folders: Paths,
    output: Path | str,
    *,
    steps: int = 6000,
    start_from: Path | str | None = None,
    fine_only: bool = False,
    hold_out: Sequence[str] = (),
    seed: int = 0,
) -> dict[Path, Overlap]:
    """Train the segmenter, and write weights for `--segmenter`. Call it again to resume.

    Args:
        folders: Directories that each have images/ with axial T2 volumes, and masks/ with files of
            the same names. A mask is binary, or labels the two zones. A directory that is listed
            twice is sampled twice as often.
        output: The new .safetensors file.
        steps: Optimizer steps of each fine network. The coarse network runs 30% as many.
        start_from: The initial weights: a file, or the string "builtin" for the built-in
            segmenter. By default they are random. Fine-tuning uses half the learning rate.
        fine_only: Keep the coarse network of `start_from` unchanged. Use it if images are cropped
            around the gland, since the coarse network must locate the gland in whole scans.
        hold_out: Glob patterns, such as `*/Case3?.nii.gz`, of images to score and not train on.
        seed: Determines the initial weights and the augmentation.

    Returns:
        The overlap on each held-out image. An image in which no gland is found has a Dice of 0.

    Raises:
        InputError: `output` exists, or an argument, image or mask cannot be used.
    """
    output = Path(output)
    if output.exists():
        raise InputError(f"{output} exists. Choose a new file for the weights.")
    if steps < 1:
        raise InputError(f"steps must be at least 1, got {steps}.")
    if fine_only and not start_from:
        raise InputError(
            "--fine-only needs --start-from, or the coarse network would keep its random weights."
        )
    training_paths, held_out_paths = split_image_paths(to_path_list(folders), hold_out)
    initial_weights = DEFAULT_SEGMENTER_PATH if start_from == "builtin" else start_from
    torch.manual_seed(seed)
    networks = load_networks(Path(initial_weights)) if initial_weights else GlandNetworks()
    samples = {
        path: create_sample(*read_image_and_mask(path))
        for path in track_progress(list(dict.fromkeys(training_paths)), "Reading")
    }
    log.info("Training on %d images, with %d held out.", len(samples), len(held_out_paths))

    image_names = [path.name for path in training_paths]
    fingerprint = compute_fingerprint(image_names, steps, str(start_from), fine_only, seed)
    work_directory = output.with_name(f"{output.name}.in-progress-{fingerprint[:8]}")
    train_gland_networks(
        networks,
        [samples[path] for path in training_paths],
        work_directory,
        steps=steps,
        seed=seed,
        learning_rate=FINE_TUNING_LEARNING_RATE if start_from else DEFAULT_LEARNING_RATE,
        fine_only=fine_only,
    )
    save_networks(networks, output)
    shutil.rmtree(work_directory)
    segmenter = Segmenter.from_file(output)
    return {path: score_segmenter(segmenter, *read_image_and_mask(path)) for path in held_out_paths}
