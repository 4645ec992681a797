"""The detection maps of a model's held-out studies, which `evaluate --lesion-masks` reads."""

import logging
from collections.abc import Mapping
from pathlib import Path

from prostate_mil.cohort.store import StoredStudy
from prostate_mil.image.geometry import Volume
from prostate_mil.model_store.training_registry import HELD_OUT_DIRECTORY
from prostate_mil.utils.files import write_atomically

log = logging.getLogger(__name__)


def write_held_out_detections(
    detections: Mapping[StoredStudy, Volume], model_directory: Path
) -> None:
    """Write each of `detections` on its study's source grid. Without SimpleITK, warn instead."""
    try:
        from prostate_mil.writers.nifti import write_detection
    except ImportError:
        log.warning("The held-out detection maps are not written, as SimpleITK is not installed.")
        return
    with write_atomically(model_directory / HELD_OUT_DIRECTORY) as temporary_path:
        for study, detection in detections.items():
            directory = temporary_path / study.directory.name
            directory.mkdir(parents=True)
            write_detection(detection, study.load().display_images.source_grid, directory)
