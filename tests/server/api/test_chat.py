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
from tuneloft.store.tables import Chat, Run

TOOLS = [{"type": "function", "function": {"name": name}} for name in ("weather", "time")]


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
    key = studio.store.home.chat_key()
    with openai.OpenAI(
        base_url=f"{studio.url}/v1", api_key=key, http_client=direct, _strict_response_validation=True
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


def test_calls_and_reasoning_have_their_own_fields_streamed_or_not(client):
    whole = ask(client, "call", tools=TOOLS)
    with client.chat.completions.stream(
        model="team/first", messages=[{"role": "user", "content": "call"}], tools=TOOLS
    ) as stream:
        notes = [getattr(event.chunk, "notes", None) for event in stream if event.type == "chunk"]
        joined = stream.get_final_completion()

    for [choice] in (whole.choices, joined.choices):
        calls = choice.message.tool_calls
        assert (choice.finish_reason, choice.message.reasoning_content) == (
            "tool_calls",
            "A tool would know.",
        )
        assert [(call.function.name, json.loads(call.function.arguments)) for call in calls] == [
            (name, {"city": "Zürich"}) for name in ("weather", "time")
        ]
        assert len({call.id for call in calls}) == 2 and not choice.message.content
    assert whole.notes == notes[-1] == ["A late note."] and not any(notes[:-1])
    only = {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": TOOLS[1:]}}
    [call] = ask(client, "call", tools=TOOLS, tool_choice=only).choices[0].message.tool_calls
    assert call.function.name == "time"


def test_what_a_chat_app_sends_is_taken_and_what_is_ignored_is_told(client):
    """As Open WebUI does: its own tools with loose schemas, earlier calls, and settings of other servers."""
    tool = {"name": "search_notes", "parameters": {"type": "object", "properties": {"q": {"type": "str"}}}}
    call = {
        "index": 0,
        "id": "a",
        "type": "function",
        "function": {"name": "search_notes", "arguments": "{}"},
    }
    messages = [
        {"role": "user", "content": [{"type": "text", "text": "Find it"}]},
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "a", "content": "found"},
    ]
    answer = client.chat.completions.create(
        model="team/first",
        messages=messages,
        tools=[{"type": "function", "function": tool}],
        frequency_penalty=1.1,
        extra_body={"min_p": 0.1, "metadata": {"chat_id": "1"}, "stop": ""},
    )

    assert answer.choices[0].message.content == "found "
    assert answer.notes == ["These settings are not supported, and were ignored: `min_p`."]


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"model": "nobody"}, openai.NotFoundError, "No run has the id or name nobody"),
        ({"temperature": 9}, openai.BadRequestError, "temperature: Input should be less than"),
        ({"n": 129}, openai.BadRequestError, "n: Input should be less than or equal to 128"),
        ({"functions": [{"name": "f"}]}, openai.BadRequestError, "`functions`. Send `tools`"),
        ({"tools": [{"type": "custom"}]}, openai.BadRequestError, "tools: Only functions"),
        ({"tools": [TOOLS[0]] * 2}, openai.BadRequestError, "Two tools are called weather"),
        ({"tool_choice": "required"}, openai.BadRequestError, "no tool to call"),
        ({"tools": TOOLS[:1], "tool_choice": TOOLS[1]}, openai.BadRequestError, "No tool is called time"),
        ({"tools": TOOLS, "tool_choice": "any"}, openai.BadRequestError, "Send none, auto, required"),
        ({"response_format": {"type": "xml"}}, openai.BadRequestError, "has to be text, json_object"),
        ({"response_format": {"type": "json_schema"}}, openai.BadRequestError, "schema is missing"),
        (
            {"response_format": {"type": "json_schema", "json_schema": {"schema": {"type": "str"}}}},
            openai.BadRequestError,
            "no usable JSON schema",
        ),
        ({"top_logprobs": 2}, openai.BadRequestError, "needs `logprobs`"),
        ({"logit_bias": {"cat": 5}}, openai.BadRequestError, "logit_bias: Input should be a valid integer"),
        ({"model": "team/first@4"}, openai.BadRequestError, "no checkpoint at step 4"),
        ({"model": "base:org/model"}, openai.PermissionDeniedError, "Use the access token"),
        ({"text": [{"type": "image_url", "image_url": {"url": "x"}}]}, openai.BadRequestError, "fetches no"),
        ({"text": "refuse"}, openai.BadRequestError, "too long"),
        ({"text": "refuse", "stream": True}, openai.BadRequestError, "too long"),
        ({"text": "word " * 500_000}, openai.BadRequestError, "2,097,152 characters. Shorten"),
    ],
)
def test_errors_have_openais_shape(client, options, error, words):
    with pytest.raises(error) as raised:
        ask(client, **{"text": "hello", **options})

    assert words in raised.value.body["message"]
    assert raised.value.type == "invalid_request_error"


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"prompt": ["a", [1]]}, "prompt: Send a text"),
        ({"prompt": [-1]}, "prompt: Send a text"),
        ({"prompt": ["a"] * 129, "n": 2}, "258 answers, and the limit is 256"),
        ({"prompt": "a", "suffix": "b"}, "does not support `suffix`"),
    ],
)
def test_a_wrong_text_completion_is_refused(client, options, words):
    with pytest.raises(openai.BadRequestError, match=words):
        client.completions.create(model="team/first", **options)


def test_text_completions_line_their_scores_up_with_the_echoed_text(client):
    asked = {"model": "team/first", "prompt": ["a é", "b"], "n": 2, "echo": True, "logprobs": 1}
    # The client's types lack the nulls that OpenAI sends for a prompt's first token.
    whole = json.loads(client.completions.with_raw_response.create(**asked).text)
    with client.completions.with_streaming_response.create(**asked, stream=True) as stream:
        events = [line.removeprefix("data: ") for line in stream.iter_lines() if line]
    pieces = [choice for event in events[:-1] for choice in json.loads(event)["choices"]]

    assert [(one["index"], one["text"]) for one in whole["choices"]] == [*enumerate(["a é"] * 2 + ["b"] * 2)]
    assert whole["choices"][1]["logprobs"] == {
        "tokens": ["a", " ", "bytes:\\xc3", "bytes:\\xa9"],
        "token_logprobs": [None, -1, -2, -3],
        "top_logprobs": [
            None,
            {"?": -0.5, " ": -1},
            {"?": -0.5, "bytes:\\xc3": -2},
            {"?": -0.5, "bytes:\\xa9": -3},
        ],
        "text_offset": [0, 1, 2, 3],
    }
    assert whole["usage"] == {"prompt_tokens": 5, "completion_tokens": 0, "total_tokens": 5}
    assert "".join(one["text"] for one in pieces if one["index"] == 1) == "a é" and events[-1] == "[DONE]"
    assert [one["index"] for one in pieces if one["finish_reason"]] == [0, 1, 2, 3]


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


def test_a_second_caller_is_answered_while_the_first_reads_nothing(studio, client):
    body = {"model": studio.first, "messages": [{"role": "user", "content": "my turn"}]}
    with ask(client, "forever", stream=True):
        lines = map(json.loads, studio.client.post("/api/chat", json=body).iter_lines())

        assert [line.get("text", line["kind"]) for line in lines][-3:] == ["my ", "turn ", "done"]
        assert is_answering(studio)


def set_weight_bytes(studio, id, count):
    with studio.store.write() as session:
        run = session.get(Run, id)
        model = run.prepared.model.model_copy(update={"weight_bytes": count})
        run.prepared = run.prepared.model_copy(update={"model": model})


def test_training_takes_the_device_and_only_a_small_model_answers_beside_it(studio, client):
    large = studio.wait_for_run(start(studio, name="large"))["id"]
    set_weight_bytes(studio, large, 16 * 10**9)
    chunks = ask(client, "forever", stream=True)
    socket = Path(worker_of(studio).socket)
    assert stat.S_IMODE(socket.parent.stat().st_mode) == 0o700
    run = start(studio, {"hold_at": 2, "weights": True}, name="second", checkpoint_steps=1)

    with pytest.raises(openai.APIError, match="needed to train second"):
        list(chunks)
    wait_until((studio.home / "jobs" / run / "checkpoints" / "step-2").exists)
    assert not worker_of(studio).active and not socket.parent.exists()
    # Or the step, when the studio hears of it, would replace the time that is set here.
    studio.wait_for_run(run, lambda run: run["step"] == 2)
    with studio.store.write() as session:
        session.get(Run, run).seconds_left = 89.5
    with pytest.raises(openai.InternalServerError, match=r"train second\. This model is too large") as raised:
        ask(client, "hello", "large")
    assert (raised.value.status_code, raised.value.code) == (503, "device_busy")
    assert raised.value.response.headers["Retry-After"] == "90"
    assert studio.client.get("/api/playground").json()["state"] == "busy"
    with pytest.raises(openai.ConflictError, match="Ask second@2 for its newest checkpoint"):
        ask(client, "hello", "second")

    assert {"second@1", "second@2"} <= {model.id for model in client.models.list()}
    for name, tuned in (("second@2", True), ("second:base", False), (f"{run}@2:base", False)):
        asked = json.loads(ask(client, "settings", name).choices[0].message.content)
        assert (Path(asked["source"]).name, asked["tuned"]) == ("step-2", tuned)
    assert (worker_of(studio).stage, worker_of(studio).cards) == ("chat_beside", None)

    (studio.home / "jobs" / run / "go").touch()
    studio.wait_for_run(run)
    assert ask(client, "hello", "large").choices[0].message.content == "hello "
    assert (worker_of(studio).stage, bool(worker_of(studio).cards)) == ("chat", True)


def test_a_stopped_run_is_finished_only_if_it_has_a_checkpoint(studio):
    run = start(studio, {"hold_at": 2, "weights": True})
    request, finish = studio.home / "jobs" / run / "finish", f"/api/runs/{run}/finish"
    studio.wait_for_run(run, lambda run: run["step"] == 2)
    assert "already running. Only a stopped" in studio.client.post(finish).json()["detail"]
    studio.client.post(f"/api/runs/{run}/stop")
    studio.wait_for_run(run)
    checkpoints = request.with_name("checkpoints").rename(request.with_name("aside"))
    assert "has no checkpoint" in studio.client.post(finish).json()["detail"]
    checkpoints.rename(request.with_name("checkpoints"))

    assert studio.client.post(finish).json()["status"] in ("queued", "running") and request.exists()
    assert studio.wait_for_run(run)["status"] == "finished"
    assert "has finished" in studio.client.post(finish).json()["detail"]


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
