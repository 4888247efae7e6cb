"""The list of runs, the rail beside every page, and what a run's page reads of the machine."""

from datetime import timedelta

import pytest
from answered_runs import answered_run, orders, tickets
from fastapi.testclient import TestClient
from sqlalchemy import insert, text
from visiting import Tab

from tuneloft.hardware.device import Device
from tuneloft.home import Home
from tuneloft.queue import devices
from tuneloft.server.app import create_app
from tuneloft.store.database import Store
from tuneloft.store.history import METRICS
from tuneloft.store.tables import Run, Status, now

GIB = 2**30


@pytest.fixture
def store(tmp_path):
    return Store(Home(tmp_path, tmp_path / "jobs"))


@pytest.fixture
def client(store):
    """Nothing is dispatched, so runs stay as a test sets them."""
    headers = {"Authorization": f"Bearer {store.home.access_token()}"}
    return TestClient(create_app(store), "http://localhost", headers=headers)


@pytest.fixture
def runs(store):
    def add(name, rows, **columns):
        id = answered_run(store, name, rows).id
        with store.write() as session:
            session.get(Run, id).sqlmodel_update(columns)
        return id

    return {
        "good": add("Good", tickets([1]), held_out_loss=0.2, created_at=now() - timedelta(days=1)),
        "poor": add("poor_100%", tickets(range(15)), held_out_loss=0.9, user_notes="Rank too low"),
        "json": add("Orders", orders(), model="big/Qwen"),
        "busy": add(
            "Busy", orders(), verdict=None, status=Status.running, step=3, total_steps=4, cards=["0"]
        ),
    }


def names(page):
    return page.all("//main//a[@class='name']//text()")


@pytest.mark.parametrize(
    ("query", "listed"),
    [
        ("", ["Busy", "Orders", "poor_100%", "Good"]),
        ("q=qwen+ORDERS", ["Orders"]),
        ("q=too+low", ["poor_100%"]),
        ("q=%25", ["poor_100%"]),
        ("status=active", ["Busy"]),
        ("status=finished&sort=name&ascending=true", ["Good", "Orders", "poor_100%"]),
        ("sort=held_out_loss&ascending=true", ["Good", "poor_100%", "Busy", "Orders"]),
        ("sort=score", ["Orders", "Good", "poor_100%", "Busy"]),
        ("q=nothing", []),
    ],
)
def test_runs_are_searched_filtered_and_sorted(client, runs, query, listed):
    assert names(Tab.at(client, f"/?{query}")) == listed


def test_links_keep_the_rest_of_the_view_and_a_heading_turns_the_order_round(client, runs):
    page = Tab.at(client, "/?q=oo")
    assert page.text("//*[@aria-label='Status']") == "All 2 Active 0 Finished 2 Stopped 0 Failed 0"

    for listed in (["Good", "poor_100%"], ["poor_100%", "Good"]):
        page = Tab.at(client, page.all("//*[@id='sort-score']/@href")[0])
        assert names(page) == listed
    assert page.text("//td[contains(@class, 'score')]") == "50.0% Accuracy 96.7% Accuracy"


def test_a_curve_is_of_the_reward_if_there_is_one_and_spoilt_records_are_still_listed(client, store, runs):
    steps = [{"event_id": step, "step": step, "loss": 4 - step} for step in (1, 2, 3)]
    with store.write() as session:
        rewarded = [{"run_id": runs["busy"], "extras": {"reward": one["step"] ** 2}, **one} for one in steps]
        session.execute(insert(METRICS), rewarded)
        session.execute(insert(METRICS), [{"run_id": runs["good"], **one} for one in steps])
        session.execute(text("UPDATE run SET verdict = '{' WHERE name = 'Orders'"))

    page = Tab.at(client, "/?sort=score")

    assert page.all("//main//polyline/@points") == ["0,0 100,100", "0,100 50,62 100,0"]
    assert len(names(page)) == 4


def test_the_rail_shows_what_is_at_work_but_not_to_a_stranger(client, runs):
    page = Tab.at(client, "/storage")
    assert page.text("//*[@class='working']/a") == "Busy 75%"
    assert page.all("//*[@class='recent']//bdi/text()") == ["Orders", "poor_100%", "Good"]

    refused = client.get("/", headers={"Origin": "http://elsewhere.example", "Authorization": ""})
    assert refused.status_code == 403 and "Busy" not in refused.text


def test_a_running_run_shows_the_gpu_that_it_holds(client, runs, monkeypatch):
    readings = {"busy_percent": 93, "temperature_celsius": 71, "power_watts": 612, "power_limit_watts": 700}
    held, other = (
        Device(kind="cuda", name=name, index=index, total_bytes=80 * GIB, free_bytes=20 * GIB, **readings)
        for index, name in enumerate(["Ours", "Theirs"])
    )
    monkeypatch.setattr(devices.detect, "gpus", lambda: [held, other])
    monkeypatch.setattr(devices, "pool", lambda: {"0": held, "1": other})

    shown = Tab.at(client, f"/runs/{runs['busy']}").text("//*[@id='devices']")

    assert shown.startswith("Ours ")
    assert (
        shown.partition("programs ")[2]
        == "Load93% VRAM60.0 GiB of 80.0 GiB Temperature71 °C Power612 W of 700 W"
    )
    assert not Tab.at(client, f"/runs/{runs['good']}").text("//*[@id='devices']")


def test_after_its_last_step_a_run_is_finishing_and_has_no_time_left_to_show(store, client, runs):
    with store.write() as session:
        session.get(Run, runs["busy"]).sqlmodel_update({"step": 4, "seconds_left": 0})

    listed, own = Tab.at(client, "/"), Tab.at(client, f"/runs/{runs['busy']}")

    assert listed.text("//nav[@class='working']/a") == "Busy Finishing"
    assert own.text("//title").startswith("Finishing · Busy")
    assert "0 s" not in listed.text() + own.text()


@pytest.mark.parametrize(
    ("name", "end"),
    [
        ("smollm2-135m-instruct-table-bookings-2", "table-bookings-2"),
        ("smollm2-135m-instruct-support-tickets learning_rate=0.001", "rate=0.001"),
        ("x" * 40, "x" * 16),
    ],
)
def test_the_rail_keeps_the_end_of_a_long_name_in_view(store, client, name, end):
    answered_run(store, name, orders())

    assert Tab.at(client, "/").all("//*[@class='recent']//bdi/span/text()") == [name.removesuffix(end), end]
