"""Takes a port, says where the studio is, and serves until interrupted."""

import errno
import os
import socket
import sys
import tempfile
import threading
import webbrowser
from collections.abc import Sequence
from urllib.parse import urlencode

import uvicorn

from ..errors import InputError
from ..store.database import Store
from .app import create_app

DEFAULT_PORT = 8642
PORTS_TO_TRY = 20
EVERY_INTERFACE = ("0.0.0.0", "::", "")


def serve(
    store: Store,
    host: str = "127.0.0.1",
    port: int | None = None,
    browser: bool = False,
    root_path: str = "",
    host_names: Sequence[str] = (),
) -> None:
    listener = _listen(host, port)
    # Uploads are spooled to the temporary folder, and /tmp is often RAM.
    spool = store.home.cache / "uploads"
    spool.mkdir(parents=True, exist_ok=True)
    tempfile.tempdir = str(spool)
    config = uvicorn.Config(
        create_app(store, host_names),
        root_path="/" + root_path.strip("/") if root_path.strip("/") else "",
        log_level="warning",
        # It would hold the token of each sign-in link.
        access_log=False,
        ws="none",
        timeout_graceful_shutdown=3,
    )
    address, port = listener.getsockname()[:2]
    link = f"http://{_as_in_a_link(address)}:{port}/?{urlencode({'token': store.home.access_token()})}"
    print(f"Tuneloft is at {link}\nCtrl-C closes it. A job that is at work goes on.", flush=True)
    if address not in ("127.0.0.1", "::1"):
        print("Other machines can reach it, without encryption. An SSH tunnel is safer.", flush=True)
    if browser and _has_desktop():
        threading.Thread(target=webbrowser.open, args=[link], daemon=True).start()
    uvicorn.Server(config).run([listener])


def _as_in_a_link(address: str) -> str:
    if address in EVERY_INTERFACE:
        return "127.0.0.1"
    return f"[{address}]" if ":" in address else address


def _listen(host: str, port: int | None) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    for candidate in range(DEFAULT_PORT, DEFAULT_PORT + PORTS_TO_TRY) if port is None else [port]:
        try:
            listener = socket.create_server((host, candidate), family=family, backlog=2048)
        except OSError as error:
            if error.errno != errno.EADDRINUSE:
                raise InputError(
                    f"Cannot listen on {host}: {error.strerror}. Check --host and --port."
                ) from None
            continue
        if port is None and candidate != DEFAULT_PORT:
            print(f"Port {DEFAULT_PORT} is taken, so this studio uses {candidate}.")
        # Connections inherit this. Without it, each small response waits 40 ms for an acknowledgement.
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        return listener
    raise InputError(
        f"Port {port or DEFAULT_PORT} is taken, perhaps by another studio. Choose one with --port."
    )


def _has_desktop() -> bool:
    """Without one, a text browser would take over the terminal."""
    signs = ("DISPLAY", "WAYLAND_DISPLAY", "BROWSER", "WSL_DISTRO_NAME")
    return sys.platform != "linux" or any(os.environ.get(name) for name in signs)
