"""How every figure is taken: two warm-up calls, then the median and 90th percentile of the timed ones."""

import time
from collections.abc import Callable, Iterator, Sequence
from typing import TypedDict, TypeVar

import numpy as np

WARM_UP_CALLS = 2
CALLS = 20
SLOW_CALLS, SLOW_SECONDS = 3, 2.0  # fewer calls will do when each takes longer than this

Input = TypeVar("Input")


class Timing(TypedDict):
    calls: int
    p50_ms: float
    p90_ms: float


def time_calls(call: Callable[[Input], object], inputs: Iterator[Input]) -> Timing:
    """`call` must return only when the device has finished."""
    for _ in range(WARM_UP_CALLS):
        call(next(inputs))
    seconds: list[float] = []
    while len(seconds) < (SLOW_CALLS if seconds and min(seconds) > SLOW_SECONDS else CALLS):
        argument = next(inputs)
        started = time.perf_counter()
        call(argument)
        seconds.append(time.perf_counter() - started)
    return summarise(seconds)


def summarise(seconds: Sequence[float]) -> Timing:
    p50, p90 = np.percentile(seconds, [50, 90]) * 1e3
    return Timing(calls=len(seconds), p50_ms=round(float(p50), 3), p90_ms=round(float(p90), 3))
