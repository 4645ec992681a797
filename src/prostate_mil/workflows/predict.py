"""`predict`: from scans or a cohort to scores, maps and reports."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from joblib import cpu_count

from prostate_mil.cohort.store import Cohort
from prostate_mil.errors import InputError
from prostate_mil.inference.result import Result
from prostate_mil.model_store.architecture import DeviceSetting, PrecisionSetting
from prostate_mil.pipeline.jobs import add_clinical_values, create_cohort_jobs, create_scan_jobs
from prostate_mil.pipeline.output_store import OutputStore, find_sources
from prostate_mil.pipeline.results_format import ResultsFormat
from prostate_mil.pipeline.study_pipeline import ModelConfig, StudyPipeline
from prostate_mil.utils.paths import Paths, check_paths_differ
from prostate_mil.writers.study_outputs import select_outputs

_DEFAULT_MAX_WORKERS = 4


def predict(
    source: Path | str,
    model: Path | str | None,
    output: Path | str,
    *,
    masks: Paths | None = None,
    segment_missing: bool = False,
    segmenter: Path | str | None = None,
    series: Path | str | None = None,
    clinical: Paths = (),
    columns: Mapping[str, str] | None = None,
    pages: bool = True,
    dicom: bool = False,
    overwrite: bool = False,
    device: DeviceSetting = "auto",
    precision: PrecisionSetting = "auto",
    shard: str | None = None,
    workers: int | None = None,
) -> list[Result]:
    """Score every study that has no result yet, or whose input or model has changed.

    Args:
        source: A cohort, or scans in any form that `prepare` takes.
        model: A model directory, or None for the built-in model.
        output: The results directory.
        masks: As for `prepare`. So are `segment_missing`, `segmenter`, `series`, `overwrite`,
            `shard` and `workers`.
        clinical: Tables with `psa` and `age`.
        columns: Standard column names mapped to those of the `clinical` tables.
        pages: Write each study's report.html.
        dicom: Also write DICOM objects, for studies whose source is DICOM.
        device: `auto` selects a CUDA GPU if there is one.
        precision: `auto` selects bfloat16 on a CPU that supports it natively, else float32.

    Returns:
        The result of each study of this call, in order of ID. A failed one has no score.

    Raises:
        InputError: No study was found, or the model or an argument is invalid.
    """
    source, output = Path(source), Path(output).absolute()
    check_paths_differ(source, output)
    model_config = ModelConfig.from_directory(model, device, precision)
    pipeline = StudyPipeline(model_config.manifest.recipe, model_config)
    results_format = ResultsFormat(pipeline)
    if model is None and not overwrite and results_format.has_results_of_other_model(output):
        raise InputError(
            f"{output} holds the results of another model. Name it with --model, or replace them "
            "with --model builtin."
        )
    store = OutputStore(output, results_format, overwrite)
    if Cohort.exists(source):
        if masks or series or segmenter or dicom:
            raise InputError(
                f"{source} is a cohort, which has fixed series and masks and no DICOM headers. "
                "For --masks, --series, --segmenter or --dicom, give the original scans."
            )
        cohort = Cohort.open(source.absolute())
        model_config.manifest.check_recipe(cohort.recipe, str(source))
        jobs = create_cohort_jobs(cohort)
    else:
        jobs = create_scan_jobs(
            source,
            find_sources(source, series, output, ResultsFormat, overwrite),
            pipeline.recipe,
            masks=masks,
            segment_missing=segment_missing,
            segmenter=segmenter,
        )
    outputs = select_outputs(report=pages, dicom=dicom)
    jobs = [replace(job, outputs=outputs) for job in add_clinical_values(jobs, clinical, columns)]
    # A worker holds the whole model and scores almost twice as fast on two cores as on one.
    # Writing DICOM is pure Python, which only more processes speed up.
    worker_count = max(cpu_count() // (1 if dicom else 2), 1)
    return store.run(jobs, shard, workers, min(worker_count, _DEFAULT_MAX_WORKERS))
