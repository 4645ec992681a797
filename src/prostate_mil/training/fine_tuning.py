"""The settings and splits of a run that starts from a parent model."""

from dataclasses import replace

from prostate_mil.data.recipe import Recipe
from prostate_mil.errors import InputError
from prostate_mil.model_store.manifest import Manifest
from prostate_mil.training.settings import TrainSettings
from prostate_mil.training.splits import Splits
from prostate_mil.utils.serialization import read_settings


def inherit_settings(settings: TrainSettings, parent: Manifest) -> TrainSettings:
    """Return `settings` with the architecture of `parent`, and its bag settings as defaults.

    Raises:
        InputError: `settings` explicitly sets a different architecture.
    """
    method = "detector" if parent.has_detector else "two_stage"
    architecture = parent.architecture.model_dump() | {"method": method}
    for name in sorted(architecture.keys() & settings.model_fields_set):
        if getattr(settings, name) != architecture[name]:
            raise InputError(
                f"{name} is set to {getattr(settings, name)}, but the model to start from has "
                f"{architecture[name]}. Remove the setting."
            )
    bags, explicit = parent.bags.model_dump(), settings.model_dump(exclude_unset=True)
    # stage2_only must not change the PI-RADS outputs, which depend on the bag settings.
    values = explicit | bags if settings.stage2_only else bags | explicit
    if parent.has_detector and len(parent.members) > 1 and not settings.leave_one_site_out:
        values = values | {"folds": settings.folds or len(parent.members)}
    return read_settings(TrainSettings, None, **(values | architecture))


def check_parent_recipe(
    parent: Manifest, recipe: Recipe, settings: TrainSettings, cohort_name: str
) -> None:
    """Raise `InputError` unless `recipe` is the parent's. Fine-tuning may also add the DWI."""
    if "dwi" in recipe.modalities and not settings.stage2_only:
        recipe = recipe.model_copy(update={"modalities": parent.recipe.modalities})
    parent.check_recipe(recipe, cohort_name)


def match_parent_members(splits: Splits, settings: TrainSettings, parent: Manifest) -> Splits:
    """Return `splits`, with a single member's split repeated for each member of `parent`.

    Raises:
        InputError: With `stage2_only`, the folds would weight the parent's members unequally.
    """
    parent_count, fold_count = len(parent.members), len(splits.members)
    if fold_count == 1:
        return replace(splits, members=splits.members * parent_count)
    if settings.stage2_only and fold_count % parent_count:
        raise InputError(
            f"To keep the grades of {parent_count} members, use {parent_count} folds or none; "
            f"got {fold_count} folds."
        )
    return splits
