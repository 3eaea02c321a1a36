"""Capturing work as CUDA or HIP graphs. All of it happens at start-up, while no other thread uses the GPU."""

from collections.abc import Callable, Sequence

import torch

from oneread.errors import StartupError
from oneread.platforms import Platform


class Capturable:
    """Work that launches the same kernels on the same tensors each time."""

    def __init__(self, work: Callable[[], None]) -> None:
        # Capturing replaces this with the graph's replay. That also ends the reference cycle from the work to its
        # owner, which would keep a closed engine's weights on the GPU.
        self.launch = work


class GraphCapturer:
    """Its graphs share one pool of memory, so a tensor that one graph allocates lasts only until another runs."""

    def __init__(self, platform: Platform) -> None:
        self._group = platform.group
        self._pool = torch.cuda.graph_pool_handle()
        self._stream = torch.cuda.Stream(platform.device.torch_device)

    def capture(self, capturables: Sequence[Capturable]) -> None:
        """Each runs once first, because nothing can be compiled during a capture."""
        torch.cuda.synchronize()
        with torch.cuda.stream(self._stream):  # A vendor library may have to set itself up for each stream.
            for capturable in capturables:
                capturable.launch()
        torch.cuda.synchronize()
        if self._group:
            self._group.prepare_for_capture()
        for capturable in capturables:
            capturable.launch = self._graph_of(capturable.launch).replay

    def _graph_of(self, work: Callable[[], None]) -> torch.cuda.CUDAGraph:
        graph = torch.cuda.CUDAGraph()
        try:
            with torch.cuda.graph(graph, self._pool, self._stream, capture_error_mode="thread_local"):
                work()
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as error:
            cause = str(error).strip().partition("\n")[0]
            raise StartupError(f"a graph could not be captured ({cause}). Pass --enforce-eager.") from error
        return graph
