"""Reading a predictions table written by this package or by another tool."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from prostate_mil.data.study import StudyInfo, parse_picai_ids
from prostate_mil.errors import InputError
from prostate_mil.evaluation.results import ThresholdSource
from prostate_mil.tables import parsers
from prostate_mil.tables.labels import PIRADS_COLUMNS, read_pirads
from prostate_mil.tables.reader import normalize_column_name
from prostate_mil.tables.table import RowKey, Table, read_tables

_COLUMNS = (
    *("cspca_risk", "cspca_threshold", "cspca_target_sensitivity", "cspca_risk_clinical"),
    *(*PIRADS_COLUMNS, "psa_density", "gland_ml", "status", "seen_in_training", "model_caveat"),
)
_DEFAULT_RISK_THRESHOLD = 0.5
_DEFAULT_MIN_PIRADS = 3


@dataclass(frozen=True)
class PredictionRow:
    """The predictions for one study."""

    study: StudyInfo
    score: float | None
    """Increases with the likelihood of csPCa. It need not be a probability."""
    threshold: float | None
    """The lowest `score` that is called positive."""
    target_sensitivity: float | None
    """The sensitivity for which training selected `threshold`."""
    clinical_risk: float | None
    pirads: int | None
    psa_density: float | None
    gland_ml: float | None
    failed: bool
    seen_in_training: bool | None


@dataclass(frozen=True)
class PredictionTable:
    """The rows of a predictions table, and the properties of its score column."""

    path: Path
    name: str
    """The file name, with as many parent directories as distinguish it from the other tables."""
    rows: tuple[PredictionRow, ...]
    """One for each study_id."""
    colliding_rows: tuple[PredictionRow, ...]
    """Failed rows whose study_id belongs to one of `rows`. They are counted, but never joined."""
    score_column: str
    score_is_pirads: bool
    score_is_probability: bool
    threshold_source: ThresholdSource | None
    """None if no threshold is given or stored, and the scale has no conventional one."""
    caveats: tuple[str, ...]


def read_predictions(
    paths: Sequence[Path], columns: Mapping[str, str], threshold: float | None = None
) -> list[PredictionTable]:
    """Read tables with IDs and `cspca_risk` or `pirads`. Without a risk, PI-RADS is the score.

    Args:
        paths: CSV or xlsx files.
        columns: Canonical column names mapped to other titles. A mapping applies to the files that
            have its title.
        threshold: Overrides the stored and the conventional thresholds.

    Raises:
        InputError: There is no score column, a cell is invalid, or two rows predict one study.
    """
    columns = dict(columns)
    risk_title = normalize_column_name(columns.get("cspca_risk", ""))
    pirads_title = None
    if risk_title in map(normalize_column_name, PIRADS_COLUMNS):
        # The number parser would read the lesion list `4,3` as 4.3.
        name = "pirads_class" if risk_title == "piradsclass" else "pirads"
        columns[name] = columns.pop("cspca_risk")
        pirads_title = risk_title
    tables = read_tables(paths, _COLUMNS, columns)
    return [
        _parse_table(
            table,
            name,
            threshold,
            scores_pirads=pirads_title in set(map(normalize_column_name, table.titles.values())),
        )
        for table, name in zip(tables, _select_table_names(paths), strict=True)
    ]


def _select_table_names(paths: Sequence[Path]) -> list[str]:
    """Return the shortest trailing part of each path that distinguishes it from the others."""
    all_parts = [path.absolute().parts for path in paths]
    names = []
    for index, parts in enumerate(all_parts):
        others = [other for other in all_parts if other != parts]
        length = 1
        while any(other[-length:] == parts[-length:] for other in others):
            length += 1
        name = Path(*parts[-length:]).as_posix()
        repeat_count = all_parts[:index].count(parts)
        names.append(f"{name} ({repeat_count + 1})" if repeat_count else name)
    return names


def _parse_table(
    table: Table, name: str, threshold: float | None, scores_pirads: bool
) -> PredictionTable:
    if not table.titles.keys() & {"cspca_risk", *PIRADS_COLUMNS}:
        raise InputError(
            f"{table.path} has no cspca_risk or pirads column; it has "
            f"{', '.join(table.all_titles[:20])}. Name the score column with --risk-column."
        )

    def read_numbers(column: str, low: float = -1e100, high: float = 1e100) -> dict[int, float]:
        return table.read(column, parsers.create_number_parser(table.get_texts(column), low, high))

    pirads, risks = read_pirads(table), {} if scores_pirads else read_numbers("cspca_risk")
    scores: Mapping[int, float] = risks or pirads
    score_names = ["cspca_risk"] if risks else [*PIRADS_COLUMNS, "cspca_risk"]
    score_column = next(table.titles[name] for name in score_names if name in table.titles)
    is_probability = all(0 <= score <= 1 for score in scores.values())

    # The stored threshold applies to cspca_risk only.
    stored_thresholds = read_numbers("cspca_threshold") if score_column == "cspca_risk" else {}
    if stored_thresholds and (incomplete_rows := risks.keys() - stored_thresholds.keys()):
        raise InputError(
            f"{table.format_location(min(incomplete_rows))} has no cspca_threshold, although "
            "other rows have one. Put the predictions of each model in a separate table."
        )
    source: ThresholdSource | None = None
    targets = {}
    if threshold is not None:
        source, stored_thresholds = "option", {}
    elif stored_thresholds:
        source, targets = "model", read_numbers("cspca_target_sensitivity", 0, 1)
    elif is_probability or not risks:
        source, threshold = "convention", _DEFAULT_RISK_THRESHOLD if risks else _DEFAULT_MIN_PIRADS

    clinical_risks, densities, volumes_ml = map(
        read_numbers, ("cspca_risk_clinical", "psa_density", "gland_ml")
    )
    failed_rows = table.read("status", lambda text: text.lower() == "failed" or None).keys()
    seen_in_training = table.read("seen_in_training", parsers.parse_boolean)
    studies = _read_studies(table)
    rows = {
        row_number: PredictionRow(
            study=study,
            score=scores.get(row_number),
            threshold=stored_thresholds.get(row_number, threshold),
            target_sensitivity=targets.get(row_number),
            clinical_risk=clinical_risks.get(row_number),
            pirads=pirads.get(row_number),
            psa_density=densities.get(row_number),
            gland_ml=volumes_ml.get(row_number),
            failed=row_number in failed_rows or not (row_number in scores or row_number in pirads),
            seen_in_training=seen_in_training.get(row_number),
        )
        for row_number, study in studies.items()
    }
    colliding_rows = [rows.pop(number) for number in _find_collisions(table, studies, failed_rows)]
    return PredictionTable(
        path=table.path,
        name=name,
        rows=tuple(rows.values()),
        colliding_rows=tuple(colliding_rows),
        score_column=score_column,
        score_is_pirads=not risks,
        score_is_probability=is_probability,
        threshold_source=source,
        caveats=tuple(dict.fromkeys(table.get_texts("model_caveat"))),
    )


def _read_studies(table: Table) -> dict[int, StudyInfo]:
    keys = table.keys()
    for row_number, key in keys.items():
        if len(key.dates) > 1 and not (key.study_id or key.accession):
            raise InputError(
                f"{table.format_location(row_number)}: the order of day and month in study_date "
                "is ambiguous. Write dates as YYYY-MM-DD."
            )
    return {row_number: _build_study_info(key) for row_number, key in keys.items()}


def _find_collisions(
    table: Table, studies: Mapping[int, StudyInfo], failed_rows: Collection[int]
) -> list[int]:
    """Return the numbers of the failed rows that repeat the study_id of another row."""
    owner_rows: dict[str, int] = {}
    collisions = []
    # Failed rows are visited last, so that a scored row owns its ID wherever it is in the table.
    for row_number in sorted(studies, key=lambda number: number in failed_rows):
        study_id = studies[row_number].study_id
        owner_row = owner_rows.setdefault(study_id, row_number)
        if owner_row == row_number:
            continue
        if row_number not in failed_rows:
            raise InputError(
                f"{table.format_location(owner_row)} and {table.format_location(row_number)} both "
                f"predict {study_id}. Give each study one row and a unique study_id."
            )
        collisions.append(row_number)
    return collisions


def _build_study_info(key: RowKey) -> StudyInfo:
    study_date = min(key.dates) if len(key.dates) == 1 else None
    visit_id = f"{key.patient_id} on {study_date}" if study_date else key.patient_id
    study_id = key.study_id or (f"accession {key.accession}" if key.accession else visit_id)
    # A PI-CAI study is named `1000000` or `10000_1000000`, and each table may use either form.
    picai_ids = parse_picai_ids(study_id)
    return StudyInfo(
        study_id=study_id,
        patient_id=key.patient_id or (picai_ids[0] if picai_ids else study_id),
        aliases=(picai_ids[1] if picai_ids else f"{key.patient_id}_{study_id}",),
        accession=key.accession or None,
        study_date=study_date,
    )
