"""Flooding a server with requests that are each within its default limits, to measure its memory and its latency.

    python -m oneread.bench.overload MODEL [--clients 256] [--only NAME] [-- SERVE FLAGS]

Each flood gets a server of its own, so that no flood inherits another's heap. The model must read images and video.
The pictures need the `heic` extra.
"""

import base64
import io
import json
import random
import re
import socket
import struct
import subprocess
import sys
import time
import zlib
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import ExitStack, contextmanager, suppress
from http.client import HTTPConnection
from typing import Annotated, Any, NamedTuple

import av
import numpy as np
import psutil
import typer
import zstandard
from PIL import ExifTags, Image

from .client import ROUTE
from .timing import summarise

MIB = 2**20
HOST = "127.0.0.1"
TIMEOUT_SECONDS = 3600
TIMED_CALLS = 30
TRICKLING_UPLOADS = 1000
HALF_CLEAR_TEAL = (0, 128, 128, 128)  # An encoder may leave out a transparency that is all opaque.


class RunningServer(NamedTuple):
    process: psutil.Process
    port: int


class Reply(NamedTuple):
    status: int
    body: bytes


def _body(compressed: bool = True, **fields: Any) -> bytes:
    question = {"type": "noul", "instructions": f"Is item {random.getrandbits(32)} in view?"}
    request = {"state": f"Camera {random.getrandbits(32)}.", "questions": {"q": question}, **fields}
    content = json.dumps(request, ensure_ascii=False).encode()
    return zstandard.compress(content) if compressed else content


def _picture(image: Image.Image, kind: str, **options: Any) -> str:
    file = io.BytesIO()
    image.save(file, kind, **options)
    return base64.b64encode(file.getvalue()).decode()


def _huge_picture(mode: str, kind: str, **options: Any) -> str:
    return _picture(Image.new(mode, (8000, 8000), HALF_CLEAR_TEAL[: len(mode)]), kind, **options)


def _deep_heic() -> str:
    """A HEIC in 10-bit 4:4:4 with transparency, of about the largest size at which that is read."""
    import pillow_heif

    file = io.BytesIO()
    image = pillow_heif.from_bytes("RGBA;16", (6464, 6464), b"\x80" * (8 * 6464**2))
    image.save(file, chroma=444, enc_params={"preset": "ultrafast"})
    return base64.b64encode(file.getvalue()).decode()


def _deep_tiff() -> str:
    """A TIFF of 16-bit RGBA in one strip, which must be turned. Pillow cannot write one."""
    deflater = zlib.compressobj(level=1)
    strip = b"".join(deflater.compress(b"\x80" * (8 * 8000)) for _ in range(8000)) + deflater.flush()
    tags = {
        "ImageWidth": 8000,
        "ImageLength": 8000,
        "BitsPerSample": 16,
        "Compression": 8,  # Deflate
        "PhotometricInterpretation": 2,  # RGB
        "StripOffsets": 8,
        "Orientation": 6,
        "SamplesPerPixel": 4,
        "StripByteCounts": len(strip),
        "ExtraSamples": 2,  # alpha
    }
    entries = b"".join(struct.pack("<HHII", ExifTags.Base[name], 4, 1, value) for name, value in tags.items())
    file = b"II*\0" + struct.pack("<I", 8 + len(strip)) + strip + struct.pack("<H", len(tags)) + entries + bytes(4)
    return base64.b64encode(file).decode()


def _long_clip(frame_rate: int, keyframe_interval: int) -> str:
    """A clip of 300 s in 4K. To save time, one group of frames is encoded and then repeated."""
    file = io.BytesIO()
    with av.open(file, "w", "mp4") as output:
        stream: Any = output.add_stream("libx264", frame_rate, {"preset": "ultrafast", "g": str(keyframe_interval)})
        stream.width = 3840
        stream.height = 2160
        frame = av.VideoFrame.from_ndarray(np.full((2160, 3840, 3), 90, np.uint8), "rgb24").reformat(format="yuv420p")
        group = []
        for frame.pts in range(keyframe_interval):
            group += stream.encode(frame)
        group += stream.encode()
        for number in range(300 * frame_rate):
            original = group[number % keyframe_interval]
            packet = av.Packet(bytes(original))
            packet.stream = stream
            packet.time_base = original.time_base
            packet.pts = number
            packet.dts = number
            packet.is_keyframe = original.is_keyframe
            output.mux(packet)
    return base64.b64encode(file.getvalue()).decode()


def _inflating() -> list[bytes]:
    """Bodies that inflate most: plain text, text that takes Python four bytes a character, and very many objects."""
    return [_body(ignored=value) for value in ("x" * 47 * MIB, "\N{FOX FACE}" + "x" * 47 * MIB, [{"a": 0}] * 500_000)]


def _uploads() -> list[bytes]:
    return [_body(compressed=False, ignored="x" * 47 * MIB)]


def _pictures() -> list[bytes]:
    """Pictures of the kinds that cost most to decode, in each format."""
    pictures = [_huge_picture("RGBA", "PNG"), _huge_picture("RGB", "JPEG", progressive=True, subsampling=0)]
    pictures += [_huge_picture("RGB", "WEBP", method=0), _huge_picture("RGB", "PNG")]
    pictures += [_huge_picture("RGBA", "AVIF", subsampling="4:4:4", speed=10), _deep_heic(), _deep_tiff()]
    return [_body(images=[picture]) for picture in pictures]


def _clips() -> list[bytes]:
    return [_body(videos=[_long_clip(frame_rate=1, keyframe_interval=5)])]


def _mixed() -> list[bytes]:
    return [*_inflating(), *_uploads(), *_pictures(), *_clips()]


FLOODS: Sequence[tuple[str, Callable[[], list[bytes]]]] = (
    ("inflating", _inflating),
    ("uploads", _uploads),
    ("pictures", _pictures),
    ("clips", _clips),
    ("mixed", _mixed),
)


@contextmanager
def _server(arguments: Sequence[str]) -> Iterator[RunningServer]:
    command = [sys.executable, "-m", "oneread", "serve", *arguments, "--host", HOST, "--port", "0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process, ThreadPoolExecutor(1) as reader:
        assert process.stderr
        try:
            line = ""
            for line in process.stderr:
                if found := re.search(r"Serving on .*:(\d+)$", line):
                    reader.submit(process.stderr.read)  # A full pipe would stop the server.
                    yield RunningServer(psutil.Process(process.pid), int(found[1]))
                    return
            raise ConnectionError(f"the server did not start: {line}")
        finally:
            process.terminate()


def _post(port: int, body: bytes) -> Reply:
    connection = HTTPConnection(HOST, port, TIMEOUT_SECONDS)
    try:
        is_compressed = body.startswith(zstandard.FRAME_HEADER)
        connection.request("POST", ROUTE, body, {"Content-Encoding": "zstd"} if is_compressed else {})
        response = connection.getresponse()
        return Reply(response.status, response.read())
    finally:
        connection.close()


def _expect(status: int, reply: Reply, request: str) -> None:
    if reply.status != status:
        raise ConnectionError(f"{request} got {reply.status} instead of {status}: {reply.body[:300]!r}")


def _flood(server: RunningServer, bodies: Sequence[bytes], clients: int) -> dict[str, Any]:
    _time_small_requests(server.port, calls=1)
    idle = server.process.memory_info().rss
    peak = idle
    started = time.perf_counter()
    with ThreadPoolExecutor(clients) as threads:
        replies = [threads.submit(_post, server.port, bodies[number % len(bodies)]) for number in range(clients)]
        while wait(replies, timeout=0.01).not_done:
            peak = max(peak, server.process.memory_info().rss)
    for reply in replies:  # A model that refuses these requests would show a low peak that means nothing.
        if not reply.exception() and 400 <= reply.result().status < 500:
            _expect(200, reply.result(), "a request of the flood")
    statuses = Counter(str(reply.exception() or reply.result().status) for reply in replies)
    return {
        "mib_above_idle": (peak - idle) // MIB,
        "statuses": statuses,
        "seconds": round(time.perf_counter() - started),
    }


def _time_small_requests(port: int, calls: int = TIMED_CALLS) -> dict[str, Any]:
    seconds = []
    for _ in range(calls):
        noise = np.random.default_rng().integers(0, 256, (256, 256, 3), np.uint8)
        body = _body(compressed=False, images=[_picture(Image.fromarray(noise), "JPEG")])
        started = time.perf_counter()
        _expect(200, _post(port, body), "a small request")
        seconds.append(time.perf_counter() - started)
    return vars(summarise(seconds))


@contextmanager
def _trickling(port: int) -> Iterator[None]:
    """Keep many uploads open during the block. Each sends one byte a second."""
    with ExitStack() as sockets, ThreadPoolExecutor(1) as sender:
        uploads = [sockets.enter_context(socket.create_connection((HOST, port))) for _ in range(TRICKLING_UPLOADS)]
        for upload in uploads:
            upload.sendall(f"POST {ROUTE} HTTP/1.1\r\nHost: {HOST}\r\nContent-Length: {MIB}\r\n\r\n{{".encode())

        def trickle() -> None:
            while uploads:
                for upload in list(uploads):
                    with suppress(OSError):
                        upload.sendall(b" ")
                time.sleep(1)

        sender.submit(trickle)
        time.sleep(1)
        try:
            yield
        finally:
            uploads.clear()


def _latency(server: RunningServer) -> dict[str, Any]:
    options = {"deadline_ms": 8000, "long_context": True}  # Four clips make a prompt of over 12,000 tokens.
    clips = _body(videos=[_long_clip(frame_rate=30, keyframe_interval=300)] * 4, options=options)
    _time_small_requests(server.port, calls=3)
    figures = {"idle": _time_small_requests(server.port)}
    with _trickling(server.port):
        figures["beside_trickling_uploads"] = _time_small_requests(server.port)
    _expect(504, _post(server.port, clips), "the request that should miss its deadline")
    return figures | {"after_abandoned_clips": _time_small_requests(server.port)}


def main(
    serve_arguments: Annotated[list[str], typer.Argument(help="The model, then after -- any flags of `serve`.")],
    clients: Annotated[int, typer.Option(help="Requests that a flood sends at once.")] = 256,
    only: Annotated[list[str] | None, typer.Option(help="A flood's name, or latency. Repeatable.")] = None,
) -> None:
    if unknown := set(only or ()) - {"latency", *dict(FLOODS)}:
        raise typer.BadParameter(f"there is no {unknown.pop()}", param_hint="--only")
    for name, make_bodies in FLOODS:
        if not only or name in only:
            with _server(serve_arguments) as server:
                print(json.dumps({name: _flood(server, make_bodies(), clients)}), flush=True)
    if not only or "latency" in only:
        with _server(serve_arguments) as server:
            print(json.dumps({"latency": _latency(server)}), flush=True)


if __name__ == "__main__":
    typer.run(main)
