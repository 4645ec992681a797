"""Migration of cohorts and results of format version 1.

That format stores one opaque fingerprint for each study instead of inputs.json. It is recomputed
here from candidate inputs. A match shows what the study was computed from. Without one, only what
the stored record shows is known, and the study is processed again from that.
"""

from itertools import product

from prostate_mil.cohort.store import StoredStudy
from prostate_mil.data.recipe import PublishedRecipe, Recipe
from prostate_mil.inference.result import Result
from prostate_mil.pipeline.jobs import StudyJob
from prostate_mil.pipeline.study_inputs import GlandInput, StudyInputs
from prostate_mil.pipeline.study_pipeline import ModelConfig, StudyPipeline
from prostate_mil.utils.hashing import Verbatim, compute_fingerprint

_SOFTWARE_VERSION = "0.1.0"
_BUILTIN_SEGMENTER = GlandInput(
    kind="builtin", digest="92b2a583f1a6b36406adad120f0107a7e3cee6526085bc712b3cea1b3a695936"
)
_MAX_AGE_YEARS = 120


def infer_cohort_inputs(study: StoredStudy, job: StudyJob, pipeline: StudyPipeline) -> StudyInputs:
    """Return the inputs of a prepared `study`, as far as `job` confirms them."""
    metadata = study.metadata
    if metadata.recipe == pipeline.recipe and (
        gland := _compute_fingerprints(job, metadata.recipe).get(study.fingerprint)
    ):
        return job.inputs.model_copy(update={"gland": gland})
    return StudyInputs(gland=_get_unknown_gland(metadata.gland_source))


def infer_result_inputs(result: Result, job: StudyJob, model: ModelConfig) -> StudyInputs:
    """Return the inputs of `result`, as far as `job` confirms them."""
    provenance = result.provenance
    settings = _SOFTWARE_VERSION, model.manifest.model_id, model.precision
    # The age is hashed but not stored, so each whole number of years is tried.
    ages = (job.inputs.age, None, *map(float, range(_MAX_AGE_YEARS + 1)))
    glands = _compute_fingerprints(job, model.manifest.recipe).items()
    for age, (fingerprint, gland), is_seen in product(ages, glands, (False, True, None)):
        clinical = result.psa, age
        if compute_fingerprint(fingerprint, settings, clinical, is_seen) == provenance.fingerprint:
            return job.inputs.model_copy(update={"gland": gland, "psa": result.psa, "age": age})
    return StudyInputs(gland=_get_unknown_gland(provenance.gland_source), psa=result.psa)


def _compute_fingerprints(job: StudyJob, recipe: Recipe) -> dict[str, GlandInput]:
    """Map the format 1 fingerprint of the prepared study to its gland, for each candidate gland."""
    if isinstance(job.source, StoredStudy):
        return {job.source.fingerprint: job.inputs.gland}
    states: list[tuple[object, GlandInput]] = [
        (gland.digest, gland) for gland in (job.inputs.gland, _BUILTIN_SEGMENTER)
    ]
    if job.mask and job.mask.exists():
        status = job.mask.stat()
        states.append(((str(job.mask), status.st_size, status.st_mtime_ns), job.inputs.gland))
    prefix = _SOFTWARE_VERSION, job.inputs.source_fingerprint, _format_recipe(recipe)
    return {compute_fingerprint(*prefix, state): gland for state, gland in states}


def _format_recipe(recipe: Recipe) -> Verbatim:
    """Return the `repr` that `recipe` had in format 1."""
    stored = recipe.model_dump()
    fields = [f"{key}={stored[key]!r}" for key in ("name", "spacing_mm", "largest_patch")]
    if not isinstance(recipe, PublishedRecipe):
        return Verbatim(f"Recipe({', '.join(fields)})")
    for key in ("t2_reference", "dwi_reference", "adc_reference"):
        fields.append("{}=Histogram(lowest={lowest}, counts={counts!r})".format(key, **stored[key]))
    return Verbatim(f"PublishedRecipe({', '.join(fields)})")


def _get_unknown_gland(gland_source: str) -> GlandInput:
    """Assume that an unidentified segmenter was the user's, so that its outline is retained."""
    return GlandInput(kind="mask" if gland_source == "supplied" else "segmenter")
