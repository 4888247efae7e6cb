"""What a user does, for tests to do the same."""

import json

from playwright.sync_api import expect

DOUBLES = "number,double\n" + "".join(f"{n},{2 * n}\n" for n in range(40))
HOSTILE = '"><img src=x onerror=alert(1)><b>{{7*7}}'
# Only a spike reaches the upper third of the loss chart. The grid is grey, and the lines are green.
SPIKE_SHOWS = """() => {
    const canvas = document.querySelector("[data-chart=loss] canvas");
    const { data } = canvas.getContext("2d").getImageData(0, 0, canvas.width, canvas.height / 3);
    return data.some((red, at) => at % 4 === 0 && data[at + 3] > 20 && data[at + 1] > red + 60);
}"""


def start_scripted(studio, script=None, **settings):
    """The id of a run whose stand-in worker follows the script."""
    recipe = {"model": "some/model", "dataset": "sample:support-tickets", "system": json.dumps(script or {})}
    return studio.client.post("/api/runs", json=recipe | settings).raise_for_status().json()["id"]


def finish_scripted(studio, script=None, **settings):
    return studio.wait_for_run(start_scripted(studio, script, **settings))["id"]


def follow(page, name):
    page.get_by_role("link", name=name, exact=True).click()
    # A test can type before the page's scripts have come.
    page.wait_for_load_state()


def open_tab(page, name):
    page.get_by_role("tab", name=name).click()


def is_all_text(page):
    """HOSTILE has not become elements."""
    return page.locator("main img, main b").count() == 0


def press(page, name):
    page.get_by_role("button", name=name, exact=True).click()


def upload(page, name="doubles.csv", text=DOUBLES):
    """Begin a run with this file, and wait for its table."""
    page.get_by_role("link", name="New run").click()
    page.wait_for_url("**/source")
    page.set_input_files("#file", {"name": name, "mimeType": "text/plain", "buffer": text.encode()})
    expect(page.locator("#preview, main .notice.error").first).to_be_visible()


def type_into(page, label, text):
    """Fill a field, and wait until the studio has kept it."""
    with page.expect_response(
        lambda answer: answer.request.method == "POST" and "/summary" not in answer.url
    ):
        page.get_by_label(label, exact=True).fill(text)


def go_on(page, step):
    press(page, "Continue")
    page.wait_for_url(f"**/{step}")


def review_of(page, model, **settings):
    """From the Data step to a finished review."""
    go_on(page, "model")
    page.get_by_label("Hub id or folder").fill(str(model))
    go_on(page, "settings")
    page.get_by_text("Advanced").click()
    for name, value in settings.items():
        page.fill(f"#{name}", str(value))
    go_on(page, "review")
    expect(page.locator("h1")).not_to_have_text("Checking the run")


def fits_a_phone(page):
    page.set_viewport_size({"width": 390, "height": 800})
    width = page.evaluate("document.documentElement.scrollWidth")
    page.set_viewport_size({"width": 1440, "height": 900})
    return width <= 390
