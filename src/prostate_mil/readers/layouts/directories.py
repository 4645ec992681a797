"""Discovery of studies among image files, by file and directory names."""

import json
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from functools import cache
from pathlib import Path
from typing import NamedTuple

from prostate_mil.data.modality import ALL_MODALITIES, REQUIRED_MODALITIES
from prostate_mil.errors import InputError
from prostate_mil.image import limits
from prostate_mil.readers.layouts import names
from prostate_mil.readers.layouts.names import ParsedFilename
from prostate_mil.readers.layouts.study import FileStudy, ImageCandidate, build_study_info
from prostate_mil.readers.source_files import SourceFile

_NNUNET_CHANNEL = re.compile(r"(.+)_(\d{4})")
_NO_CHANNEL_ORDER_MESSAGE = (
    "its files are numbered as for nnU-Net, but no dataset.json beside or above them names "
    "the channels T2, ADC and any DWI. Add one."
)


type _ParsedFile = tuple[SourceFile, Path, ParsedFilename]
"""A file, the directory of its study, and its parsed name."""


class StudyKey(NamedTuple):
    """The key by which image files are grouped into studies."""

    directory: Path
    text: str
    """The study's name within `directory`. It is empty if the directory holds only this study."""

    @property
    def name(self) -> str:
        return self.text or self.directory.name

    @property
    def qualified_name(self) -> str:
        return f"{self.directory.name if self.text else self.directory.parent.name}_{self.name}"


def find_studies_in_directories(files: Sequence[SourceFile]) -> list[FileStudy]:
    """Return the studies among the NIfTI, NRRD and MHA files in `files`."""
    get_channels = _create_channel_lookup(files)
    parsed_files: list[_ParsedFile] = []
    channels_by_key: dict[StudyKey, set[str]] = defaultdict(set)
    for file in files:
        if not names.is_image(file.member or file.path):
            continue
        path = file.location
        if names.is_excluded_directory(path.parent.name):
            continue
        channel = _NNUNET_CHANNEL.fullmatch(names.get_image_stem(path.name))
        if channel and (sequence := get_channels(path.parent).get(int(channel[2]))):
            parsed_files.append(
                (file, path.parent, sequence._replace(prefix=channel[1], suffix=""))
            )
        elif (parsed_path := parse_image_path(path)) and not names.is_excluded_image(
            parsed_path[1]
        ):
            parsed_files.append((file, *parsed_path))
        elif channel:
            channels_by_key[StudyKey(path.parent, channel[1])].add(channel[2])

    images_by_key = _group_by_study(_keep_complete_directories(parsed_files))
    unordered_keys = [
        key
        for key, channels in channels_by_key.items()
        if channels in ({"0000", "0001"}, {"0000", "0001", "0002"}) and key not in images_by_key
    ]
    name_counts = Counter(key.name for key in (*images_by_key, *unordered_keys))
    return [
        FileStudy(
            build_study_info(key.qualified_name if name_counts[key.name] > 1 else key.name),
            images_by_key.get(key, []),
            identity=f"{key.directory}/{key.text}",
            errors=dict.fromkeys(ALL_MODALITIES, _NO_CHANNEL_ORDER_MESSAGE)
            if key in unordered_keys
            else {},
        )
        for key in (*images_by_key, *unordered_keys)
    ]


def parse_image_path(path: Path) -> tuple[Path, ParsedFilename] | None:
    """Return the study directory and parsed name of `path`, or None if it names no sequence."""
    stem = names.get_image_stem(path.name)
    file_name, directory_name = names.parse_name(stem), names.parse_name(path.parent.name)
    if file_name:
        is_sequence_directory = (
            directory_name is not None and directory_name.modality == file_name.modality
        )
        return path.parents[1 if is_sequence_directory else 0], file_name
    if directory_name:
        # One directory per sequence, such as t2/case7.nii.gz, or case7/t2/image.nii.gz.
        study_name = directory_name.prefix if names.is_generic_stem(stem) else stem
        return path.parents[1], directory_name._replace(prefix=study_name)
    return None


def _keep_complete_directories(parsed_files: list[_ParsedFile]) -> list[_ParsedFile]:
    """Treat a directory with both T2 and ADC as a study's, even if its name has a modality."""
    parents = [file.location.parent for file, _, _ in parsed_files]
    modalities_by_parent = defaultdict(set)
    for parent, (_, _, name) in zip(parents, parsed_files, strict=True):
        modalities_by_parent[parent].add(name.modality)
    return [
        (
            file,
            parent if modalities_by_parent[parent] >= {*REQUIRED_MODALITIES} else directory,
            name,
        )
        for parent, (file, directory, name) in zip(parents, parsed_files, strict=True)
    ]


def _group_by_study(
    parsed_files: list[_ParsedFile],
) -> dict[StudyKey, list[ImageCandidate]]:
    # In `t2_x`, x is a study name if another sequence has it too, else a variant of the T2.
    modalities_by_suffix = defaultdict(set)
    for _, directory, name in parsed_files:
        if not name.prefix:
            modalities_by_suffix[directory, name.suffix].add(name.modality)
    images_by_key: dict[StudyKey, list[ImageCandidate]] = defaultdict(list)
    for file, directory, name in parsed_files:
        has_study_suffix = not name.prefix and len(modalities_by_suffix[directory, name.suffix]) > 1
        rank = (has_study_suffix or not name.suffix, name.has_high_b_keyword, name.b_value or 0)
        key = StudyKey(directory, name.suffix if has_study_suffix else name.prefix)
        images_by_key[key].append(ImageCandidate(file, name.modality, name.b_value, rank))
    return dict(images_by_key)


def _create_channel_lookup(
    files: Sequence[SourceFile],
) -> Callable[[Path], dict[int, ParsedFilename]]:
    """Return a function that reads the nnU-Net channels from a directory or from its parent."""
    dataset_files = {f.location: f for f in files if (f.member or f.path).endswith("dataset.json")}

    @cache
    def get_channels(directory: Path) -> dict[int, ParsedFilename]:
        for path in (directory / "dataset.json", directory.parent / "dataset.json"):
            if path in dataset_files or path.is_file():
                return _read_channels(dataset_files.get(path) or SourceFile.from_path(path))
        return {}

    return get_channels


def _read_channels(file: SourceFile) -> dict[int, ParsedFilename]:
    try:
        dataset = json.loads(file.read(limits.MAX_HEADER_BYTES))
        channels = dataset.get("channel_names") or dataset.get("modality") or {}
        parsed = {int(index): names.parse_name(name) for index, name in channels.items()}
    except (OSError, ValueError, AttributeError, TypeError, RecursionError) as error:
        raise InputError(
            f'{file.location} cannot be read. Expected JSON with "channel_names" such as '
            '{"0": "T2", "1": "ADC", "2": "DWI"}.'
        ) from error
    return {
        index: name for index, name in parsed.items() if name and not names.is_excluded_image(name)
    }
