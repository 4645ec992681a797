"""Checks that run before training starts."""

import logging
from importlib.util import find_spec

from prostate_mil.errors import InputError
from prostate_mil.training.run import TrainingRun

log = logging.getLogger(__name__)


def validate_run(run: TrainingRun) -> None:
    """Check that `run` can train on its cohort, and warn of its limits.

    Raises:
        InputError: The patches are too large, TensorBoard is missing, or the labels do not
            support any of the requested stages.
    """
    settings = run.settings
    patch_shape, max_shape = settings.patch_shape, run.recipe.largest_patch
    if any(size > max_size for size, max_size in zip(patch_shape, max_shape, strict=True)):
        raise InputError(
            f"Patches of {patch_shape} do not fit this cohort, whose largest_patch is {max_shape}. "
            "Prepare it again with a larger largest_patch."
        )
    if settings.tensorboard and not find_spec("tensorboard"):
        raise InputError("The tensorboard setting needs `pip install tensorboard`.")
    if run.parent_registry and not run.parent_registry.is_complete:
        log.warning(
            "%s does not list its patients. If it was trained on any in this cohort, the held-out "
            "metrics will be optimistic.",
            settings.start_from,
        )
    run.check_labels()
