"""The identity of a training run, which decides whether an output directory can be resumed."""

import logging
import shutil
from collections.abc import Sequence
from typing import Any, Self

from prostate_mil.data.clinical import ClinicalRecord
from prostate_mil.errors import InputError
from prostate_mil.model_store.manifest import MANIFEST_FILE, Manifest
from prostate_mil.training.run import TENSORBOARD_DIRECTORY, WORK_DIRECTORY, TrainingRun
from prostate_mil.training.settings import HARDWARE_SETTINGS
from prostate_mil.training.splits import LabeledStudy
from prostate_mil.utils.hashing import Verbatim, compute_fingerprint
from prostate_mil.utils.serialization import FrozenModel, read_record, write_record

log = logging.getLogger(__name__)

_PLAN_FILE = "plan.json"
_CHECKPOINT_VERSION = 2


class TrainingPlan(FrozenModel):
    """The settings and data that a run was started with."""

    fingerprint: str
    """A hash of the settings, studies, labels and parent model."""
    settings: dict[str, Any]
    checkpoint_version: int = 1
    """The format of the files in the work directory. Plans of version 1 do not have this key."""

    @classmethod
    def from_run(cls, run: TrainingRun, studies: Sequence[LabeledStudy]) -> Self:
        """Return the plan of `run` on `studies`. It excludes the hardware settings."""
        settings = run.settings.model_dump(mode="json", exclude={*HARDWARE_SETTINGS, "start_from"})
        if run.settings.method == "two_stage" and not run.settings.limits:
            del settings["method"], settings["limits"]
        # Finished models store this hash, so a setting that is added must not change it.
        data = [
            (labeled.study.info.study_id, labeled.study.fingerprint, _format_record(labeled.record))
            for labeled in studies
        ]
        fingerprint = compute_fingerprint(settings, data, run.parent and run.parent.model_id)
        return cls(
            fingerprint=fingerprint, settings=settings, checkpoint_version=_CHECKPOINT_VERSION
        )


def initialize_output_directory(run: TrainingRun, plan: TrainingPlan) -> Manifest | None:
    """Check that `run.directory` is empty or belongs to `plan`, and store `plan` for a new run.

    Returns:
        The manifest if the directory already holds the finished model of `plan`, otherwise None.

    Raises:
        InputError: The directory holds a different model, a different run or other files.
    """
    directory, plan_path = run.directory, run.work_directory / _PLAN_FILE
    if (directory / MANIFEST_FILE).exists():
        manifest = Manifest.read(directory)
        if manifest.training.get("fingerprint") != plan.fingerprint:
            raise InputError(f"{directory} holds a finished model. Choose another directory.")
        log.info("%s is already trained with these settings and data.", directory)
        shutil.rmtree(run.work_directory, ignore_errors=True)
        return manifest
    if plan_path.exists() and (run.has_saved_state or _list_output_names(run)):
        _check_resumable(run, read_record(TrainingPlan, plan_path), plan)
    elif _list_output_names(run):
        raise InputError(f"{directory} is not empty. Choose a new directory for the model.")
    elif run.is_main_process:
        write_record(plan, plan_path)
    return None


def _format_record(record: ClinicalRecord) -> Verbatim:
    return Verbatim(f"Record({', '.join(f'{name}={value!r}' for name, value in record)})")


def _check_resumable(run: TrainingRun, previous: TrainingPlan, plan: TrainingPlan) -> None:
    # An interrupted run may already have copied some weights out of the work directory.
    names = ", ".join([f"{WORK_DIRECTORY}/", *_list_output_names(run)])
    if previous.checkpoint_version != plan.checkpoint_version:
        raise InputError(
            f"{run.directory} holds an unfinished run from another version of prostate-mil, whose "
            f"checkpoints this version cannot read. Finish it with that version, or delete {names} "
            "in that directory to start again."
        )
    if previous.fingerprint != plan.fingerprint:
        changed = [
            name for name, value in plan.settings.items() if previous.settings.get(name) != value
        ]
        raise InputError(
            f"{run.directory} holds an unfinished run that differs in "
            f"{', '.join(changed) or 'its studies or labels'}. Repeat its command to resume it, or "
            f"delete {names} in that directory to start again."
        )


def _list_output_names(run: TrainingRun) -> list[str]:
    """Return the visible entries of `run.directory`, except the work and TensorBoard ones."""
    names = {path.name for path in run.directory.glob("[!.]*")}
    return sorted(names - {WORK_DIRECTORY, TENSORBOARD_DIRECTORY})
