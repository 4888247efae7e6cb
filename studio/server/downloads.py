"""Sends a file, or a zip that is made as it is read: whole, or from where an earlier download broke off."""

import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from urllib.parse import quote

from fastapi import Request
from fastapi.responses import FileResponse, Response, StreamingResponse

from ..jobs.exports import Archive

# Each item of a response costs a hop between threads, and the libraries' pieces are only 64 KiB.
BLOCK_BYTES = 2 * 2**20
ONE_RANGE = re.compile(r"bytes=(\d{0,18})-(\d{0,18})")
# Or nginx would hold a stream back, and spool a download to its own disk.
UNBUFFERED = {"X-Accel-Buffering": "no"}


def send_file(path: Path) -> Response:
    response = FileResponse(
        path, headers=UNBUFFERED, media_type="application/octet-stream", filename=path.name
    )
    response.chunk_size = BLOCK_BYTES
    return response


def send_archive(request: Request, archive: Archive) -> Response:
    size, etag = len(archive.content), f'"{archive.version}"'
    headers = {
        "Accept-Ranges": "bytes",
        "ETag": etag,
        "Content-Disposition": f"attachment; filename*=UTF-8''{quote(archive.name)}",
        **UNBUFFERED,
    }
    unchanged = request.headers.get("if-range", etag) == etag
    part = _wanted_part(request.headers.get("range", ""), size) if unchanged else None
    if part is not None:
        if not part:
            return Response(status_code=416, headers={"Content-Range": f"bytes */{size}"})
        headers["Content-Range"] = f"bytes {part.start}-{part.stop - 1}/{size}"
    sent = part or range(size)
    headers["Content-Length"] = str(len(sent))
    blocks = _blocks(archive.content, sent) if request.method == "GET" else iter(())
    return StreamingResponse(blocks, 206 if part else 200, headers, media_type="application/zip")


def _wanted_part(header: str, size: int) -> range | None:
    """None for anything but one well-formed range, which HTTP answers with the whole."""
    if not (found := ONE_RANGE.fullmatch(header)) or not any(found.groups()):
        return None
    first, last = found.groups()
    if not first:
        return range(max(0, size - int(last)), size)
    if last and int(last) < int(first):
        return None
    return range(int(first), min(int(last) + 1, size) if last else size)


def _blocks(pieces: Iterable[bytes], part: range) -> Iterator[bytes]:
    """What comes before the part is read too, because the zip's end holds each file's checksum."""
    block, position = bytearray(), 0
    for piece in pieces:
        block += piece[max(0, part.start - position) : part.stop - position]
        position += len(piece)
        if position >= part.stop:
            break
        if len(block) >= BLOCK_BYTES:
            yield bytes(block)
            block.clear()
    yield bytes(block)
