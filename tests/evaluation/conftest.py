import shutil

import pytest

from tests.evaluation.made_runs import improved_run
from tests.support import require


@pytest.fixture(scope="session")
def run(tmp_path_factory):
    return improved_run(tmp_path_factory.mktemp("improved"))


# Not for the whole session: Playwright keeps an event loop running, which asyncio.run refuses.
@pytest.fixture(scope="module")
def browser():
    programs = map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))
    program = next(filter(None, programs), None)
    require(program, "Chromium is not installed")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program)


@pytest.fixture
def open_page(browser):
    """Open a file offline. The test fails on a script error, a dialog or any other request."""
    context, faults = browser.new_context(offline=True), []

    def opened(file):
        page = context.new_page()
        page.on("pageerror", lambda error: faults.append(error))
        page.on("console", lambda message: message.type == "error" and faults.append(message.text))
        page.on("dialog", lambda dialog: (faults.append(dialog.message), dialog.dismiss()))
        page.on("request", lambda request: request.url == file.as_uri() or faults.append(request))
        page.goto(file.as_uri())
        return page

    yield opened
    context.close()
    assert faults == []
