"""Timing calls. After a warm-up, a figure is the median, the 90th percentile and the longest of the timed calls."""

import math
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple, TypeVar

import numpy as np

from .results import Timing

CALLS = 20
# Calls that each take longer than SLOW_SECONDS are timed only SLOW_CALLS times.
SLOW_CALLS = 3
SLOW_SECONDS = 2.0

Input = TypeVar("Input")
Name = TypeVar("Name")


class Span(NamedTuple):
    """When a call began and ended, by `time.perf_counter`. All of a machine's processes share that clock."""

    start: float
    end: float

    @property
    def seconds(self) -> float:
        return self.end - self.start


def time_calls(call: Callable[[Input], object], inputs: Iterator[Input]) -> Timing:
    """`call` must return only when the device has finished."""
    [seconds] = _repeated(lambda argument: [_seconds(call, argument)], inputs)
    return summarise(seconds)


def time_by_turns(
    calls: Sequence[Callable[[Input], object]], inputs: Iterator[Input], pause_seconds: float = 0
) -> list[list[float]]:
    """Return each call's seconds. They take turns, so that a slow spell of the machine falls on all of them."""

    def after_a_pause(call: Callable[[Input], object], argument: Input) -> float:
        time.sleep(pause_seconds)
        return _seconds(call, argument)

    return _repeated(lambda argument: [after_a_pause(call, argument) for call in calls], inputs)


def time_beside(call: Callable[[Input], object], inputs: Iterator[Input], long_inputs: Iterator[Input]) -> Timing:
    """Time calls, one after another, for as long as another thread's long call is running."""
    seconds: list[float] = []
    with ThreadPoolExecutor(1) as other_caller:
        while len(seconds) < CALLS:
            long_call = other_caller.submit(call, next(long_inputs))
            while not long_call.done():
                seconds.append(_seconds(call, next(inputs)))
            long_call.result()
    return summarise(seconds)


def fastest(calls: Mapping[Name, Callable[[], object]]) -> Name:
    """Choose among ways to do one thing, by each one's best time. They take turns, so that a busy spell slows all."""
    best = dict.fromkeys(calls, math.inf)
    for _ in range(SLOW_CALLS):
        for name, call in calls.items():
            best[name] = min(best[name], _seconds(lambda call: call(), call))
    return min(best, key=best.__getitem__)


def summarise(seconds: Sequence[float]) -> Timing:
    p50, p90, longest = (np.percentile(seconds, [50, 90, 100]) * 1e3).round(3).tolist()
    return Timing(calls=len(seconds), p50_ms=p50, p90_ms=p90, max_ms=longest)


def _repeated(turn: Callable[[Input], list[float]], inputs: Iterator[Input]) -> list[list[float]]:
    """Warm up, and then repeat a turn that times one or more calls. Returns each call's seconds."""
    if min(turn(next(inputs))) <= SLOW_SECONDS:  # A quick call is warmed up twice, and a slow one once.
        turn(next(inputs))
    turns: list[list[float]] = []
    while len(turns) < (SLOW_CALLS if turns and min(map(min, turns)) > SLOW_SECONDS else CALLS):
        turns.append(turn(next(inputs)))
    return [list(seconds) for seconds in zip(*turns, strict=True)]


def _seconds(call: Callable[[Input], object], argument: Input) -> float:
    started = time.perf_counter()
    call(argument)
    return time.perf_counter() - started
