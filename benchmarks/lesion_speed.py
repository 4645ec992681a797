"""Lesion evaluation against picai_eval, on the same files and with one thread per core.

The maps are altered copies of the lesion masks of `prostatex-cohort`. Each measurement runs in a
new process. Linux only.
"""

import json
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

from joblib import cpu_count

if TYPE_CHECKING:
    from benchmarks.inputs import Inputs

COPY_COUNTS = (1, 10)
ROUND_COUNT = 3
BASELINE = "picai_eval"


def load_picai_eval(directory: Path) -> Callable[[], float]:
    """Return a function that computes picai_eval's metrics, without intervals, and returns AP."""
    import picai_eval

    def compute_metrics() -> float:
        masks = sorted((directory / "masks").iterdir())
        maps = [
            directory / mask.name.removesuffix(".nii.gz") / "detection.nii.gz" for mask in masks
        ]
        metrics = picai_eval.evaluate(maps, masks, num_parallel_calls=cpu_count())
        metrics.calc_auroc()
        metrics.calculate_counts()
        return metrics.AP

    return compute_metrics


def load_lesion_evaluation(directory: Path) -> Callable[[], float]:
    """Return a function that does all that `--lesion-masks` adds, except plots, and returns AP."""
    from prostate_mil.evaluation.bootstrap import BootstrapConfig
    from prostate_mil.evaluation.lesions.batch import attach_lesion_outcomes
    from prostate_mil.evaluation.lesions.scoring import score_lesions
    from prostate_mil.evaluation.predictions import read_predictions
    from prostate_mil.evaluation.samples import label_predictions
    from prostate_mil.tables.join import join_tables

    def compute_metrics() -> float:
        (predictions,) = read_predictions([directory / "results.csv"], {})
        labels = join_tables([directory / "labels.csv"], [row.study for row in predictions.rows])
        table = label_predictions(predictions, labels, split=None)
        (table,) = attach_lesion_outcomes([table], [directory / "masks"], cpu_count())
        return score_lesions(table.scored_samples, BootstrapConfig()).average_precision.value

    return compute_metrics


def load_workflow(directory: Path) -> Callable[[], float]:
    """Return a function that runs all of `evaluate`, with its report and plots, and returns AP."""
    from prostate_mil.workflows.evaluate import evaluate

    paths = [directory / name for name in ("results.csv", "labels.csv", "evaluation")]
    options = {"lesion_masks": directory / "masks", "workers": cpu_count()}
    return lambda: evaluate(*paths, **options).lesions.average_precision.value


IMPLEMENTATIONS = {
    BASELINE: load_picai_eval,
    "lesion evaluation, with intervals": load_lesion_evaluation,
    "all of evaluate, with report and plots": load_workflow,
}


def measure_implementation(name: str, directory: Path) -> dict[str, float]:
    """Return the wall and CPU seconds after imports, the peak memory of this process, and AP."""
    compute_metrics = IMPLEMENTATIONS[name](directory)
    wall_start, cpu_start = time.perf_counter(), time.process_time()
    average_precision = compute_metrics()
    # ru_maxrss would include the memory of the parent process.
    status = Path("/proc/self/status").read_text()
    return {
        "wall": time.perf_counter() - wall_start,
        "cpu": time.process_time() - cpu_start,
        "peak_mb": int(status.split("VmHWM:")[1].split()[0]) / 1000,
        "average_precision": average_precision,
    }


def write_copies(source: Path, mask_paths: list[Path], copy_count: int, directory: Path) -> None:
    """Fill `directory` with `copy_count` copies of each study of `source`, under new IDs."""
    (directory / "masks").mkdir(parents=True)
    for name in ("results.csv", "labels.csv"):
        header, *rows = (source / name).read_text().splitlines()
        copies = [f"{index}-{row}" for index in range(copy_count) for row in rows]
        (directory / name).write_text("\n".join([header, *copies]))
    for index in range(copy_count):
        for path in mask_paths:
            study_id = path.name.removesuffix(".nii.gz")
            (directory / "masks" / f"{index}-{path.name}").write_bytes(path.read_bytes())
            (directory / f"{index}-{study_id}").symlink_to(source / study_id)


def main(inputs: "Inputs") -> None:
    """Print the median time and peak memory of each implementation at each cohort size."""
    from tests.evaluation.detection_maps import write_altered_maps

    mask_paths = sorted((inputs.prostatex.parent / "prostatex-cohort/lesions").glob("*.nii.gz"))
    source = inputs.work_directory / "detection-maps"
    write_altered_maps(mask_paths, source)
    print("\n| Studies | Implementation | Wall s | Speedup | CPU s | Speedup | Peak MB | AP |")
    print("|---" * 8 + "|")
    for copy_count in COPY_COUNTS:
        directory = inputs.work_directory / f"lesions-{copy_count}"
        write_copies(source, mask_paths, copy_count, directory)
        rounds: dict[str, list[dict[str, float]]] = {name: [] for name in IMPLEMENTATIONS}
        for _ in range(ROUND_COUNT):
            for name, results in rounds.items():
                command = [sys.executable, "-m", __name__, name, directory]
                stdout = subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout
                results.append(json.loads(stdout.splitlines()[-1]))
        medians = {
            name: {key: statistics.median(result[key] for result in results) for key in results[0]}
            for name, results in rounds.items()
        }
        for name, median in medians.items():
            times = " | ".join(
                f"{median[key]:.2f} | {medians[BASELINE][key] / median[key]:.2f}x"
                for key in ("wall", "cpu")
            )
            print(
                f"| {copy_count * len(mask_paths):,} | {name} | {times} | "
                f"{median['peak_mb']:.0f} | {median['average_precision']:.6f} |",
                flush=True,
            )


if __name__ == "__main__":
    print(json.dumps(measure_implementation(sys.argv[1], Path(sys.argv[2]))))
