"""Measurement of run time and peak memory."""

import platform
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress
from typing import NamedTuple

import psutil
import torch
from joblib import cpu_count

from prostate_mil.networks.device import DeviceConfig

MEMORY_POLL_INTERVAL_SECONDS = 0.4


def time_interleaved(
    functions: Mapping[str, Callable[[], object]], round_count: int
) -> dict[str, float]:
    """Return the median seconds of each function over `round_count` rounds, after one warm-up.

    Each round calls every function once, so that background load affects all of them equally.
    """
    seconds: dict[str, list[float]] = {name: [] for name in functions}
    for _ in range(round_count + 1):
        for name, function in functions.items():
            start = time.perf_counter()
            function()
            if torch.cuda.is_available():
                torch.cuda.synchronize()
            seconds[name].append(time.perf_counter() - start)
    return {name: statistics.median(times[1:]) for name, times in seconds.items()}


def print_timings(title: str, seconds: Mapping[str, float], *baselines: str) -> None:
    """Print a Markdown table of `seconds`, with the speedup over each of `baselines`."""
    speedup_headers = " | ".join(f"against {baseline}" for baseline in baselines)
    print(f"\n| {title} | seconds | {speedup_headers} |")
    print("|---" * (2 + len(baselines)) + "|")
    for name, value in seconds.items():
        speedups = " | ".join(f"{seconds[baseline] / value:.2f}x" for baseline in baselines)
        print(f"| {name} | {value:.3g} | {speedups} |", flush=True)


def describe_machine() -> str:
    """Return a one-line description of the hardware and the PyTorch version."""
    device_config = DeviceConfig.select()
    return (
        f"{platform.machine()}, {cpu_count()} cores, {device_config.device}, "
        f"{device_config.precision} by default, PyTorch {torch.__version__}"
    )


class ProcessResult(NamedTuple):
    """The wall time, peak memory and output of a finished process."""

    seconds: float
    peak_gb: float
    """The proportional set size of the process tree, which counts shared memory once."""
    stdout: str


def run_python(*arguments: object, stdin: str = "") -> ProcessResult:
    """Run Python with `arguments` in a new process, and measure it until it exits. Linux only."""
    command = [sys.executable, *map(str, arguments)]
    with (
        tempfile.TemporaryFile("w+") as stdout,
        tempfile.TemporaryFile("w+") as stderr,
        ThreadPoolExecutor(max_workers=1) as executor,
    ):
        start, peak_bytes = time.perf_counter(), 0
        process = psutil.Popen(
            command, stdin=subprocess.PIPE, stdout=stdout, stderr=stderr, text=True
        )
        process.stdin.write(stdin)
        process.stdin.close()
        # A thread records the exit time, so that the polling interval does not limit its precision.
        completion = executor.submit(lambda: (process.wait(), time.perf_counter()))
        while not completion.done():
            with suppress(psutil.Error):
                process_tree = [process, *process.children(recursive=True)]
                total_bytes = sum(member.memory_full_info().pss for member in process_tree)
                peak_bytes = max(peak_bytes, total_bytes)
            wait([completion], timeout=MEMORY_POLL_INTERVAL_SECONDS)
        exit_code, end = completion.result()
        stdout.seek(0)
        stderr.seek(0)
        if exit_code:
            raise RuntimeError(f"{' '.join(command)} exited with {exit_code}:\n{stderr.read()}")
        return ProcessResult(end - start, peak_bytes / 1e9, stdout.read())


def run_cli(*arguments: object) -> ProcessResult:
    """Run and measure `prostate-mil` with `arguments`."""
    return run_python("-m", "prostate_mil", *arguments)
