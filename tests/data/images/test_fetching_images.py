"""Web addresses are fetched from the very address that was found to be public. The resolver is made up."""

import os
import socket
from http.server import BaseHTTPRequestHandler

import pytest
from data_helpers import table_of
from export_tools import on_loopback
from pictures import mark, picture

from tuneloft.data.images import fetching
from tuneloft.data.images.catalog import catalog_of
from tuneloft.data.importing import no_progress
from tuneloft.errors import InputError

CAT = picture(1)
# The test's own server passes for a public one.
PUBLIC, PRIVATE = "127.0.0.1", "127.0.0.2"


@pytest.fixture
def web(monkeypatch):
    """The server's port, what it was asked, and the answers that each name's look-ups get in turn."""
    asked, answers, resolve = [], {}, socket.getaddrinfo

    class Photos(BaseHTTPRequestHandler):
        def do_GET(self):
            asked.append((self.headers["Host"].partition(":")[0], self.path))
            self.send_response(200 if self.path.endswith("/cat.png") else 302)
            away = f"http://inside.test:{self.server.server_port}" * (self.path == "/away")
            self.send_header("Location", f"{away}/cat.png")
            self.end_headers()
            self.wfile.write(CAT)

    def look_up(host, port, *arguments, **options):
        address = host if host == PUBLIC else answers[host].pop(0)
        return resolve(address, port, *arguments, **options)

    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    with on_loopback(Photos) as server:
        monkeypatch.setattr(socket, "getaddrinfo", look_up)
        monkeypatch.setattr(fetching, "_is_public", PUBLIC.__eq__)
        yield server.rpartition(":")[2], asked, answers


def fetched(folder, address):
    earlier = table_of(folder, [{"image": address, "label": "cat"}])
    fetching.fetch_images(earlier, folder / "fetched", False, no_progress)
    return catalog_of(folder / "fetched").names[address]


def test_a_name_is_looked_up_once_for_each_request_and_the_host_is_still_told_it(web, tmp_path):
    port, asked, answers = web
    answers["photos.test"] = [PUBLIC, PUBLIC, "never asked for"]

    assert fetched(tmp_path, f"http://photos.test:{port}/moved") == mark(CAT)
    assert asked == [("photos.test", "/moved"), ("photos.test", "/cat.png")]
    assert answers["photos.test"] == ["never asked for"]


def test_a_redirect_to_a_private_host_is_refused(web, tmp_path):
    port, asked, answers = web
    answers |= {"photos.test": [PUBLIC], "inside.test": [PRIVATE]}

    with pytest.raises(InputError, match="on this machine or a private network"):
        fetched(tmp_path, f"http://photos.test:{port}/away")
    assert asked == [("photos.test", "/away")]


def test_a_proxy_is_still_used_for_names_that_pass_the_check(web, tmp_path, monkeypatch):
    port, asked, answers = web
    answers |= {"photos.test": [PUBLIC], "inside.test": [PRIVATE]}
    monkeypatch.setenv("http_proxy", f"http://{PUBLIC}:{port}")

    with pytest.raises(InputError, match="private network"):
        fetched(tmp_path, "http://inside.test/cat.png")
    assert fetched(tmp_path, "http://photos.test/cat.png") == mark(CAT)
    assert asked == [("photos.test", "http://photos.test/cat.png")]
