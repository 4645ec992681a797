import json
import shutil

import numpy as np
import pytest

from prostate_mil.cohort.store import Cohort, save_study
from prostate_mil.errors import InputError, StudyError

STUDY_ID = "10000001"


@pytest.fixture
def stored_cohort(prepared, tmp_path):
    cohort = Cohort.create(tmp_path, prepared.metadata.recipe)
    (tmp_path / STUDY_ID).mkdir()
    save_study(prepared, "x", tmp_path / STUDY_ID)
    return cohort


def test_store_round_trips_study(stored_cohort, prepared):
    loaded = stored_cohort.list_studies()[0].load()
    assert loaded.metadata == prepared.metadata
    assert np.array_equal(loaded.image, prepared.image)
    assert loaded.display_images.source_grid.matches(prepared.display_images.source_grid)
    pairs = [(getattr(loaded, name), getattr(prepared, name)) for name in ("heatmap", "gland")]
    for name in ("t2", "dwi", "adc", "gland"):
        pairs.append((getattr(loaded.display_images, name), getattr(prepared.display_images, name)))
    for after, before in pairs:
        assert np.array_equal(after.array, before.array)
        assert after.grid.matches(before.grid)


@pytest.mark.parametrize("corruption", ["truncated", "flipped"])
def test_load_rejects_corrupt_arrays(stored_cohort, corruption):
    path = stored_cohort.directory / STUDY_ID / "arrays.safetensors"
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 0x40
    path.write_bytes(content[:-1000] if corruption == "truncated" else content)
    with pytest.raises(StudyError, match="is corrupt"):
        stored_cohort.list_studies()[0].load()


def test_open_rejects_newer_format(stored_cohort):
    (stored_cohort.directory / "cohort.json").write_text('{"format_version": 3, "other": 1}')
    with pytest.raises(InputError, match=r"format version 3.*Upgrade"):
        Cohort.open(stored_cohort.directory)


def test_usable_studies_rejects_mixed_recipes(stored_cohort):
    shutil.copytree(stored_cohort.directory / STUDY_ID, stored_cohort.directory / "b")
    path = stored_cohort.directory / "b" / "study.json"
    entry = json.loads(path.read_text())
    entry["outcome"]["info"]["study_id"] = "b"
    entry["outcome"]["recipe"]["spacing_mm"] = [3, 0.5, 0.5]
    path.write_text(json.dumps(entry))
    with pytest.raises(InputError, match=r"another recipe.*spacing_mm"):
        stored_cohort.usable_studies()


def test_list_studies_ignores_copy_and_fails_corrupt_entry(stored_cohort):
    for name in ("copy", "corrupt"):
        shutil.copytree(stored_cohort.directory / STUDY_ID, stored_cohort.directory / name)
    (stored_cohort.directory / "corrupt" / "study.json").write_text("")
    intact, corrupt = stored_cohort.list_studies()
    assert stored_cohort.usable_studies() == [intact]
    with pytest.raises(StudyError, match="is corrupt"):
        corrupt.load()
