"""Every page in Chromium, as a proxy serves it under a path prefix. Workers are scripted."""

import re

import pytest
from axe_playwright_python.sync_playwright import Axe
from browsing import STAND_INS, fits_a_phone
from furnishing import furnish
from playwright.sync_api import expect
from studio_process import StudioProcess

PREFIX = "/studio"
ADDRESSES = r'(?:href|src|action|hx-get|hx-post|data-page|data-events|data-curves|data-root)="(/[^"]*)"'


@pytest.fixture(scope="module")
def studio(scripted_studio):
    return scripted_studio


def press_by_keyboard(page, name):
    button = page.get_by_role("button", name=name, exact=True)
    expect(button).to_be_enabled()
    for _ in range(80):
        page.keyboard.press("Tab")
        if button.evaluate("button => button.matches(':focus-visible')"):
            return page.keyboard.press("Enter")
    pytest.fail(f"Tab never reaches {name}")


def faults_of(page):
    found = Axe().run(page).response["violations"]
    return [(fault["id"], node["html"]) for fault in found for node in fault["nodes"]]


@pytest.mark.slow
def test_the_first_visit_leads_to_a_finished_run_in_two_presses(page):
    assert faults_of(page) == []
    press_by_keyboard(page, "Try the sample")
    press_by_keyboard(page, "Start training")
    expect(page).to_have_title(re.compile("^Finished"))
    page.get_by_role("link", name="Download").press("Enter")
    press_by_keyboard(page, "Export adapter")
    expect(page.locator("#get-adapter")).to_contain_text("Download")
    expect(page.locator("#get-adapter")).to_be_focused()


@pytest.mark.slow
def test_every_page_is_accessible_fits_a_phone_and_keeps_to_its_prefix(browser, tmp_path):
    with StudioProcess(tmp_path, "--root-path", PREFIX, command=STAND_INS) as studio:
        context = browser.new_context(extra_http_headers={"Authorization": f"Bearer {studio.token}"})
        page, faults = context.new_page(), []

        def proxy(route):
            if not route.request.url.startswith(f"{studio.url}{PREFIX}/"):
                faults.append((page.url, route.request.url))
            route.continue_(url=route.request.url.replace(PREFIX, "", 1))

        page.route("**/*", proxy)
        page.on("pageerror", lambda error: faults.append((page.url, error)))
        page.on("console", lambda line: "nowhere" in page.url or faults.append((page.url, line.text)))
        for name, path in furnish(studio, PREFIX).items():
            response = page.goto(studio.url + PREFIX + path)
            assert response.status == (404 if name == "nowhere" else 200), name
            faults += [
                (name, url) for url in re.findall(ADDRESSES, page.content()) if not url.startswith(PREFIX)
            ]
            faults += [] if fits_a_phone(page) else [(name, "is too wide for a phone")]
            for scheme, width in (("light", 1440), ("dark", 390)):
                page.emulate_media(color_scheme=scheme)
                page.set_viewport_size({"width": width, "height": 900})
                faults += [(name, scheme, *fault) for fault in faults_of(page)]
        context.close()
    assert faults == []
