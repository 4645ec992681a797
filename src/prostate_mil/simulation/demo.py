"""The training settings and the output directory of the demo."""

import shutil
from pathlib import Path
from typing import Any, NamedTuple

from prostate_mil.utils.paths import check_directory_empty

DEMO_SETTINGS: dict[str, Any] = {
    "backbone": "resnet18_2d",
    "pretrained": False,
    "trans_blocks": 1,
    "tile_count": 12,
    "epochs": 8,
    "warmup_epochs": 3,
    "test_fraction": 0,
    "validation_fraction": 0.2,
}

_MARKER_FILE = ".prostate-mil-demo"


class DemoDirectories(NamedTuple):
    """The subdirectories of the demo's output. The field names are their names on disk."""

    training: Path
    unseen: Path
    cohort: Path
    model: Path
    results: Path
    evaluation: Path


def initialize_demo_directory(output_directory: Path) -> DemoDirectories:
    """Create `output_directory`, or delete a previous demo's output in it.

    Raises:
        InputError: `output_directory` is not empty, and was not created by the demo.
    """
    directories = DemoDirectories(*(output_directory / name for name in DemoDirectories._fields))
    marker_path = output_directory / _MARKER_FILE
    if marker_path.exists():
        for directory in directories:
            shutil.rmtree(directory, ignore_errors=True)
    else:
        check_directory_empty(output_directory, "demo")
    output_directory.mkdir(parents=True, exist_ok=True)
    marker_path.touch()
    return directories
