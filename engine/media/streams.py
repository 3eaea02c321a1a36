"""Reading a file's video stream with FFmpeg: from the container to packets, and from packets to upright pixels."""

import io
import os
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from fractions import Fraction
from itertools import chain, dropwhile, islice
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import av
import numpy as np
from av.video.reformatter import VideoReformatter

from oneread.engine.decisions.attachments import MediaSource
from oneread.engine.decisions.errors import RequestError

from .containers import demuxer
from .file_bytes import FileBytes
from .images import check_size
from .picture import Pixels
from .ranges import Clock
from .transport_streams import check_packets

MAX_VIDEO_PIXELS = 4096 * 2160  # in one frame
MAX_REFERENCE_FRAMES = 16  # H.264 and HEVC let a decoder keep this many frames.
MAX_THREADS = 8  # This many threads decode one video, and each holds a frame.
LONGEST_FIELD_SECONDS = Fraction(1, 50)


class StoredFrame(NamedTuple):
    """A frame in the file."""

    time: int  # when it is shown, in the stream's ticks
    packet: int  # its index in decoding order, from where the stream was opened
    duration: int  # in ticks; 0 if the file does not say
    is_keyframe: bool
    is_shown: bool

    def end_seconds(self, clock: Clock, rate: float) -> float:
        return clock.seconds(self.time + self.duration) + (0 if self.duration else 1 / rate)


class Container:
    """A video file whose structure has been checked. It is in memory, or is read from disk as it is needed."""

    def __init__(self, content: bytes | Path, source: MediaSource) -> None:
        self.source = source
        self._content = content
        with self._file() as file:
            data = content if isinstance(content, bytes) else FileBytes(file)
            self._demuxer = demuxer(data, source)
            if self._demuxer == "mpegts":
                with self.opened() as stream:
                    check_packets(data, stream.id, source)

    def clock(self) -> Clock:
        with self.opened() as stream:
            times = (frame.time for frame in stream.stored_frames() if frame.is_shown)
            return Clock(min(islice(times, MAX_REFERENCE_FRAMES + 1)), stream.tick)

    def seek_point(self, clock: Clock, seconds: float) -> int | None:
        """Return where to open the stream to decode the frame at this time, or None to open it at its start.

        A demuxer may land after the keyframe that is needed, as MPEG-TS has no index. So earlier points are tried too.
        """
        early = 0
        while early < seconds:
            point = clock.ticks(seconds - early)
            # Damage is reported when the frames are listed.
            with suppress(RequestError), self.opened(point) as stream:
                if not stream.can_seek:
                    return None
                keyframe = next(stream.packets(), None)
                if keyframe and keyframe.pts <= clock.ticks(seconds):
                    return point
            early = max(1, 2 * early)
        return None

    @contextmanager
    def opened(self, seek_to: int | None = None) -> Iterator["VideoStream"]:
        """Open the video stream, and turn any error of FFmpeg's inside the block into a `RequestError`."""
        # No other file or URL may be opened, and no frame allocated far past the limit, whatever the header says.
        # An AVI's subtitles are a file within the file, so no second demuxer is allowed either.
        options = {
            "protocol_whitelist": "none",
            "format_whitelist": self._demuxer,
            "enable_drefs": "0",
            "max_pixels": str(4 * MAX_VIDEO_PIXELS),
        }
        try:
            with (
                self._file() as file,
                av.open(file, "r", self._demuxer, options=options, metadata_errors="ignore") as container,
            ):
                stream: Any = container.streams.best("video")
                if stream is None or stream.codec_context is None:
                    raise self.source.error("the file has no video track that can be decoded")
                stream.codec_context.options = {"max_pixels": options["max_pixels"]}
                check_size((stream.height, stream.width), MAX_VIDEO_PIXELS, self.source)
                yield VideoStream(stream, self._demuxer, self.source, seek_to)
        except av.FFmpegError as error:
            raise self.source.error(f"the video is damaged or cut off ({error.strerror})") from error
        except OSError as error:  # A damaged index made the demuxer seek outside the bytes.
            raise self.source.error(f"the video is damaged or cut off ({error})") from error

    def _file(self) -> BinaryIO:
        return io.BytesIO(self._content) if isinstance(self._content, bytes) else self._content.open("rb")


class VideoStream:
    """An open video stream. Its times are counted in ticks."""

    def __init__(self, stream: Any, demuxer: str, source: MediaSource, seek_to: int | None) -> None:
        self._stream = stream
        self._demuxer = demuxer
        self._source = source
        self._seek_to = seek_to
        self._to_rgb: Any = VideoReformatter()  # Each frame would otherwise set up a converter of its own.
        self.first_packet: Any = None  # `stored_frames` keeps this.
        self.id: int = stream.id
        self.tick = stream.time_base  # seconds
        self.declared_rates = stream.guessed_rate, stream.average_rate
        self.bits_per_pixel = stream.format.padded_bits_per_pixel if stream.format else 48
        self.reference_frames = 0 if stream.codec_context.codec.intra_only else MAX_REFERENCE_FRAMES
        # An AVI has only the times of decoding. If frames are shown in another order, the nth picture that comes out
        # takes the nth packet's time. That count holds only if decoding starts with the first packet.
        self._is_counted = demuxer == "avi" and bool(stream.codec_context.has_b_frames)
        self.can_seek = not self._is_counted
        # This many packets after a frame's own may be needed for it. In MPEG-TS, each field may be a packet.
        self.lookahead = MAX_REFERENCE_FRAMES if self._is_counted else int(demuxer == "mpegts")

    def packets(self) -> Iterator[Any]:
        """Yield the packets in decoding order, each with the time at which its frame is shown."""
        container = self._stream.container
        packets: Iterator[Any] = (packet for packet in container.demux(self._stream) if packet.size)
        if self._seek_to is not None:
            container.seek(self._seek_to, stream=self._stream)
            packets = dropwhile(lambda packet: not packet.is_keyframe, packets)
        previous = None
        for packet in packets:
            if self._demuxer == "avi":
                packet.pts = packet.dts
            if self._is_counted and previous:
                packet.is_keyframe = False
            if packet.pts is None or packet.is_corrupt:
                raise self._source.error("the video is damaged or cut off")
            if self._demuxer == "mpegts" and previous and _goes_back(previous.dts, packet.dts):
                raise self._source.error("the video's clock jumps back, as where two files are joined; send each alone")
            previous = packet
            yield packet

    def stored_frames(self) -> Iterator[StoredFrame]:
        """Yield the frames in decoding order, without decoding them. At least one is shown."""
        first_keyframe = None
        any_is_shown = False
        for index, packet in enumerate(self.packets()):
            if not index:
                self.first_packet = packet
            if packet.is_keyframe and first_keyframe is None:
                first_keyframe = packet.pts
            if first_keyframe is None and not packet.is_discard:
                raise self._source.error("the video is damaged: it does not start with a keyframe that can be decoded")
            # A trimmed clip keeps frames that it does not show. One that was cut at an open GOP has a few frames that
            # lead its first keyframe, and no player shows those.
            is_shown = not packet.is_discard and packet.pts >= first_keyframe
            any_is_shown |= is_shown
            yield StoredFrame(packet.pts, index, packet.duration or 0, packet.is_keyframe, is_shown)
        if not any_is_shown:
            raise self._source.error("the video has no frames")

    def use_threads(self, most: int = MAX_THREADS) -> None:
        self._stream.thread_type = "AUTO"
        self._stream.codec_context.thread_count = min(MAX_THREADS, os.cpu_count() or 1, most)

    def decoded(self, packets: Iterable[Any]) -> Iterator[Any]:
        """Decode a run of packets that starts with a keyframe. Afterwards the decoder is ready for another run."""
        decoder = self._stream.codec_context
        times: deque[int] = deque()
        for packet in chain(packets, [None]):  # None drains the decoder.
            if self._is_counted and packet:
                times.append(packet.pts)
            for frame in decoder.decode(packet):
                if self._is_counted:
                    frame.pts = times.popleft() if times else None
                if frame.pts is None:
                    raise undecodable(self._source)
                yield frame
        decoder.flush_buffers()

    def is_second_field(self, time: int, frame: Any) -> bool:
        """Return whether the packet of this time may be the other half of a decoded frame."""
        is_soon_after = (time - frame.pts) * self.tick <= LONGEST_FIELD_SECONDS
        return bool(self._demuxer == "mpegts" and frame.interlaced_frame and is_soon_after)

    def upright(self, frame: Any) -> Pixels:
        """Convert a frame to RGB, and turn or mirror it as its display matrix says."""
        if frame.is_corrupt:
            raise undecodable(self._source)
        check_size((frame.height, frame.width), MAX_VIDEO_PIXELS, self._source)
        pixels: Pixels = self._to_rgb.reformat(frame, format="rgb24", interpolation="BICUBIC").to_ndarray()
        matrix = frame.side_data.get("DISPLAYMATRIX")
        if matrix is None:
            return pixels
        a, b, _, c, d = np.frombuffer(matrix, np.int32)[:5].tolist()  # (x, y) is shown at (ax + cy, bx + dy).
        if abs(b) > abs(a):
            pixels = pixels.swapaxes(0, 1)
            a = c
            d = b
        return pixels[:: -1 if d < 0 else 1, :: -1 if a < 0 else 1]


def undecodable(source: MediaSource) -> RequestError:
    return source.error("the video is damaged: some of its frames cannot be decoded")


def _goes_back(earlier: int | None, later: int | None) -> bool:
    return earlier is not None and later is not None and later < earlier
