"""Graphs for the part of a decision head that has many small kernels, which the host would be too slow to launch."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager

from torch import Tensor

from .capture import Capturable, GraphCapturer


class HeadGraphs:
    def __init__(self) -> None:
        self.by_layout: dict[Hashable, _Graph] = {}
        self._capturer: GraphCapturer | None = None

    @contextmanager
    def capturing(self, capturer: GraphCapturer) -> Iterator[None]:
        """Within this block, each new layout gets a graph."""
        self._capturer = capturer
        try:
            yield
        finally:
            self._capturer = None

    def run(self, layout: Hashable, work: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
        """Return work(*inputs), from a graph if there is one. The next graph that runs may overwrite the result.

        Calls with equal layouts must have inputs of the same shapes, and launch the same kernels.
        """
        if self._capturer and layout not in self.by_layout:
            self.by_layout[layout] = _Graph(work, inputs, self._capturer)
        graph = self.by_layout.get(layout)
        return graph.replay(inputs) if graph else work(*inputs)


class _Graph:
    def __init__(self, work: Callable[..., Tensor], inputs: Sequence[Tensor], capturer: GraphCapturer) -> None:
        self._inputs = [tensor.clone() for tensor in inputs]
        self._output: Tensor

        def run() -> None:
            self._output = work(*self._inputs)

        self._work = Capturable(run)
        capturer.capture([self._work])

    def replay(self, inputs: Sequence[Tensor]) -> Tensor:
        for own, given in zip(self._inputs, inputs, strict=True):
            own.copy_(given)
        self._work.launch()
        return self._output
