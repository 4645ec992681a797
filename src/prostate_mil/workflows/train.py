"""`train`: from a cohort and its labels to a model directory."""

import logging
import shutil
from collections.abc import Mapping
from contextlib import nullcontext
from pathlib import Path
from typing import Any

from prostate_mil.cohort.store import Cohort
from prostate_mil.errors import InputError
from prostate_mil.model_store.builtin import resolve_model
from prostate_mil.model_store.manifest import MANIFEST_FILE, Manifest
from prostate_mil.model_store.training_registry import write_training_registry
from prostate_mil.reports.learning_curves import write_curves
from prostate_mil.reports.model_card import write_model_card
from prostate_mil.tables.join import join_tables
from prostate_mil.training.detector.run import DetectorRun
from prostate_mil.training.finalize import build_manifest
from prostate_mil.training.fine_tuning import (
    check_parent_recipe,
    inherit_settings,
    match_parent_members,
)
from prostate_mil.training.plan import TrainingPlan, initialize_output_directory
from prostate_mil.training.preconditions import validate_run
from prostate_mil.training.settings import TrainSettings
from prostate_mil.training.splits import make_splits, select_labeled_studies
from prostate_mil.training.two_stage_run import TwoStageRun
from prostate_mil.utils.locking import lock_training
from prostate_mil.utils.paths import Paths, to_path_list
from prostate_mil.utils.progress import track_progress
from prostate_mil.utils.serialization import read_settings, write_record
from prostate_mil.writers.held_out import write_held_out_detections

log = logging.getLogger(__name__)


def train(
    cohort: Path | str,
    labels: Paths,
    output: Path | str,
    *,
    config: Path | str | None = None,
    columns: Mapping[str, str] | None = None,
    **settings: Any,
) -> Manifest | None:
    """Train the networks, calibrate, and score the held-out studies. Call it again to resume.

    Args:
        cohort: A directory written by `prepare`.
        labels: One or more tables with `pirads`, `cspca` or both.
        output: The model directory. A finished model there is never overwritten.
        config: A YAML file of settings.
        columns: Maps canonical column names to the names used in the tables.
        **settings: Fields of `TrainSettings`, such as `epochs` or `folds`. They override `config`.

    Returns:
        The model's manifest, or None in every DDP process except rank 0.

    Raises:
        InputError: The settings, cohort, labels or output directory cannot be used.
    """
    model_directory, stored_cohort = Path(output), Cohort.open(cohort)
    run_settings = read_settings(TrainSettings, config, **settings)
    parent = None
    if run_settings.start_from:
        parent_directory = resolve_model(run_settings.start_from)
        parent = Manifest.read(parent_directory)
        check_parent_recipe(parent, stored_cohort.recipe, run_settings, str(cohort))
        run_settings = inherit_settings(
            run_settings.model_copy(update={"start_from": parent_directory}), parent
        )
    run_settings = run_settings.resolve_method()
    log.info("Method: %s.", run_settings.method)
    studies = stored_cohort.usable_studies()
    if not studies:
        raise InputError(f"{cohort} holds no prepared study. Its cohort.csv gives the reasons.")
    joined = join_tables(to_path_list(labels), [study.info for study in studies], columns)
    log.info("%s", joined.format_summary())
    labeled_studies = select_labeled_studies(studies, joined.records)
    splits = make_splits(labeled_studies, run_settings)
    if parent:
        splits = match_parent_members(splits, run_settings, parent)
    run_class = DetectorRun if run_settings.method == "detector" else TwoStageRun
    run = run_class(model_directory, run_settings, stored_cohort.recipe, splits, parent)
    validate_run(run)

    plan = TrainingPlan.from_run(run, labeled_studies)
    with lock_training(model_directory) if run.is_main_process else nullcontext():
        if existing_manifest := initialize_output_directory(run, plan):
            return existing_manifest if run.is_main_process else None
        for labeled in track_progress(labeled_studies, "Checking the cohort"):
            labeled.study.verify()
        if not (model := run.fit_model()):
            return None
        manifest, rows = build_manifest(run, model, plan.fingerprint)
        if model.detections:
            write_held_out_detections(
                {labeled.study: volume for labeled, volume in model.detections.items()},
                model_directory,
            )
        write_training_registry(rows, model_directory)
        write_curves(run.get_curve_paths(), model_directory)
        write_model_card(manifest, model_directory)
        # The manifest marks the model as finished, so it is written last.
        write_record(manifest, model_directory / MANIFEST_FILE)
        shutil.rmtree(run.work_directory)
    return manifest
