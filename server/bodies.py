"""From the wire to a JSON object: plain, zstd or gzip, and JSON or multipart."""

import asyncio
import zlib
from dataclasses import dataclass
from typing import Any

import zstandard
from fastapi import Request
from starlette.requests import ClientDisconnect

from ..engine.decisions.errors import RequestError
from ..engine.decisions.values import parse_json
from .multipart import Parts, split_parts

SILENCE_SECONDS = 30  # a client that stops sending would otherwise hold its place in the queue for ever
INLINE_BYTES = 2**16  # up to here, handing the body to a thread costs more than parsing it
PIECE = 2**20
GZIP = 16 + zlib.MAX_WBITS


@dataclass(frozen=True)
class Body:
    fields: dict[str, Any]
    parts: Parts
    is_small: bool


async def read_body(request: Request, limit: int) -> Body:
    encoding = request.headers.get("content-encoding", "identity").strip().lower() or "identity"
    if encoding not in ("identity", "zstd", "gzip", "x-gzip"):
        problem = f"the content encoding is {encoding!r:.80}; send the body plain, or in zstd or gzip"
        raise RequestError(problem, code="unsupported_media_type")
    data, content_type = await _received(request, limit), request.headers.get("content-type", "")
    if encoding == "identity" and len(data) <= INLINE_BYTES:
        return _parsed(data, encoding, content_type, limit)
    return await asyncio.to_thread(_parsed, data, encoding, content_type, limit)


async def _received(request: Request, limit: int) -> bytes:
    _check_size(int(request.headers.get("content-length", 0)), limit, "as sent")
    pieces, size, loop = [], 0, asyncio.get_running_loop()
    try:
        async with asyncio.timeout(SILENCE_SECONDS) as silence:
            async for piece in request.stream():
                pieces.append(piece)
                _check_size(size := size + len(piece), limit, "as sent")
                silence.reschedule(loop.time() + SILENCE_SECONDS)
    except TimeoutError as error:
        raise RequestError(f"the body stopped coming for {SILENCE_SECONDS} s", code="request_timeout") from error
    except ClientDisconnect as error:
        raise RequestError("the client left", code="client_left") from error
    return b"".join(pieces)


def _parsed(data: bytes, encoding: str, content_type: str, limit: int) -> Body:
    """Anything but multipart is read as JSON, whatever type it declares."""
    try:
        if encoding != "identity":
            data = _from_zstd(data, limit) if encoding == "zstd" else _from_gzip(data, limit)
    except (zstandard.ZstdError, zlib.error) as error:
        raise RequestError(f"the body is not valid {encoding}: {error}") from error
    parts, is_small = Parts({}), len(data) <= INLINE_BYTES
    if content_type.strip().lower().startswith("multipart/"):
        data, parts = split_parts(data, content_type)
    return Body(parse_json(data), parts, is_small)


def _from_zstd(data: bytes, limit: int) -> bytes:
    reader, pieces, size = zstandard.ZstdDecompressor().stream_reader(data, read_across_frames=True), [], 0
    while piece := reader.read(PIECE):
        pieces.append(piece)
        _check_size(size := size + len(piece), limit, "once inflated")
    return b"".join(pieces)


def _from_gzip(data: bytes, limit: int) -> bytes:
    reader = zlib.decompressobj(GZIP)
    inflated = reader.decompress(data, limit + 1)
    _check_size(len(inflated), limit, "once inflated")
    if not reader.eof or reader.unused_data:
        raise zlib.error("it is cut off, or more follows its end")
    return inflated


def _check_size(size: int, limit: int, when: str) -> None:
    if size > limit:
        raise RequestError(f"the body is over the limit of {limit} bytes {when}", code="request_too_large", limit=limit)
