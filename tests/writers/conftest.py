import shutil

import pytest

from tests.reports.fixtures import loaded_model, prediction, scored, skip_or_fail_in_ci

__all__ = ["loaded_model", "prediction", "scored"]


@pytest.fixture(scope="session")
def dciodvfy():
    """The path of the DICOM validator."""
    return shutil.which("dciodvfy") or skip_or_fail_in_ci("dciodvfy, from dicom3tools,")
