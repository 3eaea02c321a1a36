"""Work that pauses, so that other work can get in between."""

from collections import deque
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager

import torch

from ..model.decoder import Result, Steps


def each_step_in(context: Callable[[], AbstractContextManager[None]], steps: Steps[Result]) -> Steps[Result]:
    while True:
        with context():
            try:
                next(steps)
            except StopIteration as end:
                result: Result = end.value
                return result
        yield


def paced(steps: Steps[Result], place: torch.device, ahead: int) -> Steps[Result]:
    """Keep the GPU busy but its queue short: at each pause it has at most `ahead` steps left to run."""
    queued = deque[torch.Event]()

    @contextmanager
    def pacing() -> Iterator[None]:
        yield
        queued.append(torch.Event(place))
        queued[-1].record()
        if len(queued) > ahead:
            queued.popleft().synchronize()

    return each_step_in(pacing, steps)
