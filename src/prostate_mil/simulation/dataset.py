"""Writing phantoms as a dataset in PI-CAI's file layout."""

from collections.abc import Iterable
from pathlib import Path

from prostate_mil.image.geometry import Mask, Volume
from prostate_mil.image.io import write_image
from prostate_mil.simulation.patient import make_phantom
from prostate_mil.tables.sheets import write_csv
from prostate_mil.utils.files import write_atomically

type LabelRow = dict[str, object]

_LABEL_COLUMNS = ("patient_id", "study_id", "pirads", "cspca", "psa", "age", "site")
_PICAI_SUFFIXES = {"t2": "t2w", "dwi": "hbv", "adc": "adc"}


def write_phantom(index: int, seed: int, output_directory: Path) -> LabelRow:
    """Write the images and masks of `make_phantom(index, seed)`, and return its label row."""
    phantom = make_phantom(index, seed)
    study = phantom.study
    file_prefix = f"{study.info.patient_id}_{study.info.study_id}"
    images_by_stem: dict[str, Volume | Mask] = {
        **{
            f"images/{file_prefix}_{_PICAI_SUFFIXES[modality]}": volume
            for modality, volume in study.volumes.items()
        },
        f"masks/{file_prefix}": phantom.zones,
        f"lesions/{file_prefix}": phantom.lesion,
    }
    for stem, image in images_by_stem.items():
        with write_atomically(output_directory / f"{stem}.nii.gz") as temporary_path:
            write_image(image, temporary_path, phantom=True)
    values = study.info.model_dump() | vars(phantom) | {"cspca": int(phantom.cspca)}
    return {column: values[column] for column in _LABEL_COLUMNS}


def write_labels(rows: Iterable[LabelRow], output_directory: Path) -> None:
    """Write `rows` to `labels.csv` in `output_directory`, sorted by study ID."""
    sorted_rows = sorted(rows, key=lambda row: str(row["study_id"]))
    write_csv(sorted_rows, _LABEL_COLUMNS, output_directory / "labels.csv")
