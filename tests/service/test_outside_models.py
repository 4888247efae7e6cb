"""A run against an outside model: the real worker and client, and a server on this machine."""

import json

import pytest
from answered_runs import INTENTS, answered_run, answered_scoring, tickets
from loopback_model import LoopbackModel, Raw, completion

from tuneloft.errors import InputError
from tuneloft.grading.calls import calls_as_text
from tuneloft.grading.graders import GradedPrompt
from tuneloft.home import Home
from tuneloft.protocol.verdict import Call
from tuneloft.queue import launcher
from tuneloft.queue.kinds import kind_of
from tuneloft.service import comparing, credentials, evaluations, outside
from tuneloft.store.database import Store
from tuneloft.worker.jobs import ask

REAL_WORKER = launcher.WORKER


def label_of(asked):
    return INTENTS[int(asked.prompt.split()[1]) % 3]


@pytest.fixture
def work(store, monkeypatch):
    """Queues a comparison, and gives a function that does its work in this process."""
    monkeypatch.setenv("TUNELOFT_HOME", str(store.home.root))

    def queue(source, server, **choices):
        job = outside.start_outside(
            store, outside.plan_outside(store, source.id, server.url, "big", **choices)
        )
        return lambda: ask.run(kind_of(job).spec(store, job), store.folder(job))

    return queue


def test_the_command_names_the_host_and_compares(tuneloft, store, monkeypatch):
    monkeypatch.setattr(launcher, "WORKER", REAL_WORKER)
    monkeypatch.setenv("TEACHER_API_KEY", "for-teachers-alone")
    run = answered_run(store, "small", tickets(wrong=range(15), system="Be brief."))

    with LoopbackModel(label_of) as server:
        choices = "--url", server.url, "--model", "big", "--prompt", "Name the intent."
        status, out, err = tuneloft("compare", "small", *choices, "--json")

    verdict = json.loads(out)
    assert (status, verdict["base"]["accuracy"], verdict["tuned"]["accuracy"]) == (0, 1, 0.5)
    assert (verdict["base_name"], verdict["conclusion"]) == ("big", "worse")
    assert err.startswith(f"This sends 30 prompts to 127.0.0.1:{server.server_port}")
    assert sorted(asked.prompt for asked in server.asked) == sorted(f"Ticket {n}" for n in range(30))
    assert server.asked[0].body["messages"][0]["content"] == "Name the intent.\n\nBe brief."
    assert "authorization" not in server.asked[0].headers
    assert {row.base.right for row in evaluations.answers_of(store, verdict["id"]).answers} == {True}
    assert [group.dataset_id for group in comparing.compare(store, [run.id]).scores] == [None]


def test_the_routes_compare_filter_and_download(stand_in_studio):
    store, client = Store(Home(stand_in_studio.home, stand_in_studio.home / "jobs")), stand_in_studio.client
    ours, other = answered_run(store, "ours", tickets({0, 1})), answered_run(store, "other", tickets({1, 2}))

    with LoopbackModel(label_of) as server:
        scoring = client.post(f"/api/runs/{ours.id}/outside", json={"url": server.url, "model": "big"}).json()
    lines = client.get(f"/api/scorings/{scoring['id']}/answers.jsonl?wrong=true&label=card").text.splitlines()
    pair = client.get(f"/api/comparison/answers?left={other.id}&right={ours.id}&change=better").json()
    table = client.get(f"/api/comparison/answers.csv?left={other.id}&right={ours.id}&wrong=true")

    assert (scoring["outside"]["model"], scoring["verdict"]["base"]["accuracy"]) == ("big", 1)
    assert [json.loads(line)["row"] for line in lines] == [1]
    assert (pair["total"], pair["answers"][0]["row"], pair["verdict"]["base_name"]) == (1, 3, "other")
    assert len(table.text.splitlines()) == 3 and "attachment" in table.headers["content-disposition"]
    for run in (ours, other):
        client.delete(f"/api/runs/{run.id}").raise_for_status()
    assert not (stand_in_studio.home / "jobs" / scoring["id"]).exists()


def test_a_few_rows_are_a_fair_sample_and_are_not_asked_twice(store, work):
    scoring = answered_scoring(store, answered_run(store, "small", tickets()), tickets(range(30), count=90))
    with LoopbackModel(label_of) as server:
        credentials.save_endpoint_key(store, server.url, "secret")
        job = work(scoring, server, answers=30)
        evaluations.delete_evaluation(store, scoring.id)
        verdict, again = job(), job()

    assert (verdict.answered, len(server.asked), again.comparisons) == (30, 30, verdict.comparisons)
    assert 0.4 < verdict.tuned.accuracy < 0.9 and "drawn at random from the run's 90" in verdict.coverage
    assert server.asked[0].headers["authorization"] == "Bearer secret"


def test_refused_prompts_are_left_out_and_counted(store, work):
    def answer(asked):
        if "temperature" in asked.body:
            return Raw(400, {"error": {"message": "No temperature here"}})
        return Raw(400, {"error": {"message": "Too long"}}) if asked.prompt == "Ticket 7" else label_of(asked)

    with LoopbackModel(answer) as server:
        verdict = work(answered_run(store, "small", tickets()), server)()

    assert verdict.answered == 29
    assert "Left out: 1 of the prompts" in verdict.warnings[0] and "Too long" in verdict.warnings[0]
    assert "takes no temperature" in verdict.warnings[1]


def test_what_was_answered_outlives_a_failure(store, work):
    run = answered_run(store, "small", tickets())
    with LoopbackModel(lambda asked: label_of(asked) if len(server.asked) <= 20 else Raw(402)) as server:
        verdict = work(run, server)()
    with LoopbackModel(lambda _: Raw(401)) as server, pytest.raises(InputError, match="wants a key"):
        work(run, server)()

    assert 10 < verdict.answered <= 20
    assert f"Left out: {30 - verdict.answered} of" in verdict.warnings[0] and "credit" in verdict.warnings[0]


def test_tools_are_offered_and_calls_are_marked(store, work):
    tools = [{"type": "function", "function": {"name": "weather", "parameters": {"type": "object"}}}]
    earlier = {"type": "function", "function": {"name": "weather", "arguments": {"city": "Oslo"}}}
    turns = [
        {"role": "user", "content": "Oslo?"},
        {"role": "assistant", "content": "", "tool_calls": [earlier]},
        {"role": "tool", "content": "Snow"},
        {"role": "user", "content": "And Rome?"},
    ]
    due = [Call(name="weather", arguments={"city": "Rome"})]
    run = answered_run(store, "small", [(GradedPrompt(1, turns, calls_as_text(due), 2, due, tools), "Sunny")])
    made = {"id": "x", "type": "function", "function": {"name": "weather", "arguments": '{"city": "Rome"}'}}

    with LoopbackModel(lambda _: completion(None, tool_calls=[made])) as server:
        verdict = work(run, server)()

    _, calling, result, _ = server.asked[0].body["messages"]
    assert (verdict.base.call_match, verdict.tuned.call_match, server.asked[0].body["tools"]) == (1, 0, tools)
    assert calling["tool_calls"][0]["function"]["arguments"] == '{"city": "Oslo"}'
    assert result["tool_call_id"] == calling["tool_calls"][0]["id"]


@pytest.mark.parametrize(
    ("choices", "words"),
    [
        ({"url": "127.0.0.1/v1"}, "starts with http"),
        ({"model": " "}, "model's name"),
        ({"answers": 0}, "at least one row"),
        ({"prompt": "x" * 100_001}, "Shorten it"),
    ],
)
def test_a_mistake_is_named(store, choices, words):
    run = answered_run(store, "small", tickets())

    with LoopbackModel(label_of) as server, pytest.raises(InputError, match=words):
        outside.plan_outside(store, run.id, **{"url": server.url, "model": "big"} | choices)
