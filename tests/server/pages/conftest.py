import shutil
from pathlib import Path

import pytest
from playwright.sync_api import expect, sync_playwright
from stand_ins import FORKED_COMMAND
from studio_process import StudioProcess

CHROMIUM = Path(__file__).with_name("lean-chromium") if shutil.which("chromium") else None
QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]
PATIENCE_MS = 60_000
# The wizard searches and plans as it is used, and no test may depend on the Hub.
OFFLINE = {"HF_HUB_OFFLINE": "1"}


@pytest.fixture(scope="module")
def browser():
    expect.set_options(timeout=PATIENCE_MS)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM, args=QUIET)


@pytest.fixture(scope="module")
def studio(tmp_path_factory, make_home):
    with StudioProcess(make_home(tmp_path_factory.mktemp("home")), environment=OFFLINE) as studio:
        yield studio


@pytest.fixture(scope="module")
def scripted_studio(tmp_path_factory, make_home):
    """Its workers compute nothing, and do what a JSON script in the recipe's `system` field says."""
    home = make_home(tmp_path_factory.mktemp("home"))
    with StudioProcess(home, command=FORKED_COMMAND, environment=OFFLINE) as studio:
        yield studio


@pytest.fixture
def page(browser, studio):
    """Signed in. The test fails if the console shows an error or a request goes to another host."""
    context = browser.new_context(base_url=studio.url, viewport={"width": 1440, "height": 900})
    context.set_default_timeout(PATIENCE_MS)
    page = context.new_page()
    page.complaints = []
    page.on("console", lambda line: line.type in ("error", "warning") and page.complaints.append(line.text))
    page.on("pageerror", lambda error: page.complaints.append(str(error)))
    page.on(
        "request", lambda request: request.url.startswith(studio.url) or page.complaints.append(request.url)
    )
    page.goto(studio.sign_in_url)
    yield page
    complaints = list(page.complaints)
    context.close()
    assert complaints == []
