"""An OpenAI-compatible server on this machine, whose every reply a test decides."""

import json
import threading
import time
from contextlib import suppress
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


@dataclass
class Asked:
    body: dict
    headers: dict
    at: float

    @property
    def prompt(self):
        return self.body["messages"][-1]["content"]


@dataclass
class Raw:
    """A reply as it goes over the wire. Without a status, the connection is dropped."""

    status: int | None = 200
    body: object = ""
    headers: dict = field(default_factory=dict)


def completion(text, finish_reason="stop", usage=(10, 5), **message):
    choice = {"index": 0, "message": {"role": "assistant", "content": text, **message}}
    counts = usage and {"prompt_tokens": usage[0], "completion_tokens": usage[1]}
    return Raw(body={"choices": [choice | {"finish_reason": finish_reason}], "usage": counts})


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        asked = Asked(body, {name.lower(): value for name, value in self.headers.items()}, time.monotonic())
        self.server.asked.append(asked)
        reply = self.server.answer(asked)
        reply = completion(reply) if isinstance(reply, str) else reply
        if reply.status is None:
            self.close_connection = True
            return
        content = (reply.body if isinstance(reply.body, str) else json.dumps(reply.body)).encode()
        headers = {"Content-Type": "application/json", "Content-Length": len(content), **reply.headers}
        with suppress(OSError):
            self.send_response(reply.status)
            for name, value in headers.items():
                self.send_header(name, str(value))
            self.end_headers()
            self.wfile.write(content)

    def log_message(self, *_):
        pass


class LoopbackModel(ThreadingHTTPServer):
    """`answer(asked)` returns a text, a `completion(...)` or a `Raw`. `asked` lists the requests."""

    request_queue_size = 256

    def __init__(self, answer):
        super().__init__(("127.0.0.1", 0), Handler)
        self.answer, self.asked = answer, []
        self.url = f"http://127.0.0.1:{self.server_port}/v1"

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def handle_error(self, *_):
        """Clients that give up or are killed reset their connections."""
