"""The files of one scored study."""

from collections.abc import Callable, Collection
from dataclasses import replace
from pathlib import Path

from pydicom import Dataset

from prostate_mil.errors import StudyError
from prostate_mil.inference.prediction import Prediction
from prostate_mil.inference.result import Result
from prostate_mil.model_store.manifest import Manifest
from prostate_mil.reports.study_report import REPORT_FILE, write_report
from prostate_mil.utils.serialization import write_record
from prostate_mil.writers.nifti import DETECTION_FILE, MAP_FILES, write_maps

RESULT_FILE = "result.json"
DICOM_DIRECTORY = "dicom"
OPTIONAL_OUTPUTS = (REPORT_FILE, DICOM_DIRECTORY)

_DICOM_FILES = [
    f"{DICOM_DIRECTORY}/{name}.dcm" for name in ("segmentation", "attention", "report", "summary")
]
_NO_DICOM_PREFIX = "no DICOM was written: "

STUDY_FILES = (RESULT_FILE, *MAP_FILES, *OPTIONAL_OUTPUTS, *_DICOM_FILES)
"""Every path that `write_study_outputs` may create, except a detector's map."""


def select_outputs(*, report: bool, dicom: bool) -> frozenset[str]:
    """Return the names of the selected `OPTIONAL_OUTPUTS`."""
    flags = zip(OPTIONAL_OUTPUTS, (report, dicom), strict=True)
    return frozenset(name for name, is_selected in flags if is_selected)


def has_outputs(directory: Path, result: Result, outputs: Collection[str]) -> bool:
    """Return whether `directory` has the maps, and all of `outputs` that could be written."""
    expected = [*MAP_FILES, *({REPORT_FILE} & {*outputs})]
    if result.lesions is not None:
        expected.append(DETECTION_FILE)
    has_dicom_warning = any(warning.startswith(_NO_DICOM_PREFIX) for warning in result.warnings)
    if DICOM_DIRECTORY in outputs and not has_dicom_warning:
        expected += _DICOM_FILES
    return all((directory / name).exists() for name in expected)


def write_study_outputs(
    prediction: Prediction,
    manifest: Manifest,
    directory: Path,
    outputs: Collection[str],
    read_t2_headers: Callable[[], list[Dataset]],
) -> Result:
    """Write the maps, result.json and the optional `outputs` into the new `directory`.

    Returns:
        The result as stored, with a warning if DICOM was requested and could not be written.
    """
    result = prediction.result
    directory.mkdir()
    write_maps(prediction, directory)
    if DICOM_DIRECTORY in outputs and (
        reason := _try_write_dicom(prediction, manifest, read_t2_headers, directory)
    ):
        warnings = (*result.warnings, _NO_DICOM_PREFIX + reason)
        result = result.model_copy(update={"warnings": warnings})
    if REPORT_FILE in outputs:
        write_report(replace(prediction, result=result), manifest, directory / REPORT_FILE)
    write_record(result, directory / RESULT_FILE)
    return result


def _try_write_dicom(
    prediction: Prediction,
    manifest: Manifest,
    read_t2_headers: Callable[[], list[Dataset]],
    directory: Path,
) -> str | None:
    """Return None on success, or the reason why nothing was written."""
    try:
        if not (headers := read_t2_headers()):
            return "the source is not DICOM"
        from prostate_mil.writers.dicom.export import write_dicom  # highdicom is slow to import

        write_dicom(prediction, manifest, headers, directory / DICOM_DIRECTORY)
    except (OSError, MemoryError):
        raise  # The study is not at fault, and a stored result would stop the next run's retry.
    except StudyError as error:
        return str(error).rstrip(".")
    except Exception as error:  # Its message may quote the patient's name.
        return f"the export failed with {type(error).__name__}"
    return None
