"""`demo`: simulate, prepare, train, predict and evaluate on phantoms."""

import logging
from pathlib import Path

from prostate_mil.evaluation.results import Evaluation
from prostate_mil.simulation.demo import DEMO_SETTINGS, initialize_demo_directory
from prostate_mil.workflows.evaluate import evaluate
from prostate_mil.workflows.predict import predict
from prostate_mil.workflows.prepare import prepare
from prostate_mil.workflows.simulate import simulate
from prostate_mil.workflows.train import train

logger = logging.getLogger(__name__)


def demo(output: Path | str = "demo", *, training: int = 120, unseen: int = 50) -> Evaluation:
    """Train a small model on phantoms, and evaluate it on other phantoms. Runs offline.

    Args:
        output: A new or empty directory, or that of a previous demo, whose output is replaced.
        training: The number of phantoms for training and validation.
        unseen: The number of phantoms for evaluation.
    """
    directories = initialize_demo_directory(Path(output))
    logger.info("1/4 Simulating %d phantoms for training and %d for evaluation.", training, unseen)
    simulate(training, directories.training, seed=0)
    simulate(unseen, directories.unseen, seed=1)
    logger.info("2/4 Preparing the training phantoms.")
    prepare(
        directories.training / "images", directories.cohort, masks=directories.training / "masks"
    )
    logger.info(
        "3/4 Training a small model, which takes minutes on a CPU: %s.",
        ", ".join(f"{name} {value}" for name, value in DEMO_SETTINGS.items()),
    )
    training_labels = directories.training / "labels.csv"
    train(directories.cohort, training_labels, directories.model, **DEMO_SETTINGS)
    logger.info("4/4 Scoring the unseen phantoms.")
    unseen_labels = directories.unseen / "labels.csv"
    predict(
        directories.unseen / "images",
        directories.model,
        directories.results,
        masks=directories.unseen / "masks",
        clinical=unseen_labels,
    )
    return evaluate(directories.results / "results.csv", unseen_labels, directories.evaluation)
