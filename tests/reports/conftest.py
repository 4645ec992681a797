import shutil

import pytest

from tests.reports.fixtures import loaded_model, prediction, scored, skip_or_fail_in_ci

__all__ = ["loaded_model", "prediction", "scored"]


@pytest.fixture(scope="module")
def browser():
    chromium = shutil.which("chromium") or skip_or_fail_in_ci("Chromium")
    try:
        from playwright.sync_api import sync_playwright
    except ImportError:
        skip_or_fail_in_ci("Playwright")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium)


@pytest.fixture
def open_page(browser):
    """A function that opens a file offline. A script error, dialog or failed request fails."""
    page = browser.new_page(viewport={"width": 1100, "height": 900}, offline=True)
    page.set_default_timeout(20_000)
    errors = []
    for event in ("pageerror", "dialog", "requestfailed"):
        page.on(event, lambda error: errors.append(error))

    def open_file(path):
        page.goto(path.as_uri())
        return page

    yield open_file
    page.close()
    assert not errors
