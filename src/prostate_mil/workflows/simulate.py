"""`simulate`: write phantom studies with known labels."""

from functools import partial
from pathlib import Path

from prostate_mil.errors import InputError
from prostate_mil.simulation.dataset import write_labels, write_phantom
from prostate_mil.simulation.patient import MAX_PATIENTS
from prostate_mil.utils.parallel import run_jobs
from prostate_mil.utils.paths import check_directory_empty
from prostate_mil.utils.progress import track_progress


def simulate(count: int, output: Path | str, *, seed: int = 0, workers: int | None = None) -> Path:
    """Write phantoms to `images/`, `masks/`, `lesions/` and `labels.csv`, with PI-CAI's file names.

    Args:
        count: The number of phantoms.
        output: The output directory, which must be new or empty.
        seed: The same seed gives the same phantoms. Different seeds share no patient ID.
        workers: The number of worker processes, or None to select it automatically.

    Returns:
        The absolute path of `output`.

    Raises:
        InputError: `count` or `seed` is out of range, or `output` is not empty.
    """
    output_directory = Path(output).absolute()
    if not 1 <= count <= MAX_PATIENTS:
        raise InputError(f"count must be from 1 to {MAX_PATIENTS:,}, got {count}.")
    if seed < 0:
        raise InputError(f"seed must be 0 or greater, got {seed}.")
    check_directory_empty(output_directory, "phantoms")
    run_job = partial(write_phantom, seed=seed, output_directory=output_directory)
    label_rows = run_jobs(run_job, range(count), run_job, workers, isolate=count > 1)
    write_labels(track_progress(label_rows, "Simulating", count), output_directory)
    return output_directory
