"""Matching of mask files to studies by file name."""

import logging
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path

from prostate_mil.data.study import StudyInfo
from prostate_mil.errors import InputError
from prostate_mil.readers.layouts.names import get_image_stem, is_image, strip_mask_words
from prostate_mil.readers.source_files import list_files
from prostate_mil.utils.files import decode_file_name

log = logging.getLogger(__name__)


def match_masks(directories: Sequence[Path], studies: Sequence[StudyInfo]) -> dict[str, Path]:
    """Return the path of each study's mask in `directories`, by study ID.

    A file is named by a study's ID or alias or, if the patient has one study, by the patient's ID.
    A suffix such as `_mask` is allowed, and `<ID>/gland.nii.gz` is matched by its directory.

    Raises:
        InputError: A directory does not exist, a mask matches several studies, or two different
            files match one study.
    """
    by_study: dict[str, set[str]] = defaultdict(set)
    by_patient: dict[str, set[str]] = defaultdict(set)
    for study in studies:
        by_patient[study.patient_id.casefold()].add(study.study_id)
        for name in (study.study_id, *study.aliases):
            by_study[name.casefold()].add(study.study_id)

    masks: dict[str, Path] = {}
    for path in _iter_image_paths(directories):
        stem, directory_name = map(decode_file_name, (get_image_stem(path.name), path.parent.name))
        names = (stem.casefold(), (strip_mask_words(stem) or directory_name).casefold())
        study_ids = next(
            (index[name] for name in names for index in (by_study, by_patient) if name in index),
            set(),
        )
        if len(study_ids) > 1:
            raise InputError(
                f"The mask {path} could belong to {' or '.join(sorted(study_ids))}. "
                "Rename it to one of these study IDs."
            )
        for study_id in study_ids:
            # Directories that overlap, or link to each other, list one file several times.
            if not masks.setdefault(study_id, path).samefile(path):
                raise InputError(
                    f"Both {masks[study_id]} and {path} are masks of {study_id}. Keep one of them."
                )
    if directories and len(masks) < len(studies):
        log.warning(
            "%s %s masks for %d of the %d studies.",
            " and ".join(map(str, directories)),
            "has" if len(directories) == 1 else "have",
            len(masks),
            len(studies),
        )
    return masks


def _iter_image_paths(directories: Sequence[Path]) -> Iterator[Path]:
    for directory in directories:
        if not directory.is_dir():
            raise InputError(f"The mask directory {directory} does not exist.")
        for file in list_files(directory.absolute()).files:
            if not file.member and is_image(file.path):
                yield Path(file.path)
