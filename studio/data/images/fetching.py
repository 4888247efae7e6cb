"""A table with the images at its web addresses fetched. Nothing calls this but the user's own request."""

import ipaddress
import socket
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path
from urllib.request import getproxies

import httpx

from ...errors import InputError
from ...protocol.specs import Progress
from .. import limits
from ..importing import new_folder
from ..table import Table, TableFolder, write_table
from ..wording import counted
from .catalog import ImageWriter, catalog_of
from .decoding import BadImage, too_many_bytes
from .references import unfetched_addresses
from .store import IMAGES, ImageStore

SECONDS_EACH = 30
_AT_ONCE = 8


def fetch_images(earlier: TableFolder, path: Path, allow_private: bool, progress: Progress) -> Table:
    """Makes the table folder `path`. Rows may be a stranger's, so private hosts need `allow_private`."""
    catalog = catalog_of(earlier.path)
    addresses = unfetched_addresses(earlier, catalog)
    limits.check_images(len(catalog.marks) + len(addresses))
    with (
        new_folder(path) as folder,
        _client(allow_private) as client,
        ThreadPoolExecutor(_AT_ONCE) as pool,
    ):
        images = ImageWriter(folder, catalog, ImageStore(earlier.path / IMAGES))
        for start in range(0, len(addresses), _AT_ONCE):
            progress("Fetching images", start, len(addresses))
            batch = addresses[start : start + _AT_ONCE]
            for address, content in zip(batch, pool.map(partial(_get, client), batch), strict=True):
                if isinstance(content, bytes):
                    images.add(content, address)
                else:
                    images.refuse(content.problem, address)
        failures = Counter(
            images.catalog.problems[one] for one in addresses if one not in images.catalog.names
        )
        causes = "".join(
            f" {counted(count, 'image')}: It {problem}" for problem, count in failures.most_common(3)
        )
        if failures.total() == len(addresses):
            raise InputError(f"No image could be fetched.{causes}")
        note = f"{len(addresses) - failures.total():,} of {len(addresses):,} images were fetched.{causes}"
        notes = [*earlier.table.notes, note]
        return write_table(folder, earlier.with_unreadable(), earlier.table.format, notes, images)


def _get(client: httpx.Client, address: str) -> bytes | BadImage:
    deadline, content = time.monotonic() + SECONDS_EACH, bytearray()
    try:
        with client.stream("GET", address, headers={"Accept-Encoding": "identity"}) as response:
            if not response.is_success:
                return BadImage(f"could not be fetched: its host answered {response.status_code}.")
            for block in response.iter_bytes():
                content += block
                if len(content) > limits.MAX_IMAGE_BYTES:
                    return too_many_bytes()
                if time.monotonic() > deadline:
                    return BadImage(f"could not be fetched in {SECONDS_EACH} seconds.")
    except BadImage as refusal:
        return refusal
    except (httpx.HTTPError, httpx.InvalidURL, OSError, ValueError):
        return BadImage("could not be fetched: its host is unknown, or does not answer.")
    return bytes(content)


def _client(allow_private: bool) -> httpx.Client:
    client = partial(httpx.Client, timeout=SECONDS_EACH, follow_redirects=True, max_redirects=5)
    if allow_private:
        return client()
    if getproxies().keys() & {"http", "https", "all"}:
        # A proxy looks each name up for itself, so the name can only be checked beforehand.
        return client(event_hooks={"request": [_public_addresses]})
    return client(transport=_PublicTransport())


class _PublicTransport(httpx.HTTPTransport):
    """Connects to the address that was checked. Looked up again, the name could give a private one."""

    def __init__(self) -> None:
        # Connections are pooled by address, and one name's certificate says nothing of another's.
        super().__init__(limits=httpx.Limits(max_keepalive_connections=0))

    def handle_request(self, request: httpx.Request) -> httpx.Response:
        *others, last = _public_addresses(request)
        for address in others:
            with suppress(httpx.ConnectError, httpx.ConnectTimeout):
                return super().handle_request(_sent_to(address, request))
        return super().handle_request(_sent_to(last, request))


def _sent_to(address: str, request: httpx.Request) -> httpx.Request:
    """Its Host header and the certificate's check keep the name."""
    return httpx.Request(
        request.method,
        request.url.copy_with(host=address),
        headers=request.headers,
        extensions={**request.extensions, "sni_hostname": request.url.raw_host.decode()},
    )


def _public_addresses(request: httpx.Request) -> list[str]:
    found = socket.getaddrinfo(request.url.raw_host.decode(), None, type=socket.SOCK_STREAM)
    addresses = [str(address[0]) for *_, address in found]
    if not all(map(_is_public, addresses)):
        raise BadImage("is on this machine or a private network. Allow private hosts to fetch it.")
    return addresses


def _is_public(address: str) -> bool:
    return ipaddress.ip_address(address).is_global
