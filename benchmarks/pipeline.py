"""End-to-end speed of `prostate-mil predict` on real DICOM studies."""

import json
import statistics

from joblib import cpu_count

from benchmarks.timing import print_timings, run_cli, run_python

COPY_COUNT = 5
COLD_START_STUDY_INDICES = (0, 4, 8)


def run_stock_pipeline(jobs):
    """Run the stock pipeline on `jobs`, which are (series files, mask path) pairs."""
    return run_python("-m", "benchmarks.stock", stdin=json.dumps(jobs))


def run_predict(inputs, source, output_name, *flags):
    """Run `prostate-mil predict` on `source` with the full-size model."""
    output_directory = inputs.work_directory / output_name
    return run_cli("predict", source, "--model", inputs.model, "-o", output_directory, *flags)


def main(inputs):
    """Print the time per study in a batch and from a cold start, and the peak memory."""
    jobs = [
        (inputs.list_series_files(study), str(inputs.get_mask_path(study)))
        for study in inputs.studies
    ]
    batch_directory, study_count = inputs.write_copies(COPY_COUNT), COPY_COUNT * len(jobs)

    # The stock time excludes startup and a warm-up study. The prostate-mil times include startup.
    stock_result = run_stock_pipeline([jobs[0], *jobs])
    flags_by_variant = {
        "prostate-mil": ["--no-pages"],
        "prostate-mil, with HTML report and DICOM": ["--dicom"],
        "prostate-mil, one worker per core": ["--no-pages", "--workers", cpu_count()],
    }
    results = {
        name: run_predict(inputs, batch_directory, f"batch-{index}", *flags)
        for index, (name, flags) in enumerate(flags_by_variant.items())
    }
    builtin_output = inputs.work_directory / "batch-builtin"
    results["prostate-mil, built-in model"] = run_cli(
        "predict", batch_directory, "-o", builtin_output, "--no-pages"
    )
    seconds = {"stock": statistics.mean(map(float, stock_result.stdout.split()[1:]))}
    seconds |= {name: result.seconds / study_count for name, result in results.items()}
    print_timings(f"A study in a batch of {study_count}", seconds, "stock", "prostate-mil")
    peaks_gb = (f"{result.peak_gb:.2f}" for result in (stock_result, *results.values()))
    print("\nPeak GB, in the same order:", *peaks_gb)

    stock_seconds, predict_seconds = [], []
    for index in COLD_START_STUDY_INDICES:
        source = inputs.get_dicom_directory(inputs.studies[index])
        stock_seconds.append(run_stock_pipeline([jobs[index]]).seconds)
        predict_seconds.append(run_predict(inputs, source, f"one-{index}", "--no-pages").seconds)
    medians = {
        "stock": statistics.median(stock_seconds),
        "prostate-mil": statistics.median(predict_seconds),
    }
    print_timings("One study from a cold start", medians, "stock")
    print(f"\n--help: {statistics.median(run_cli('--help').seconds for _ in range(5)):.2f} s")
