"""Arguments that several commands share."""

from pathlib import Path
from typing import Annotated, Literal

import typer
from typer import Argument, Option

Source = Annotated[
    Path,
    Argument(
        metavar="INPUT", help="Scans: a directory or zip, a table of paths or a decathlon list."
    ),
]
OutputDirectory = Annotated[Path, Option("--output", "-o", metavar="DIR", help="Where to write.")]
OutputFile = Annotated[Path, Option("--output", "-o", metavar="FILE", help="Where to write.")]
Masks = Annotated[
    list[Path] | None,
    Option(metavar="DIR", help="Gland masks, named by study or patient ID. May be repeated."),
]
SegmentMissing = Annotated[
    bool, Option("--segment-missing", help="Segment the studies that --masks lacks.")
]
SegmenterWeights = Annotated[
    Path | None, Option(metavar="FILE", help="Weights from train-segmenter.")
]
Series = Annotated[Path | None, Option(metavar="CSV", help="An edited series.csv from inspect.")]
Labels = Annotated[
    list[Path], Option(metavar="TABLE", help="CSV or xlsx. Repeat it to combine tables.")
]
Columns = Annotated[
    list[str] | None,
    Option("--column", metavar="OURS=YOURS", help="Read your column as a standard one."),
]
Config = Annotated[Path | None, Option(metavar="YAML", help="Settings. Flags override the file.")]
Overwrite = Annotated[
    bool,
    Option("--overwrite", help="Replace finished studies, even by a run with fewer inputs."),
]
Shard = Annotated[str | None, Option(metavar="I/N", help="Process one of N shards of the studies.")]
Workers = Annotated[int | None, Option(min=1, help="The number of worker processes.")]
Device = Annotated[
    Literal["auto", "cpu", "cuda"], Option(help="auto selects a GPU if there is one.")
]


def parse_column_map(pairs: list[str] | None) -> dict[str, str]:
    """Return the `OURS=YOURS` pairs of a repeated option as a mapping."""
    for pair in pairs or []:
        if "=" not in pair:
            raise typer.BadParameter(f"{pair!r} is not OURS=YOURS, such as psa='PSA ng/ml'.")
    return dict(pair.split("=", 1) for pair in pairs or [])
