"""Discovery of the detection maps that lie beside a predictions table."""

import re
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from prostate_mil.data.study import StudyInfo
from prostate_mil.errors import InputError
from prostate_mil.model_store.training_registry import HELD_OUT_DIRECTORY
from prostate_mil.readers.layouts.names import get_image_stem, is_image

_MAP_STEM = re.compile(r"(?:(?P<name>.+?)[_\-.])?detection(?:[_-]?map)?", re.IGNORECASE)


def find_detection_maps(directory: Path, studies: Sequence[StudyInfo]) -> dict[str, Path]:
    """Return the detection map of each study that has one, by study ID.

    A map is `<id>/detection.nii.gz` or `<id>_detection_map.nii.gz`, in `directory` or in its
    `held-out` subdirectory, in any supported image format. `<id>` is a study's ID or alias or, if
    the patient has one study, the patient's ID.

    Raises:
        InputError: A study has two maps under the same name.
    """
    paths_by_name: dict[str, list[Path]] = {}
    for root in (directory, directory / HELD_OUT_DIRECTORY):
        for entry in _list_directory(root):
            for path in _list_directory(entry) or [entry]:
                match = _MAP_STEM.fullmatch(get_image_stem(path.name))
                if match and is_image(path.name) and (path is not entry or match["name"]):
                    name = match["name"] if path is entry else entry.name
                    paths_by_name.setdefault(name.casefold(), []).append(path)

    name_counts = Counter(name for study in studies for name in _list_names(study))
    maps = {}
    for study in studies:
        own_name, *other_names = _list_names(study)
        names = [own_name, *(name for name in other_names if name_counts[name] == 1)]
        paths = next((paths_by_name[name] for name in names if name in paths_by_name), [])
        if len(paths) > 1:
            raise InputError(
                f"Both {paths[0]} and {paths[1]} are detection maps of {study.study_id}. "
                "Keep one of them."
            )
        if paths:
            maps[study.study_id] = paths[0]
    return maps


def _list_names(study: StudyInfo) -> list[str]:
    names = (study.study_id, *study.aliases, study.patient_id)
    return list(dict.fromkeys(name.casefold() for name in names))


def _list_directory(directory: Path) -> list[Path]:
    """Return the entries of `directory`, or nothing if it is a file, absent or inaccessible."""
    with suppress(OSError):
        return sorted(directory.iterdir())
    return []
