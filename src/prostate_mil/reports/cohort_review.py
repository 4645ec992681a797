"""cohort.csv, and a page of thumbnails for visual review of a cohort."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from prostate_mil.cohort.store import StudyFailure
from prostate_mil.data.prepared import GlandVolumes, PreparedStudy, PreparedStudyMetadata
from prostate_mil.data.study import Study
from prostate_mil.image.geometry import Volume
from prostate_mil.preprocessing.display_images import scale_to_gray_levels
from prostate_mil.preprocessing.quality_control import replace_non_finite
from prostate_mil.reports.panels import add_label, concatenate_panels, draw_panel
from prostate_mil.reports.rendering import render_template
from prostate_mil.reports.slice_views import SliceViews
from prostate_mil.tables.sheets import write_csv
from prostate_mil.utils.files import decode_file_name

TABLE_FILE = "cohort.csv"
INDEX_FILE = "index.html"
THUMBNAIL_FILE = "thumbnail.jpg"
_PANEL_PX = 176
_COLUMNS = (
    *("study_id", "patient_id", "status", "reason", "t2_series", "dwi_series", "adc_series"),
    *("b_value", *GlandVolumes.model_fields, "gland_source", "warnings", "derived"),
    *("accession", "study_date", "diffusion_shift_mm", "lesion_ml"),
)


def write_review(outcomes: Sequence[PreparedStudyMetadata | StudyFailure], directory: Path) -> None:
    """Write the table and the index of `outcomes` into the cohort's `directory`."""
    rows = [_create_row(outcome) for outcome in outcomes]
    write_csv(rows, _COLUMNS, directory / TABLE_FILE)
    # Of several rows with one ID, the last is the stored study, and the others were rejected.
    stored_rows = {row["study_id"]: row for row in rows}
    for path in directory.glob(f"*/{THUMBNAIL_FILE}"):
        stored_rows.get(decode_file_name(path.parent.name), {})["has_thumbnail"] = True
    groups: dict[str, list[dict[str, object]]] = {"failed": [], "warned": [], "clean": []}
    for row in rows:
        group = "failed" if row["status"] == "failed" else "warned" if row["warnings"] else "clean"
        groups[group].append(row)
    render_template(
        "cohort.html", directory / INDEX_FILE, groups=groups, thumbnail_file=THUMBNAIL_FILE
    )


def _create_row(outcome: PreparedStudyMetadata | StudyFailure) -> dict[str, object]:
    info = outcome.info
    row = info.model_dump() | {
        "b_value": info.b_value and f"{info.b_value:g}",
        "derived": "; ".join(info.derived),
        "has_thumbnail": False,
    }
    if isinstance(outcome, StudyFailure):
        return row | {"status": "failed", "reason": outcome.reason}
    details = outcome.model_dump(include={"gland_source", "diffusion_shift_mm", "lesion_ml"})
    details["warnings"] = "; ".join(outcome.warnings)
    return row | {"status": "ok"} | outcome.volumes.model_dump() | details


def write_thumbnail(study: PreparedStudy, directory: Path) -> None:
    """Write the T2 at apex, mid-gland and base, then the diffusion and heatmap at mid-gland."""
    all_views, gland = SliceViews.from_images(study.display_images), study.display_images.gland.grid
    middle = round(all_views.grid.to_index(gland.origin_lps_mm)[0]) + gland.shape[0] // 2
    step = max(round(0.3 * gland.shape[0]), 1)
    views = all_views.select_slices(range(middle - step, middle + step + 1, step))
    heatmap = views.resample_overlay(study.heatmap), "heatmap"
    panels = [
        *(
            draw_panel(views, "T2", index, _PANEL_PX, title=f"T2 {level}")
            for index, level in enumerate(("apex", "mid", "base"))
        ),
        *(
            draw_panel(views, name, 1, _PANEL_PX, title=name)
            for name in views.sequences
            if name != "T2"
        ),
        draw_panel(views, "T2", 1, _PANEL_PX, title="Heatmap", overlay=heatmap),
    ]
    _save_thumbnail(panels, directory)


def write_failure_thumbnail(study: Study, directory: Path) -> None:
    """Write the uncropped middle slice of each modality, which often shows the cause."""
    volumes = study.volumes.items()
    panels = [add_label(_draw_middle_slice(volume), name.upper()) for name, volume in volumes]
    _save_thumbnail(panels, directory)


def _draw_middle_slice(volume: Volume) -> Image.Image:
    volume = volume.reorient_to_lps()
    middle = volume.grid.shape[0] // 2
    plane = replace_non_finite(volume.crop_to_box(np.s_[middle : middle + 1, 0:, 0:]))
    image = Image.fromarray(scale_to_gray_levels(plane).array[0].astype(np.uint8))
    extent_mm = (plane.grid.shape * plane.grid.spacing_mm)[:0:-1]
    size = np.ceil(extent_mm / extent_mm.max() * _PANEL_PX).astype(int).tolist()
    return ImageOps.pad(image.resize(size), (_PANEL_PX, _PANEL_PX)).convert("RGB")


def _save_thumbnail(panels: list[Image.Image], directory: Path) -> None:
    # Chroma subsampling would smear the outlines, which are one pixel wide.
    concatenate_panels(panels).save(directory / THUMBNAIL_FILE, quality=80, subsampling=0)
