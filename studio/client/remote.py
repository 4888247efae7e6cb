"""A studio that is reached through its API. Files of this machine are uploaded to it."""

import re
import secrets
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO
from urllib.parse import quote

import httpx

from ..data.limits import check_file_size
from ..data.readers import folders
from ..errors import ConflictError, DeviceBusyError, InputError, NotFoundError, TuneloftError
from ..files import as_text
from ..protocol.chat import REPLIES, Chunk, Conversation, Done, Refusal
from ..recipe import Recipe, RecipeError
from ..recipe.chat_templates import pin_template, template_file, template_text
from ..service.datasets import members_of
from ..service.views import DatasetView, ExportView, RunView
from ..store.tables import RunSummary

# An answer may wait for a model to load, and an upload for its checksum.
TIMEOUT = httpx.Timeout(600, connect=10)
# No proxy stands between.
THIS_MACHINE = re.compile(r"localhost|::1|127(\.\d+){3}")
ERRORS = {404: NotFoundError, 409: ConflictError, 503: DeviceBusyError}


class Unreachable(TuneloftError):
    """The studio did not answer. It may in a moment."""


class RemoteConnection:
    def __init__(self, url: str, token: str | None) -> None:
        address = _address(url)
        # The link that a studio prints holds its token.
        token = (token or address.params.get("token") or "").strip()
        if not (token and token.isascii() and token.isprintable()):
            raise InputError("Give the studio's token too. `tuneloft token` prints it on that machine.")
        self._url = str(address.copy_with(query=None, fragment=None, userinfo=b"")).rstrip("/")
        self._client = httpx.Client(
            base_url=self._url + "/api",
            headers={"Authorization": f"Bearer {token}"},
            timeout=TIMEOUT,
            trust_env=not THIS_MACHINE.fullmatch(address.host),
        )
        try:
            self._call("GET", "/runs", params={"limit": 0})
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        self._client.close()

    @contextmanager
    def _response(self, method: str, path: str, **request: Any) -> Iterator[httpx.Response]:
        try:
            with self._client.stream(method, path, **request) as response:
                if not response.is_success:
                    response.read()
                    raise self._refusal(response)
                yield response
        except httpx.HTTPError as error:
            raise Unreachable(
                f"The studio at {self._url} does not answer ({error or type(error).__name__}). "
                "Check the address, and that it is running."
            ) from None

    def _refusal(self, response: httpx.Response) -> TuneloftError:
        status = response.status_code
        if status == 401:
            return InputError(f"{self._url} refuses this token. `tuneloft token` prints it on that machine.")
        with suppress(ValueError, LookupError, TypeError):
            detail, problems = (response.json()[key] for key in ("detail", "problems"))
            kind = ERRORS.get(status, InputError if status < 500 else TuneloftError)
            return RecipeError(problems) if problems else kind(detail)
        said = response.text[:200] if "text/plain" in response.headers.get("content-type", "") else ""
        text = f"{self._url} answered with status {status}. " + (said or "Check that it is a studio.")
        # A proxy says so while the studio behind it restarts.
        return Unreachable(text) if status in (502, 503, 504) else TuneloftError(text)

    def _call(self, method: str, path: str, **request: Any) -> Any:
        with self._response(method, path, **request) as response:
            response.read()
        try:
            return response.json()
        except ValueError:
            raise TuneloftError(f"{self._url} does not answer as a studio does. Check the address.") from None

    def add_path(self, path: Path) -> DatasetView:
        if (members := members_of(path)) is not None:
            with folders.packed(members, Path(tempfile.gettempdir())) as packed:
                return self.upload(path.name, packed)
        check_file_size(path.stat().st_size)
        try:
            file = path.open("rb")
        except OSError as error:
            raise InputError(f"Cannot read {path}: {error.strerror}. Check its permissions.") from None
        with file:
            return self.upload(path.name, file)

    def add_source(self, source: str) -> DatasetView:
        added = self._call("POST", "/datasets/import?wait=false", json={"source": source})
        return DatasetView.model_validate(added)

    def upload(self, name: str, content: BinaryIO) -> DatasetView:
        added = self._call("POST", "/datasets?wait=false", files={"file": (as_text(name), content)})
        return DatasetView.model_validate(added)

    def dataset(self, id: str) -> DatasetView:
        return DatasetView.model_validate(self._call("GET", f"/datasets/{_quoted(id)}"))

    def make_version(self, id: str, changes: dict[str, Any]) -> DatasetView:
        return DatasetView.model_validate(
            self._call("POST", f"/datasets/{_quoted(id)}/versions", json=changes)
        )

    def start(self, recipe: Recipe) -> str:
        return self._start("/runs", pin_template(recipe).model_dump(mode="json", exclude_unset=True))

    def clone(self, id: str, changes: dict[str, Any]) -> str:
        if isinstance(template := changes.get("chat_template"), str) and template_file(template):
            changes = changes | {"chat_template": template_text(template)}
        return self._start(f"/runs/{id}/clone", changes)

    def _start(self, path: str, body: dict[str, Any]) -> str:
        # With the key, asking again after a lost answer cannot make a second run.
        headers = {"Idempotency-Key": secrets.token_hex(16)}
        with suppress(Unreachable):
            return str(self._call("POST", path, json=body, headers=headers)["id"])
        return str(self._call("POST", path, json=body, headers=headers)["id"])

    def run(self, id_or_name: str) -> RunView:
        if "/" in id_or_name or not id_or_name.strip("."):
            # No path can hold such a name.
            named = [run.id for run in self.runs() if run.name == id_or_name]
            if len(named) != 1:
                raise NotFoundError(f"{len(named)} runs are called {id_or_name}. Give the id of one.")
            id_or_name = named[0]
        return RunView.model_validate(self._call("GET", f"/runs/{_quoted(id_or_name)}"))

    def runs(self) -> list[RunSummary]:
        return [RunSummary.model_validate(run) for run in self._call("GET", "/runs")]

    def take_up(self, id: str) -> None:
        """A server gives every run its turn."""

    def stop(self, id: str) -> None:
        self._call("POST", f"/runs/{id}/stop")

    def resume(self, id: str) -> None:
        self._call("POST", f"/runs/{id}/resume")

    def metrics(self, id: str) -> list[dict[str, Any]]:
        return list(self._call("GET", f"/runs/{id}/metrics"))

    def ask(self, model: str, conversation: Conversation) -> list[Chunk]:
        chunks: list[Chunk] = []
        with self._response("POST", "/chat", json={"model": model, **conversation.model_dump()}) as response:
            # Not `iter_lines`, which also splits at characters that JSON leaves as they are.
            lines = response.read().split(b"\n")
        for reply in map(REPLIES.validate_json, filter(None, lines)):
            if isinstance(reply, Refusal):
                raise reply.error
            if isinstance(reply, Done):
                return chunks
            chunks += [reply] if isinstance(reply, Chunk) else []
        raise TuneloftError("The answer broke off. Ask again.")

    def start_export(self, id: str, format: str, quantisation: str | None, step: int | None) -> str:
        body = {"format": format, "quantisation": quantisation, "checkpoint": step}
        return str(self._call("POST", f"/runs/{id}/exports", json=body)["id"])

    def export(self, id: str) -> ExportView:
        return ExportView.model_validate(self._call("GET", f"/exports/{id}"))

    def stop_export(self, id: str) -> None:
        self._call("POST", f"/exports/{id}/stop")

    def export_files(self, id: str) -> dict[str, int]:
        return dict(self._call("GET", f"/exports/{id}/files"))

    def read_export(self, id: str, name: str) -> Iterator[bytes]:
        with self._response("GET", f"/exports/{id}/files/{quote(name)}") as response:
            yield from response.iter_bytes()


def _address(url: str) -> httpx.URL:
    with suppress(httpx.InvalidURL, UnicodeError):
        if (address := httpx.URL(url.strip())).scheme in ("http", "https") and address.host:
            return address
    raise InputError("Give the studio's whole address, as in http://127.0.0.1:8642.")


def _quoted(name: str) -> str:
    return quote(as_text(name), safe="")
