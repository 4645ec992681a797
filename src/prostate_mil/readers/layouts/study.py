"""A study that consists of one image file per sequence."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from prostate_mil.data.modality import ALL_MODALITIES, REQUIRED_MODALITIES, Modality
from prostate_mil.data.series_override import SeriesOverride
from prostate_mil.data.study import StudyInfo, parse_picai_ids
from prostate_mil.errors import StudyError
from prostate_mil.readers.diffusion import CALCULATED_B_VALUE, MIN_HIGH_B_VALUE
from prostate_mil.readers.ids import sanitize_id
from prostate_mil.readers.layouts.image_file import ImageFile
from prostate_mil.readers.source_files import SourceFile
from prostate_mil.readers.study_source import SequenceSources, StudySource


class ImageCandidate(NamedTuple):
    """A candidate file for one of a study's sequences."""

    file: SourceFile
    modality: Modality
    b_value: float | None = None
    rank: tuple[float, ...] = ()
    """Among the files for one sequence, the one with the highest rank is selected."""

    @property
    def name(self) -> str:
        return _replace_unencodable(self.file.location.name)


@dataclass(frozen=True)
class FileStudy:
    info: StudyInfo
    images: list[ImageCandidate]
    identity: str
    mask: Path | None = None
    errors: Mapping[Modality, str] = field(default_factory=dict)
    """The reason that a sequence has no file, if a specific one is known."""

    def select_series(self, override: SeriesOverride) -> StudySource:
        """Select one file per sequence. A failed study still reports those that were found."""
        selected: dict[Modality, ImageCandidate] = {}
        errors: dict[Modality, str] = {}
        has_dwi = override.dwi_series or "dwi" in {*self.errors, *(i.modality for i in self.images)}
        for modality in ALL_MODALITIES if has_dwi else REQUIRED_MODALITIES:
            try:
                selected[modality] = self._select_image(
                    modality, getattr(override, f"{modality}_series")
                )
            except StudyError as error:
                errors[modality] = str(error)

        b_value = selected["dwi"].b_value if "dwi" in selected else None
        sequences = None
        if errors.keys() <= {"dwi"}:
            is_low_b = (
                b_value is not None and b_value < MIN_HIGH_B_VALUE and b_value != override.b_value
            )
            files = {modality: ImageFile(image.file) for modality, image in selected.items()}
            sequences = SequenceSources(
                files["t2"], files.get("dwi"), files["adc"], b_value if is_low_b else None
            )
            b_value = CALCULATED_B_VALUE if is_low_b else b_value
        selection = {
            **{f"{modality}_series": image.name for modality, image in selected.items()},
            "b_value": b_value or override.b_value,
            "derived": sequences.describe_derived() if sequences else (),
        }
        return StudySource(
            self.info.model_copy(update=selection),
            None if errors else sequences,
            failure=" Also, ".join(dict.fromkeys(errors.values())) or None,
            sequences_without_dwi=sequences if errors else None,
            mask=self.mask,
            selection_reason="by file name",
            all_series="; ".join(
                f"{image.name}: {image.modality.upper()}" for image in self.images
            ),
        )

    def _select_image(self, modality: Modality, requested_name: str) -> ImageCandidate:
        images = [image for image in self.images if image.modality == modality]
        if requested_name:
            # With one directory per sequence all files share a name, so prefer `modality`.
            for image in (*images, *self.images):
                if image.name == requested_name:
                    return image
            names = ", ".join(image.name for image in self.images)
            raise StudyError(
                f"the series table names {requested_name}, but the study has only {names}."
            )
        if not images:
            default_message = (
                f"no {modality.upper()} file was found. Add it, with `{modality}` in its name."
            )
            raise StudyError(self.errors.get(modality, default_message))
        max_rank = max(image.rank for image in images)
        best_images = [image for image in images if image.rank == max_rank]
        if len(best_images) > 1:
            names = " or ".join(image.name for image in best_images)
            raise StudyError(
                f"the {modality.upper()} could be {names}. Keep one, or select one with --series."
            )
        if _replace_unencodable(best_images[0].file.path) != best_images[0].file.path:
            raise StudyError("its file or directory names are not valid UTF-8. Rename them.")
        return best_images[0]


def build_study_info(study_name: str, *aliases: str) -> StudyInfo:
    """Return the IDs in `study_name`. Only PI-CAI names have separate patient and study IDs."""
    study_name = _replace_unencodable(study_name)
    patient_id, study_id = parse_picai_ids(study_name) or (study_name, sanitize_id(study_name))
    unique_aliases = dict.fromkeys(name for name in (study_name, *aliases) if name != study_id)
    return StudyInfo(study_id=study_id, patient_id=patient_id, aliases=tuple(unique_aliases))


def _replace_unencodable(name: str) -> str:
    """Replace bytes of a legacy encoding, which neither ITK nor a CSV file accepts, with `?`."""
    return name.encode(errors="replace").decode()
