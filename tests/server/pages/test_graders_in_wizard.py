"""Graders in the workbench, in Chromium, against the real server and a judge on this machine."""

import pytest
from browsing import HOSTILE, fits_a_phone, follow, go_on, is_all_text, press, type_into, upload
from loopback_model import LoopbackModel
from playwright.sync_api import expect

PETS = "question,answer,legs\n" + "".join(
    f"Pet {n}?,{['cat', 'hen'][n % 2]},{4 - n % 2 * 2}\n" for n in range(40)
)


@pytest.mark.slow
def test_graders_and_a_judge_are_tried_and_reach_the_recipe(page, studio, tiny_model):
    upload(page, "pets.csv", PETS)
    go_on(page, "model")
    page.get_by_label("Hub id or folder").fill(str(tiny_model))
    go_on(page, "settings")
    follow(page, "Add graders")
    page.get_by_role("checkbox", name="Right label").check()
    press(page, "Write a grader")
    type_into(page, "Python code", "def my_grader(legs):\n    return [int(n) / FOUR for n in legs]")
    type_into(page, "An answer", "Cat.")
    press(page, "Try it")
    expect(page.locator("#trial .error")).to_contain_text("The grader my_grader, line 2")
    expect(page.locator(".gutter mark")).to_have_text("2")
    type_into(page, "Python code", "def my_grader(legs):\n    return [int(n) / 4 for n in legs]")

    with LoopbackModel(lambda asked: f"{HOSTILE}\nScore: 5") as judge:
        press(page, "Add a judge")
        type_into(page, "Rubric", "It names the right pet.")
        type_into(page, "OpenAI-compatible address", judge.url)
        expect(page.locator(".host")).to_contain_text(f"to 127.0.0.1:{judge.server_port}, on this machine")
        expect(page.locator("#own-1-problem")).to_contain_text("the name of a model")
        type_into(page, "Model there", "big")
        type_into(page, "API key", "sk-pets")
        assert judge.asked == []
        press(page, "Try it")
        expect(page.locator("#trial .total")).to_have_text("2.5")
        assert is_all_text(page) and fits_a_phone(page)

        go_on(page, "settings")
        recipe = page.locator("pre").last.text_content()
        assert "rubric: It names the right pet." in recipe and "name: label_match" in recipe
        go_on(page, "review")
        expect(page.locator("main")).to_contain_text(f"answers to 127.0.0.1:{judge.server_port}")
        follow(page, "Graders")
        expect(page.get_by_placeholder("One is saved for this host")).to_be_visible()

    assert [asked.headers["authorization"] for asked in judge.asked] == ["Bearer sk-pets"]
    assert "sk-pets" not in page.content() + recipe
