"""Run `python -m benchmarks DATA [PART ...]` on an otherwise idle machine."""

import argparse
import tempfile
from pathlib import Path

from benchmarks import lesion_speed, network, pipeline, registration, scale, segmenter, training
from benchmarks.inputs import Inputs
from benchmarks.timing import describe_machine

PARTS = {
    part.__name__.split(".")[1]: part
    for part in (network, segmenter, registration, pipeline, training, scale, lesion_speed)
}

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("data", type=Path, help="the directory with prostatex/ and prostatex-cohort/")
parser.add_argument("parts", nargs="*", metavar="PART", help=f"any of {', '.join(PARTS)}")
arguments = parser.parse_args()
print(describe_machine())
with tempfile.TemporaryDirectory() as work_directory:
    inputs = Inputs(arguments.data.absolute() / "prostatex", Path(work_directory))
    for name in arguments.parts or PARTS:
        PARTS[name].main(inputs)
