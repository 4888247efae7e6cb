"""The run page in Chromium, against the real server with scripted workers."""

import json
import re

import pytest
from browsing import SPIKE_SHOWS, fits_a_phone, follow, is_all_text, open_tab, press
from furnishing import REWARDS, report_grpo_step
from playwright.sync_api import expect

from tuneloft.protocol.events import HeldOutEvent, MetricEvent, NoteEvent, RewindEvent
from tuneloft.protocol.job_folder import JobFolder

HOSTILE = '"><img src=x onerror=alert(1)><b>' + "w" * 80
# How high the green line lies in a chart, from 0 to 1, at a share of its width.
HEIGHT_OF_LINE = """async ([chart, share]) => {
    await new Promise(requestAnimationFrame);
    const canvas = document.querySelector(`${chart} canvas`);
    const { offsetLeft, offsetTop, offsetWidth, offsetHeight } = document.querySelector(`${chart} .u-over`);
    const x = Math.round(offsetLeft + share * offsetWidth);
    const { data } = canvas.getContext("2d").getImageData(x, offsetTop, 1, offsetHeight);
    return 1 - data.findIndex((red, at) => at % 4 === 0 && data[at + 1] > red + 60) / data.length;
}"""


@pytest.fixture(scope="module")
def studio(scripted_studio):
    return scripted_studio


@pytest.fixture
def begin(page, studio):
    """Starts a run, opens its page, and gives its job folder."""
    started = []

    def begin(script, **settings):
        recipe = {"model": "some/model", "dataset": "sample:support-tickets", "system": json.dumps(script)}
        started.append(studio.client.post("/api/runs", json=recipe | settings).json()["id"])
        page.goto(f"/runs/{started[-1]}")
        return JobFolder(studio.home / "jobs" / started[-1])

    yield begin
    for id in started:
        studio.client.post(f"/api/runs/{id}/stop")


def reading(page, chart):
    return page.locator(f"[data-chart='{chart}'] .reading")


def loss_reading(page):
    return reading(page, "loss")


@pytest.mark.slow
def test_a_run_is_followed_stopped_resumed_and_deleted(page, begin):
    folder = begin({"hold_at": 3}, name=HOSTILE)
    expect(page).to_have_title(f"50% · {HOSTILE} · Tuneloft")
    expect(page.locator("h1")).to_have_text(HOSTILE)
    expect(loss_reading(page)).to_have_text("Step 3: loss 0.3333, held-out 0.6667")
    with folder.log.open("a") as log:
        log.write(HOSTILE + "\n")
    expect(page.locator("#log")).to_contain_text(HOSTILE)
    assert is_all_text(page)
    assert fits_a_phone(page)

    press(page, "Stop")
    expect(page.locator("#heading .badge")).to_have_text("Stopped")
    press(page, "Resume")
    expect(loss_reading(page)).to_have_text("Step 6: loss 0.1667, held-out 0.3333")
    expect(page.locator("#heading .badge")).to_have_text("Finished")

    page.once("dialog", lambda dialog: dialog.accept())
    press(page, "Delete")
    page.wait_for_url(re.compile(r"\d/$"))
    assert not folder.path.exists()


@pytest.mark.slow
def test_a_rewind_drops_later_steps_and_a_restarted_server_is_followed(page, studio, begin):
    folder = begin({"hold_at": 4})
    expect(loss_reading(page)).to_have_text("Step 4: loss 0.25")
    folder.append(RewindEvent(step=2))
    expect(loss_reading(page)).to_have_text("Step 2: loss 0.5")

    studio.kill()
    expect(page.get_by_role("alert")).to_contain_text("not answering")
    folder.append(MetricEvent(step=3, total_steps=6, loss=7.0))
    studio.start()
    # The held-out loss that step 3 had before the rewind is gone.
    expect(loss_reading(page)).to_have_text("Step 3: loss 7")
    expect(page.get_by_role("alert")).to_be_hidden()
    # The browser rightly logged the connections that failed.
    page.complaints[:] = [line for line in page.complaints if not re.search("net::ERR|htmx:", line)]


def test_charts_read_and_zoom_by_mouse_and_by_keyboard(page, begin):
    begin({}, max_steps=100)
    expect(loss_reading(page)).to_have_text("Step 100: loss 0.01")
    area = page.locator("[data-chart=loss] .u-over")
    area.scroll_into_view_if_needed()
    expect(page.locator("#download")).to_be_visible()
    width = area.bounding_box()["width"]

    def point_at(share):
        area.hover(position={"x": share * width, "y": 50})

    point_at(0.5)
    expect(loss_reading(page)).to_have_text("Step 50: loss 0.02")
    point_at(0.105)
    page.mouse.down()
    point_at(0.295)
    page.mouse.up()
    point_at(0.5)
    expect(loss_reading(page)).to_have_text("Step 20: loss 0.05")

    press(page, "Reset zoom")
    page.get_by_role("img", name="Loss by step").press("ArrowLeft")
    expect(loss_reading(page)).to_have_text("Step 99: loss 0.0101")


def test_a_spike_of_one_step_is_drawn_in_a_long_run(page, begin):
    folder = begin({"hold_at": 1})
    expect(loss_reading(page)).to_contain_text("Step 1")
    for step in range(2, 4001):
        folder.append(MetricEvent(step=step, loss=99 if step == 2002 else 1))
    expect(loss_reading(page)).to_have_text("Step 4,000: loss 1")
    assert page.evaluate(SPIKE_SHOWS)
    area = page.locator("[data-chart=loss] .u-over")
    box = area.bounding_box()
    readings = set()
    for offset in range(-2, 3):
        area.hover(position={"x": box["width"] / 2 + offset, "y": 50})
        readings.add(loss_reading(page).text_content())
    assert "Step 2,002: loss 99" in readings


def test_a_line_that_hardly_moves_is_drawn_flat(page, begin):
    folder = begin({"hold_at": 1})
    expect(loss_reading(page)).to_contain_text("Step 1")
    folder.append(RewindEvent(step=0))
    for step in range(1, 11):
        folder.append(MetricEvent(step=step, loss=2.753 if step <= 5 else 2.754))
    expect(loss_reading(page)).to_have_text("Step 10: loss 2.754")

    assert page.evaluate(HEIGHT_OF_LINE, ["[data-chart=loss]", 0.3]) == pytest.approx(0.5, abs=0.03)


def test_a_chart_fits_its_data_and_has_a_log_scale(page, begin):
    folder = begin({"hold_at": 1})
    expect(loss_reading(page)).to_contain_text("Step 1")
    folder.append(RewindEvent(step=0))
    for step, loss in enumerate([100, 10, 1], 1):
        folder.append(MetricEvent(step=step, loss=loss, grad_norm=1000 + step, learning_rate=1 - step))
    expect(loss_reading(page)).to_have_text("Step 3: loss 1")

    def height_at_step_2(chart):
        return page.evaluate(HEIGHT_OF_LINE, [f"[data-chart={chart}]", 2 / 3])

    assert height_at_step_2("grad_norm") == pytest.approx(0.5, abs=0.05)
    page.get_by_label("Smoothing").fill("0")
    assert height_at_step_2("loss") < 0.15
    press(page, "Log scale for Loss")
    assert height_at_step_2("loss") == pytest.approx(0.5, abs=0.05)
    expect(page.get_by_label("Log scale for Learning rate")).to_be_hidden()


def test_tabs_follow_the_keyboard_and_the_address_and_terms_explain_themselves(page, begin):
    begin({"judged": True})
    expect(page.locator(".verdict")).to_be_visible()
    page.locator("#progress").get_by_text("Held-out loss").focus()
    expect(page.locator("#tip")).to_contain_text("never trains on")
    page.keyboard.press("Escape")
    expect(page.locator("#tip")).to_be_hidden()

    page.get_by_role("tab", name="Overview").press("ArrowRight")
    expect(page.locator(".answered")).to_have_count(3)
    page.keyboard.press("End")
    page.reload()
    expect(page.get_by_role("tabpanel")).to_contain_text("Training from step 0")
    follow(page, "Download")
    expect(page.get_by_role("tab", selected=True)).to_have_text("Exports")


def test_a_note_clones_the_run_with_its_fix(page, studio, begin):
    folder = begin({"hold_at": 1}, epochs=3, lora_rank=4)
    expect(loss_reading(page)).to_contain_text("Step 1")
    folder.append(NoteEvent(text="It is memorising.", level="warning", fix={"epochs": None, "max_steps": 2}))
    page.get_by_role("button", name="Clone with").click()
    page.wait_for_url("**/review")
    follow(page, "Settings")
    for field, value in {"epochs": "", "max_steps": "2", "lora_rank": "4"}.items():
        expect(page.locator(f"#{field}")).to_have_value(value)


def test_a_download_that_failed_its_check_is_not_offered(page, begin):
    begin({"broken": True})
    follow(page, "Download")
    press(page, "Export adapter")
    export = page.locator("#export-adapter")
    expect(export.locator(".badge")).to_have_text("Failed its checks")
    expect(export).to_contain_text("They differ.")
    expect(export.get_by_role("link")).to_have_count(0)


@pytest.mark.slow
def test_grpo_charts_each_reward_and_its_answers_are_browsed_by_step(page, begin):
    folder = begin({"hold_at": 1}, rewards=REWARDS)
    expect(page).to_have_title(re.compile("16%"))
    report_grpo_step(folder, 2, [HOSTILE, "Early"])
    report_grpo_step(folder, 3)
    report_grpo_step(folder, 4, ["Late", ""])
    expected = {"reward": "Step 4: reward 1", "rewards.correct_number": "0.75", "cut_off_share": "50%"}
    for _ in ("from the stream", "from the database"):
        for chart, text in expected.items():
            expect(reading(page, chart)).to_have_text(text)
        expect(page.locator("#sample_answers .text")).to_have_text(["Late", ""])
        page.reload()
    expect(page.locator("#processes tbody td")).to_contain_text(["100", "1", "1.0 GiB", "101", "2"])

    open_tab(page, "Answers")
    follow(page, "Browse by step")
    page.get_by_label("Step").fill("3")
    press(page, "Go")
    follow(page, "Previous")
    expect(page.locator(".scored .text")).to_have_text([HOSTILE, "Early"])
    expect(page.locator(".scored").last).to_contain_text("advantage -0.70 · 5 tokens, cut off")
    assert is_all_text(page)


def test_dpo_charts_margin_and_accuracy(page, begin):
    folder = begin({"hold_at": 1}, task="dpo")
    expect(loss_reading(page)).to_contain_text("Step 1")
    folder.append(MetricEvent(step=2, loss=0.6, reward_margin=-0.25, reward_accuracy=0.75))
    folder.append(HeldOutEvent(step=2, loss=0.65, reward_accuracy=0.625))
    expect(reading(page, "reward_margin")).to_have_text("-0.25")
    expect(reading(page, "reward_accuracy")).to_have_text("75%, held-out 62.5%")


def test_a_notification_says_that_the_run_has_ended(page, begin):
    # Headless Chromium has nowhere to show one.
    page.add_init_script("""window.shown = [];
        window.Notification = class {
            static permission = "granted";
            static requestPermission = async () => "granted";
            constructor(title, { body }) { shown.push([title, body]); }
        };""")
    folder = begin({"hold_at": 1, "judged": True}, name="Patient")
    expect(loss_reading(page)).to_contain_text("Step 1")
    page.get_by_label("Notify me").check()
    page.reload()
    expect(page.get_by_label("Notify me")).to_be_checked()
    (folder.path / "go").touch()
    expect(page.get_by_label("Notify me")).to_be_hidden()
    assert page.evaluate("shown") == [["Patient has finished", "The tuned model is better."]]
