"""splits.csv: the studies that a model was trained and evaluated on."""

from collections.abc import Iterable, Mapping
from pathlib import Path

from prostate_mil.data.clinical import ClinicalRecord
from prostate_mil.data.study import StudyInfo
from prostate_mil.tables.matching import get_patient_ids, normalize_id
from prostate_mil.tables.sheets import read_sheet, write_csv

REGISTRY_FILE = "splits.csv"
HELD_OUT_DIRECTORY = "held-out"
"""The detection maps of the held-out studies, in directories named by study ID."""
INHERITED_SPLIT = "inherited"
"""The `split` value of studies that the parent model was trained on."""
_UNKNOWN_SPLIT = "unknown"
"""The `split` value of the placeholder row for a model that has no splits.csv."""

_ID_COLUMNS = ("study_id", "patient_id", "table_patient_id", "t2_digest")
_COLUMNS = (
    *(*_ID_COLUMNS, "accession", "study_date", "split", "fold", "validation_for_folds"),
    *("seen_in_training", "status", "pirads", "p_pirads_2", "p_pirads_3", "p_pirads_4"),
    *("p_pirads_5", "cspca_risk", "cspca_threshold", "cspca_risk_clinical", "gland_ml"),
    *("psa_density", "cspca_target_sensitivity", "model_caveat"),
)


class TrainingRegistry:
    """The studies used for any member's training, checkpoint selection or calibration.

    Attributes:
        is_complete: False if splits.csv is missing here or was missing in a parent model.
        digests: The T2 digests of the studies.
    """

    def __init__(self, model_directory: Path) -> None:
        path = model_directory / REGISTRY_FILE
        self._rows = [
            dict.fromkeys(_ID_COLUMNS, "") | {"study_id": "(not listed)", "split": _UNKNOWN_SPLIT}
        ]
        if path.is_file():
            empty_row, rows = dict.fromkeys(_COLUMNS, ""), read_sheet(path, _COLUMNS).rows.values()
            self._rows = [empty_row | row for row in rows if row.get("split") != "test"]
        self.is_complete = all(row["split"] != _UNKNOWN_SPLIT for row in self._rows)
        self.digests = frozenset(filter(None, (row["t2_digest"] for row in self._rows)))
        self._study_ids = {normalize_id(row["study_id"]) for row in self._rows}
        self._patient_ids = {
            patient_id
            for row in self._rows
            for patient_id in get_patient_ids(
                row["study_id"], row["patient_id"], row["table_patient_id"]
            )
        }

    def has_seen(self, info: StudyInfo, record: ClinicalRecord, t2_digest: str = "") -> bool | None:
        """Return whether the study or its patient was used in training, or None if unknown."""
        if (
            t2_digest in self.digests
            or normalize_id(info.study_id) in self._study_ids
            or self._patient_ids
            & get_patient_ids(info.study_id, info.patient_id, record.patient_id)
        ):
            return True
        return False if self.is_complete else None

    def get_inherited_rows(self, excluded_study_ids: set[str]) -> list[dict[str, str]]:
        """Return the rows for a fine-tuned model's registry, except `excluded_study_ids`."""
        return [
            {column: row[column] for column in _ID_COLUMNS}
            | {"split": _UNKNOWN_SPLIT if row["split"] == _UNKNOWN_SPLIT else INHERITED_SPLIT}
            | {"seen_in_training": "true"}
            for row in self._rows
            if row["study_id"] not in excluded_study_ids
        ]


def write_training_registry(rows: Iterable[Mapping[str, object]], model_directory: Path) -> None:
    """Write `rows` to splits.csv in `model_directory`."""
    write_csv(rows, _COLUMNS, model_directory / REGISTRY_FILE)
