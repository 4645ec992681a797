from pathlib import Path

import pytest

from prostate_mil.utils.files import remove_temporary_paths, write_atomically, write_text


def test_write_atomically_keeps_directory_if_final_rename_fails(tmp_path, monkeypatch):
    def raise_os_error(*_):
        raise OSError

    write_text("old", tmp_path / "study" / "file")
    with pytest.raises(OSError), write_atomically(tmp_path / "study") as temporary_path:
        write_text("new", temporary_path / "file")
        monkeypatch.setattr(Path, "replace", raise_os_error)
    assert [path.read_text() for path in tmp_path.glob("*/*")] == ["old"]
    assert (tmp_path / "study").is_dir()


def test_remove_temporary_paths_restores_directory_after_kill_between_renames(tmp_path):
    write_text("old", tmp_path / ".partial-old-study" / "file")
    write_text("new", tmp_path / ".partial-0123abcd-study" / "file")
    remove_temporary_paths(tmp_path / "study")
    assert [path.name for path in tmp_path.iterdir()] == ["study"]
    assert (tmp_path / "study" / "file").read_text() == "old"
