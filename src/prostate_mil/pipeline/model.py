"""`Model`: load a model once and score one study at a time, in a script or a notebook."""

from pathlib import Path

from prostate_mil.data.clinical import ClinicalRecord
from prostate_mil.data.study import Study
from prostate_mil.errors import InputError
from prostate_mil.image.geometry import Mask
from prostate_mil.model_store.architecture import DeviceSetting, PrecisionSetting
from prostate_mil.pipeline.renderable_prediction import RenderablePrediction
from prostate_mil.pipeline.study_pipeline import ModelConfig, StudyPipeline, resolve_segmenter
from prostate_mil.readers.discovery import create_study_source, find_studies
from prostate_mil.readers.study_source import StudySource
from prostate_mil.utils.serialization import read_settings


class Model:
    """A model in memory. It runs the same pipeline as `predict`, and writes nothing.

    Args:
        directory: A model directory, in place of the built-in model.
        segmenter: Weights from `train_segmenter`, in place of the built-in ones.
        device: `auto` selects a CUDA GPU if there is one.
        precision: `auto` selects bfloat16 on a CPU that supports it natively, else float32.

    Raises:
        InputError: The model or the segmenter cannot be read, or the device is absent.
    """

    def __init__(
        self,
        directory: Path | str | None = None,
        *,
        segmenter: Path | str | None = None,
        device: DeviceSetting = "auto",
        precision: PrecisionSetting = "auto",
    ) -> None:
        model = ModelConfig.from_directory(directory, device, precision)
        self._segmenter = resolve_segmenter(segmenter)
        self._pipeline = StudyPipeline(model.manifest.recipe, model)
        predictor, _ = self._pipeline.loaded_model
        self.manifest = predictor.manifest

    def __call__(
        self,
        study: Path | str | Study | None = None,
        *,
        t2: Path | str | None = None,
        dwi: Path | str | None = None,
        adc: Path | str | None = None,
        series: Path | str | None = None,
        mask: Path | str | Mask | None = None,
        psa: float | None = None,
        age: float | None = None,
    ) -> RenderablePrediction:
        """Score one study, given either as `study` or as the files `t2`, `dwi` and `adc`.

        Args:
            study: A directory or zip that holds one study, or a `Study` in memory.
            t2: A NIfTI, NRRD or MHA file.
            dwi: The high-b image, in one of those formats. Optional for a model without DWI.
            adc: The ADC map, in one of those formats.
            series: An edited series.csv from `inspect`, where `study` is a path.
            mask: The gland mask, to use instead of the segmenter's.
            psa: In ng/mL, for PSA density.
            age: In years. With `psa`, it gives the clinical risk of a model that has one.

        Raises:
            InputError: The arguments name no study or several, or `psa` or `age` is invalid.
            StudyError: The study cannot be scored. The message gives the reason.
        """
        clinical = read_settings(ClinicalRecord, None, psa=psa, age=age)
        if (study is None) == (not (t2 or dwi or adc)):
            raise InputError("Give either study, or the files t2, dwi and adc.")
        if series and not isinstance(study, Path | str):
            raise InputError("series applies only where study is a path.")
        source = None
        if not isinstance(study, Study):
            if study is None:
                if not (t2 and adc):
                    raise InputError("Give both of the files t2 and adc.")
                source = create_study_source(Path(t2), Path(dwi) if dwi else None, Path(adc))
            else:
                source = _find_single_study(Path(study), Path(series) if series else None)
            source = source.select_modalities(self.manifest.recipe.modalities)
            study, mask = source.load(), mask or source.mask
        gland_mask = Path(mask) if isinstance(mask, str) else mask
        prepared = self._pipeline.prepare(study, gland_mask, self._segmenter)
        return self._pipeline.predict(prepared, clinical, source)

    def __repr__(self) -> str:
        return f"<Model {self.manifest.model_id}. {self.manifest.caveat}>"


def _find_single_study(path: Path, series_table: Path | None) -> StudySource:
    studies = find_studies(path, series_table)
    if len(studies) > 1:
        raise InputError(
            f"{path} holds {len(studies)} studies. Give one, or use `predict` for all."
        )
    return studies[0]
