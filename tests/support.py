"""Helpers that tests of several packages share."""

import csv
import signal
import subprocess
import sys
import time
from functools import cache, partial

import numpy as np
from typer.testing import CliRunner

from prostate_mil.cli.app import app
from prostate_mil.image.geometry import Grid
from prostate_mil.image.io import read_mask
from prostate_mil.readers.discovery import find_studies

TINY_SETTINGS = {
    "backbone": "resnet18_2d",
    "mil_mode": "att",
    "pretrained": False,
    "tile_count": 6,
    "tile_size": 48,
    "epochs": 2,
    "warmup_epochs": 1,
    "stage2_bags": 2,
}


def read_csv_rows(path):
    with path.open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def compute_dice(a, b):
    return 2 * np.sum((a > 0) & (b > 0)) / (np.sum(a > 0) + np.sum(b > 0))


def permute_axes(image, order, flips=()):
    """Return the same image in patient space, stored with its axes flipped and then permuted."""
    steps, first = image.grid.steps_mm.copy(), np.zeros(3)
    for axis in flips:
        steps[axis] *= -1
        first[axis] = image.grid.shape[axis] - 1
    array = np.flip(image.array, flips).transpose(order)
    return type(image)(
        array, Grid.from_steps(array.shape, image.grid.to_lps(first), steps[list(order)])
    )


def translate_image(image, offset_lps_mm):
    """Return the same voxels, translated in patient space."""
    grid = image.grid
    return type(image)(
        image.array, Grid.from_steps(grid.shape, grid.origin_lps_mm + offset_lps_mm, grid.steps_mm)
    )


@cache
def load_real_study(real_data, index):
    """Return a PROSTATEx study and its zones."""
    directory, name = real_data / "prostatex", f"ProstateX-{index:04}"
    (source,) = find_studies(directory / "dicom" / name)
    return source.load(), read_mask(directory / "zones" / f"{name}.nii.gz")


def invoke_cli(*arguments):
    """Run the command line in this process."""
    return CliRunner().invoke(
        app, [str(argument) for argument in arguments], catch_exceptions=False
    )


def start_cli_process(*arguments, **options):
    """Start the command line in a process group of its own."""
    command = [sys.executable, "-m", "prostate_mil", *map(str, arguments)]
    return subprocess.Popen(
        command,
        stderr=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        text=True,
        start_new_session=True,
        # A background job ignores SIGINT, and its children would inherit that.
        **{"preexec_fn": partial(signal.signal, signal.SIGINT, signal.SIG_DFL)} | options,
    )


def wait_until(condition, process, timeout_seconds=180):
    deadline = time.monotonic() + timeout_seconds
    while not condition():
        assert process.poll() is None, process.stderr.read()
        assert time.monotonic() < deadline
        time.sleep(0.003)
