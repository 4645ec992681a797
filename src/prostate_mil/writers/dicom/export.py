"""Export of a prediction as four DICOM objects, each in its own series."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import highdicom as hd
import numpy as np
from highdicom.coding_schemes import CodingSchemeIdentificationItem
from pydicom import Dataset
from pydicom.uid import ExplicitVRLittleEndian

from prostate_mil.inference.prediction import Prediction
from prostate_mil.model_store.manifest import Manifest
from prostate_mil.readers.dicom.tags import suppress_pydicom_warnings
from prostate_mil.reports.summary_image import draw_summary_image
from prostate_mil.utils.files import write_atomically
from prostate_mil.writers.dicom.concepts import MANUFACTURER, PRIVATE_CODING_SCHEME
from prostate_mil.writers.dicom.overlays import build_attention_map, build_segmentation
from prostate_mil.writers.dicom.source import SourceSeries
from prostate_mil.writers.dicom.structured_report import build_structured_report

_FIRST_SERIES_NUMBER = 9001
"""Above the scanner's series numbers, so that viewers list these series last."""
_SERIES_TITLES = ("zones and regions", "attention", "report", "summary")


def write_dicom(
    prediction: Prediction,
    manifest: Manifest,
    t2_headers: Sequence[Dataset],
    output_directory: Path,
) -> None:
    """Write the segmentation, attention map, structured report and summary image atomically.

    Args:
        prediction: The prediction to export.
        manifest: The manifest of the model that made it.
        t2_headers: The instances of the source T2 series, which the objects reference.
        output_directory: The directory to create for the four files.

    Raises:
        StudyError: The T2 series has no FrameOfReferenceUID.
    """
    result = prediction.result
    seg_attributes, pm_attributes, sr_attributes, sc_attributes = (
        _build_series_attributes(prediction, manifest, title) for title in _SERIES_TITLES
    )
    with _suppress_library_messages(), write_atomically(output_directory) as temporary_path:
        source = SourceSeries.from_headers(t2_headers, prediction.study.display_images.source_grid)
        segmentation = build_segmentation(prediction, source, **seg_attributes)
        images = {
            "segmentation": segmentation,
            "attention": build_attention_map(prediction, source, **pm_attributes),
            "summary": _build_secondary_capture(prediction, source, **sc_attributes),
        }
        for image in images.values():
            image.ImageComments = result.model_caveat
            image.BodyPartExamined = "PROSTATE"
        report = build_structured_report(result, source, segmentation, **sr_attributes)
        temporary_path.mkdir()
        for name, dataset in (images | {"report": report}).items():
            dataset.save_as(temporary_path / f"{name}.dcm")


def _build_series_attributes(
    prediction: Prediction, manifest: Manifest, title: str
) -> dict[str, Any]:
    """Return the highdicom keyword arguments that identify the series `title`.

    The description starts with the caveat, since a viewer's series list shows no other text.
    """
    prefix = "RESEARCH ONLY"
    if manifest.trained_on.simulated:
        prefix += ", PHANTOM MODEL"
    elif not manifest.validation:
        prefix += ", NOT VALIDATED"
    return {
        "series_instance_uid": hd.UID(),
        "series_number": _FIRST_SERIES_NUMBER + _SERIES_TITLES.index(title),
        "series_description": f"{prefix}: {MANUFACTURER} {title}",
        "sop_instance_uid": hd.UID(),
        "instance_number": 1,
        "manufacturer": MANUFACTURER,
        "manufacturer_model_name": MANUFACTURER,
        "software_versions": prediction.result.provenance.software_version,
        "device_serial_number": manifest.model_id,
        "coding_schemes": [
            CodingSchemeIdentificationItem(PRIVATE_CODING_SCHEME, name=MANUFACTURER)
        ],
        "specific_character_set": "ISO_IR 192",
        "transfer_syntax_uid": ExplicitVRLittleEndian,
    }


def _build_secondary_capture(
    prediction: Prediction, source: SourceSeries, **series_attributes: Any
) -> hd.sc.SCImage:
    capture = hd.sc.SCImage.from_ref_dataset(
        source.images[0],
        np.asarray(draw_summary_image(prediction)),
        "RGB",
        8,
        "PATIENT",
        patient_orientation=("L", "P"),
        **series_attributes,
    )
    capture.copy_patient_and_study_information(source.images[0])
    capture.ConversionType = "SYN"
    capture.BurnedInAnnotation = "YES"
    return capture


@contextmanager
def _suppress_library_messages() -> Iterator[None]:
    """Silence highdicom and pydicom, whose warnings can contain the patient's name."""
    loggers = [logging.getLogger(name) for name in ("highdicom", "pydicom")]
    previous_levels = [logger.level for logger in loggers]
    try:
        for logger in loggers:
            logger.setLevel(logging.CRITICAL)
        with suppress_pydicom_warnings():
            yield
    finally:
        for logger, level in zip(loggers, previous_levels, strict=True):
            logger.setLevel(level)
