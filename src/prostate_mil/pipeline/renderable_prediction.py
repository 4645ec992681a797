"""A prediction that can display itself and save its outputs."""

from dataclasses import dataclass
from io import BytesIO
from pathlib import Path

from PIL import Image
from pydicom import Dataset

from prostate_mil.inference.prediction import Prediction
from prostate_mil.inference.result import Result
from prostate_mil.model_store.manifest import Manifest
from prostate_mil.readers.study_source import StudySource
from prostate_mil.reports.formatting import format_key_metrics
from prostate_mil.reports.study_report import write_report
from prostate_mil.reports.summary_image import draw_summary_image
from prostate_mil.utils.files import write_atomically
from prostate_mil.utils.paths import check_directory_empty
from prostate_mil.writers.study_outputs import select_outputs, write_study_outputs


@dataclass(frozen=True, eq=False, repr=False)
class RenderablePrediction(Prediction):
    """A prediction with its model and source. A notebook displays it as its `picture`."""

    manifest: Manifest
    source: StudySource | None = None
    """The files that the study was read from. None for a study from memory or from a cohort."""

    def picture(self) -> Image.Image:
        """Return an image of the scores, the slice of the first finding, and the findings."""
        return draw_summary_image(self)

    def save_page(self, path: Path | str) -> None:
        """Write the HTML report that `predict` writes as report.html."""
        write_report(self, self.manifest, Path(path))

    def save(self, directory: Path | str, *, page: bool = True, dicom: bool = False) -> Result:
        """Write the files that `predict` writes for a study.

        Args:
            directory: A new or empty directory.
            page: Write report.html.
            dicom: Write the DICOM objects. A source that is not DICOM gives a warning instead.

        Returns:
            The result as stored in result.json.

        Raises:
            InputError: `directory` is not empty.
        """
        directory = Path(directory).resolve()
        check_directory_empty(directory, "prediction")
        outputs = select_outputs(report=page, dicom=dicom)
        with write_atomically(directory) as temporary_path:
            return self.write_outputs(temporary_path, outputs)

    def write_outputs(self, directory: Path, outputs: frozenset[str]) -> Result:
        """Create `directory` with the maps, result.json and the optional `outputs`."""
        return write_study_outputs(self, self.manifest, directory, outputs, self._read_t2_headers)

    def _read_t2_headers(self) -> list[Dataset]:
        return self.source.read_t2_headers() if self.source else []

    def _repr_png_(self) -> bytes:
        self.picture().save(stream := BytesIO(), "png")
        return stream.getvalue()

    def __repr__(self) -> str:
        metrics = ", ".join(map(" ".join, format_key_metrics(self.result).items()))
        return f"<Prediction of {self.result.study_id}: {metrics}. {self.result.model_caveat}>"
