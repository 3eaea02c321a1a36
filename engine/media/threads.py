"""Spreading the work on one file over threads. Pillow, numpy, torch and hashlib let the others run while they work.

The threads belong to the file's job, and end with it. So no job ever queues behind another's parts.
"""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

MAX_THREADS = 8
NAME = "oneread-pixels"

Part = TypeVar("Part")
Result = TypeVar("Result")


def thread_count(most: int = MAX_THREADS) -> int:
    """One job takes at most half of the cores, which leaves some for other requests."""
    return max(1, min(most, MAX_THREADS, (os.cpu_count() or 1) // 2))


def for_each(work: Callable[[Part], object], parts: Sequence[Part]) -> None:
    """Work on several parts at a time. After an error, the parts that have not started are dropped."""
    count = thread_count(len(parts))
    if count == 1:
        for part in parts:
            work(part)
    else:
        with ThreadPoolExecutor(count, NAME) as threads:
            list(threads.map(work, parts))


def meanwhile(work: Callable[[], Result]) -> Future[Result]:
    """Start the work on a thread of its own."""
    thread = ThreadPoolExecutor(1, NAME)
    result = thread.submit(work)
    thread.shutdown(wait=False)
    return result


def overlapped(work: Callable[[Part], Result], parts: Iterable[Part]) -> Iterator[Result]:
    """Like `map`, but another thread works on each part while this one makes the next. At most two parts are held."""
    handed: list[Part] = []  # The pool would keep an argument for a moment after its work has ended.
    running: Future[Result] | None = None
    with ThreadPoolExecutor(1, NAME) as thread:
        for part in parts:
            finished = [running.result()] if running else []
            handed.append(part)
            running = thread.submit(lambda: work(handed.pop()))
            yield from finished
        if running:
            yield running.result()
