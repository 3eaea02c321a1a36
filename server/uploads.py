"""Receiving a body from the socket, within limits on its size, its time and the server's memory."""

import asyncio

from .admission import BodyMemory
from .errors import HttpError
from .exchange import HttpRequest

SILENCE_SECONDS = 30  # An upload may pause for this long. Every upload also gets this long, however little it sends.
SLOWEST_RATE = 2**16  # bytes a second. An upload earns one more second for each of these that it sends.


async def receive_body(request: HttpRequest, limit: int, memory: BodyMemory) -> bytes:
    check_size(int(request.headers.get("content-length", 0)), limit, "as sent")
    if not request.is_uploaded:
        return await _receive_upload(request, limit, memory)
    data, _ = await _next_piece(request)
    _count(data, limit, memory)
    return data


async def _receive_upload(request: HttpRequest, limit: int, memory: BodyMemory) -> bytes:
    """Receive a body that is still on its way, and so may be too slow."""
    loop = asyncio.get_running_loop()
    started = loop.time()
    deadline = asyncio.timeout(SILENCE_SECONDS)
    pieces: list[bytes] = []
    is_dropped = False
    has_more = True

    def give_up() -> None:
        nonlocal is_dropped
        is_dropped = True
        pieces.clear()
        if not deadline.expired():
            deadline.reschedule(0)

    try:
        async with deadline:
            with memory.uploading(give_up):
                while has_more:
                    piece, has_more = await _next_piece(request)
                    if is_dropped:  # This piece arrived in the same iteration of the event loop as `give_up` ran.
                        raise TimeoutError
                    _count(piece, limit, memory)
                    pieces.append(piece)
                    deadline.reschedule(min(loop.time(), started + memory.size / SLOWEST_RATE) + SILENCE_SECONDS)
        return b"".join(pieces)
    except TimeoutError:
        if is_dropped:
            raise HttpError("the upload stalled, and other requests needed its memory", code="overloaded") from None
        problem = f"the body paused for {SILENCE_SECONDS} s, or came at under {SLOWEST_RATE} bytes a second"
        raise HttpError(problem, code="request_timeout") from None
    finally:
        pieces.clear()  # An error's traceback would keep this frame, and so the pieces, alive.


async def _next_piece(request: HttpRequest) -> tuple[bytes, bool]:
    """The bytes that have come since the last call, and whether more will follow."""
    message = await request.receive()
    if message["type"] != "http.request":
        raise HttpError("the client left", code="client_left")
    return message["body"], message["more_body"]


def _count(piece: bytes, limit: int, memory: BodyMemory) -> None:
    check_size(memory.size + len(piece), limit, "as sent")
    memory.add_received(len(piece))


def check_size(size: int, limit: int, when: str) -> None:
    if size > limit:
        raise HttpError(f"the body is over the limit of {limit} bytes {when}", code="request_too_large", limit=limit)
