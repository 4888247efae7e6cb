"""OpenAI's protocol through the official client, and the playground's turn on the device."""

import asyncio
import json
import os
import signal
import stat
from pathlib import Path

import openai
import pytest
import stand_ins
from studio_process import StudioProcess, wait_until

from tuneloft.home import Home
from tuneloft.protocol.chat import Conversation
from tuneloft.service import playground
from tuneloft.store.database import Store
from tuneloft.store.tables import Chat


@pytest.fixture(scope="module")
def studio(tmp_path_factory):
    # Longer than the path of a Unix socket may be.
    home = tmp_path_factory.mktemp("chat") / ("long-name-" * 12)
    with StudioProcess(home, command=stand_ins.COMMAND) as studio:
        files = {"file": ("doubles.csv", stand_ins.ROWS)}
        studio.dataset = studio.client.post("/api/datasets", files=files).json()["id"]
        studio.first = studio.wait_for_run(start(studio, name="team/first"))["id"]
        studio.store = Store(Home(home, home / "jobs"))
        yield studio


@pytest.fixture
def client(studio, monkeypatch):
    monkeypatch.setenv("TUNELOFT_TOKEN", studio.token)
    direct = openai.DefaultHttpxClient(trust_env=False)
    with openai.OpenAI(
        base_url=f"{studio.url}/v1", api_key=studio.store.home.chat_key(), http_client=direct
    ) as client:
        yield client


def start(studio, script=None, **settings):
    return studio.client.post(
        "/api/runs", json=stand_ins.scripted(studio.dataset, script, **settings)
    ).json()["id"]


def ask(client, text, model="team/first", **options):
    return client.chat.completions.create(
        model=model, messages=[{"role": "user", "content": text}], **options
    )


def worker_of(studio):
    with studio.store.read() as session:
        return session.get(Chat, playground.CHAT_ID)


def is_answering(studio):
    return (studio.home / "jobs" / playground.CHAT_ID / "answering").exists()


def test_a_run_answers_by_name_or_id_streamed_or_not(studio, client):
    whole = ask(client, "one twö 三")
    chunks = list(
        ask(client, "one twö 三", studio.first, stream=True, stream_options={"include_usage": True})
    )

    assert {"team/first", studio.first} <= {model.id for model in client.models.list()}
    assert client.models.retrieve("team/first").id == "team/first"
    assert (whole.choices[0].message.content, whole.choices[0].finish_reason) == ("one twö 三 ", "stop")
    assert (whole.usage.prompt_tokens, whole.usage.completion_tokens, whole.usage.total_tokens) == (7, 3, 10)
    assert [chunk.choices[0].delta.content for chunk in chunks[:-1]] == ["", "one ", "twö ", "三 ", None]
    assert (chunks[-2].choices[0].finish_reason, chunks[-1].usage) == ("stop", whole.usage)
    assert ask(client, "a b c", max_completion_tokens=2).choices[0].finish_reason == "length"


def test_settings_reach_the_worker(client):
    options = {"temperature": 0.3, "top_p": 0.9, "seed": 5, "max_tokens": None, "n": 1, "user": "ignored"}
    answer = ask(client, "settings", "team/first:base", stop="END", extra_body={"top_k": 4}, **options)

    expected = {"temperature": 0.3, "top_p": 0.9, "top_k": 4, "seed": 5, "stop": ["END"], "tuned": False}
    assert json.loads(answer.choices[0].message.content).items() >= expected.items()


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"model": "nobody"}, openai.NotFoundError, "No run has the id or name nobody"),
        ({"temperature": 9}, openai.BadRequestError, "temperature: Input should be less than"),
        ({"n": 2}, openai.BadRequestError, "does not support `n`"),
        ({"text": [{"type": "image_url", "image_url": {"url": "x"}}]}, openai.BadRequestError, "not text"),
        ({"text": "refuse"}, openai.BadRequestError, "too long"),
        ({"text": "refuse", "stream": True}, openai.BadRequestError, "too long"),
        ({"text": "word " * 500_000}, openai.APIStatusError, "limit of 2 MiB. Shorten"),
    ],
)
def test_errors_have_openais_shape(client, options, error, words):
    with pytest.raises(error) as raised:
        ask(client, **{"text": "hello", **options})

    assert words in raised.value.body["message"]
    assert raised.value.type == "invalid_request_error"


def test_half_a_character_is_refused(studio):
    body = rb'{"model": "team/first", "messages": [{"role": "user", "content": "\ud83d"}]}'
    response = studio.client.post("/api/chat", content=body, headers={"Content-Type": "application/json"})

    assert "valid Unicode" in response.json()["problems"]["messages"]


def test_the_chat_key_can_only_chat(studio, client):
    as_chat = {"Authorization": f"Bearer {client.api_key}"}

    for path in ("/api/runs", "/", "/api/playground", f"/?token={client.api_key}"):
        assert studio.client.get(path, headers=as_chat).status_code == 401
    assert studio.client.get("/v1/models").status_code == 200
    with pytest.raises(openai.AuthenticationError, match="token --chat"):
        client.with_options(api_key="wrong").models.list()


def test_the_answer_stops_when_the_client_goes_away(studio, client):
    with ask(client, "forever", stream=True) as chunks:
        next(chunks)
        pid = worker_of(studio).pid
        assert is_answering(studio)
    wait_until(lambda: not is_answering(studio), 20)
    with pytest.raises(openai.APITimeoutError):
        ask(client.with_options(max_retries=0), "forever", timeout=1)

    assert ask(client, "next", timeout=20).choices[0].message.content == "next "
    assert worker_of(studio).pid == pid


def test_a_second_caller_is_told_that_it_waits(studio, client):
    body = {"model": studio.first, "messages": [{"role": "user", "content": "my turn"}]}
    with (
        ask(client, "forever", stream=True) as first,
        studio.client.stream("POST", "/api/chat", json=body) as second,
    ):
        lines = map(json.loads, second.iter_lines())
        assert next(lines) == {"kind": "status", "text": "Waiting for another answer to end"}
        first.close()

        assert [line.get("text", line["kind"]) for line in lines] == ["Answering", "my ", "turn ", "done"]


def test_training_takes_the_device_and_callers_are_told(studio, client):
    chunks = ask(client, "forever", stream=True)
    socket = Path(worker_of(studio).socket)
    assert stat.S_IMODE(socket.parent.stat().st_mode) == 0o700
    run = start(studio, {"hold_at": 1}, name="second")

    with pytest.raises(openai.APIError, match="needed to train second"):
        list(chunks)
    studio.wait_for_run(run, lambda run: run["step"] == 1)
    assert not worker_of(studio).active and not socket.parent.exists()
    with pytest.raises(openai.InternalServerError, match="needed to train second") as raised:
        ask(client, "hello")
    assert (raised.value.status_code, raised.value.code) == (503, "device_busy")
    assert studio.client.get("/api/playground").json()["state"] == "busy"
    with pytest.raises(openai.ConflictError, match="Only a finished run"):
        ask(client, "hello", "second")

    (studio.home / "jobs" / run / "go").touch()
    studio.wait_for_run(run)
    assert ask(client, "hello", "second").choices[0].message.content == "hello "


def test_a_killed_worker_is_explained_and_replaced(studio, client):
    chunks = ask(client, "forever", stream=True)
    worker = worker_of(studio)
    os.kill(worker.pid, signal.SIGKILL)

    with pytest.raises(openai.APIError, match="cut off"):
        list(chunks)
    wait_until(lambda: not Path(worker.socket).parent.exists(), 20)
    assert ask(client, "again").choices[0].message.content == "again "
    studio.client.delete("/api/playground").raise_for_status()
    assert studio.client.get("/api/playground").json()["state"] == "unloaded"
    assert ask(client, "and again").choices[0].message.content == "and again "


def test_an_idle_worker_leaves(queue, monkeypatch):
    monkeypatch.setattr("tuneloft.queue.kinds.IDLE_SECONDS", 1)
    conversation = Conversation(messages=[{"role": "user", "content": "hello"}])
    question = playground.question_for(queue.store, queue.finished().id, conversation)

    async def last_reply():
        return [reply async for reply in playground.ask(queue.store, question)][-1]

    with queue.dispatcher.in_background():
        assert asyncio.run(last_reply()).finish_reason == "stop"
        wait_until(lambda: not playground.look(queue.store).active)

    assert queue.now(Chat(id=playground.CHAT_ID)).status == "finished"
