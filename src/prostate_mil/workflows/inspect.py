"""`inspect`: report the series that are selected for each study, and the reasons."""

from pathlib import Path

from prostate_mil.errors import InputError
from prostate_mil.readers.discovery import find_studies
from prostate_mil.readers.series_table import has_series_overrides, write_series_table
from prostate_mil.readers.study_source import StudySource


def inspect(source: Path | str, output: Path | str | None = None) -> list[StudySource]:
    """Find the studies in `source` and select their series, without reading any pixels.

    Args:
        source: A directory or zip of scans, a table of paths, or a decathlon list.
        output: The path to write series.csv to, or None to write nothing. The table can be
            edited and passed to `prepare` or `predict` to override the selection.

    Returns:
        Every study, sorted by ID. An unusable study has the reason in its `failure`.

    Raises:
        InputError: No study was found, or `output` is an edited table or another existing file.
    """
    if output is not None:
        _check_replaceable(Path(output))
    studies = find_studies(Path(source))
    if output is not None:
        _check_unedited(Path(output), studies)
        write_series_table(studies, Path(output))
    return studies


def _check_unedited(output: Path, studies: list[StudySource]) -> None:
    if output.exists() and output.stat().st_size and has_series_overrides(output, studies):
        raise InputError(
            f"{output} differs from the automatic series selection, so it may contain manual "
            "edits. Choose another output path, or delete it."
        )


def _check_replaceable(output: Path) -> None:
    if output.is_dir():
        raise InputError(
            f"{output} is a directory. Specify a file, such as {output / 'series.csv'}."
        )
    if output.exists():
        with output.open("rb") as table:
            header = table.readline(4096)
        if header and b"all_series" not in header:
            raise InputError(
                f"{output} exists, and `inspect` did not write it. Choose another output path."
            )
