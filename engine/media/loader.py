"""The media loader, which makes one request's pictures and the jobs that decode them.

Each file is opened once, and each picture is decoded once, however often the prompts show it.
"""

import math
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from oneread.engine.decisions.attachments import MediaSource
from oneread.engine.decisions.responses import SampledVideo

from . import sampling
from .images import BAND_PIXELS, ImageReader
from .jobs import CancelCheck, DecodeJob
from .picture import DEFAULT_LIMITS, Picture, PixelLimits, Pixels, Size, frame_size, image_size, strip_sizes
from .pixels import BandResizer, resized
from .sampling import Pair
from .threads import for_each, meanwhile, overlapped
from .videos import Part, SampledRange, Video, open_video

MAX_REQUEST_PIXELS = 2**30  # in all its images together, before resizing
MAX_VIDEOS = 16


class Moment(NamedTuple):
    """A pair of a video's frames."""

    time: float  # seconds from the start of the video's range, midway between the two frames
    picture: Picture


class _Image(NamedTuple):
    reader: ImageReader
    size: Size  # This is the image's size after resizing. The rest of the picture is padding.
    picture: Picture

    def job(self) -> DecodeJob:
        return DecodeJob(self._decode, [self.picture], math.prod(self.reader.size), self.reader.scratch_bytes)

    def _decode(self, check_cancelled: CancelCheck) -> None:
        reader = self.reader
        if math.prod(reader.size) <= BAND_PIXELS:  # With one band, there is nothing to share among threads.
            file_hash = reader.file_hash
            pixels = resized(reader.decode(), self.size)
        else:
            file_hash = meanwhile(reader.file_hash).result
            resizer = BandResizer(reader.size, self.size)
            reader.for_each_band(resizer.add, check_cancelled)
            pixels = resizer.result()
        if self.size == self.picture.size:
            self.picture.fill([pixels], file_hash())
        else:
            below, right = np.subtract(self.picture.size, self.size)
            self.picture.fill([np.pad(pixels, [(0, below), (0, right), (0, 0)], constant_values=255)])


class MediaLoader:
    def __init__(self, pad_strips: bool = False, limits: PixelLimits = DEFAULT_LIMITS) -> None:
        self._limits = limits
        self._pad_strips = pad_strips
        self._images: dict[MediaSource, _Image] = {}
        self._videos: dict[MediaSource, Video] = {}
        self._pairs: dict[Video, dict[tuple[Pair, Size], Picture]] = defaultdict(dict)
        self._overviews: dict[Video, list[Pair]] = {}
        self._pixels = 0

    def image(self, source: MediaSource) -> Picture:
        """Return an image's picture, which has a size but no pixels until its job has run."""
        if source not in self._images:
            reader = ImageReader(source)
            self._pixels += math.prod(reader.size)
            if self._pixels > MAX_REQUEST_PIXELS:
                problem = f"the request's images are over the limit of {MAX_REQUEST_PIXELS} pixels together"
                raise source.error(problem, MAX_REQUEST_PIXELS)
            size = image_size(reader.size, self._limits)
            size, padded = strip_sizes(reader.size, self._limits) if self._pad_strips else (size, size)
            self._images[source] = _Image(reader, size, Picture(padded))
        return self._images[source].picture

    def coverage(self, source: MediaSource) -> tuple[float, float]:
        """Return the fractions of its picture's height and width that an image fills. The rest is padding."""
        picture_height, picture_width = self.image(source).size
        image_height, image_width = self._images[source].size
        return image_height / picture_height, image_width / picture_width

    def video(self, source: MediaSource) -> Video:
        if source not in self._videos:
            if len(self._videos) == MAX_VIDEOS:
                raise source.error(f"the request is over the limit of {MAX_VIDEOS} videos", MAX_VIDEOS)
            self._videos[source] = open_video(source)
        return self._videos[source]

    def overview(self, source: MediaSource) -> list[Moment]:
        """Return moments that are spread over the whole video."""
        video = self.video(source)
        self._overviews[video] = sampling.overview(video.count, video.rate, video.source.options)
        return self._moments(video, self._overviews[video])

    def windows(self, source: MediaSource, rate: int) -> list[list[Moment]]:
        """Return `rate` moments for each second of the video, in consecutive windows."""
        video = self.video(source)
        return [self._moments(video, pairs) for pairs in sampling.windows(video.count, video.rate, rate)]

    def sampled(self, sources: Sequence[MediaSource]) -> list[SampledVideo]:
        """Say which range of each video was read, and which frames its overview has. Unread videos are left out."""
        reports: list[SampledVideo] = []
        for video in filter(None, map(self._videos.get, sources)):
            numbers = sorted({number for pair in self._overviews.get(video, ()) for number in pair})
            times = [round(video.start + number / video.rate, 3) for number in numbers]
            reports.append({"start": round(video.start, 3), "end": round(video.end, 3), "frame_times": times})
        return reports

    def jobs_for(self, shown: Collection[Picture]) -> list[DecodeJob]:
        """Return the jobs that fill these pictures, one for each file. They may run at the same time."""
        jobs = [image.job() for image in self._images.values() if image.picture in shown]
        for video, pairs in self._pairs.items():
            wanted = [(pair, picture) for (pair, _), picture in pairs.items() if picture in shown]
            if wanted:
                jobs.append(_video_job(video, wanted))
        return jobs

    def _moments(self, video: Video, pairs: Sequence[Pair]) -> list[Moment]:
        # A scan has already resized its frames, without knowing the model.
        limits = DEFAULT_LIMITS if isinstance(video, SampledRange) else self._limits
        size = frame_size(video.size, 2 * len(pairs), limits)
        known = self._pairs[video]
        return [
            Moment((pair[0] / video.rate + pair[1] / video.rate) / 2, known.setdefault((pair, size), Picture(size)))
            for pair in pairs
        ]


def _video_job(video: Video, wanted: Sequence[tuple[Pair, Picture]]) -> DecodeJob:
    pictures = [picture for _, picture in wanted]
    run = partial(_decode_video, video, wanted)
    return DecodeJob(run, pictures, video.source_pixels, video.scratch_bytes, frames_per_picture=2)


def _decode_video(video: Video, wanted: Sequence[tuple[Pair, Picture]], check_cancelled: CancelCheck) -> None:
    """Go through the video once. While a part's next frame is decoded, another thread resizes its last one."""
    pixels = {picture: np.empty((2, *picture.size, 3), np.uint8) for _, picture in wanted}
    places: dict[int, dict[Size, list[Pixels]]] = defaultdict(lambda: defaultdict(list))  # by the frame's number
    for pair, picture in wanted:
        for number, place in zip(pair, pixels[picture], strict=True):
            places[number][picture.size].append(place)

    def store(numbers: Iterator[int], frame: Pixels) -> None:
        for size, alike in places[next(numbers)].items():
            small = resized(frame, size)
            for place in alike:
                place[...] = small

    def read(part: Part) -> None:
        list(overlapped(partial(store, iter(part.numbers)), part.frames))

    for_each(read, video.parts(sorted(places), check_cancelled))
    for_each(lambda picture: picture.fill(pixels[picture]), list(pixels))
