"""Video decoding gives the right frames, upright and with the right times, or a clear refusal."""

import io
import os
import socket
import tracemalloc
import weakref
from fractions import Fraction

import av
import cv2
import numpy as np
import pytest
import torch
import transformers
from hypothesis import given, settings, strategies

from oneread import RequestError
from oneread.engine.decisions.attachments import MediaSource
from oneread.engine.media import sampling, videos
from oneread.engine.media.jobs import never_cancelled
from oneread.engine.media.loader import MediaLoader
from oneread.engine.media.picture import frame_size
from oneread.engine.media.pixels import patches
from oneread.engine.media.streams import VideoStream
from oneread.engine.media.videos import open_video
from support.media import clip, number_of, numbered_frame, photo

MP4 = clip(40)
WEBM = clip(40, container="webm")
FRAGMENTED = {"movflags": "frag_keyframe+empty_moov"}


def medium(value):
    return MediaSource(("videos", 0), value, True, None)


def decoded(loader, moments):
    for job in loader.jobs_for({picture for _, picture in moments}):
        job.run(never_cancelled)
    return [frame for _, picture in moments for frame in picture.frames]


def read_in_parts(monkeypatch):
    """Makes a small clip on a small machine count as a long one on a large machine."""
    monkeypatch.setattr(videos, "PART_PIXELS", 1)
    monkeypatch.setattr(os, "cpu_count", lambda: 16)


def read_whole(value):
    video = open_video(medium(value))
    return list(video.frames(range(video.count)))


@pytest.mark.parametrize(
    "settings",
    [
        {"container": "mp4"},
        {"container": "mp4", "x264-params": "open-gop=1:bframes=3:b-adapt=0"},
        {"container": "mp4", "muxing": FRAGMENTED},
        {"container": "mov", "rate": Fraction(30000, 1001)},
        {"container": "mov", "codec": "libx265", "x265-params": "log-level=none"},
        {"container": "matroska", "rate": Fraction(24000, 1001)},
        {"container": "webm", "rate": 60},
        {"container": "webm", "codec": "libvpx", "b": "1M"},
        {"container": "mpegts", "x264-params": "open-gop=1:bframes=3:b-adapt=0"},
        {"container": "mpegts", "muxing": {"mpegts_m2ts_mode": "1"}, "rate": Fraction(30000, 1001)},
        {"container": "mpegts", "codec": "mpeg2video", "bf": "2"},
        {"container": "avi"},
        {"container": "avi", "bf": "0"},
        {"container": "avi", "codec": "mpeg4", "bf": "2"},
        {"container": "avi", "codec": "mjpeg"},
    ],
    ids=str,
)
def test_constant_rate_clips_give_the_frames_that_opencv_does(tmp_path, settings, monkeypatch):
    read_in_parts(monkeypatch)
    data = clip(130, **settings)
    (tmp_path / "clip").write_bytes(data)
    capture = cv2.VideoCapture(str(tmp_path / "clip"))
    video = open_video(medium(data))
    theirs = [capture.read()[1][..., ::-1] for _ in range(130)]
    assert (video.count, video.rate) == (130, pytest.approx(capture.get(cv2.CAP_PROP_FPS), rel=1e-6))
    for numbers in (range(130), [0, 23, 24, 25, 26, 99, 129], [49], [77, 78]):
        ours = list(video.frames(numbers))
        assert list(map(number_of, ours)) == list(numbers)
        assert np.array_equal(ours, [theirs[number] for number in numbers])
        assert np.array_equal([frame for part in video.parts(numbers, never_cancelled) for frame in part.frames], ours)


def test_a_long_file_is_read_in_as_many_parts_as_fit_in_memory(monkeypatch):
    source = medium(clip(130, **{"x264-params": "scenecut=0"}))
    whole = MediaLoader()
    expected = decoded(whole, whole.overview(source))
    alone = whole.video(source).scratch_bytes
    read_in_parts(monkeypatch)
    loader = MediaLoader()
    assert np.array_equal(decoded(loader, loader.overview(source)), expected)
    video = loader.video(source)
    assert len(video.parts(range(0, 130, 25), never_cancelled)) == 6  # These are its keyframes.
    assert len(video.parts(range(130), never_cancelled)) == 1  # One decoder would skip nothing here.
    assert 4 * alone < video.scratch_bytes < 6 * alone
    monkeypatch.setattr(videos, "PARTS_BYTES", 2 * alone)
    assert len(open_video(source).parts(range(0, 130, 25), never_cancelled)) == 2


@pytest.mark.parametrize("container", ["mp4", "webm", "mpegts"])
def test_a_variable_rate_clip_is_sampled_by_time(container):
    times = [*range(0, 1000, 20), *range(1000, 4001, 250)]  # The clip has 50 frames a second at first, and then 4.
    loader = MediaLoader()
    data = clip(len(times), container=container, times=times)
    [window] = loader.windows(medium(data), 1)
    assert [moment.time for moment in window] == [0.25, 1.25, 2.25, 3.25]
    assert [times[number_of(frame)] for frame in decoded(loader, window)] == list(range(0, 4000, 500))


@pytest.mark.parametrize("mirrored", [False, True])
@pytest.mark.parametrize("degrees", [0, 90, 180, 270])
def test_a_rotated_phone_video_is_upright(degrees, mirrored):
    expected = np.rot90(read_whole(clip(2))[1], degrees // 90)[:, :: -1 if mirrored else 1]
    video = open_video(medium(clip(2, turn=(degrees, mirrored))))
    assert video.size == expected.shape[:2]
    assert np.array_equal(next(video.frames([1])), expected)


def test_a_trailer_after_the_last_box_and_a_live_recording_are_whole():
    assert len(read_whole(MP4 + b"\x7f\xff\xff\xffmaker's notes")) == 40
    assert len(read_whole(clip(40, container="webm", muxing={"live": "1"}))) == 40


def test_which_frames_are_sampled():
    assert sampling.overview(1, 30) == [(0, 0)]
    assert sampling.overview(3, 30) == [(0, 1), (2, 2)]
    assert sampling.overview(30, 30) == [(0, 10), (19, 29)]
    assert len(sampling.overview(9000, 30)) == 16
    assert frame_size((720, 1280), 32) == (320, 576)


def test_frame_arrays_are_two_frames_a_second_and_thinned():
    frames = np.stack([numbered_frame(number) for number in range(63)])
    for value in (frames, list(frames)):
        loader = MediaLoader()
        moments = loader.overview(medium(value))
        assert list(map(number_of, decoded(loader, moments))) == list(range(0, 63, 2))
        assert [moment.time for moment in moments[:2]] == [0.5, 2.5]


@pytest.mark.torchvision
@pytest.mark.parametrize("size", [(1280, 720), (97, 211), (20, 14)])
def test_pixel_values_are_those_of_the_reference_processor(size):
    frames = np.stack([photo(*size, seed) for seed in range(6)])
    loader = MediaLoader()
    moments = loader.overview(medium(frames))
    decoded(loader, moments)
    bounds = {"shortest_edge": 4096, "longest_edge": 6 * 200_704}
    processor = transformers.Qwen3VLVideoProcessor(size=bounds, do_sample_frames=False, cap_pixels_per_frame=False)
    theirs = processor(videos=[frames], return_tensors="pt")["pixel_values_videos"]
    assert (
        torch.cat([patches(torch.from_numpy(picture.frames)) for _, picture in moments]) - theirs
    ).abs().max() < 1e-6


def test_a_minute_of_video_is_never_held_at_full_size(monkeypatch):
    """tracemalloc cannot see FFmpeg's buffers, so the full-size frames that are still alive are counted too."""
    monkeypatch.setattr(videos, "PARTS_BYTES", 0)  # Each part holds frames of its own.
    alive = weakref.WeakValueDictionary()
    counts = []
    upright = VideoStream.upright

    def counted(video, frame):
        pixels = upright(video, frame)
        alive[len(counts)] = pixels
        counts.append(len(alive))
        return pixels

    monkeypatch.setattr(VideoStream, "upright", counted)
    loader = MediaLoader()
    data = clip(240, rate=4, size=(1280, 720), preset="ultrafast")
    moments = [moment for window in loader.windows(medium(data), 2) for moment in window]
    tracemalloc.start()
    frames = decoded(loader, moments)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert list(map(number_of, frames)) == list(range(240))
    assert peak < 240 * 1280 * 720 * 3 / 2
    assert max(counts) <= 2


@pytest.mark.parametrize(
    ("value", "cause"),
    [
        (b"", "the file is empty"),
        (MP4[:-9], "cut off"),
        (MP4[: len(MP4) // 2], "cut off"),
        (MP4[:32], "cut off"),
        (clip(40, muxing=FRAGMENTED)[:-900], "cut off"),
        (WEBM[:-200], "cut off"),
        (clip(302, rate=1), "lasts 302.0 s, over the limit of 300 s"),
        (clip(1, size=(4096, 2304), preset="ultrafast"), "4096 x 2304, and the limit is 1 to 8847360 pixels"),
        (b"#EXTM3U\n#EXTINF:1,\nhttp://127.0.0.1:9/a.ts\n", "not an MP4"),
        (b"ffconcat version 1.0\nfile other.mp4\n", "not an MP4"),
        ([], "no frames"),
        ([photo(32, 32), photo(64, 32)], "frame 1 is not the size of frame 0"),
        (np.zeros((8, 8, 3), np.uint8), "frame array must be"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_video_is_refused_by_name(value, cause):
    with pytest.raises(RequestError, match=rf"^videos\[0\]: .*{cause}"):
        read_whole(value)


def test_a_container_that_points_at_another_file_does_not_open_it(tmp_path, monkeypatch):
    """A QuickTime alias names the file that holds the track's data."""

    def resized(data, kind, growth):
        at = data.rindex(kind) - 4
        return data[:at] + (int.from_bytes(data[at : at + 4]) + growth).to_bytes(4) + data[at + 4 :]

    data = clip(5, container="mov")
    (tmp_path / "real.mov").write_bytes(data)
    monkeypatch.chdir(tmp_path)
    record = bytes(10 + 28 + 12 + 64 + 16) + b"\0\1\0\1" + bytes(16) + b"\0\2\0\x0a:real.mov\0\xff\xff\0\0"
    entry = data.rindex(b"dref") + 16
    data = data[:entry] + b"alis" + bytes(4) + record + data[entry + 8 :]
    for kind in (b"alis", b"dref", b"dinf", b"minf", b"mdia", b"trak", b"moov"):
        data = resized(data, kind, len(record))
    with pytest.raises(RequestError, match="no frames"):
        read_whole(data)


def test_a_playlist_in_an_avis_subtitles_is_not_followed():
    def chunk(name, content):
        return name + len(content).to_bytes(4, "little") + content + bytes(len(content) % 2)

    with socket.create_server(("127.0.0.1", 0)) as listener:
        address = f"http://127.0.0.1:{listener.getsockname()[1]}/a.ts"
        playlist = f"#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\n{address}\n#EXT-X-ENDLIST\n".encode()
        data = clip(5, container="avi", codec="mjpeg")
        frames = data.index(b"movi")
        header = data[20 : 20 + int.from_bytes(data[16:20], "little")]
        track = chunk(
            b"LIST", b"strl" + chunk(b"strh", b"txts" + bytes(16) + b"\1\0\0\0" * 2 + bytes(28)) + chunk(b"strf", b"")
        )
        subtitles = chunk(b"01tx", b"GAB2\0\2\0" + bytes(4) + b"\4\0" + len(playlist).to_bytes(4, "little") + playlist)
        movie = b"movi" + subtitles + data[frames + 4 : data.rindex(b"idx1")]
        data = chunk(b"RIFF", b"AVI " + chunk(b"LIST", header + track) + chunk(b"LIST", movie))
        with av.open(io.BytesIO(data), options={"protocol_whitelist": "none"}) as file:
            assert len(file.streams.subtitles) == 1
        assert list(map(number_of, read_whole(data))) == list(range(5))
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()


@settings(max_examples=300, derandomize=True, deadline=None, database=None)
@given(strategies.sampled_from([MP4, WEBM]), strategies.integers(-1400, 700), strategies.binary(max_size=4))
def test_damage_gives_frames_or_a_refusal(data, at, junk):
    at = at % len(data)
    loader = MediaLoader()
    try:
        assert decoded(loader, loader.overview(medium(data[:at] + junk + data[at + len(junk) :])))
    except RequestError as error:
        assert error.location == ("videos", 0)  # noqa: PT017


@pytest.mark.parametrize(("codec", "references"), [("libx264", 16), ("mjpeg", 0)])
def test_a_clip_gets_the_threads_that_fit_in_memory_or_is_refused(monkeypatch, codec, references):
    given = medium(clip(12, container="mov", codec=codec))
    expected = np.stack(list(open_video(given).frames(range(12))))
    frame_bytes = 96 * 64 * 3 // 2
    room_for_two = (references + 2) * frame_bytes + 96 * 64 * videos.CONVERSION_BYTES
    threads = []
    monkeypatch.setattr(VideoStream, "use_threads", lambda _, most: threads.append(most))

    monkeypatch.setattr(videos, "SCRATCH_BYTES", room_for_two + 1)
    video = open_video(given)
    assert np.array_equal(np.stack(list(video.frames(range(12)))), expected)
    assert (video.scratch_bytes, max(threads)) == (room_for_two, 2)

    monkeypatch.setattr(videos, "SCRATCH_BYTES", room_for_two - frame_bytes - 1)
    with pytest.raises(RequestError, match="bytes of memory; use a smaller size"):
        open_video(given)
