import numpy as np
import pytest

from prostate_mil.data.recipe import Recipe
from prostate_mil.image.resampling import resample_mask
from prostate_mil.patches.bag import BagSettings, get_patch_box
from prostate_mil.patches.covering import cover
from prostate_mil.preprocessing.study import prepare_study
from tests.support import load_real_study, read_csv_rows


def get_covered_mask(study, corners, settings):
    is_covered = np.zeros(study.grid.shape, bool)
    for corner in corners:
        is_covered[get_patch_box(corner, settings.patch_shape)] = True
    return is_covered


@pytest.mark.parametrize(
    ("count", "size", "depth"), [(24, 64, 3), (2, 64, 3), (7, 33, 2), (200, 64, 1)]
)
def test_cover_spans_gland_and_includes_lesion_in_every_bag(phantom, prepared, count, size, depth):
    settings = BagSettings(tile_count=count, tile_size=size, depth=depth)
    covering = cover(prepared, settings)
    assert covering.bags.shape[1] == count
    assert get_covered_mask(prepared, covering.corners[covering.bags.ravel()], settings)[
        prepared.gland.array > 0
    ].all()
    lesion = resample_mask(phantom.lesion, prepared.grid).array > 0
    for bag in covering.bags:
        assert get_covered_mask(prepared, covering.corners[bag], settings)[lesion].any()


def test_cover_spans_real_glands_and_reported_findings(real_data):
    findings, checked_count = read_csv_rows(real_data / "prostatex" / "findings.csv"), 0
    for patient_index in (0, 1, 3, 4, 5, 7, 8, 10, 14):
        study, zones = load_real_study(real_data, patient_index)
        prepared = prepare_study(study, Recipe(), zones)
        is_covered = get_covered_mask(
            prepared, cover(prepared, BagSettings()).corners, BagSettings()
        )
        assert is_covered[prepared.gland.array > 0].all()
        for row in findings:
            if row["patient_id"] == study.info.patient_id:
                index = prepared.grid.to_index([float(row[axis]) for axis in "xyz"])
                assert is_covered[tuple(np.rint(index).astype(int))]
                checked_count += 1
    assert checked_count == 12
