import os
from pathlib import Path

import pytest
from hypothesis import settings

from tests.support import TINY_SETTINGS

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def real_data():
    """The directory of public scans. Tests skip only if it is neither configured nor present."""
    configured = os.environ.get("PROSTATE_MIL_TEST_DATA")
    directory = Path(configured) if configured else Path(__file__).parents[2] / "shared" / "data"
    if not configured and not directory.is_dir():
        pytest.skip("no real scans: set PROSTATE_MIL_TEST_DATA to their directory")
    return directory


@pytest.fixture(scope="session")
def phantoms(tmp_path_factory):
    from prostate_mil.workflows.simulate import simulate

    return simulate(12, tmp_path_factory.mktemp("phantoms"))


@pytest.fixture(scope="session")
def cohort(phantoms, tmp_path_factory):
    from prostate_mil.workflows.prepare import prepare

    directory = tmp_path_factory.mktemp("cohort")
    prepare(phantoms / "images", directory, masks=phantoms / "masks")
    return directory


@pytest.fixture(scope="session")
def model(cohort, phantoms, tmp_path_factory):
    """A complete model, trained for one epoch."""
    from prostate_mil.workflows.train import train

    directory = tmp_path_factory.mktemp("model")
    train(
        cohort,
        phantoms / "labels.csv",
        directory,
        **(TINY_SETTINGS | {"tile_size": 64, "epochs": 1}),
    )
    return directory


@pytest.fixture(scope="session")
def phantom():
    """A phantom in memory, with a PI-RADS 4 lesion."""
    from prostate_mil.simulation.patient import make_phantom

    return make_phantom(0)


@pytest.fixture(scope="session")
def prepared(phantom):
    from prostate_mil.data.recipe import Recipe
    from prostate_mil.preprocessing.study import prepare_study

    return prepare_study(phantom.study, Recipe(), phantom.zones)
