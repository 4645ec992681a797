"""`StudyPipeline`: the processing of one study, shared by `prepare`, `predict` and `Model`."""

from dataclasses import dataclass
from functools import cached_property, lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, Self

from prostate_mil.data.clinical import ClinicalRecord
from prostate_mil.data.prepared import PreparedStudy
from prostate_mil.data.recipe import Recipe
from prostate_mil.data.study import Study
from prostate_mil.errors import InputError, StudyError
from prostate_mil.image.geometry import Mask
from prostate_mil.image.io import read_mask
from prostate_mil.model_store.architecture import DeviceSetting, PrecisionSetting
from prostate_mil.model_store.builtin import resolve_model
from prostate_mil.model_store.manifest import Manifest
from prostate_mil.model_store.training_registry import REGISTRY_FILE, TrainingRegistry
from prostate_mil.pipeline.renderable_prediction import RenderablePrediction
from prostate_mil.preprocessing.study import DEFAULT_SEGMENTER_PATH, prepare_study
from prostate_mil.readers.study_source import StudySource
from prostate_mil.utils.hashing import compute_file_digest, compute_fingerprint

if TYPE_CHECKING:
    from prostate_mil.inference.predictor import Predictor


@dataclass(frozen=True)
class ModelConfig:
    """A model and its hardware settings. It holds no weights, so it is cheap to pickle."""

    directory: Path
    manifest: Manifest
    device: DeviceSetting
    precision: PrecisionSetting
    digest: str
    """A hash of everything about the model that a result depends on."""

    @classmethod
    def from_directory(
        cls, directory: Path | str | None, device: DeviceSetting, precision: PrecisionSetting
    ) -> Self:
        """Read and verify the model in `directory`, by default the built-in one."""
        directory = resolve_model(directory).absolute()
        manifest = Manifest.read(directory)
        registry_path = directory / REGISTRY_FILE
        registry_digest = registry_path.is_file() and compute_file_digest(registry_path)
        digest = compute_fingerprint(manifest.model_id, registry_digest, precision)
        return cls(directory, manifest, device, precision, digest)

    def __hash__(self) -> int:
        return hash((self.directory, self.device, self.digest))


@dataclass(frozen=True)
class StudyPipeline:
    """Segments, checks and preprocesses a study by `recipe`, and scores it if it has a `model`."""

    recipe: Recipe
    model: ModelConfig | None = None

    @property
    def digest(self) -> str:
        """A hash of the settings that the outputs depend on."""
        if self.model:
            return self.model.digest
        return compute_fingerprint(self.recipe.model_dump_json(exclude_defaults=True))

    def prepare(
        self, study: Study, mask: Path | Mask | None, segmenter: Path | None
    ) -> PreparedStudy:
        """Preprocess `study`, with `mask` as its gland or else with the weights in `segmenter`.

        Raises:
            StudyError: The study fails quality control, or `mask` and `segmenter` are both None.
        """
        if mask is not None:
            gland_mask = read_mask(mask) if isinstance(mask, Path) else mask
            return prepare_study(
                study, self.recipe, gland_mask, segmenter or DEFAULT_SEGMENTER_PATH
            )
        if segmenter is None:
            raise StudyError(
                f"--masks has no gland mask for it. Add one named {study.info.study_id}.nii.gz, "
                "or pass --segment-missing to segment the gland automatically."
            )
        return prepare_study(study, self.recipe, segmenter=segmenter)

    def predict(
        self, study: PreparedStudy, clinical: ClinicalRecord, source: StudySource | None = None
    ) -> RenderablePrediction:
        """Score `study`. `source` supplies the headers for DICOM output."""
        predictor, registry = self.loaded_model
        is_seen = registry.has_seen(study.metadata.info, clinical, study.metadata.t2_digest)
        prediction = predictor(study, clinical, is_seen)
        return RenderablePrediction(**vars(prediction), manifest=predictor.manifest, source=source)

    @cached_property
    def loaded_model(self) -> tuple["Predictor", TrainingRegistry]:
        """The networks and the training registry, loaded on first use."""
        if self.model is None:
            raise ValueError("This pipeline has no model.")
        return _load_model(self.model)


def resolve_segmenter(segmenter: Path | str | None) -> Path:
    """Return the absolute path of the `segmenter` weights, by default the built-in ones."""
    path = Path(segmenter or DEFAULT_SEGMENTER_PATH).absolute()
    if not path.is_file():
        raise InputError(f"The segmenter weights {path} do not exist.")
    return path


@lru_cache(maxsize=1)
def _load_model(model: ModelConfig) -> tuple["Predictor", TrainingRegistry]:
    """Load once per process. The import is lazy, as the parent of workers needs no PyTorch."""
    from prostate_mil.inference.predictor import Predictor
    from prostate_mil.networks.device import DeviceConfig

    device_config = DeviceConfig.select_for_inference(model.device, model.precision)
    predictor = Predictor(model.directory, model.manifest, device_config)
    return predictor, TrainingRegistry(model.directory)
