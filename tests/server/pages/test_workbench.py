"""Preferences and rewards in the wizard, in Chromium, against the real server and real workers."""

import json
import re

import pytest
from browsing import HOSTILE, follow, go_on, is_all_text, open_tab, press, review_of, type_into, upload
from playwright.sync_api import expect

SUMS = "question,answer\n" + "".join(f"What is {n} doubled?,{2 * n}\n" for n in range(40))
CODE = """def my_reward(completions, **columns):
    texts = [completion[0]["content"] for completion in completions]
    return [text.count("e") / TEN for text in texts]
"""


def open_workbench(page, model):
    upload(page, "sums.csv", SUMS)
    page.get_by_label("Task").select_option("grpo")
    expect(page.locator("#steps a")).to_have_text(["Data", "Model", "Rewards", "Settings", "Review"])
    go_on(page, "model")
    page.get_by_label("Hub id or folder").fill(str(model))
    go_on(page, "rewards")


@pytest.mark.slow
def test_a_reward_is_written_tried_and_trained_with(page, studio, tiny_model):
    open_workbench(page, tiny_model)
    press(page, "Write a reward")
    type_into(page, "Python code", CODE)
    type_into(page, "An answer", "eeeee")
    type_into(page, "Another, to compare", HOSTILE)
    press(page, "Try it")
    expect(page.locator("#trial .error")).to_contain_text(re.compile("line 3: .*TEN"))
    expect(page.locator(".gutter mark")).to_have_text("3")

    type_into(page, "Python code", CODE.replace("TEN", "10"))
    expect(page.locator(".gutter mark")).to_have_count(0)
    page.get_by_role("checkbox", name="Correct number").check()
    type_into(page, "Weight of Correct number", "2")
    type_into(page, "An answer", "eeeee, so 2")
    page.get_by_label("Prompt").select_option("1")
    press(page, "Try it")
    expect(page.locator("#trial .total")).to_have_text(["2.5", "0.2"])
    assert is_all_text(page)

    go_on(page, "settings")
    page.get_by_text("Advanced").click()
    settings = {"num_generations": 4, "max_completion_length": 8, "batch_size": 4, "max_steps": 2}
    for name, value in settings.items():
        page.fill(f"#{name}", str(value))
    go_on(page, "review")
    expect(page.locator("h1")).not_to_have_text("Checking the run")
    expect(page.locator("#audit")).to_contain_text("Prompts to train on")
    press(page, "Start training")
    expect(page).to_have_title(re.compile("^(Finished|Failed)"), timeout=400_000)
    expect(page.locator(".measures")).to_contain_text("Reward", timeout=1000)
    expect(page.locator("[data-chart='rewards.my_reward'] .reading")).to_have_text(re.compile(r"\d"))

    open_tab(page, "Answers")
    follow(page, "Browse by step")
    answers = page.locator(".scored")
    expect(answers).to_have_count(4)
    for answer in answers.all():
        expect(answer).to_contain_text(
            f"my_reward {answer.locator('.text').text_content().count('e') / 10:g}"
        )


@pytest.mark.slow
def test_mistakes_in_rewards_show_in_place_and_nothing_typed_is_lost(page):
    open_workbench(page, "owner/name")
    go_on(page, "rewards")
    expect(page.locator("#rewards-problem")).to_contain_text("at least one")
    page.get_by_role("checkbox", name="Pattern").check()
    type_into(page, "Regular expression", "(open")
    expect(page.locator("#regex-problem")).to_contain_text("cannot read")
    type_into(page, "Weight of Pattern", "0,5")
    expect(page.locator("#regex-problem")).to_contain_text("Weight: Give a number")

    for count in (1, 2):
        press(page, "Write a reward")
        expect(page.get_by_label("Python code")).to_have_count(count)
    page.once("dialog", lambda dialog: dialog.accept())
    page.get_by_role("button", name="Remove").first.click()
    expect(page.get_by_label("Function")).to_have_count(1)
    code = page.get_by_label("Python code")
    code.fill("")
    code.press_sequentially("def my_reward_2(completions):\nreturn [1")
    expect(page.locator("#own-0-problem")).to_contain_text("line 2")
    page.keyboard.press("Escape")
    page.keyboard.press("Tab")
    expect(code).not_to_be_focused()

    go_on(page, "rewards")
    expect(code).to_have_value("def my_reward_2(completions):\n    return [1")
    expect(page.locator(".gutter mark")).to_have_text("2")
    expect(page.get_by_label("Weight of Pattern")).to_have_value("0,5")


@pytest.mark.slow
def test_pairs_are_recognised_and_both_answers_are_audited(page, tiny_model):
    pairs = [{"prompt": f"Double {n}", "chosen": f"{2 * n}", "rejected": "No idea"} for n in range(30)]
    upload(page, "pairs.jsonl", "".join(json.dumps(pair) + "\n" for pair in pairs))
    expect(page.get_by_label("Task")).to_have_value("dpo")
    review_of(page, tiny_model, beta=0.2)
    expect(page.locator("#audit")).to_contain_text("Pairs to train on")
    expect(page.locator("#row-viewer pre mark")).to_have_text(["0<|im_end|>", "No idea<|im_end|>"])
