import pytest

from prostate_mil.readers.discovery import find_studies
from tests.readers.dicom_editing import save_datasets


@pytest.fixture
def find_single_study(tmp_path):
    """Return a function that adds datasets to an export and returns its only study."""

    def save_and_find(images):
        (study,) = find_studies(save_datasets(images, tmp_path / "export"))
        return study

    return save_and_find
