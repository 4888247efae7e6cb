"""The one way to ask a model at an OpenAI-compatible address: a teacher, a judge or an outside model."""

import ipaddress
import math
import os
import random
import re
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from email.utils import parsedate_to_datetime
from typing import TYPE_CHECKING, Any, Self
from urllib.parse import urlsplit

from pydantic import BaseModel, Field, field_validator

from .errors import InputError, TuneloftError
from .files import as_text
from .home import Home
from .units import duration

if TYPE_CHECKING:
    import openai

KEY_VARIABLE = "TEACHER_API_KEY"
ONE_WORD = re.compile(r"[!-~]*")
CONNECT_SECONDS = 10
FIRST_WAIT_SECONDS = 0.5
LONGEST_WAIT_SECONDS = 30
# For one request, over all the times that it is told to come back later.
THROTTLED_SECONDS = 900
PORTS = {"http": 80, "https": 443}
EXAMPLE = "such as http://127.0.0.1:11434/v1"


class UnavailableError(TuneloftError):
    """No usable reply came, however often it was asked. It may come later."""


class RequestRefusedError(InputError):
    """This request will never be answered, as when it is too long. Others may be."""


def checked_url(url: str) -> str:
    """The address that `/chat/completions` is added to."""
    url = url.strip().rstrip("/").removesuffix("/chat/completions")
    try:
        parts = urlsplit(url)
        is_address = parts.scheme in PORTS and bool(parts.hostname) and parts.port != 0
    except ValueError:
        is_address = False
    if not is_address or not ONE_WORD.fullmatch(url) or "\\" in url or len(url) > 2000:
        raise ValueError(f"Give an address that starts with http:// or https://, {EXAMPLE}")
    # An address is stored and shown, so it must hold no secret.
    if "@" in parts.netloc or "?" in url or "#" in url:
        raise ValueError("Give the address without a password, ? or #. A key is saved apart from it")
    return url


def origin_of(url: str) -> str:
    """What a key is saved under: another port, or http in place of https, does not get it."""
    parts = urlsplit(url)
    return f"{parts.scheme}://{parts.hostname}:{parts.port or PORTS[parts.scheme]}"


class Endpoint(BaseModel, frozen=True, extra="forbid", hide_input_in_errors=True):
    """It holds no key, so it can be stored and shown."""

    url: str
    model: str = Field(min_length=1, max_length=500)

    @field_validator("url")
    @classmethod
    def _check_url(cls, url: str) -> str:
        return checked_url(url)

    @property
    def host(self) -> str:
        """Who gets the text, with the port if the address has one."""
        return urlsplit(self.url).netloc.lower()

    @property
    def is_on_this_machine(self) -> bool:
        name = urlsplit(self.url).hostname or ""
        with suppress(ValueError):
            return ipaddress.ip_address(name).is_loopback
        return name == "localhost"

    def __str__(self) -> str:
        return f"{self.model} at {self.host}"


class EndpointReply(BaseModel):
    text: str
    # Where the server gives it apart from the text.
    reasoning: str | None = None
    # Each as {"name": ..., "arguments": a JSON text}.
    tool_calls: list[dict[str, str]] = []
    # It reached `max_tokens`, or the server's filter ended it.
    cut_off: bool = False
    # None if the server does not count them.
    prompt_tokens: int | None = None
    completion_tokens: int | None = None


def key_for(endpoint: Endpoint, variable: str | None = KEY_VARIABLE, home: Home | None = None) -> str | None:
    """The key that is saved for its host, or else the one in the environment."""
    saved = (home or Home.from_environment()).endpoint_key(origin_of(endpoint.url))
    key = saved or (os.environ.get(variable, "").strip() if variable else "")
    if not ONE_WORD.fullmatch(key):
        raise InputError(f"{variable} does not hold a key. Set it to the key itself, with no spaces.")
    return key or None


class _TryAgainError(Exception):
    def __init__(self, cause: str, retry_after: float | None = None) -> None:
        super().__init__(cause)
        self.retry_after = retry_after


class EndpointClient:
    """Threads may share one. When a request is told to wait, they all do.

    That is why the retries are not the library's, which also gives up on a wait of over two minutes, and
    does not ask again for a reply that is no chat completion.
    """

    def __init__(
        self,
        endpoint: Endpoint,
        key: str | None,
        timeout: float = 300,
        attempts: int = 6,
        on_wait: Callable[[str, float], None] | None = None,
    ) -> None:
        """`key` comes from `key_for`. `on_wait` hears why it waits, and for how many seconds."""
        self.endpoint, self._key, self._timeout = endpoint, key, timeout
        self._attempts, self._on_wait = attempts, on_wait
        self._not_before, self._lock, self._closed = 0.0, threading.Lock(), threading.Event()
        # Parameters that this server wants under another name.
        self._renamed: dict[str, str] = {}
        self._client = _official_client(endpoint, key, timeout)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._closed.set()
        self._client.close()

    def chat(
        self, messages: Sequence[Mapping[str, Any]], attempts: int | None = None, **options: Any
    ) -> EndpointReply:
        """`options` are the API's own, such as `max_tokens` or `response_format`. None leaves one out.

        Raises `RequestRefusedError`, `UnavailableError`, or `InputError` for a wrong address, model or key.
        """
        options = {name: value for name, value in options.items() if value is not None}
        failures, throttled = 0, 0.0
        while True:
            while (left := self._not_before - time.monotonic()) > 0 and not self._closed.wait(left):
                pass
            if self._closed.is_set():
                raise UnavailableError(f"The connection to {self.endpoint.host} was closed.")
            try:
                return self._ask(messages, options)
            except _TryAgainError as error:
                cause, asked = f"{self.endpoint.host} {error}", error.retry_after
            if asked is None:
                failures += 1
                wait = min(FIRST_WAIT_SECONDS * 2 ** (failures - 1), LONGEST_WAIT_SECONDS)
                wait *= random.uniform(0.75, 1)
            else:
                wait = max(asked, FIRST_WAIT_SECONDS)
                throttled += wait
            if throttled > THROTTLED_SECONDS:
                raise UnavailableError(f"{cause}, and asks to wait {duration(wait)} more. Try again then.")
            if failures >= (attempts or self._attempts):
                raise UnavailableError(f"{cause}. Check the address and the server, and try again.")
            if asked is not None:
                with self._lock:
                    self._not_before = max(self._not_before, time.monotonic() + wait)
            if self._on_wait:
                self._on_wait(cause, wait)
            self._closed.wait(wait)

    def _ask(self, messages: Sequence[Mapping[str, Any]], options: dict[str, Any]) -> EndpointReply:
        import openai

        sent = {self._renamed.get(name, name): value for name, value in options.items()}
        try:
            response = self._client.chat.completions.with_raw_response.create(
                model=self.endpoint.model,
                messages=[dict(message) for message in messages],  # type: ignore[misc]
                extra_body=sent,
                extra_headers=None if self._key else {"Authorization": openai.omit},
            )
        except openai.APITimeoutError:
            raise _TryAgainError(f"did not answer within {duration(self._timeout)}") from None
        except openai.APIConnectionError as error:
            raise _TryAgainError(f"cannot be reached ({self._quote(error.__cause__ or error)})") from None
        except openai.APIStatusError as error:
            # OpenAI's own reasoning models take the limit only by its newer name, which not all others know.
            if error.status_code == 400 and "max_tokens" in sent and "max_completion_tokens" in error.message:
                self._renamed["max_tokens"] = "max_completion_tokens"
                return self._ask(messages, options)
            raise self._failure(error) from None
        try:
            return _reply(response.http_response.json())
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
            said = self._quote(response.http_response.text)
            raise _TryAgainError(f"sent something that is not a chat completion ({said})") from None

    def _failure(self, error: "openai.APIStatusError") -> Exception:
        status, host = error.status_code, self.endpoint.host
        body = error.body.get("message", error.body) if isinstance(error.body, dict) else error.body
        said = f"{status}: {self._quote(body)}" if body else str(status)
        if status < 400:
            target = self._quote(error.response.headers.get("location", "another address"))
            return InputError(
                f"{host} redirects to {target}. That is not followed, so that the text and the key go to "
                f"{host} alone. If you trust it, give that address."
            )
        if status in (401, 403):
            what = "did not accept the key" if self._key else "wants a key"
            return InputError(f"{host} {what} ({said}). Save a key for this address.")
        if status == 402 or error.code == "insufficient_quota":
            return InputError(f"The account at {host} is out of credit ({said}). Add some, and try again.")
        if status in (404, 405):
            return InputError(
                f"{self.endpoint.url} has no chat model called {self.endpoint.model} ({said}). "
                "Check the model's name, and the address, which most often ends in /v1."
            )
        if status in (408, 409, 429) or status >= 500:
            what = "is busy" if status == 429 else "failed"
            return _TryAgainError(f"{what} ({said})", _retry_after(error.response.headers))
        return RequestRefusedError(f"{host} refused the request ({said}).")

    def _quote(self, said: object) -> str:
        """Some servers repeat the key in their errors."""
        text = str(said).replace(self._key, "[the key]") if self._key else str(said)
        return "".join(filter(str.isprintable, " ".join(text[:2000].split())))[:300]


def _official_client(endpoint: Endpoint, key: str | None, timeout: float) -> "openai.OpenAI":
    import openai

    # The library reads these for OpenAI's own service, and would send them to any host.
    ambient = [line.partition(":")[0].strip() for line in os.getenv("OPENAI_CUSTOM_HEADERS", "").split("\n")]
    headers: dict[str, Any] = dict.fromkeys(["OpenAI-Organization", "OpenAI-Project"], openai.omit)
    headers |= {name: openai.omit for name in ambient if name and name.lower() != "authorization"}
    headers["Authorization"] = f"Bearer {key}" if key else openai.omit
    return openai.OpenAI(
        base_url=endpoint.url,
        api_key=key or "none",
        admin_api_key="",
        default_headers=headers,
        max_retries=0,
        timeout=openai.Timeout(timeout, connect=min(timeout, CONNECT_SECONDS)),
        # What is meant for this machine does not go through a proxy.
        http_client=openai.DefaultHttpxClient(
            follow_redirects=False, trust_env=not endpoint.is_on_this_machine
        ),
    )


def _retry_after(headers: Mapping[str, str]) -> float | None:
    """The header holds seconds or a date."""
    value = headers.get("retry-after", "")
    with suppress(ValueError):
        return max(float(value), 0) if math.isfinite(float(value)) else None
    with suppress(ValueError, OverflowError):
        return max(parsedate_to_datetime(value).timestamp() - time.time(), 0)
    return None


def _reply(body: Any) -> EndpointReply:
    choice = body["choices"][0]
    message, usage = choice["message"], body.get("usage") or {}
    text = message.get("content") or ""
    if isinstance(text, list):
        text = "".join(part["text"] for part in text if part.get("type") == "text")
    reasoning = message.get("reasoning_content") or message.get("reasoning")
    calls = [call["function"] for call in message.get("tool_calls") or []]
    return EndpointReply(
        text=as_text(text),
        reasoning=as_text(reasoning) if isinstance(reasoning, str) else None,
        tool_calls=[{"name": call["name"], "arguments": call.get("arguments") or "{}"} for call in calls],
        cut_off=choice.get("finish_reason") in ("length", "content_filter"),
        prompt_tokens=usage.get("prompt_tokens"),
        completion_tokens=usage.get("completion_tokens"),
    )
