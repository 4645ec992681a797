"""The output files of an evaluation."""

import json
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

from prostate_mil.errors import InputError
from prostate_mil.evaluation.results import (
    METRIC_LABELS,
    SIMULATION_WARNING,
    Evaluation,
    format_p_value,
)
from prostate_mil.evaluation.samples import LabeledTable
from prostate_mil.model_store.architecture import GRADES
from prostate_mil.reports.evaluation_charts import draw_charts
from prostate_mil.reports.evaluation_figures import is_exported_plot
from prostate_mil.reports.evaluation_studies import is_study_table, write_study_table
from prostate_mil.reports.rendering import render_template
from prostate_mil.utils.files import write_atomically
from prostate_mil.utils.serialization import write_record

METRICS_FILE = "metrics.json"
REPORT_FILE = "evaluation.html"
STUDY_TABLE_FILE = "studies.csv"
PLOT_DIRECTORY = "plots"


def write_evaluation(
    result: Evaluation,
    tables: Sequence[LabeledTable],
    label_paths: Sequence[Path],
    output_directory: Path,
) -> None:
    """Write the metrics, HTML report, per-study table and plots, and delete stale plots.

    Only the per-study table contains IDs. The outputs of an earlier run are recognized by their
    content, so no other file is replaced or deleted.

    Raises:
        InputError: An output path is an input, or holds a file that `evaluate` did not write.
    """
    charts = draw_charts(result)
    plot_directory = output_directory / PLOT_DIRECTORY
    plots = {
        plot_directory / name: content for chart in charts for name, content in chart.files.items()
    }
    recognizers: dict[Path, Callable[[Path], bool]] = {
        output_directory / METRICS_FILE: _is_metrics_file,
        output_directory / REPORT_FILE: lambda path: b"prostate-mil" in path.read_bytes(),
        output_directory / STUDY_TABLE_FILE: is_study_table,
        **dict.fromkeys(plots, is_exported_plot),
    }
    input_paths = [*label_paths, *(table.predictions.path for table in tables)]
    for path, is_earlier_output in recognizers.items():
        if path.exists() and any(map(path.samefile, input_paths)):
            raise InputError(f"{path} is an input and would be replaced. Choose another output.")
        if path.exists() and not (path.is_file() and is_earlier_output(path)):
            raise InputError(
                f"{path} exists and was not written by evaluate. Move it, or choose another "
                "output directory."
            )

    for path, content in plots.items():
        with write_atomically(path) as temporary_path:
            temporary_path.write_bytes(content)
    for path in list(plot_directory.glob("*")):
        if path not in plots and is_exported_plot(path):
            path.unlink()
    write_study_table(tables, output_directory / STUDY_TABLE_FILE)
    render_template(
        "evaluation.html",
        output_directory / REPORT_FILE,
        result=result,
        charts=charts,
        grades=GRADES,
        metric_labels=METRIC_LABELS,
        simulation_warning=SIMULATION_WARNING,
        format_p_value=format_p_value,
        table_name=tables[0].predictions.name,
        label_names=[path.name for path in label_paths],
    )
    write_record(result, output_directory / METRICS_FILE)


def _is_metrics_file(path: Path) -> bool:
    """Return whether `path` has the keys of every format version. picai_eval uses the same name."""
    with suppress(ValueError):
        content = json.loads(path.read_bytes())
        return isinstance(content, dict) and {"format_version", "counts", "cspca"} <= content.keys()
    return False
