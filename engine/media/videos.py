"""Reading a video as numbered, upright frames at a constant rate. A long one is read in several parts at once."""

import math
from bisect import bisect_right
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from fractions import Fraction
from itertools import groupby, pairwise
from typing import Any, NamedTuple, Protocol

import numpy as np

from oneread.engine.decisions.attachments import MediaSource, is_frame_list

from .images import ImageReader, check_size
from .jobs import SCRATCH_BYTES, CancelCheck, never_cancelled
from .picture import Pixels, Size
from .ranges import SCREEN_RATE, Clock, Range, step_rate
from .sources import read_bytes
from .streams import (
    MAX_REFERENCE_FRAMES,
    MAX_THREADS,
    MAX_VIDEO_PIXELS,
    Container,
    StoredFrame,
    VideoStream,
    undecodable,
)
from .threads import thread_count

MAX_SECONDS = 300
MAX_FRAMES = 240 * MAX_SECONDS
IN_PARTS = "give it a start and an end, or scan it with oneread ask --window"
CONVERSION_BYTES = 16  # Each pixel takes this much while one frame is resized, and the next is turned into RGB.
# The images of a list are opened one by one, so this much is reserved for any of them, unless the first needs more.
LISTED_PIXEL_BYTES = 24
LISTED_IMAGE_BYTES = 24 * 2**20
# A decoder's own threads mostly wait for one another's reference frames, so a long file gets several decoders.
PART_PIXELS = 50_000_000  # Each has at least this many pixels of the file, over all frames, since it is slow to open.
PARTS_BYTES = 256 * 2**20  # Together they take at most this much scratch memory.


class Part(NamedTuple):
    """Some of a video's frames, which one thread reads."""

    numbers: Sequence[int]
    frames: Iterator[Pixels]


class Video(Protocol):
    """A whole video, or the range of one that was asked for."""

    source: MediaSource
    size: Size
    count: int  # frames
    rate: float  # frames per second
    start: float  # the time of frame 0, in seconds of the whole video
    end: float
    source_pixels: int  # the most pixels that are decoded, over all frames
    scratch_bytes: int  # the peak memory while the video is decoded

    def frames(self, numbers: Sequence[int], check_cancelled: CancelCheck = never_cancelled) -> Iterator[Pixels]:
        """Yield the frame for each number. The numbers must increase."""

    def parts(self, numbers: Sequence[int], check_cancelled: CancelCheck) -> list[Part]:
        """Share out the frames among parts, which may be read at the same time."""
        return [Part(numbers, self.frames(numbers, check_cancelled))]


def open_video(source: MediaSource) -> Video:
    if isinstance(source.value, SampledRange):
        return source.value
    return FrameList(source) if is_frame_list(source.value) else VideoFile(source)


class SampledRange(Video):
    """One window of a scan. It holds only the frames of its overview, which are already decoded and resized."""

    source_pixels = 0
    scratch_bytes = 0

    def __init__(self, source: MediaSource, window: Range, size: Size, frames: Mapping[int, Pixels]) -> None:
        self.source = source
        self.size = size
        self.count = window.steps
        self.start, self.end, self.rate = window
        self._frames = frames

    def frames(self, numbers: Sequence[int], check_cancelled: CancelCheck = never_cancelled) -> Iterator[Pixels]:
        return (self._frames[number] for number in numbers)


class FrameList(Video):
    """A video that was sent as an array or a list of images."""

    def __init__(self, source: MediaSource) -> None:
        if isinstance(source.value, np.ndarray) and source.value.ndim != 4:
            raise source.error(f"a frame array must be [frames, height, width, 3], not {list(source.value.shape)}")
        if not len(source.value):
            raise source.error("the video has no frames")
        self.source = source
        self.rate = source.options.list_fps
        self._range = Range.asked_of(source, len(source.value) / self.rate, self.rate)
        self.start, self.end, _ = self._range
        self.count = self._range.steps
        first = self._reader(0)
        self.size = first.size
        check_size(self.size, MAX_VIDEO_PIXELS, source)
        self.source_pixels = self.count * math.prod(self.size)
        self._image_bytes = max(first.scratch_bytes, LISTED_IMAGE_BYTES + LISTED_PIXEL_BYTES * math.prod(self.size))
        self.scratch_bytes = self._image_bytes + CONVERSION_BYTES * math.prod(self.size)

    def frames(self, numbers: Sequence[int], check_cancelled: CancelCheck = never_cancelled) -> Iterator[Pixels]:
        for number in numbers:
            check_cancelled()
            index = min(int(self._range.latest_time(number) * self.rate), len(self.source.value) - 1)
            reader = self._reader(index)
            if reader.size != self.size:
                raise self.source.error(f"frame {index} is not the size of frame 0")
            reader.check_scratch(self._image_bytes)
            yield reader.decode()

    def _reader(self, index: int) -> ImageReader:
        return ImageReader(replace(self.source, value=self.source.value[index]))


class VideoFile(Video):
    """A video in a container file. Making one lists the packets, and decodes only one keyframe."""

    def __init__(self, source: MediaSource) -> None:
        self.source = source
        self._container = Container(read_bytes(source), source)
        clock = self._container.clock() if source.options.has_range else None
        self._seek_to = self._container.seek_point(clock, source.options.start) if clock else None
        with self._container.opened(self._seek_to) as stream:
            if clock:
                self._list_range(stream, clock)
            else:
                self._list_whole(stream)
            height, width, _ = self._first_pixels(stream).shape
        self.count = len(self._timeline)
        self._lookahead = stream.lookahead
        self.size = height, width
        self.source_pixels = max(self.count, len(self._shown)) * height * width
        # Each thread holds a frame beside the reference frames, so large frames of deep colour get fewer threads.
        frame_bytes = height * width * stream.bits_per_pixel // 8
        shared_bytes = stream.reference_frames * frame_bytes + height * width * CONVERSION_BYTES
        self._threads = min(MAX_THREADS, (SCRATCH_BYTES - shared_bytes) // frame_bytes)
        if self._threads < 1:
            problem = f"decoding it takes over {SCRATCH_BYTES} bytes of memory; use a smaller size, or 8-bit colour"
            raise source.error(problem, SCRATCH_BYTES)
        one_part = shared_bytes + self._threads * frame_bytes
        further_part = shared_bytes + frame_bytes
        fitting = 1 + (PARTS_BYTES - one_part) // further_part
        self._most_parts = thread_count(min(fitting, len(self._keyframes), self.source_pixels // PART_PIXELS))
        self.scratch_bytes = one_part + (self._most_parts - 1) * further_part

    def frames(self, numbers: Sequence[int], check_cancelled: CancelCheck = never_cancelled) -> Iterator[Pixels]:
        return self._read(numbers, check_cancelled, self._threads, is_last=True)

    def parts(self, numbers: Sequence[int], check_cancelled: CancelCheck) -> list[Part]:
        """A part begins only where one decoder would skip packets and start afresh, so the pixels are the same."""
        wanted = [self._timeline[number] for number in numbers]
        ends = np.maximum.accumulate([frame.packet + 1 + self._lookahead for frame in wanted])
        starts = [0, *(at for at in range(1, len(wanted)) if self._keyframe_of(wanted[at]).packet > ends[at - 1])]
        count = min(self._most_parts, len(starts))
        cuts = [*(starts[len(starts) * index // count] for index in range(count)), len(numbers)]
        threads = -(-self._threads // count)
        return [
            Part(numbers[begin:end], self._read(numbers[begin:end], check_cancelled, threads, end == len(numbers)))
            for begin, end in pairwise(cuts)
        ]

    def _read(
        self, numbers: Sequence[int], check_cancelled: CancelCheck, threads: int, is_last: bool
    ) -> Iterator[Pixels]:
        wanted = [self._timeline[number] for number in numbers]
        with self._container.opened(self._seek_to) as stream:
            yield from self._pixels(stream, wanted, check_cancelled, threads, is_last)

    def _keyframe_of(self, frame: StoredFrame) -> StoredFrame:
        return self._keyframes[bisect_right(self._keyframes, frame) - 1]

    def _first_pixels(self, listed: VideoStream) -> Pixels:
        """Opening a stream takes as long as a keyframe does, so the one that was listed serves again if it can."""
        if self._shown[0].packet or listed.lookahead:
            with self._container.opened(self._seek_to) as stream:
                return next(self._pixels(stream, self._shown[:1], never_cancelled, threads=1))
        listed.use_threads(1)
        for frame in listed.decoded([listed.first_packet]):
            return listed.upright(frame)
        raise undecodable(self.source)

    def _list_whole(self, stream: VideoStream) -> None:
        self._list_frames(stream, math.inf)
        last = self._shown[-1]
        seconds = float((last.time + last.duration - self._shown[0].time) * stream.tick)
        if round(seconds, 1) > MAX_SECONDS:
            problem = f"the video lasts {seconds:.1f} s, over the limit of {MAX_SECONDS} s"
            raise self.source.error(f"{problem}; {IN_PARTS}", MAX_SECONDS)
        self.rate, self._timeline = _at_constant_rate(self._shown, stream.tick, stream.declared_rates)
        self.start = 0.0
        self.end = len(self._timeline) / self.rate

    def _list_range(self, stream: VideoStream, clock: Clock) -> None:
        options = self.source.options
        self._list_frames(stream, clock.ticks(min(options.end, options.start + MAX_SECONDS + 1)))
        self.rate = step_rate(*stream.declared_rates, options.fps)
        asked = Range.asked_of(self.source, self._shown[-1].end_seconds(clock, self.rate), self.rate)
        if round(asked.seconds, 1) > MAX_SECONDS:
            raise self.source.error(f"the range is over the limit of {MAX_SECONDS} s; end it sooner", MAX_SECONDS)
        self.start, self.end, _ = asked
        latest = [clock.ticks(asked.latest_time(step)) for step in range(asked.steps)]
        on_screen = np.searchsorted([frame.time for frame in self._shown], latest, side="right") - 1
        self._timeline = [self._shown[index] for index in on_screen.clip(0)]

    def _list_frames(self, stream: VideoStream, until: float) -> None:
        """List the keyframes and the frames that are shown, both in order of time, up to the tick `until` at least."""
        frames = []
        later = 0
        for frame in stream.stored_frames():
            if frame.packet == MAX_FRAMES:
                raise self.source.error(f"the video has more than {MAX_FRAMES} frames; {IN_PARTS}", MAX_FRAMES)
            frames.append(frame)
            later += frame.is_shown and frame.time > until
            if later > MAX_REFERENCE_FRAMES:  # A decoder could not hold these back for an earlier frame.
                break
        frames.sort()
        self._keyframes = [frame for frame in frames if frame.is_keyframe]
        self._shown = [frame for frame in frames if frame.is_shown]

    def _pixels(
        self,
        stream: VideoStream,
        wanted: Sequence[StoredFrame],
        check_cancelled: CancelCheck,
        threads: int,
        is_last: bool = True,
    ) -> Iterator[Pixels]:
        """If the last part's pictures run out early, the file is damaged. After any other, the video goes on."""
        times = deque(frame.time for frame in wanted)
        latest = None
        for frame in self._decoded(stream, wanted, check_cancelled, threads):
            while times and times[0] <= frame.pts:
                # A packet may bring no picture of its own, and then the one before it stays on the screen.
                yield stream.upright(frame if times.popleft() == frame.pts or latest is None else latest)
            latest = frame
        for time in times:
            if latest is None or (is_last and not stream.is_second_field(time, latest)):
                raise undecodable(self.source)
            yield stream.upright(latest)

    def _decoded(
        self, stream: VideoStream, wanted: Sequence[StoredFrame], check_cancelled: CancelCheck, threads: int
    ) -> Iterator[Any]:
        """Decode from the keyframe before each wanted frame up to that frame, and skip the packets between."""
        needed = np.zeros(max(frame.packet for frame in wanted) + 1 + stream.lookahead, bool)
        for frame in wanted:
            needed[self._keyframe_of(frame).packet : frame.packet + 1 + stream.lookahead] = True
        stream.use_threads(min(threads, int(needed.sum())))

        def marked_packets() -> Iterator[tuple[bool, Any]]:
            for marked in zip(needed, stream.packets(), strict=False):
                check_cancelled()
                yield marked

        for is_needed, run in groupby(marked_packets(), key=lambda marked: marked[0]):
            if is_needed:
                yield from stream.decoded(packet for _, packet in run)


def _at_constant_rate(
    shown: list[StoredFrame], tick: Fraction, declared_rates: Sequence[Fraction | None]
) -> tuple[float, list[StoredFrame]]:
    """Return a frame rate, and the stored frame for each step at that rate.

    These are the file's own frames if their times agree with a declared rate. Otherwise they are whichever frame is on
    screen at each step of SCREEN_RATE.
    """
    times = np.array([frame.time - shown[0].time for frame in shown]) * float(tick)
    for rate in (float(rate) for rate in declared_rates if rate and 0.1 <= rate <= 1000):
        if np.abs(times * rate - np.arange(len(times))).max() < 0.25:
            return rate, shown
    last_ticks = max(frame.duration for frame in shown if frame.time == shown[-1].time)
    seconds = times[-1] + (float(last_ticks * tick) or times[-1] / max(1, len(times) - 1))
    instants = np.arange(max(1, round(seconds * SCREEN_RATE))) / SCREEN_RATE
    return SCREEN_RATE, [shown[index] for index in np.searchsorted(times, instants + 1e-6) - 1]
