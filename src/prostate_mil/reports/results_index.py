"""index.html of a results directory: every study, in descending order of risk."""

from collections.abc import Sequence
from pathlib import Path

from prostate_mil.inference.result import Result
from prostate_mil.reports import formatting
from prostate_mil.reports.rendering import render_template
from prostate_mil.reports.study_report import REPORT_FILE
from prostate_mil.utils.files import decode_file_name


def write_index(results: Sequence[Result], caveat: str, path: Path) -> None:
    """Write the index of `results` to `path`, linking the reports that exist beside it."""
    scored = [result for result in results if result.status == "ok"]
    render_template(
        "results.html",
        path,
        scored=sorted(scored, key=lambda r: (r.cspca_risk or 0, r.pirads or 0), reverse=True),
        failed=[result for result in results if result.status != "ok"],
        with_page={
            decode_file_name(page.parent.name) for page in path.parent.glob(f"*/{REPORT_FILE}")
        },
        page_file=REPORT_FILE,
        caveat=caveat,
        formatting=formatting,
    )
