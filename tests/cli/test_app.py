import subprocess
import sys

import pytest

from tests.support import invoke_cli

HEAVY_MODULES = {"torch", "numpy", "pandas", "SimpleITK", "pydicom", "pydantic"}


def test_help_imports_no_heavy_module():
    command = [sys.executable, "-X", "importtime", "-m", "prostate_mil", "--help"]
    process = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "predict" in process.stdout
    assert not HEAVY_MODULES & {row.split("|")[-1].strip() for row in process.stderr.splitlines()}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("prepare missing -o out", "missing does not exist"),
        ("prepare . -o out", "No study was found"),
        ("predict . -o out", "No study was found"),
        ("predict . --model . -o out", "not a finished model"),
        ("train . --labels a.csv -o out", "not a cohort"),
        ("simulate -n 0 -o out", "count must be"),
        ("evaluate a.csv --labels b.csv -o out --column psa", "OURS=YOURS"),
    ],
)
def test_cli_exits_with_2_on_invalid_input(arguments, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    result = invoke_cli(*arguments.split())
    assert (result.exit_code, message in result.output) == (2, True)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("arguments", [["simulate", "-n", 1], ["demo"]])
def test_phantom_commands_reject_non_empty_directory(arguments, tmp_path):
    (tmp_path / "labels.csv").write_text("mine")
    assert invoke_cli(*arguments, "-o", tmp_path).exit_code == 2
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]
