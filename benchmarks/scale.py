"""Time and memory of each command and its Python function, on a small and a large input.

Both are expected to grow at most linearly with the input.
"""

import csv
import json
import shutil
import statistics

from benchmarks.timing import run_cli, run_python
from prostate_mil.workflows.simulate import simulate
from prostate_mil.workflows.train import train
from tests.published_clone import build_clone

STUDY_COUNTS = (100, 1000)
DISTINCT_PHANTOM_COUNT = 30
SMALL_MODEL_SETTINGS = {
    "backbone": "resnet18_2d",
    "mil_mode": "att",
    "pretrained": False,
    "tile_count": 4,
    "stage2_bags": 1,
    "epochs": 1,
}
TIME_WORKFLOW_SCRIPT = """
import importlib, json, sys, time
name, arguments, options = json.load(sys.stdin)
function = getattr(importlib.import_module(f"prostate_mil.workflows.{name}"), name)
start = time.perf_counter()
function(*arguments, **options)
print(time.perf_counter() - start)
"""


def create_linked_dataset(phantom_directory, study_count, output_directory):
    """Hard-link `study_count` studies, and a tenth as many segmenter samples, to a few phantoms."""
    with (phantom_directory / "labels.csv").open() as file:
        rows = list(csv.DictReader(file))
    label_lines, links = ["study_id,pirads,cspca"], {}
    for index in range(study_count):
        row = rows[index % len(rows)]
        prefix, study_id = f"{row['patient_id']}_{row['study_id']}", f"case{index}"
        for suffix in ("t2w", "hbv", "adc"):
            links[f"images/{study_id}_{suffix}"] = f"images/{prefix}_{suffix}"
        links[f"masks/{study_id}"] = f"masks/{prefix}"
        if index < study_count // 10:
            links[f"segmenter/images/{study_id}"] = f"images/{prefix}_t2w"
            links[f"segmenter/masks/{study_id}"] = f"masks/{prefix}"
        label_lines.append(f"{study_id},{row['pirads']},{row['cspca']}")
    for link, target in links.items():
        (output_directory / link).parent.mkdir(parents=True, exist_ok=True)
        (output_directory / f"{link}.nii.gz").hardlink_to(phantom_directory / f"{target}.nii.gz")
    (output_directory / "labels.csv").write_text("\n".join(label_lines))


def measure_workflow(name, input_label, source, output, *, is_rerun=False, **options):
    """Run workflow `name` as a command and as a function, and print a table row.

    The function's time excludes interpreter startup and the import of its module. `output` is
    deleted between the two runs unless `is_rerun` is set.
    """
    command = name.replace("_", "-")
    flags = [part for key, value in options.items() for part in _format_flag(key, value)]
    source_arguments = ["-n", source] if name == "simulate" else [source]
    result = run_cli(command, *source_arguments, "-o", output, *flags)
    if not is_rerun:
        shutil.rmtree(output) if output.is_dir() else output.unlink()
    call = json.dumps([name, [source], {"output": output, **options}], default=str)
    function_seconds = float(run_python("-c", TIME_WORKFLOW_SCRIPT, stdin=call).stdout)
    title = f"`{command}`, already up to date" if is_rerun else f"`{command}`"
    print(
        f"| {title} | {input_label} | {result.seconds:.1f} | {function_seconds:.2f} "
        f"| {result.peak_gb:.2f} |",
        flush=True,
    )


def _format_flag(key, value):
    return [f"--no-{key}"] if value is False else [f"--{key}", value]


def measure_dataset_workflows(directory, study_count, config_path):
    """Measure the workflows that process the dataset of `study_count` studies in `directory`."""
    images, masks, labels = directory / "images", directory / "masks", directory / "labels.csv"
    cohort, model, results = directory / "cohort", directory / "model", directory / "results"
    input_label, phantom_count = f"{study_count} studies", study_count // 5
    measure_workflow(
        "simulate", f"{phantom_count} phantoms", phantom_count, directory / "simulated"
    )
    measure_workflow("inspect", input_label, images, directory / "series.csv")
    measure_workflow("prepare", input_label, images, cohort, masks=masks)
    measure_workflow("prepare", input_label, images, cohort, masks=masks, is_rerun=True)
    measure_workflow("train", input_label, cohort, model, labels=labels, config=config_path)
    measure_workflow("predict", input_label, cohort, results, model=model, pages=False)
    measure_workflow(
        "evaluate", input_label, results / "results.csv", directory / "evaluation", labels=labels
    )
    samples, weights = directory / "segmenter", directory / "segmenter.safetensors"
    measure_workflow("train_segmenter", f"{study_count // 10} scans", samples, weights, steps=10)


def print_study_sizes(cohort_directory):
    """Print the mean and range of the disk usage of the prepared studies."""
    sizes_mb = [
        sum(path.stat().st_size for path in study_directory.iterdir()) / 1e6
        for study_directory in cohort_directory.glob("*/")
        if (study_directory / "gland.nii.gz").exists()
    ]
    print(
        f"\nMB for a real study: mean {statistics.mean(sizes_mb):.1f}, "
        f"from {min(sizes_mb):.1f} to {max(sizes_mb):.1f}"
    )


def main(inputs):
    """Print the time and peak memory of every command, and the size of a stored study."""
    work_directory = inputs.work_directory
    phantom_directory = simulate(DISTINCT_PHANTOM_COUNT, work_directory / "phantoms", seed=7)
    config_path = work_directory / "small-model.yaml"
    config_path.write_text(json.dumps(SMALL_MODEL_SETTINGS))
    print("\n| | Input | Command, s | Function, s | Peak GB |\n|---|---|---|---|---|")
    for study_count in STUDY_COUNTS:
        dataset_directory = work_directory / str(study_count)
        create_linked_dataset(phantom_directory, study_count, dataset_directory)
        measure_dataset_workflows(dataset_directory, study_count, config_path)

    clone, imported_model = work_directory / "clone", work_directory / "imported"
    build_clone(clone)
    measure_workflow("import_model", "2 full networks", clone, imported_model)
    dataset, ensemble = work_directory / str(STUDY_COUNTS[0]), work_directory / "ensemble"
    train(dataset / "cohort", dataset / "labels.csv", ensemble, **SMALL_MODEL_SETTINGS, folds=5)
    for input_label, model in {
        "1 small network": dataset / "model",
        "5 small networks": ensemble,
        "2 full networks": imported_model,
    }.items():
        measure_workflow("export", input_label, model, model.with_suffix(".onnx"))
    print_study_sizes(inputs.cohort)
