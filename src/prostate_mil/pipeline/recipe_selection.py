"""Selection of the recipe for a `prepare` run."""

import logging
from collections.abc import Sequence
from pathlib import Path

from prostate_mil.cohort.store import ARRAYS_FILE, Cohort
from prostate_mil.data.modality import ALL_MODALITIES, REQUIRED_MODALITIES
from prostate_mil.data.recipe import DEFAULT_RECIPE, Recipe
from prostate_mil.errors import InputError
from prostate_mil.model_store.builtin import resolve_model
from prostate_mil.model_store.manifest import Manifest
from prostate_mil.readers.study_source import StudySource
from prostate_mil.utils.serialization import read_yaml, validate_values

log = logging.getLogger(__name__)


def select_recipe(
    studies: Sequence[StudySource],
    cohort_directory: Path,
    config: Path | str | None,
    like: Path | str | None,
    modalities: Sequence[str] | str | None,
) -> Recipe:
    """Return the recipe of the model `like`, or the base recipe with `config` and `modalities`.

    The base is the recipe of the cohort in `cohort_directory`, if that has a prepared study.
    Otherwise it is `DEFAULT_RECIPE`, with the DWI if at least half of `studies` have one.
    """
    if like and (config or modalities):
        raise InputError("--like sets the whole recipe, so omit --config and --modalities.")
    dwi_count = sum(study.has_dwi is True for study in studies)
    if like:
        recipe = Manifest.read(resolve_model(like)).recipe
    elif _has_prepared_study(cohort_directory):
        recipe = Cohort.open(cohort_directory).recipe
    else:
        uses_dwi = dwi_count >= sum(study.has_dwi is False for study in studies)
        detected = ALL_MODALITIES if uses_dwi else REQUIRED_MODALITIES
        recipe = DEFAULT_RECIPE.model_copy(update={"modalities": detected})
    if overrides := read_yaml(config) | ({"modalities": modalities} if modalities else {}):
        base = recipe if recipe.name == DEFAULT_RECIPE.name else DEFAULT_RECIPE
        recipe = validate_values(Recipe, base.model_dump() | overrides, "Invalid settings")
    names = ", ".join(recipe.modalities).upper()
    log.info("Modalities: %s. %d of %d studies have a DWI.", names, dwi_count, len(studies))
    return recipe


def _has_prepared_study(directory: Path) -> bool:
    return Cohort.exists(directory) and any(directory.glob(f"[!.]*/{ARRAYS_FILE}"))
