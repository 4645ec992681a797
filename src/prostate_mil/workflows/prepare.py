"""`prepare`: from scans to a cohort that training and prediction read quickly."""

from collections.abc import Sequence
from pathlib import Path

from prostate_mil.pipeline.cohort_format import CohortFormat, CohortOutcome
from prostate_mil.pipeline.jobs import add_lesion_masks, create_scan_jobs
from prostate_mil.pipeline.output_store import OutputStore, find_sources
from prostate_mil.pipeline.recipe_selection import select_recipe
from prostate_mil.pipeline.study_pipeline import StudyPipeline
from prostate_mil.utils.paths import Paths, check_paths_differ


def prepare(
    source: Path | str,
    output: Path | str,
    *,
    masks: Paths | None = None,
    lesion_masks: Paths | None = None,
    segment_missing: bool = False,
    segmenter: Path | str | None = None,
    series: Path | str | None = None,
    modalities: Sequence[str] | str | None = None,
    config: Path | str | None = None,
    like: Path | str | None = None,
    overwrite: bool = False,
    shard: str | None = None,
    workers: int | None = None,
) -> list[CohortOutcome]:
    """Prepare every study that is not yet in the cohort, or whose input has changed.

    Args:
        source: A directory, a zip, a table of paths or a decathlon list.
        output: The cohort directory. Studies of earlier runs stay in it, as does its recipe.
        masks: One or more directories of gland masks. A study without a mask fails.
        lesion_masks: Directories of csPCa masks, for training. A study may lack one.
        segment_missing: Segment the studies that `masks` lacks, instead of failing them.
        segmenter: Weights from `train_segmenter`, in place of the built-in ones.
        series: An edited series.csv from `inspect`.
        modalities: `t2,dwi,adc` or `t2,adc`. By default, those that most studies have.
        config: A YAML file with fields of `Recipe`.
        like: A model directory or `builtin`, whose recipe is used.
        overwrite: Use only the inputs of this call, and replace finished studies even with a
            failure or another scan.
        shard: `I/N`, to process one of N equal shards.
        workers: The number of processes. By default, one per core.

    Returns:
        The metadata or the failure of each study of this call, in order of ID.

    Raises:
        InputError: No study was found, or an argument is invalid.
    """
    source, output = Path(source), Path(output).absolute()
    check_paths_differ(source, output)
    studies = find_sources(source, series, output, CohortFormat, overwrite)
    recipe = select_recipe(studies, output, config, like, modalities)
    jobs = create_scan_jobs(
        source, studies, recipe, masks=masks, segment_missing=segment_missing, segmenter=segmenter
    )
    store = OutputStore(output, CohortFormat(StudyPipeline(recipe)), overwrite)
    return store.run(add_lesion_masks(jobs, lesion_masks), shard, workers)
