"""A large image is converted and resized in bands of rows, and gets the same bits as if it were processed whole."""

import io
import os
import threading
from concurrent.futures import CancelledError

import numpy as np
import pytest
from PIL import Image, ImageCms

from oneread.engine.decisions.attachments import MediaSource
from oneread.engine.families.startlux import state_block
from oneread.engine.media import images, pixels, threads
from oneread.engine.media.jobs import never_cancelled
from support.media import saved
from support.serving import TIMEOUT


@pytest.fixture(autouse=True)
def sixteen_cores(monkeypatch):
    monkeypatch.setattr(os, "cpu_count", lambda: 16)
    monkeypatch.setattr(pixels, "SMALLEST_STRIP_PIXELS", 1)


def noise(width, height, mode="RGBA"):
    return Image.fromarray(np.random.default_rng(0).integers(0, 256, (height, width, 4), np.uint8)).convert(mode)


def check(data, size, monkeypatch):
    medium = MediaSource(("images", 0), data, False, None)
    still = images.ImageReader(medium)
    whole = still.decode()
    monkeypatch.setattr(images, "BAND_PIXELS", 7 * still.size[1])
    resizer = pixels.BandResizer(still.size, size)
    heights = []
    still.for_each_band(lambda top, band: (heights.append(band.height), resizer.add(top, band)), never_cancelled)
    assert max(heights) == 7
    assert np.array_equal(resizer.result(), pixels.resized(whole, size))
    exhibit = state_block.StateImage(medium)
    exhibit.job().run(never_cancelled)
    expected = Image.fromarray(whole).resize(exhibit.picture.size[::-1], Image.Resampling.BICUBIC)
    assert np.array_equal(exhibit.picture.frames[0], expected)


@pytest.mark.parametrize("orientation", range(1, 9))
def test_every_orientation(orientation, monkeypatch):
    exif = Image.Exif()
    exif[0x112] = orientation
    check(saved(noise(150, 101), exif=exif), (32, 64), monkeypatch)


@pytest.mark.parametrize(
    ("mode", "kind", "options"),
    [
        ("P", "PNG", {"transparency": 3}),
        ("LA", "PNG", {}),
        ("I;16", "PNG", {"transparency": 9}),
        ("1", "PNG", {}),
        ("CMYK", "JPEG", {"progressive": True}),
        ("RGBA", "WEBP", {}),
        ("P", "GIF", {"transparency": 3}),
        ("RGB", "TIFF", {"tiffinfo": {0x112: 6}}),
    ],
)
def test_every_mode(mode, kind, options, monkeypatch):
    check(
        saved(noise(150, 101, "L" if mode == "I;16" else "RGBA").convert(mode), kind, **options), (32, 64), monkeypatch
    )


@pytest.mark.parametrize(
    ("source", "size"),
    [
        ((301, 400), (96, 128)),
        ((400, 301), (128, 96)),
        ((400, 96), (128, 96)),
        ((96, 400), (96, 128)),
        ((3000, 16), (640, 4)),
        ((3000, 16), (2900, 32)),
        ((16, 3000), (4, 640)),
        ((3000, 50), (1500, 32)),
        ((120, 701), (64, 333)),
        ((64, 320), (64, 320)),
    ],
)
def test_every_shape(source, size, monkeypatch):
    check(saved(noise(*source[::-1], "RGB")), size, monkeypatch)


def cmyk_profile():
    """An ICC profile with one table from CMYK to Lab, which has a random colour at each of its 16 corners."""
    ramp = bytes(range(256))
    matrix = (np.eye(3) * 2**16).astype(">i4").tobytes()
    table = b"mft1\0\0\0\0\4\3\2\0" + matrix + ramp * 4 + np.random.default_rng(0).bytes(16 * 3) + ramp * 3
    header = (144 + len(table)).to_bytes(4) + b"\0\0\0\0\2\0\0\0prtrCMYKLab " + bytes(12) + b"acsp"
    return header.ljust(128, b"\0") + b"\0\0\0\1A2B0" + (144).to_bytes(4) + len(table).to_bytes(4) + table


def test_a_cmyk_profile_is_applied_to_every_band(monkeypatch):
    image = noise(150, 101, "CMYK")
    data = saved(image, "TIFF", icc_profile=cmyk_profile())
    srgb = ImageCms.createProfile("sRGB")
    expected = ImageCms.profileToProfile(image, io.BytesIO(cmyk_profile()), srgb, outputMode="RGB")
    assert not np.array_equal(expected, image.convert("RGB"))
    assert np.array_equal(images.ImageReader(MediaSource(("images", 0), data, False, None)).decode(), expected)
    check(data, (32, 64), monkeypatch)


def test_an_image_stops_between_its_bands(monkeypatch):
    monkeypatch.setattr(images, "BAND_PIXELS", 150)
    still = images.ImageReader(MediaSource(("images", 0), saved(noise(150, 101)), False, None))
    tops = []

    def stop_after_the_fifth():
        if len(tops) >= 5:
            raise CancelledError

    with pytest.raises(CancelledError):
        still.for_each_band(lambda top, _: tops.append(top), stop_after_the_fifth)
    assert 5 <= len(tops) < 5 + threads.MAX_THREADS


@pytest.mark.parametrize(("cores", "count"), [(None, 1), (2, 1), (8, 4), (192, 8)])
def test_a_job_works_on_up_to_half_of_the_cores(cores, count, monkeypatch):
    monkeypatch.setattr(os, "cpu_count", lambda: cores)
    together = threading.Barrier(count, timeout=TIMEOUT)
    used = set()
    threads.for_each(lambda _: (used.add(threading.get_ident()), together.wait()), range(3 * count))
    assert len(used) == count


def test_overlapped_work_keeps_its_order_and_few_parts():
    done = []

    def parts():
        for number in range(20):
            assert number - len(done) <= 1
            yield number

    assert list(threads.overlapped(lambda number: done.append(number) or -number, parts())) == [*range(0, -20, -1)]
