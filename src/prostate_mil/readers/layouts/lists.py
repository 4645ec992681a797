"""Studies whose files are listed explicitly: in a table of paths or a MONAI decathlon list."""

from collections.abc import Callable, Mapping
from datetime import date
from pathlib import Path

from prostate_mil.data.modality import Modality
from prostate_mil.data.study import StudyInfo
from prostate_mil.errors import InputError
from prostate_mil.readers.layouts import names
from prostate_mil.readers.layouts.directories import StudyKey, parse_image_path
from prostate_mil.readers.layouts.study import FileStudy, ImageCandidate, build_study_info
from prostate_mil.readers.source_files import SourceFile
from prostate_mil.tables.dates import create_date_parser
from prostate_mil.tables.decathlon import read_decathlon
from prostate_mil.tables.sheets import Sheet, read_sheet

_PATH_COLUMNS: dict[Modality, tuple[str, ...]] = {
    "t2": ("t2", "t2w", "image"),
    "dwi": ("dwi", "hbv"),
    "adc": ("adc",),
}
_OPTIONAL_COLUMNS = ("study_id", "patient_id", "accession", "study_date", "mask")


def find_studies_in_table(path: Path) -> list[FileStudy]:
    """Return the studies that the CSV, TSV or xlsx table at `path` lists."""
    columns = [*_OPTIONAL_COLUMNS, *(name for group in _PATH_COLUMNS.values() for name in group)]
    return _build_studies(read_sheet(path, columns), path, "row")


def find_studies_in_json(path: Path) -> list[FileStudy]:
    """Return the studies in the decathlon list at `path`."""
    columns, rows = read_decathlon(path)
    # `read_decathlon` sets study_id to the image's name, which `_infer_study_info` makes an alias.
    rows_without_ids = {number: row | {"study_id": ""} for number, row in rows.items()}
    return _build_studies(Sheet(columns, rows_without_ids), path, "entry")


def build_study_from_paths(t2: Path, dwi: Path | None, adc: Path) -> FileStudy:
    """Return the study that a table row with only these paths describes."""
    row = {"t2": str(t2), "dwi": str(dwi or ""), "adc": str(adc)}
    return _build_study(row, lambda cell: Path(cell).absolute(), None, "the argument list")


def _build_studies(table: Sheet, source: Path, row_noun: str) -> list[FileStudy]:
    def resolve_path(cell: str) -> Path:
        # The list may have been written on Windows.
        return source.parent / cell.replace("\\", "/")

    for modality, columns in _PATH_COLUMNS.items():
        if modality != "dwi" and not set(columns) & set(table.columns):
            raise InputError(
                f"{source} has no `{modality}` paths. A list of studies requires t2 (or image) and "
                "adc. For an nnU-Net dataset, pass its directory."
            )
    parse_date = create_date_parser(table.get_column("study_date"))
    studies: dict[str, FileStudy] = {}
    first_row_by_id: dict[str, int] = {}
    for row_number, row in table.rows.items():
        location = f"{source}, {row_noun} {row_number}"
        study_date = _parse_study_date(row.get("study_date"), parse_date, location)
        study = _build_study(row, resolve_path, study_date, location)
        # A list may contain one study twice, as when its test set repeats the validation set.
        if studies.setdefault(study.identity, study) is not study:
            continue
        study_id = row.get("study_id")
        if study_id and first_row_by_id.setdefault(study_id, row_number) != row_number:
            raise InputError(
                f"{location}: {row_noun} {first_row_by_id[study_id]} gives other files for study "
                f"{study_id}. Keep one of them, or give each its own study_id."
            )
    return list(studies.values())


def _build_study(
    row: Mapping[str, str],
    resolve_path: Callable[[str], Path],
    study_date: date | None,
    location: str,
) -> FileStudy:
    """Return the study in `row`. Error messages refer to the row as `location`."""
    cells = {
        modality: next((row[column] for column in columns if row.get(column)), "")
        for modality, columns in _PATH_COLUMNS.items()
    }
    images, errors = [], {}
    for modality, cell in cells.items():
        if modality == "dwi" and not cell:
            continue
        path = resolve_path(cell)
        if not names.is_image(cell):
            errors[modality] = (
                f"{location} names no NIfTI, NRRD or MHA file for the {modality.upper()}."
            )
            continue
        name = names.parse_name(names.get_image_stem(path.name))
        try:
            images.append(
                ImageCandidate(SourceFile.from_path(path), modality, name.b_value if name else None)
            )
        except (OSError, ValueError):
            errors[modality] = f"{path} does not exist. Correct {location}."
    info = _infer_study_info(row, resolve_path(cells["t2"]), study_date)
    mask = resolve_path(row["mask"]) if row.get("mask") else None
    return FileStudy(info, images, repr((info.study_id, *cells.values())), mask, errors)


def _infer_study_info(row: Mapping[str, str], t2: Path, study_date: date | None) -> StudyInfo:
    """Return the IDs in `row`, defaulting to those that directory discovery gives `t2`."""
    stem = names.get_image_stem(t2.name)
    directory, name = parse_image_path(t2) or (t2.parent, None)
    if name:
        key = StudyKey(directory, name.prefix or name.suffix)
    else:
        key = StudyKey(directory, "" if names.is_generic_stem(stem) else stem)
    info = build_study_info(key.name, stem) if key.text else build_study_info(key.name)
    patient_id = row.get("patient_id")
    if study_id := row.get("study_id"):
        info = build_study_info(study_id)
    elif patient_id and patient_id != info.patient_id:
        study_name = f"{patient_id}_{study_date:%Y%m%d}" if study_date else patient_id
        info = build_study_info(study_name, key.name)
    row_values = {
        "patient_id": patient_id or info.patient_id,
        "accession": row.get("accession") or None,
        "study_date": study_date,
    }
    return info.model_copy(update=row_values)


def _parse_study_date(
    cell: str | None, parse_date: Callable[[str], frozenset[date]], location: str
) -> date | None:
    if not cell:
        return None
    try:
        (study_date,) = parse_date(cell)
    except ValueError:
        raise InputError(
            f"{location}: study_date {cell!r} is invalid or ambiguous. Write it as YYYY-MM-DD."
        ) from None
    return study_date
