"""Whatever can be known before Start is said at Review."""

import os

import pytest
from browsing import finish_scripted
from stand_ins import COMMAND, ROWS
from studio_process import StudioProcess, wait_until
from visiting import Tab, begin

from tuneloft.server.pages.form_words import in_form_words

PROMPTS = "prompt\n" + "".join(f"Name {n} rivers.\n" for n in range(40))
COLOURS = "question,answer\n" + "".join(f"Which colour is ball {n}?,Red\n" for n in range(40))
CRASHES = """def mine(completions, **_):
    print("<b>looking at", completions[0][0]["content"])
    return [1 / 0]
"""


@pytest.fixture
def studio(scripted_studio):
    return scripted_studio


@pytest.fixture
def data(studio):
    return begin(studio, "doubles.csv", ROWS)


def test_a_learning_rate_of_zero_is_not_ready_and_has_a_fix(data):
    review = data.go("settings").press("Continue", learning_rate="0")
    assert review.heading == "This run is unlikely to work" and "learning rate is 0" in review.notices

    review = review.press("Use automatic learning rate")

    assert review.heading == "Ready to train" and "learning rate" not in review.notices


@pytest.mark.parametrize(
    ("settings", "said"),
    [
        ({"learning_rate": "0.5"}, "likely to be ruined"),
        ({"learning_rate": "1e-9"}, "will hardly change"),
        ({}, "A verdict needs 10 held-out rows and this run has 2"),
    ],
    ids=str,
)
def test_a_doubtful_setting_is_a_warning(data, settings, said):
    assert said in data.go("settings").press("Continue", **settings).notices


def test_the_offered_share_holds_out_enough_rows_for_a_verdict(data):
    # The stand-in's audit is of 40 rows.
    assert data.go("review").press("Use held-out").go("settings").value("holdout") == "0.25"


@pytest.mark.parametrize(
    ("rows", "said"), [(PROMPTS, "have none"), (COLOURS, "most hold no number")], ids=["none", "words"]
)
def test_correct_number_needs_numbers_to_compare_with(studio, rows, said):
    rewards = begin(studio, "rows.csv", rows).press("Continue", task="grpo").go("rewards")

    review = rewards.press("Continue", **{"use-correct_number": "on"}).go("review")

    assert review.heading == "This run is unlikely to work" and said in review.notices


def test_a_reward_for_code_needs_prompts_that_ask_for_it(studio):
    game = finish_scripted(studio, dataset="sample:play-2048", rewards=["play_2048"])
    clone = Tab.at(studio.client, f"/runs/{game}").press("Clone")
    assert clone.go("review").heading == "Ready to train"

    review = clone.go("source").drop("doubles.csv", ROWS).go("review")

    assert review.heading == "This run is unlikely to work" and "function called strategy" in review.notices
    assert "rewarded by play_2048" in review.text("//header")


def test_a_crashed_try_shows_its_prints_and_reaches_review_until_the_code_changes(data):
    rewards = data.press("Continue", task="grpo").go("rewards")
    rewards.press("Write a reward")
    rewards.reload().press("Try it", **{"own-0-name": "mine", "own-0-code": CRASHES, "text": "four"})

    rewards = wait_until(lambda: "ZeroDivisionError" in (page := rewards.reload()).notices and page)

    assert "<b>looking at four" in rewards.text("//*[@id='printed']")
    assert "have changed since" not in rewards.text()
    review = rewards.go("review")
    assert review.heading == "This run is unlikely to work" and "ZeroDivisionError" in review.notices

    assert "have changed since" in rewards.type(**{"own-0-code": CRASHES.replace("/ 0", "/ 2")}).notices
    assert "have changed since" in rewards.reload().notices
    assert review.reload().heading == "Ready to train"

    rewards.reload().press("Try it")
    rewards = wait_until(lambda: "What the rewards printed" in (page := rewards.reload()).text() and page)
    assert rewards.text("//*[@id='printed']") == "<b>looking at four"
    assert "have changed since" not in rewards.text()


@pytest.mark.slow
def test_a_cluster_that_cannot_take_the_run_is_named_in_place_of_start(tmp_path):
    kubectl = tmp_path / "bin" / "kubectl"
    kubectl.parent.mkdir()
    kubectl.write_text("#!/bin/sh\necho 'The connection to the server was refused' >&2; exit 1")
    kubectl.chmod(0o755)
    tools = {"PATH": f"{kubectl.parent}:{os.environ['PATH']}", "KUBECONFIG": os.devnull}
    cluster = {"target": "kubernetes", "image": "a/b", "volume_claim": "shared", "mount_path": str(tmp_path)}
    with StudioProcess(tmp_path / "home", command=COMMAND, environment=tools) as studio:
        data = begin(studio, "doubles.csv", ROWS)
        review = data.go("settings").press("Continue", **{f"cluster_{k}": v for k, v in cluster.items()})
        assert review.heading == "This run cannot start from here" and "Start training" not in review.text()
        assert "reaches no cluster" in review.notices

        kubectl.write_text("#!/bin/sh\necho found")
        assert review.reload().heading == "Ready to train"

        data.type(system='{"model_in": "/elsewhere/model"}')
        assert "Pods cannot see the model in /elsewhere/model" in review.reload().notices


def test_a_sweep_does_not_vary_what_has_no_effect(studio, data):
    sweep = data.go("settings").press("Continue", method="full").go("sweep")

    refused = sweep.press("Start", lora_rank="8, 32")

    assert refused.step == "sweep" and "same run" in refused.problem("lora_rank")


def test_a_stopped_sweep_resumes_from_the_wizard_and_from_its_page(studio, data):
    data.type(system='{"hold_at": 2}')
    form = data.go("review").go("sweep")
    sweep = form.press("Start", learning_rate="1e-3, 1e-4")
    ids = [link.rpartition("/")[2] for link in sweep.all("//table//a[starts-with(@href, '/runs/')]/@href")]

    def all_are(*statuses):
        return len(ids) == 2 and all(studio.run(id)["status"] in statuses for id in ids)

    def from_the_wizard():
        return form.press("Start", learning_rate="1e-3, 1e-4")

    for start in (from_the_wizard, lambda: sweep.reload().press("Resume 2 stopped runs")):
        sweep.reload().press("Stop all")
        wait_until(lambda: all_are("stopped"))
        assert start().path == sweep.path
        assert all_are("queued", "running")

    for id in ids:
        (studio.home / "jobs" / id / "go").touch()
    wait_until(lambda: all_are("finished"))
    assert "2 of 2" in Tab.at(studio.client, sweep.path).text()


@pytest.mark.parametrize(
    ("message", "on_a_page"),
    [
        ("Set verdict_answers for more.", "Set “Answers for the verdict” for more."),
        ("Set `max_length: 4096`.", "Set “Maximum length” to `4096`."),
        ("They differ in system, seed, so no.", "They differ in “System template”, “Seed”, so no."),
        ("start_from: It is gone.", "Start from: It is gone."),
        ('The column "max_length" and {max_length} and max_length.csv and `--max_length`', None),
        ("    return max_length / 0", None),
        ("The system prompt is of the model.", None),
    ],
)
def test_messages_use_the_labels_of_the_form_and_leave_a_users_text_alone(message, on_a_page):
    assert in_form_words(message) == (on_a_page or message)
