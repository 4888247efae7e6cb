"""Verdicts, exports, comparisons, sweeps and the playground in Chromium, with scripted workers."""

import csv
import json
import re
from pathlib import Path

import pytest
from browsing import DOUBLES, HOSTILE, finish_scripted, follow, is_all_text, press, start_scripted, type_into
from playwright.sync_api import expect
from studio_process import wait_until


@pytest.fixture(scope="module")
def studio(scripted_studio):
    return scripted_studio


@pytest.fixture(scope="module")
def run(studio):
    return finish_scripted(studio, {"judged": True}, name=HOSTILE, keep_checkpoints=2)


@pytest.mark.slow
def test_sample_answers_give_way_to_the_verdict_and_its_answers(page, studio):
    id = start_scripted(studio, {"judged": True, "hold_at": 4})
    page.goto(f"/runs/{id}")
    expect(page.locator("#sample_answers dd")).to_have_text(["What is 1 doubled?", "2", "Try 3"])
    (studio.home / "jobs" / id / "go").touch()
    expect(page.locator(".verdict h2")).to_have_text("Verdict: Better")
    expect(page.locator(".measures td")).to_contain_text(["2.000", "1.000", "-1.000 (-1.500 to -0.500)"])
    expect(page.locator("#sample_answers > *")).to_have_count(0)

    follow(page, "See 3 answers")
    expect(page.locator(".answered").last.locator(".words")).to_have_text(
        ["What is 2 doubled?", "2", "<b>2", "Hm"]
    )
    assert is_all_text(page)


@pytest.mark.slow
def test_a_checkpoint_is_scored_on_another_dataset(page, run, tmp_path):
    (tmp_path / "other.csv").write_text(DOUBLES)
    page.goto(f"/runs/{run}")
    follow(page, "Score on a dataset")
    page.get_by_label("Or a Hub id or file path").fill(str(tmp_path / "other.csv"))
    page.get_by_label("Weights").select_option("5")
    page.get_by_label("Rows to answer").fill("sixty")
    press(page, "Score")
    expect(page.locator("main .notice.error")).to_contain_text("in digits")
    page.get_by_label("Rows to answer").fill("60")
    press(page, "Score")
    expect(page.locator("h1")).to_have_text("Score on other.csv, at step 5")
    expect(page.locator(".answered")).to_have_count(50)
    follow(page, "Next")
    expect(page.locator(".answered")).to_have_count(10)
    page.goto(f"/runs/{run}")
    expect(page.locator("#verdict li")).to_contain_text("other.csv, at step 5")


@pytest.mark.slow
def test_a_checkpoint_is_exported_listed_and_pushed_in_private(page, studio, run):
    page.goto(f"/runs/{run}")
    follow(page, "Download")
    follow(page, "Step 5")
    press(page, "Export adapter")
    expect(page.locator("#export-adapter .badge")).to_have_text("Checks passed")
    follow(page, "Adapters")
    assert is_all_text(page)
    page.get_by_role("link", name="Adapter, step 5").click()
    page.get_by_label("Repository").fill("no spaces/please")
    page.get_by_label("Hub token").fill("hf_secret")
    press(page, "Push")
    expect(page.locator("main .notice.error")).to_contain_text("your-name/my-model")
    page.get_by_label("Repository").fill("me/doubler")
    press(page, "Push")
    expect(page.locator("#pushes")).to_contain_text("Pushed to me/doubler as private")
    assert "hf_secret" not in page.content()


def test_gguf_waits_for_llama_cpp_and_a_failed_fetch_says_so(page, studio, run):
    page.goto(f"/runs/{run}#downloads")
    if page.locator("#fetch").count() == 0:
        pytest.skip("llama.cpp is on the PATH, or cannot be fetched for this machine")
    expect(page.locator("#get-gguf")).to_be_disabled()
    page.get_by_role("button", name="Fetch llama.cpp").click()
    expect(page.locator("#downloads .notice.error")).to_contain_text("llama.cpp was not installed.")


@pytest.mark.slow
def test_a_sweep_is_queued_ranked_compared_and_downloaded(page, studio, run):
    page.goto(f"/runs/{run}")
    press(page, "Clone")
    follow(page, "Review")
    expect(page.locator("#plan")).to_contain_text(re.compile(r"exported as\s+Adapter\s*Merged model\s*GGUF"))
    follow(page, "Sweep…")
    type_into(page, "Learning rate", "0,01")
    expect(page.locator("#learning_rate-problem")).to_contain_text("with a point")
    type_into(page, "Learning rate", "0.01, 1e-3; 0.001")
    expect(page.locator("#grid h2")).to_have_text("2 runs, one after another")
    page.get_by_role("button", name="Start the sweep").dblclick()
    expect(page.locator("#ranking td:first-child")).to_have_text(["1", "2"])
    expect(page.locator("#ranking .setting")).to_have_text(["0.001", "0.01"])

    follow(page, "Compare the curves")
    expect(page.locator(".ranked thead th")).to_have_text(
        ["Run", "Learning rate", "Held-out loss", re.compile("Verdict")]
    )
    expect(page.locator("[data-chart=loss] canvas")).to_be_visible()
    page.get_by_role("img", name="Training loss by step").press("ArrowLeft")
    expect(page.locator(".values")).to_have_text([re.compile("at step 5")] * 2)
    with page.expect_download() as download:
        follow(page, "Metrics as CSV")
    rows = list(csv.DictReader(Path(download.value.path()).read_text("utf-8-sig").splitlines()))
    assert len(rows) == 12 and len({row["run_id"] for row in rows}) == 2


def test_ticked_runs_are_compared_by_what_differs(page, studio, run):
    other = finish_scripted(studio, {"judged": True}, keep_checkpoints=2, lora_rank=4)
    page.goto("/")
    expect(page.get_by_role("button", name="Compare")).to_be_disabled()
    for id in (run, other):
        page.check(f"#pick-{id}")
    press(page, "Compare")
    expect(page.locator(".setting")).to_have_text(["4", "16"])
    assert is_all_text(page)


def say(page, text):
    expect(page.locator("#send")).to_be_enabled()
    page.get_by_label("Message", exact=True).fill(text)
    page.keyboard.press("Enter")


def test_the_playground_asks_both_models_and_can_be_stopped(page, studio, run):
    page.goto(f"/runs/{run}")
    follow(page, "Chat")
    say(page, HOSTILE)
    expect(page.locator(".bubble.assistant")).to_have_text([HOSTILE] * 2)
    assert is_all_text(page)

    page.get_by_text("System prompt and sampling").click()
    page.get_by_label("System prompt").fill("Be brief.")
    page.get_by_label("Temperature").fill("0.7")
    expect(page.get_by_label("Send the earlier messages")).not_to_be_checked()
    page.get_by_label("Send the earlier messages").check()
    say(page, "settings")
    for side, tuned in (("left", False), ("right", True)):
        answer = page.locator(f"#{side} .bubble.assistant").nth(1)
        expect(answer).to_contain_text("}")
        asked = json.loads(answer.text_content())
        assert (asked["tuned"], asked["temperature"]) == (tuned, 0.7)
        assert [turn["role"] for turn in asked["messages"]] == ["system", "user", "assistant", "user"]

    page.get_by_label("Longest answer").fill("")
    say(page, "forever")
    expect(page.locator(".conversation", has_text="more more").first).to_be_visible()
    press(page, "Stop")
    expect(page.locator(".conversation > :nth-last-child(1 of :not(button))")).to_have_text(["Stopped"] * 2)
    wait_until(lambda: not (studio.home / "jobs" / "playground" / "answering").exists())

    say(page, "refuse")
    expect(page.locator("#right .notice.error")).to_have_text("The conversation is too long.")
    expect(page.get_by_label("Message", exact=True)).to_have_value("refuse")


def test_the_playground_says_when_training_has_the_device(page, studio, run):
    busy = start_scripted(studio, {"hold_at": 1}, name="Greedy")
    studio.wait_for_run(busy, lambda run: run["step"])
    page.goto("/playground")
    expect(page.locator("#busy")).to_contain_text("needed to train Greedy")
    studio.client.post(f"/api/runs/{busy}/stop")
    expect(page.locator("#busy")).to_be_hidden()


@pytest.mark.slow
def test_hardware_follows_the_queue_and_storage_frees_only_what_is_idle(page, studio):
    done = finish_scripted(studio, name="Done", keep_checkpoints=1)
    page.goto("/hardware")
    busy = start_scripted(studio, {"hold_at": 1}, name="Busy")
    expect(page.locator(".devices")).to_contain_text("Training Busy")

    follow(page, "Storage")
    expect(page.get_by_role("row", name=re.compile("^Busy"))).to_contain_text("In use")
    checkpoints = studio.home / "jobs" / done / "checkpoints"
    page.once("dialog", lambda dialog: dialog.dismiss())
    press(page, "Free Checkpoints of Done")
    assert checkpoints.exists()
    page.once("dialog", lambda dialog: dialog.accept())
    press(page, "Free Checkpoints of Done")
    expect(page.get_by_role("row", name="Checkpoints of Done")).to_have_count(0)
    assert not checkpoints.exists() and studio.run(done)["status"] == "finished"
    studio.client.post(f"/api/runs/{busy}/stop")
