"""The verdict's panel, the answers page and runs on the same rows, in Chromium."""

import csv
from pathlib import Path

import pytest
from answered_runs import INTENTS, answered_run, asked, orders, said, tickets
from browsing import DOUBLES, HOSTILE, finish_scripted, fits_a_phone, follow, is_all_text, press
from loopback_model import LoopbackModel
from playwright.sync_api import expect

from tuneloft.home import Home
from tuneloft.store.database import Store
from tuneloft.store.tables import Sweep


@pytest.fixture(scope="module")
def store(studio):
    return Store(Home(studio.home, studio.home / "jobs"))


@pytest.fixture(scope="module")
def studio(scripted_studio):
    return scripted_studio


@pytest.fixture(scope="module")
def dataset(studio):
    return studio.client.post("/api/datasets", files={"file": ("doubles.csv", DOUBLES)}).json()["id"]


def test_a_wrong_field_leads_to_its_rows_and_their_editor(page, store, dataset):
    run = answered_run(store, "orders", orders(), dataset)
    page.goto(f"/runs/{run.id}")
    expect(page.locator(".verdict h2")).to_contain_text(
        "70% of answers are wholly right, up from 0%; item is"
    )
    expect(page.locator(".shares strong")).to_have_text(["75.0%", "90.0%"])

    follow(page, "Wrong rows of item")
    expect(page.locator(".answered")).to_have_count(5)
    page.get_by_label("Search the answers").fill("send 2 ")
    press(page, "Filter")
    expect(page.locator(".answered mark")).to_have_text(["pen", "ink"])
    assert fits_a_phone(page)
    with page.expect_download() as download:
        follow(page, "Download CSV")
    rows = list(csv.DictReader(Path(download.value.path()).read_text("utf-8-sig").splitlines()))
    assert [(row["row"], row["tuned_mark"], row["tuned_wrong_fields"]) for row in rows] == [
        ("2", "wrong", "item")
    ]

    follow(page, "Edit row 2")
    assert f"/datasets/{dataset}/rows/2/edit" in page.url and "field%3Ditem" in page.url
    expect(page.locator("h1")).to_contain_text("ow 2")


def test_a_cell_of_the_matrix_opens_its_rows_whatever_the_label(page, store):
    odd = "<b>&x=#1"
    rows = [(asked(n, HOSTILE, (odd, "fine")[n % 2]), "fine" if n else HOSTILE) for n in range(20)]
    run = answered_run(store, HOSTILE, rows)
    page.goto(f"/runs/{run.id}")
    assert is_all_text(page) and fits_a_phone(page)

    follow(page, f"Expected {odd}, given fine: 9 rows")
    expect(page.locator(".answered")).to_have_count(9)
    page.go_back()
    follow(page, f"Expected {odd}, given no label: 1 row")
    expect(page.locator(".answered .words")).to_have_text([HOSTILE, odd, HOSTILE, "No idea"])
    expect(page.locator("#answers")).to_contain_text("their dataset is no longer here")
    assert is_all_text(page)


def test_a_judges_scores_are_marked_as_a_models(page, store):
    with LoopbackModel(str) as server:
        judge = {"name": "judge", "rubric": "Is it kind?", "url": server.url, "model": "big"}
    answer = said("No.", graders={"judge": 0.2}, reasons={"judge": HOSTILE})
    rows = [
        (asked(n, "Help?", f"Of course, I will gladly help you with order {n}."), answer) for n in range(12)
    ]
    run = answered_run(store, "judged", rows, graders=[judge])

    page.goto(f"/runs/{run.id}")
    expect(page.locator(".measures")).to_contain_text("judge (a model's opinion)")
    follow(page, "12 wrong")
    page.get_by_text("judge 0.2 (a model's opinion)").first.click()
    expect(page.get_by_text(HOSTILE).first).to_be_visible()


def test_two_runs_are_compared_and_ranked_by_accuracy(page, store):
    with store.write() as session:
        session.add(sweep := Sweep(name="ranks", grid={"lora_rank": [2, 4]}))
    first = answered_run(store, "first", tickets(wrong=range(12), count=33), sweep_id=sweep.id, lora_rank=2)
    second = answered_run(
        store, "second", tickets(wrong={0, 20}, first_row=7), sweep_id=sweep.id, lora_rank=4
    )

    page.goto(f"/compare?run={second.id}&run={first.id}")
    expect(page.get_by_role("row", name="Accuracy").locator("td")).to_have_text(["93.3%", "63.6%"])
    expect(page.get_by_label("On the same rows")).to_contain_text("+33.3% (+12.0% to +50.5%)")
    follow(page, "Compare the answers")
    expect(page.locator(".verdict")).to_contain_text("Left out: 3 that only first answered")
    follow(page, "Worse 1")
    expect(page.locator(".answered .words")).to_have_text(["Ticket 20", "transfer", "card", "transfer"])
    assert fits_a_phone(page)

    page.goto(f"/sweeps/{sweep.id}")
    page.get_by_label("Rank by").select_option("accuracy")
    press(page, "Rank")
    expect(page.locator("#ranking td:nth-child(2)")).to_have_text(["93.3%", "63.6%"])


@pytest.mark.slow
def test_compared_runs_are_scored_on_one_dataset(page, studio, dataset):
    ids = [finish_scripted(studio, lora_rank=rank) for rank in (2, 4)]
    page.goto(f"/compare?run={ids[0]}&run={ids[1]}")
    expect(page.locator("#scores .notice")).to_contain_text("has no verdict")

    page.get_by_label("Dataset to score on").select_option(dataset)
    press(page, "Score both")

    expect(page.get_by_label("On the same rows")).to_contain_text("the same 5 prompts of doubles.csv")
    expect(page.locator(".scores .group")).to_contain_text("doubles.csv")


def test_no_text_leaves_before_the_host_is_named(page, store):
    run = answered_run(store, "small", tickets(wrong=range(15)))
    with LoopbackModel(lambda asked: INTENTS[int(asked.prompt.split()[1]) % 3]) as server:
        host = f"127.0.0.1:{server.server_port}"
        page.goto(f"/runs/{run.id}/answers")
        follow(page, "Compare with…")
        for label, text in (("Address", host), ("Model", "big"), ("Prompt", "Name the\nintent.")):
            page.get_by_label(label, exact=True).fill(text)
        press(page, "Continue")
        expect(page.locator("main .notice.error")).to_contain_text("starts with http://")
        page.get_by_label("Address").fill(server.url)
        press(page, "Continue")
        expect(page.locator("main .notice")).to_contain_text(f"This sends 30 prompts to {host}")
        assert server.asked == []

        page.get_by_label("API key").fill("secret")
        press(page, f"Send to {host}")
        expect(page.locator(".verdict h2")).to_contain_text("50% of answers are right, against 100%")

    assert server.asked[0].headers["authorization"] == "Bearer secret" and "secret" not in page.content()
    assert server.asked[0].body["messages"][0]["content"] == "Name the\nintent."
    expect(page.locator(".answered .rival .badge")).to_have_text(["Right"] * 30)
