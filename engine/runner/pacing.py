"""Keeps the GPU's queue short, so that a new request can start soon. Work that has been queued cannot be overtaken."""

from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

import torch

from oneread.engine.model.decoder import Decoder
from oneread.engine.resumable import Result, Resumable, each_step_in

# One step of a captured prefill multiplies about this many bytes of weights by rows. It comes from the 27B model in
# int8, whose 25 GB take an H200 about 50 microseconds for each row, so that a step takes about 8 ms.
STEP_WORK = 4 * 10**12

# An eager step is a part of one layer. Short ones need several in the queue, or the GPU waits for the host. In a long
# prefill, attention makes each step long, so fewer are queued.
STEPS_AHEAD = (2, 8)
ROWS_AHEAD = 32_768


def step_rows(decoder: Decoder) -> int:
    """The most rows that go through all the layers in one step."""
    return max(1, STEP_WORK // decoder.layer_bytes)


def eager_steps_ahead(rows: int) -> int:
    fewest, most = STEPS_AHEAD
    return min(most, max(fewest, ROWS_AHEAD // rows))


class Pacer:
    """It counts the queued steps of all prefills together."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._has_queue = device.type != "cpu"
        self._queued = deque[torch.Event]()

    def paced(self, steps: Resumable[Result], steps_ahead: int) -> Resumable[Result]:
        """The same work. After launching a step, it waits until at most `steps_ahead` are unfinished."""
        return each_step_in(partial(self._pacing, steps_ahead), steps) if self._has_queue else steps

    @contextmanager
    def _pacing(self, steps_ahead: int) -> Iterator[None]:
        yield
        self._queued.append(torch.Event(self._device))
        self._queued[-1].record()
        while len(self._queued) > steps_ahead:
            self._queued.popleft().synchronize()
