"""Reading the segmenter's training images and masks. Unlike training, this needs SimpleITK."""

from collections.abc import Sequence
from fnmatch import fnmatch
from pathlib import Path

import torch

from prostate_mil.data.prepared import TRANSITION_ZONE
from prostate_mil.errors import InputError, StudyError
from prostate_mil.image.geometry import Mask, Volume
from prostate_mil.image.io import read_mask, read_volume
from prostate_mil.image.resampling import resample_mask
from prostate_mil.preprocessing.quality_control import replace_non_finite
from prostate_mil.readers.layouts.names import is_image
from prostate_mil.segmentation import transforms
from prostate_mil.segmentation.masks import normalize_mask
from prostate_mil.training.segmenter.sample import SegmentationSample


def split_image_paths(
    directories: Sequence[Path], hold_out_patterns: Sequence[str]
) -> tuple[list[Path], list[Path]]:
    """Return the training images and the held-out images in `images/` of each directory.

    Raises:
        InputError: An image has no mask, the patterns match nothing, or no training image is left.
    """
    paths = [path for directory in directories for path in _list_image_paths(directory)]
    held_out_paths = [
        path
        for path in dict.fromkeys(paths)
        if any(fnmatch(path.as_posix(), f"*{pattern}") for pattern in hold_out_patterns)
    ]
    if hold_out_patterns and not held_out_paths:
        raise InputError(
            f"--hold-out {', '.join(hold_out_patterns)} matches none of the {len(paths)} images."
        )
    training_paths = [path for path in paths if path not in held_out_paths]
    if not training_paths:
        raise InputError(
            f"Training needs at least one image, but {len(held_out_paths)} of {len(paths)} are "
            "held out. Add images, or narrow --hold-out."
        )
    return training_paths, held_out_paths


def read_image_and_mask(image_path: Path) -> tuple[Volume, Mask]:
    """Return the T2 at `image_path`, and its normalized mask from the `masks/` directory."""
    try:
        t2 = replace_non_finite(read_volume(image_path))
        return t2, normalize_mask(read_mask(_get_mask_path(image_path)), t2.grid)[0]
    except StudyError as error:
        raise InputError(f"{image_path}: {error}") from error


def create_sample(t2: Volume, mask: Mask) -> SegmentationSample:
    """Preprocess `t2` and resample `mask`, which is binary or has both zones, to match it."""
    image = transforms.preprocess_t2(t2)
    mask = resample_mask(mask, image.grid)
    center_index, roi_side_mm = transforms.get_gland_roi(mask)
    return SegmentationSample(
        image=torch.from_numpy(image.array).half(),
        labels=torch.from_numpy(mask.array),
        spacing_mm=image.grid.spacing_mm,
        center_index=center_index,
        roi_side_mm=roi_side_mm,
        top_slice=mask.get_bounding_box()[0].stop - 1,
        has_zones=bool((mask.array == TRANSITION_ZONE).any()),
    )


def _list_image_paths(directory: Path) -> list[Path]:
    paths = sorted(path for path in directory.glob("images/[!.]*") if is_image(path.name))
    if not paths:
        raise InputError(f"{directory / 'images'} holds no NIfTI, NRRD or MHA file.")
    for path in paths:
        if not _get_mask_path(path).is_file():
            raise InputError(f"{path} has no mask: {_get_mask_path(path)} does not exist.")
    return paths


def _get_mask_path(image_path: Path) -> Path:
    return image_path.parent.with_name("masks") / image_path.name
