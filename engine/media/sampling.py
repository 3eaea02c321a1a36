"""Which frames of a video the model sees. It reads them in pairs."""

import math

import numpy as np

SAMPLE_RATE = 2  # frames a second, for questions about the whole video
MIN_FRAMES, MAX_FRAMES = 4, 32

Pair = tuple[int, int]


def overview(count: int, rate: float) -> list[Pair]:
    """Frames spread evenly from the first to the last."""
    taken = min(max(math.floor(count / rate * SAMPLE_RATE), MIN_FRAMES), MAX_FRAMES, count)
    return _pairs(np.linspace(0, count - 1, taken).round().astype(int).tolist(), least=2)


def windows(count: int, rate: float, pairs_per_second: int) -> list[list[Pair]]:
    """For Track: frames at a steady pace, in consecutive windows that are each read as a state of their own."""
    step = rate / (2 * pairs_per_second)
    frames = [min(count - 1, round(index * step)) for index in range(max(1, math.floor(count / step)))]
    return [_pairs(frames[first : first + MAX_FRAMES], MIN_FRAMES) for first in range(0, len(frames), MAX_FRAMES)]


def _pairs(frames: list[int], least: int) -> list[Pair]:
    padded = frames + frames[-1:] * max(len(frames) % 2, least - len(frames))
    return list(zip(padded[::2], padded[1::2], strict=True))
