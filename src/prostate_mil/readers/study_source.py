"""A discovered study whose pixels are not read yet: its IDs and the sources of its sequences."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Self

from pydicom import Dataset

from prostate_mil.data.modality import Modality
from prostate_mil.data.series_override import SeriesOverride
from prostate_mil.data.study import Study, StudyInfo
from prostate_mil.errors import StudyError
from prostate_mil.image.geometry import Volume
from prostate_mil.readers.dicom.volumes import DicomVolume
from prostate_mil.readers.diffusion import CALCULATED_B_VALUE, calculate_high_b, fit_adc
from prostate_mil.readers.fingerprint import compute_study_fingerprint
from prostate_mil.readers.layouts.image_file import ImageFile
from prostate_mil.readers.source_files import SourceFile
from prostate_mil.utils.hashing import compute_fingerprint

type VolumeSource = DicomVolume | ImageFile
"""The files that store one volume."""

_NO_DWI_MESSAGE = (
    "no DWI was found, and the recipe requires one. Add it (a file needs `dwi` in its name), or "
    "use T2 and ADC alone: `prepare --modalities t2,adc`, and a model trained on that cohort."
)


@dataclass(frozen=True)
class SequenceSources:
    """The sources of the sequences, or of the images that missing ones are derived from."""

    t2: VolumeSource
    dwi: VolumeSource | None
    adc: VolumeSource | dict[float, VolumeSource]
    """An ADC map, or the diffusion images to fit one to, by b-value."""
    calculate_from_b: float | None = None
    """The b-value of `dwi`, if it is too low and a high-b image must be calculated from it."""

    def describe_derived(self) -> tuple[str, ...]:
        """Return one phrase for each derived sequence. The fingerprint includes this text."""
        phrases = []
        if self.calculate_from_b is not None:
            phrases.append(f"b={CALCULATED_B_VALUE:g} calculated from b={self.calculate_from_b:g}")
        if isinstance(self.adc, dict):
            phrases.append("ADC fitted to b=" + "/".join(f"{b:g}" for b in self.adc))
        return tuple(phrases)

    def read_study(self, info: StudyInfo, is_dwi_required: bool) -> Study:
        """Read the volumes, deriving those that are missing."""

        @cache  # The ADC may be fitted to the DWI.
        def read_volume(source: VolumeSource) -> Volume:
            return source.read()

        t2 = read_volume(self.t2)
        if isinstance(self.adc, dict):
            adc = fit_adc({b: read_volume(source) for b, source in self.adc.items()})
        else:
            adc = read_volume(self.adc)
        study = Study(info.model_copy(update={"simulated": self.t2.is_phantom()}), t2, None, adc)
        try:
            dwi = read_volume(self.dwi) if self.dwi else None
        except StudyError as error:
            if is_dwi_required:
                raise
            return study.drop_dwi(str(error))
        if dwi and self.calculate_from_b is not None:
            dwi = calculate_high_b(dwi, adc, self.calculate_from_b, CALCULATED_B_VALUE)
        return replace(study, dwi=dwi)

    def hash_content(self, is_dwi_required: bool) -> str:
        """Return a hash of the files' bytes and of how the sequences are derived from them."""
        # Volumes can share a file: a multi-frame one, or the DWI that ADC is fitted to.
        hash_file = cache(SourceFile.compute_digest)
        t2 = self.t2.hash_content(hash_file)
        try:
            dwi = self.dwi and self.dwi.hash_content(hash_file)
        except StudyError:
            if is_dwi_required:
                raise
            dwi = None
        adc = (
            [(b, source.hash_content(hash_file)) for b, source in self.adc.items()]
            if isinstance(self.adc, dict)
            else self.adc.hash_content(hash_file)
        )
        return compute_fingerprint(t2, dwi, adc, self.calculate_from_b)


@dataclass(frozen=True)
class StudySource:
    """A study as described by its headers and file names. It is small and picklable."""

    info: StudyInfo
    sequences: SequenceSources | None = None
    failure: str | None = None
    """The reason that the study is unusable. Exactly one of this and `sequences` is set."""
    mask: Path | None = None
    """The gland mask, if a table of paths or a decathlon list names one."""
    selection_reason: str = ""
    """The criteria that selected each series and rejected the other candidates."""
    all_series: str = ""
    """A summary of every series in the study."""
    is_dicom: bool = False
    override: SeriesOverride | None = None
    """The override that changed the automatic series selection, if any did."""
    sequences_without_dwi: SequenceSources | None = None
    """The T2 and ADC, if `failure` concerns only the DWI."""
    is_dwi_required: bool = True
    dwi_failure: str | None = None
    """Why the DWI is omitted, where it is present and not required."""

    def __post_init__(self) -> None:
        if (self.sequences is None) == (self.failure is None):
            raise ValueError("exactly one of `sequences` and `failure` must be set")

    @property
    def fingerprint(self) -> str:
        """A hash that changes with the selection, or a selected file's path, size or mtime."""
        return compute_study_fingerprint(self)

    @property
    def has_dwi(self) -> bool | None:
        """Whether the study has a DWI, even an unusable one. None if it lacks a T2 or ADC."""
        if self.sequences:
            return self.sequences.dwi is not None
        return True if self.sequences_without_dwi else None

    def has_file(self, name: str) -> bool:
        """Return whether an image file called `name` belongs to the study."""
        return f"; {name}: " in f"; {self.all_series}"

    def select_modalities(self, modalities: Collection[Modality]) -> Self:
        """Return a copy that fails if, and only if, one of `modalities` is unusable."""
        if "dwi" in modalities:
            if self.has_dwi is False:
                return replace(self, sequences=None, failure=_NO_DWI_MESSAGE)
            return self
        if sequences := self.sequences_without_dwi:
            update = {"dwi_series": "", "b_value": None, "derived": sequences.describe_derived()}
            info = self.info.model_copy(update=update)
            return replace(
                self, info=info, sequences=sequences, failure=None, dwi_failure=self.failure
            )
        return replace(self, is_dwi_required=False)

    def compute_content_digest(self) -> str:
        """Return a hash of the selected images that is the same for a moved or copied study.

        It covers the bytes of the selected files, the frames used, how sequences are derived,
        the patient ID, the accession number, the study date and the b-value. Each file is
        streamed once, and no pixels are decoded.

        Raises:
            StudyError: The study has a `failure`, or a selected file is unreadable.
        """
        info = self.info
        study_date = info.study_date.isoformat() if info.study_date else None
        content = self._get_sequences().hash_content(self.is_dwi_required)
        return compute_fingerprint(
            content, info.patient_id, info.accession, study_date, info.b_value
        )

    def load(self) -> Study:
        """Read the pixels, or raise `StudyError` with the reason."""
        study = self._get_sequences().read_study(self.info, self.is_dwi_required)
        return study.drop_dwi(self.dwi_failure) if self.dwi_failure else study

    def read_t2_headers(self) -> list[Dataset]:
        """Return the T2's DICOM headers in slice order, or an empty list for other formats."""
        return self._get_sequences().t2.read_headers()

    def _get_sequences(self) -> SequenceSources:
        if self.sequences is None:
            raise StudyError(self.failure)
        return self.sequences
