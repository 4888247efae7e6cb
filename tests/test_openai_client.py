"""Asking an OpenAI-compatible address, with the official client against a server on this machine."""

import time
from concurrent.futures import ThreadPoolExecutor
from email.utils import formatdate

import pytest
from loopback_model import LoopbackModel, Raw, completion
from pydantic import ValidationError

from tuneloft import openai_client
from tuneloft.errors import InputError
from tuneloft.home import Home
from tuneloft.openai_client import Endpoint, EndpointClient, RequestRefusedError, UnavailableError, key_for

HELLO = [{"role": "user", "content": "hello"}]


@pytest.fixture(autouse=True)
def short_waits(monkeypatch):
    monkeypatch.setattr(openai_client, "FIRST_WAIT_SECONDS", 0.01)


def client_of(server, key=None, **settings):
    return EndpointClient(Endpoint(url=server.url, model="big"), key, **settings)


def in_turn(*replies):
    left = list(replies)
    return lambda asked: left.pop(0)


def test_a_reply_has_its_text_reasoning_and_counts():
    with LoopbackModel(in_turn(completion("hi", "length", reasoning_content="hm"))) as server:
        reply = client_of(server).chat(HELLO, max_tokens=7, seed=None)

    assert (reply.text, reply.reasoning, reply.cut_off) == ("hi", "hm", True)
    assert (reply.prompt_tokens, reply.completion_tokens) == (10, 5)
    assert server.asked[0].body == {"model": "big", "messages": HELLO, "max_tokens": 7}


@pytest.mark.parametrize(
    "url", ["", "localhost:8000", "ftp://a/v1", "http://", "http://a:x/v1", "http://a b", "http://u:secret@a/v1",
            "http://a/v1?key=secret"],
)  # fmt: skip
def test_a_bad_address_is_refused_without_being_repeated(url):
    with pytest.raises(ValidationError, match=r"Give (an|the) address") as refusal:
        Endpoint(url=url, model="big")

    assert "secret" not in str(refusal.value)


def test_a_pasted_address_of_the_route_is_taken():
    endpoint = Endpoint(url=" https://Models.example/v1/chat/completions/", model="big")

    assert (endpoint.url, endpoint.host) == ("https://Models.example/v1", "models.example")
    assert not endpoint.is_on_this_machine


def test_a_saved_key_is_for_one_scheme_host_and_port(tmp_path, monkeypatch):
    home = Home(tmp_path, tmp_path)
    monkeypatch.delenv("TEACHER_API_KEY", raising=False)
    home.save_endpoint_key(openai_client.origin_of("https://a.example/v1"), "saved")

    def key(url, **how):
        return key_for(Endpoint(url=url, model="big"), home=home, **how)

    assert key("https://A.example:443/other") == "saved"
    assert {key(url) for url in ("http://a.example", "https://a.example:8", "https://b.example")} == {None}
    monkeypatch.setenv("TEACHER_API_KEY", "given")
    assert (key("https://a.example"), key("https://b.example")) == ("saved", "given")
    assert key("https://b.example", variable=None) is None
    assert [path.stat().st_mode & 0o777 for path in tmp_path.iterdir()] == [0o600]


@pytest.mark.parametrize("key", [None, "mine"])
def test_nothing_meant_for_openai_is_sent(monkeypatch, key):
    for name in ("API_KEY", "ADMIN_KEY", "ORG_ID", "PROJECT_ID"):
        monkeypatch.setenv(f"OPENAI_{name}", "ambient")
    monkeypatch.setenv("OPENAI_CUSTOM_HEADERS", "X-Gateway: ambient\nauthorization: Bearer ambient")
    with LoopbackModel(in_turn("hi")) as server, LoopbackModel(in_turn("no")) as other:
        for name in ("OPENAI_BASE_URL", "HTTP_PROXY", "http_proxy"):
            monkeypatch.setenv(name, other.url)
        for name in ("NO_PROXY", "no_proxy"):
            monkeypatch.delenv(name, raising=False)
        client_of(server, key).chat(HELLO)

    assert "ambient" not in str(server.asked[0].headers)
    assert server.asked[0].headers.get("authorization") == (key and "Bearer mine")
    assert not other.asked


def test_a_redirect_is_not_followed():
    with LoopbackModel(in_turn("hi")) as other:
        moved = Raw(307, headers={"Location": f"{other.url}/chat/completions"})
        with LoopbackModel(in_turn(moved)) as server, pytest.raises(InputError, match="redirects to"):
            client_of(server, "mine").chat(HELLO)

    assert not other.asked


@pytest.mark.parametrize(
    ("status", "error", "words"),
    [
        (401, InputError, "did not accept the key"),
        (402, InputError, "out of credit"),
        (404, InputError, "no chat model called big"),
        (400, RequestRefusedError, "refused the request"),
        (500, UnavailableError, "failed"),
    ],
)
def test_an_error_says_why_and_never_the_key(status, error, words):
    with LoopbackModel(lambda asked: Raw(status, {"error": {"message": "bad sk-123"}})) as server:
        client = client_of(server, "sk-123", attempts=3)
        with pytest.raises(error, match=words) as raised:
            client.chat(HELLO)

    assert f"({status}: bad [the key])" in str(raised.value)
    assert len(server.asked) == (3 if status == 500 else 1)


def test_failures_and_rubbish_are_asked_again():
    replies = [Raw(503), Raw(None), Raw(body="<html>"), Raw(body={"choices": []}), completion(7), "hi"]
    with LoopbackModel(in_turn(*replies)) as server:
        assert client_of(server).chat(HELLO).text == "hi"


def test_every_thread_waits_for_retry_after():
    with LoopbackModel(in_turn(Raw(429, headers={"Retry-After": "0.5"}), "a", "b")) as server:
        pool, others = ThreadPoolExecutor(), []
        client = client_of(
            server, attempts=1, on_wait=lambda *_: others.append(pool.submit(client.chat, HELLO))
        )
        texts = {client.chat(HELLO).text, others[0].result().text}

    assert texts == {"a", "b"}
    assert all(later.at - server.asked[0].at >= 0.5 for later in server.asked[1:])


def test_a_wait_of_hours_is_reported():
    later = Raw(429, headers={"Retry-After": formatdate(time.time() + 7200, usegmt=True)})
    with LoopbackModel(in_turn(later)) as server, pytest.raises(UnavailableError, match="wait 2 h 0 min"):
        client_of(server).chat(HELLO)


def test_the_limit_goes_by_its_newer_name_where_the_server_asks():
    refusal = Raw(400, {"error": {"message": "Use 'max_completion_tokens' instead."}})
    with LoopbackModel(lambda asked: refusal if "max_tokens" in asked.body else "hi") as server:
        client = client_of(server)
        client.chat(HELLO, max_tokens=7)
        client.chat(HELLO, max_tokens=7)

    assert [asked.body.get("max_completion_tokens") for asked in server.asked] == [None, 7, 7]
