"""Reading a MONAI decathlon list as a table."""

import json
import re
from pathlib import Path, PureWindowsPath

from prostate_mil.errors import InputError
from prostate_mil.tables.reader import MAX_ROWS, read_text
from prostate_mil.tables.sheets import Sheet

_SPLIT_KEYS = ("train", "training", "val", "validation", "test")


def read_decathlon(path: Path) -> Sheet:
    """Return one row per entry, numbered from 1, with the entry's keys, `study_id` and `split`.

    Raises:
        InputError: `path` is not JSON, has no entries or too many, or an entry has no `image`.
    """
    try:
        document = json.loads(read_text(path))
    except (json.JSONDecodeError, RecursionError) as error:
        raise InputError(f"{path} is not valid JSON: {error}.") from error
    entries = [
        (split, entry if isinstance(entry, dict) else {"image": entry})
        for split, split_entries in (document.items() if isinstance(document, dict) else ())
        if split.lower() in _SPLIT_KEYS and isinstance(split_entries, list)
        for entry in split_entries
    ]
    if not entries:
        raise InputError(f"{path} is not a decathlon list: it has no train or test entries.")
    if len(entries) > MAX_ROWS:
        raise InputError(f"{path} has more than {MAX_ROWS:,} entries, the limit for a table.")

    rows = []
    for entry_number, (split, entry) in enumerate(entries, start=1):
        if not isinstance(entry.get("image"), str):
            raise InputError(f"{path}, entry {entry_number}: 'image' must be the path of one file.")
        cells = {
            key.lower(): str(value).strip() for key, value in entry.items() if value is not None
        }
        rows.append({"study_id": _parse_study_id(entry["image"]), **cells, "split": split})
    columns = tuple({key: None for row in rows for key in row})
    nonempty_cells = ({key: text for key, text in row.items() if text} for row in rows)
    return Sheet(columns, dict(enumerate(nonempty_cells, start=1)))


def _parse_study_id(image_path: str) -> str:
    """Return `case7` for `case7.nii.gz`, `case7_t2w.mha` or `case7/t2.nrrd`."""
    path = PureWindowsPath(image_path)  # Accepts both slashes and backslashes.
    return re.sub(r"(?i)((^|[_-])t2w?)?\.[a-z]+(\.gz)?$", "", path.name) or path.parent.name
