"""The files of a WSAttention-Prostate clone that `import-model` reads."""

from pathlib import Path

from prostate_mil.errors import InputError
from prostate_mil.model_store.manifest import reject_lfs_pointer
from prostate_mil.utils.hashing import compute_file_digest

_RELATIVE_PATHS = {
    "pirads": "models/pirads.pt",
    "cspca": "models/cspca_model.pth",
    "t2": "dataset/t2_reference.nrrd",
    "dwi": "dataset/dwi_reference.nrrd",
    "adc": "dataset/adc_reference.nrrd",
    "mask": "dataset/prostate_segmentation_reference.nrrd",
}


def find_clone_files(clone_directory: Path) -> dict[str, Path]:
    """Return the paths of `pirads`, `cspca`, `t2`, `dwi`, `adc` and `mask` in `clone_directory`.

    Raises:
        InputError: A file is missing, or is a Git LFS pointer.
    """
    missing = [path for path in _RELATIVE_PATHS.values() if not (clone_directory / path).is_file()]
    if missing:
        raise InputError(
            f"{clone_directory} is not a complete clone of WSAttention-Prostate: it lacks "
            f"{', '.join(missing)}. Clone the repository again, with Git LFS."
        )
    paths = {name: clone_directory / path for name, path in _RELATIVE_PATHS.items()}
    for path in paths.values():
        reject_lfs_pointer(path)
    return paths


def compute_clone_checksums(clone_directory: Path) -> dict[str, str]:
    """Return the SHA-256 of each imported file, keyed by its path within `clone_directory`."""
    return {path: compute_file_digest(clone_directory / path) for path in _RELATIVE_PATHS.values()}
