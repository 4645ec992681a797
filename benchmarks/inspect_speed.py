"""Measure the time and memory of `inspect` as a function of the number of files.

    python benchmarks/inspect_speed.py "$PROSTATE_MIL_TEST_DATA"/prostatex/dicom

The export consists of header-only copies of the given DICOM files, with new patient IDs in each
round of copies. `inspect` reads only the first 32 KiB of such a file, so omitting the pixels has
little effect. Each size is measured in a new process, with a warm cache. Requires Linux.
"""

import argparse
import json
import multiprocessing
import subprocess
import sys
import time
from io import BytesIO
from itertools import count, islice
from pathlib import Path
from tempfile import TemporaryDirectory

import pydicom

PATIENT_ID_PLACEHOLDER = "bench-00000000"


def build_templates(source: Path) -> list[bytes]:
    """Return each DICOM file in `source` without pixels and with a placeholder patient ID."""
    contents = []
    for path in sorted(path for path in source.rglob("*") if path.is_file()):
        image = pydicom.dcmread(path)
        image.PatientID = f"{PATIENT_ID_PLACEHOLDER}-{image.PatientID}"
        image.PixelData = b"\0\0"
        buffer = BytesIO()
        image.save_as(buffer)
        contents.append(buffer.getvalue())
    return contents


def write_export(contents: list[bytes], file_count: int, directory: Path) -> None:
    """Write `file_count` files to `directory`, cycling through the templates in `contents`."""
    copies = ((copy_index, content) for copy_index in count() for content in contents)
    for index, (copy_index, content) in enumerate(islice(copies, file_count)):
        path = directory / f"{index // 1000:03d}" / f"{index:06d}"
        path.parent.mkdir(exist_ok=True)
        path.write_bytes(
            content.replace(PATIENT_ID_PLACEHOLDER.encode(), f"bench-{copy_index:08d}".encode())
        )


def read_peak_rss_mib(process: str = "self") -> float:
    """Return the peak resident set size of `process`, a process ID or `self`."""
    status = Path(f"/proc/{process}/status").read_text()
    return int(status.partition("VmHWM:")[2].split()[0]) / 1024


def measure_inspect(directory: Path) -> dict[str, float]:
    """Run `inspect` on `directory`, and return its study count, duration and memory use."""
    from prostate_mil.workflows.inspect import inspect

    imports_mib = read_peak_rss_mib()
    start = time.perf_counter()
    studies = inspect(directory, directory / ".series.csv")
    seconds = time.perf_counter() - start
    worker_ids = [str(child.pid) for child in multiprocessing.active_children()]
    return {
        "studies": len(studies),
        "seconds": seconds,
        "peak_mib": read_peak_rss_mib(),
        "growth_mib": read_peak_rss_mib() - imports_mib,
        "worker_mib": max(map(read_peak_rss_mib, worker_ids), default=0),
    }


def main() -> None:
    """Print a Markdown table with one row per file count."""
    parser = argparse.ArgumentParser(description="Measure the speed and memory of `inspect`.")
    parser.add_argument("source", type=Path, help="a directory of DICOM files to copy")
    parser.add_argument("--files", type=int, nargs="+", default=[5_000, 50_000])
    parser.add_argument("--measure", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.measure:
        print(json.dumps(measure_inspect(arguments.source)))
        return

    contents = build_templates(arguments.source)
    print("| Files | Studies | Seconds | Files/s | Peak MiB | Beyond imports | Largest worker |")
    print("|---|---|---|---|---|---|---|")
    for file_count in arguments.files:
        with TemporaryDirectory() as directory:
            write_export(contents, file_count, Path(directory))
            output = subprocess.check_output([sys.executable, __file__, directory, "--measure"])
        result = json.loads(output)
        print(
            f"| {file_count:,} | {result['studies']} | {result['seconds']:.1f} "
            f"| {file_count / result['seconds']:,.0f} | {result['peak_mib']:.0f} "
            f"| {result['growth_mib']:.0f} | {result['worker_mib']:.0f} |"
        )


if __name__ == "__main__":
    main()
