import pytest

from prostate_mil.errors import InputError
from prostate_mil.simulation.demo import initialize_demo_directory


def test_initialize_demo_directory_deletes_only_previous_demo_output(tmp_path):
    directories = initialize_demo_directory(tmp_path / "demo")
    directories.model.mkdir()
    (tmp_path / "demo" / "notes.txt").touch()
    initialize_demo_directory(tmp_path / "demo")
    assert not directories.model.exists()
    assert (tmp_path / "demo" / "notes.txt").exists()


def test_initialize_demo_directory_rejects_directory_with_other_content(tmp_path):
    (tmp_path / "model").mkdir()
    with pytest.raises(InputError, match="not empty"):
        initialize_demo_directory(tmp_path)
    assert (tmp_path / "model").exists()
