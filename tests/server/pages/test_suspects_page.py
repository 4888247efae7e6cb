"""Suspect rows as a page, a route and a command, and the wizard's offer of KTO."""

import json
import subprocess
from urllib.parse import parse_qs, urlsplit

import pytest
from browsing import HOSTILE, finish_scripted, fits_a_phone, follow, go_on, is_all_text, press, upload
from playwright.sync_api import expect
from stand_ins import ROWS
from studio_process import TUNELOFT, environment_for
from visiting import Tab, recipe_started_from

from tuneloft.protocol.suspects import SUSPECTS, Conflict, GivenAnswer, Suspects, UnlikelyRow

TEXTS = {"prompt": HOSTILE, "before": "<b>", "token": HOSTILE, "after": "\x1b[2J"}
FOUND = Suspects(
    rows=900,
    scored=600,
    coverage="600 of the 900 training rows, drawn at random, were scored.",
    typical_loss=0.01,
    standing_out=2,
    unlikely=[
        UnlikelyRow(row=n + 1, loss=3 / n, stands_out=n < 3, token_probability=0.002, **TEXTS)
        for n in range(1, 61)
    ],
    conflicting=1,
    conflicts=[
        Conflict(
            prompt=HOSTILE,
            count=2,
            answers=[
                GivenAnswer(text=HOSTILE, count=5, rows=[70]),
                GivenAnswer(text="B", count=1, rows=[71]),
            ],
        )
    ],
    seconds=1,
)


@pytest.fixture(scope="module")
def studio(scripted_studio):
    return scripted_studio


@pytest.fixture(scope="module")
def run(studio):
    id = finish_scripted(studio, {"judged": True})
    (studio.home / "jobs" / id / SUSPECTS).write_text(FOUND.model_dump_json())
    return studio.run(id)


def test_each_row_leads_to_the_editor_and_back(page, run):
    page.goto(f"/runs/{run['id']}")
    follow(page, "Suspect rows")

    expect(page.locator("h2").first).to_contain_text("2 of 600 training rows very unlikely, and 1 prompt has")
    expect(page.locator("#unlikely .badge")).to_have_count(2)
    expect(page.locator("#conflicts")).to_contain_text("and 4 more")
    assert is_all_text(page)
    assert fits_a_phone(page)
    follow(page, "Next")
    expect(page.locator("#unlikely tbody tr")).to_have_count(10)
    link = urlsplit(page.get_by_label("Edit row 61").get_attribute("href"))
    assert link.path == f"/datasets/{run['dataset_id']}/rows/61/edit"
    assert parse_qs(link.query) == {"back": [f"/runs/{run['id']}/suspects?offset=50#row-61"]}


def test_a_correction_shows_until_it_is_saved_and_then_a_clone_is_offered(studio, tmp_path):
    (tmp_path / "to-mend.csv").write_text(ROWS)
    id = finish_scripted(studio, {"judged": True}, dataset=str(tmp_path / "to-mend.csv"))
    (studio.home / "jobs" / id / SUSPECTS).write_text(FOUND.model_dump_json())
    link = Tab.at(studio.client, f"/runs/{id}/suspects").all("//*[@aria-label='Edit row 3']/@href")[0]

    kept = Tab.at(studio.client, link).press("Keep and go on", **{"cell-1": "Two"})

    assert kept.all("//tr[.//*[text()='Changed']]/@id") == ["row-3"]
    saved = kept.press("Save as version 2")
    assert saved.step == "suspects" and "Not saved yet" not in saved.notices
    assert "Clone on version 2" in Tab.at(studio.client, f"/runs/{id}/answers").notices
    assert recipe_started_from(studio, saved.press("Clone on version 2"))["cloned_from"] == id


def test_the_route_and_the_command_give_the_same(studio, run):
    def command(*options):
        arguments = [*TUNELOFT, "suspects", run["id"], *options]
        return subprocess.check_output(arguments, env=environment_for(studio.home), text=True)

    given = studio.client.get(f"/api/runs/{run['id']}/suspects").json()
    table = command("--limit", "3")

    assert given == json.loads(command("--json")) == FOUND.model_dump() | {"dataset_id": run["dataset_id"]}
    assert "0.750" not in table
    assert all(words in table for words in (FOUND.coverage, "1.000", "70 and 4 more", "\\x1b[2J"))


def test_a_run_without_a_list_says_how_to_get_one(studio):
    refusal = studio.client.get(f"/api/runs/{finish_scripted(studio)}/suspects")

    assert refusal.status_code == 404
    assert "Clone the run" in refusal.text


def test_the_wizard_offers_kto_for_thumbs(page, run):
    upload(page, "thumbs.csv", "question,answer,thumbs\nQ1,A,up\nQ2,B,down\nQ3,C,up\n")
    press(page, "Learn from both thumbs, with KTO")

    expect(page.locator("#task")).to_have_value("kto")
    expect(page.locator("#preview")).to_contain_text("unbalanced, with 2 thumbs up and 1 thumbs down")
    expect(page.locator("#preview dt", has_text="thumbs down")).to_have_count(1)
    go_on(page, "model")
    go_on(page, "settings")
    expect(page.get_by_label("Thumbs-down weight")).to_be_visible()
