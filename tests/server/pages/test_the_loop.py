"""Round the loop in Chromium, with real workers: train, open the wrong rows, mend them, clone, compare."""

import json
import re

import pytest
from browsing import follow, press, review_of, upload
from playwright.sync_api import expect

ROWS = [{"prompt": f"Number {n}", "response": json.dumps({"n": n})} for n in range(60)]
MENDED = '{"n": "mended"}'
TRAINING_MS = 400_000


def start_and_finish(page, studio):
    press(page, "Start training")
    page.wait_for_url("**/runs/*")
    expect(page).to_have_title(re.compile("^Finished"), timeout=TRAINING_MS)
    id = page.url.rsplit("/", 1)[1]
    answers = studio.client.get(f"/api/runs/{id}/answers").json()["answers"]
    return studio.run(id), {answer["row"]: answer["reference"] for answer in answers}


@pytest.mark.slow
def test_a_wrong_row_is_mended_and_the_clone_is_compared_on_the_same_prompts(page, studio, tiny_model):
    upload(page, "numbers.jsonl", "\n".join(map(json.dumps, ROWS)))
    review_of(page, tiny_model, name="First", max_steps=2, holdout=0.2, verdict_answers=12, sample_answers=0)
    parent, expected = start_and_finish(page, studio)
    assert (parent["verdict"]["measure"], len(expected)) == ("json_match", 12)

    # A random model writes no JSON.
    follow(page, "12 wrong")
    expect(page.locator(".answered")).to_have_count(12)
    mended = min(expected)
    follow(page, f"Edit row {mended}")
    page.get_by_label("response", exact=True).fill(MENDED)
    press(page, "Keep and go on")
    expect(page.locator("#unsaved")).to_contain_text("1 row edited")
    # Fewer training rows would by themselves make a smaller held-out share.
    for row in sorted(set(range(1, 61)) - expected.keys())[:4]:
        page.goto(f"/datasets/{parent['dataset_id']}/rows/{row}/edit?back=/runs/{parent['id']}/answers")
        press(page, "Exclude row")
        expect(page.locator("#unsaved")).to_contain_text("excluded")
    press(page, "Save as version 2")
    expect(page.locator("#unsaved")).to_have_count(0)

    press(page, "Clone")
    expect(page.locator("#newer-data")).to_contain_text("version 2 of numbers.jsonl")
    press(page, "Use version 2")
    expect(page.locator("main")).to_contain_text("The held-out prompts are those of the run")
    clone, now_expected = start_and_finish(page, studio)
    assert (clone["dataset_version"], clone["audit"]["train_rows"]) == (2, 44)
    assert now_expected == expected | {mended: MENDED}
    expect(page.locator("#parent")).to_contain_text("Cloned from First")

    follow(page, "Compare the two")
    follow(page, "Compare the answers")
    expect(page.locator(".answered")).to_have_count(12)
    expect(page.locator(".answered .expected", has_text="mended")).to_have_count(1)
    follow(page, "Runs")
    follow(page, "First")
    expect(page.get_by_role("button", name="Clone on version 2")).to_be_visible()
    first_version = studio.client.get(f"/api/datasets/{parent['dataset_id']}/download").text
    assert list(map(json.loads, first_version.splitlines())) == ROWS
