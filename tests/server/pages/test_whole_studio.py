"""Every page in Chromium, as a proxy serves it under a path prefix. Workers are scripted."""

import re

import pytest
import stand_ins
from axe_playwright_python.sync_playwright import Axe
from browsing import DOUBLES, fits_a_phone
from furnishing import furnish
from playwright.sync_api import expect
from studio_process import StudioProcess

from tuneloft.models.catalog import SMALLEST_THAT_SEES

PREFIX = "/studio"
ADDRESSES = r'(?:href|src|action|hx-get|hx-post|data-page|data-events|data-curves|data-root)="(/[^"]*)"'


@pytest.fixture(scope="module")
def studio(scripted_studio):
    return scripted_studio


def tab_to(page, role, name):
    control = page.get_by_role(role, name=name, exact=isinstance(name, str))
    expect(control).to_be_enabled()
    for _ in range(80):
        page.keyboard.press("Tab")
        if control.evaluate("control => control.matches(':focus-visible')"):
            return
    pytest.fail(f"Tab never reaches {name}")


def press_by_keyboard(page, name):
    tab_to(page, "button", name)
    page.keyboard.press("Enter")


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
def test_each_step_of_the_wizard_works_by_keyboard_alone(page, studio, tmp_path):
    (tmp_path / "doubles.csv").write_text(DOUBLES)
    keys = page.keyboard
    tab_to(page, "link", "New run")
    keys.press("Enter")
    tab_to(page, "textbox", "Hub id or file path")
    keys.type(f"{tmp_path / 'doubles.csv'}\n")

    # From Prompt down to Answer, and from Answer up to Prompt. Each change replaces the control in focus.
    for column, key, role in (("number", "ArrowDown", "answer"), ("double", "ArrowUp", "prompt")):
        tab_to(page, "combobox", f"Role of {column}")
        keys.press(key)
        expect(page.locator(f"#{role}")).to_have_value(re.compile(f"{column}}}$"))
        expect(page.get_by_label(f"Role of {column}")).to_be_focused()
    press_by_keyboard(page, "Continue")

    tab_to(page, "radio", re.compile("^SmolLM2 135M"))
    keys.press("ArrowDown")
    press_by_keyboard(page, "Continue")
    tab_to(page, "textbox", "Batch size")
    keys.type("2")
    press_by_keyboard(page, "Continue")
    press_by_keyboard(page, "Start training")

    page.wait_for_url("**/runs/*")
    recipe = studio.wait_for_run(page.url.rpartition("/")[2])["recipe"]
    chosen = [recipe[name] for name in ("prompt", "answer", "model", "batch_size")]
    assert chosen == ["{double}", "{number}", SMALLEST_THAT_SEES.id, 2]


@pytest.mark.slow
def test_every_page_is_accessible_fits_a_phone_and_keeps_to_its_prefix(browser, tmp_path):
    with StudioProcess(tmp_path, "--root-path", PREFIX, command=stand_ins.COMMAND) as studio:
        context = browser.new_context(extra_http_headers={"Authorization": f"Bearer {studio.token}"})
        page, faults = context.new_page(), []

        def proxy(route):
            if not route.request.url.startswith(f"{studio.url}{PREFIX}/"):
                faults.append((page.url, route.request.url))
            route.continue_(url=route.request.url.replace(PREFIX, "", 1))

        def complain(line):
            if line.type in ("error", "warning") and "nowhere" not in page.url:
                faults.append((page.url, line.text))

        page.route("**/*", proxy)
        page.on("pageerror", lambda error: faults.append((page.url, error)))
        page.on("console", complain)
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
