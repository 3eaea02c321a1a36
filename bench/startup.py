"""Timing a start from the files on disk, in a new process, beside the time that it takes just to read those files."""

import os
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from tempfile import TemporaryDirectory

from oneread.engine import Engine, check_at_startup

from .results import Startup
from .timing import SLOW_CALLS, summarise
from .workloads import NO_THOUGHT, SHORT

STARTS = SLOW_CALLS
READ_BYTES = 2**24


def time_startup(start: Callable[[], Engine], folder: Path, starts: int) -> Iterator[Startup]:
    """A first start has empty caches of kernels, tuning tables and digests. A second has what the first left there.

    Each pair of starts takes minutes, so the figures so far are yielded after each.
    """
    files = sorted(folder.glob("*.safetensors"))
    files_gib = round(sum(path.stat().st_size for path in files) / 2**30, 2)
    reads: list[float] = []
    firsts: list[float] = []
    seconds: list[float] = []
    for _ in range(starts):
        reads.append(_time_reading(files))
        with TemporaryDirectory() as caches:
            firsts.append(_time_start(start, files, caches))
            seconds.append(_time_start(start, files, caches))
        yield Startup(files_gib=files_gib, read=summarise(reads), first=summarise(firsts), second=summarise(seconds))


def _time_reading(files: Sequence[Path]) -> float:
    _evict(files)
    buffer = bytearray(READ_BYTES)
    started = time.perf_counter()
    for path in files:
        with path.open("rb", buffering=0) as file:
            while file.readinto(buffer):
                pass
    return time.perf_counter() - started


def _time_start(start: Callable[[], Engine], files: Sequence[Path], caches: str) -> float:
    _evict(files)
    started = time.perf_counter()
    with ProcessPoolExecutor(1, get_context("spawn")) as process:
        return process.submit(_first_answer, start, caches).result() - started


def _first_answer(start: Callable[[], Engine], caches: str) -> float:
    """Returns the moment of the first answer. All of a machine's processes share that clock."""
    # The hub's library has read these variables by now, so it still finds the files that it downloaded.
    os.environ.update(XDG_CACHE_HOME=caches, TRITON_CACHE_DIR=str(Path(caches, "triton")))
    with start() as engine:
        check_at_startup(engine)
        engine.core.respond(NO_THOUGHT | next(SHORT.requests()), strict=True)
        return time.perf_counter()


def _evict(files: Sequence[Path]) -> None:
    """Drop the files from the operating system's page cache, so that they must come from the disk."""
    for path in files:
        with path.open("rb") as file:
            os.fsync(file.fileno())  # A page that has not been written yet cannot be dropped.
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
