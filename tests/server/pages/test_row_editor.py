"""Mending rows in the pages, and through the API."""

import json

import pytest
import stand_ins
from browsing import HOSTILE, finish_scripted, fits_a_phone, is_all_text, press
from finished_datasets import jsonl
from playwright.sync_api import expect
from visiting import Tab, recipe_started_from

CHAT = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Yo"}]
CALL = {"role": "assistant", "tool_calls": [{"name": "f", "arguments": {"n": 1}}]}
ROWS = [
    {"note": "\none\r\ntwo", "reply": '{"team": "billing"}', "tags": ["a"], "messages": CHAT},
    {"note": HOSTILE, "reply": "{}", "tags": ["b"], "messages": [CHAT[0], CALL]},
]


@pytest.fixture(scope="module")
def studio(scripted_studio):
    return scripted_studio


@pytest.fixture(scope="module")
def original(studio):
    return upload(studio, "nested.jsonl", jsonl(ROWS))


@pytest.fixture
def dataset(studio, original):
    """With no versions or unsaved changes from other tests."""
    yield original
    studio.client.post(f"/datasets/{original}/changes/discard")
    for one in versions(studio, original)[:-1]:
        studio.client.delete(f"/api/datasets/{one['id']}").raise_for_status()


def upload(studio, name, text):
    return studio.client.post("/api/datasets", files={"file": (name, text)}).raise_for_status().json()["id"]


def versions(studio, id):
    return studio.client.get(f"/api/datasets/{id}/versions").json()


def newest_rows(studio, id):
    rows = studio.client.get(f"/api/datasets/{versions(studio, id)[0]['id']}/rows").json()
    return {row["number"]: row["cells"] for row in rows}


def editor(studio, id, row=1, back=""):
    return Tab.at(studio.client, f"/datasets/{id}/rows/{row}/edit?back={back}")


def test_changes_gather_in_a_browser_and_are_saved_as_one_version(page, studio, dataset):
    page.goto(f"/datasets/{dataset}")
    page.get_by_label("Edit row 1").click()
    page.get_by_label("messages, turn 2: assistant").fill("Hello,\nyou")
    press(page, "Keep and go on")
    page.get_by_label("Edit row 2").click()
    expect(page.get_by_label("note", exact=True)).to_have_value(HOSTILE)
    assert is_all_text(page) and fits_a_phone(page)
    press(page, "Exclude row")
    page.get_by_role("link", name="Add a row").click()
    page.get_by_label("messages, turn 1: user").fill("New?")
    page.get_by_label("messages, turn 2: assistant").fill("New.")
    press(page, "Keep and go on")
    expect(page.locator("#unsaved")).to_contain_text("1 row edited, 1 excluded, 1 added")
    assert fits_a_phone(page)
    page.get_by_role("link", name="See the changes").click()
    page.get_by_label("What changed").fill(HOSTILE)
    assert is_all_text(page)
    page.get_by_role("button", name="Save as version").click()

    expect(page.locator("#versions")).to_contain_text(HOSTILE)
    with page.expect_download() as download:
        page.get_by_role("link", name="Download JSONL").click()
    assert [json.loads(line) for line in download.value.path().read_text().splitlines()] == [
        # Cells that were not touched keep their line endings.
        ROWS[0] | {"messages": [CHAT[0], CHAT[1] | {"content": "Hello,\nyou"}]},
        {"messages": [CHAT[0] | {"content": "New?"}, CHAT[1] | {"content": "New."}]},
    ]
    assert len(versions(studio, dataset)) == 2


def test_an_answer_in_the_playground_becomes_a_corrected_row(page, studio):
    id = upload(studio, "asked.csv", stand_ins.ROWS)
    page.goto(f"/playground?left=none&right={finish_scripted(studio, dataset=id)}")
    page.get_by_label("Message", exact=True).fill("What is 50 doubled?")
    press(page, "Send")
    with page.expect_popup() as opened:
        press(page, "Correct and add to the data")
    opened.value.get_by_label("answer", exact=True).fill("100")
    press(opened.value, "Save as version 2")

    expect(opened.value.locator("#versions")).to_contain_text("1 row added")
    assert newest_rows(studio, id)[42] == {"question": "What is 50 doubled?", "answer": "100"}
    expect(page.locator(".bubble.user")).to_have_text("What is 50 doubled?")


@pytest.mark.parametrize(
    ("row", "field", "typed", "said"),
    [
        (1, "cell-2", '["a",\n b]', "not valid JSON. Expecting value at line 2, column 2"),
        (1, "cell-2", '{"a": 1, "a": 2}', 'The key "a" stands twice'),
        (1, "cell-2", "[NaN]", "holds NaN"),
        (1, "cell-2", "[" * 5000, "nested too deeply"),
        (1, "cell-2", '["\\ud800"]', "broken character"),
        (1, "cell-1", '{"team": billing}', "not valid JSON"),
        (2, "cell-3-1", '{"role": "wizard", "content": "x"}', "wizard"),
    ],
    ids=range(7),
)
def test_a_mistake_in_a_cell_is_explained_and_what_was_typed_stays(studio, dataset, row, field, typed, said):
    refused = editor(studio, dataset, row).press("Save", **{field: typed, "cell-0": "also typed"})

    assert refused.response.status_code == 400
    assert said in refused.text("//*[contains(@class, 'problem')]")
    assert (refused.value(field), refused.value("cell-0")) == (typed, "also typed")
    assert len(versions(studio, dataset)) == 1


def test_text_that_was_json_may_be_kept_as_text(studio, dataset):
    doubted = editor(studio, dataset).press("Save", **{"cell-1": "{no}"})
    doubted.press("Save", **{"cell-1-as-text": "on"})

    assert newest_rows(studio, dataset)[1]["reply"] == "{no}"


def test_turns_are_added_as_json_without_losing_what_was_typed(studio, dataset):
    whole = editor(studio, dataset).press("Add or remove turns", **{"cell-3-0": "Hey", "cell-0": "typed"})
    turns = json.loads(whole.value("cell-3"))
    whole.press("Save", **{"cell-3": json.dumps(turns + CHAT)})

    asked = CHAT[0] | {"content": "Hey"}
    assert newest_rows(studio, dataset)[1] == ROWS[0] | {"note": "typed", "messages": [asked, CHAT[1], *CHAT]}


def test_two_tabs_on_one_row_keep_each_others_cells(studio, dataset):
    one, other = editor(studio, dataset), editor(studio, dataset)
    one.press("Save", **{"cell-0": "first"})
    other.press("Save", **{"cell-2": '["second"]'})

    assert newest_rows(studio, dataset)[1] == ROWS[0] | {"note": "first", "tags": ["second"]}
    assert "has been edited since" in editor(studio, dataset).notices


def test_one_change_is_undone_and_a_refused_save_keeps_the_others(studio, dataset):
    for row in (1, 2):
        editor(studio, dataset, row).press("Exclude row")
    changes = Tab.at(studio.client, f"/datasets/{dataset}/changes")

    assert "would exclude every row" in changes.press("Save").text()
    changes.press("Undo").press("Save")
    assert newest_rows(studio, dataset) == {1: ROWS[0]}


@pytest.mark.parametrize(
    ("back", "expected"),
    [
        ("/storage%3Fa=1", "/storage?a=1"),
        ("//localhost.invalid/x", None),
        ("/%5Cx", None),
        ("javascript:1", None),
    ],
)
def test_back_stays_in_the_studio(studio, dataset, back, expected):
    kept = studio.client.post(f"/datasets/{dataset}/rows/1/edit?back={back}", data={"action": "keep"})

    assert kept.headers["Location"] == (expected or f"/datasets/{dataset}")


def test_a_row_that_is_mended_from_a_review_is_what_the_run_reads(studio):
    id = upload(studio, "reviewed.csv", stand_ins.ROWS + "What is blank?,\n")
    review = Tab.at(studio.client, f"/new?dataset={id}").go("review")
    plan = review.response.url.params["preview"]
    link = studio.client.get(f"/reviews/{plan}/rows/42/edit", headers={"Referer": str(review.response.url)})
    opened = Tab.at(studio.client, link.headers["Location"])
    assert opened.value("cell-0") == "What is blank?"

    waiting = opened.press("Exclude row")
    assert "Not saved yet: 1 row excluded" in waiting.notices
    saved = waiting.press("Save as version 2")

    assert (saved.step, "reviewed.csv, version 2" in saved.text()) == ("review", True)
    second = versions(studio, id)[0]["id"]
    assert recipe_started_from(studio, saved)["dataset"] == second
    assert "Version 2" in Tab.at(studio.client, f"/datasets/{id}").text("//*[@id='runs']")
    assert [use["version"] for use in studio.client.get(f"/api/datasets/{id}/runs").json()] == [2]


def test_the_api_edits_uploads_and_downloads_versions(studio):
    client, id = studio.client, upload(studio, "api.csv", "q,a\nOne?,1\nTwo?,2\n")
    body = {"edit": {"2": {"a": "one"}}, "exclude": [3], "add": [{"q": "Three?", "a": 3}], "note": "Why"}
    second = client.post(f"/api/datasets/{id}/versions", json=body).raise_for_status().json()
    third = client.post(f"/api/datasets/{id}/upload", files={"file": ("new.csv", "q,a\nx,y\n")}).json()
    download = client.get(f"/api/datasets/{second['id']}/download?format=csv")

    assert [(one["version"], one["parent_id"]) for one in (second, third)] == [(2, id), (3, second["id"])]
    assert download.text.lstrip("\ufeff").splitlines() == ['"q","a"', '"One?","one"', '"Three?","3"']
    assert download.headers["Content-Disposition"].endswith("api-v2.csv")
    assert client.get(f"/api/datasets/{id}/rows/2").json() == {"number": 2, "cells": {"q": "One?", "a": "1"}}
    assert client.get(f"/api/datasets/{second['id']}/rows/3").status_code == 404
    assert client.post(f"/api/datasets/{id}/versions", json={"exclude": [99]}).status_code == 404
    assert "comes from a newer file" in editor(studio, id, 2).notices
