"""Timing a prefill's projections alone in the vendor's BLAS, as a yardstick for a prefill at the same precision."""

import math
from collections.abc import Callable, Mapping
from functools import lru_cache
from itertools import repeat
from typing import NamedTuple

import torch
from torch import Tensor

from oneread.engine import BaselineModel
from oneread.platforms.host import reuse_large_blocks

from .results import Timing
from .timing import fastest, time_calls

Multiply = Callable[[Tensor, Tensor], Tensor]
COPIES = 4  # The layers rotate through this many copies of each weight, so that none stays in the device's cache.
INT8_ALIGNMENT = 8  # torch._int_mm needs a weight's number of rows to be a multiple of this.


class Projections(NamedTuple):
    """One prefill's GEMMs. This can be sent to another process."""

    layers: tuple[tuple[tuple[int, int], ...], ...]  # the shapes of each layer's weights
    tokens: int
    int8: bool
    dtype: torch.dtype
    device: torch.device

    @classmethod
    def of(cls, model: BaselineModel, tokens: int, int8: bool) -> "Projections":
        return cls(tuple(map(tuple, model.projection_shapes())), tokens, int8, model.dtype, model.device)


def time_projections(model: BaselineModel, tokens: int, int8: bool) -> Timing:
    project = _prepared(Projections.of(model, tokens, int8))
    return time_calls(lambda _: project(), repeat(None))


def project_once(projections: Projections, threads: int) -> None:
    """This is for a process of its own, which keeps the weights from one call to the next."""
    torch.set_num_threads(threads)
    _prepared_once(projections)()


@lru_cache(maxsize=1)
def _prepared_once(projections: Projections) -> Callable[[], None]:
    reuse_large_blocks()  # The engine's process does the same.
    return _prepared(projections)


def _prepared(projections: Projections) -> Callable[[], None]:
    """Return a function that runs them all, and returns when the device has finished."""
    layers, tokens, int8, dtype, device = projections

    def random(rows: int, columns: int, spread: float) -> Tensor:
        """The values must be realistic, because a GEMM on zeros draws less power and so runs faster."""
        values = torch.randn(rows, columns, dtype=dtype, device=device)
        return values.mul_(32).clamp_(-127, 127).to(torch.int8) if int8 else values.mul_(spread)

    def weight(rows: int, columns: int) -> Tensor:
        return random(rows + (-rows % INT8_ALIGNMENT if int8 else 0), columns, columns**-0.5).T

    shapes = {shape for layer in layers for shape in layer}
    weights = {shape: [weight(*shape) for _ in range(COPIES)] for shape in shapes}
    inputs = {width: random(tokens, width, 1) for _, width in shapes}
    multiply: Multiply = torch._int_mm if int8 else torch.mm
    if device.type == "cpu" and not int8 and _onednn_is_faster(inputs, weights):
        weights = {shape: [_prepacked(copy, tokens) for copy in copies] for shape, copies in weights.items()}
        multiply = _onednn_multiply

    def project() -> None:
        for index, layer in enumerate(layers):
            for shape in layer:
                multiply(inputs[shape[1]], weights[shape][index % COPIES])

    return _captured(project) if device.type == "cuda" else project


def _onednn_is_faster(inputs: Mapping[int, Tensor], weights: Mapping[tuple[int, int], list[Tensor]]) -> bool:
    """Whether oneDNN, with weights in its own layout, beats `torch.mm` on the largest shape."""
    shape = max(weights, key=math.prod)
    x = inputs[shape[1]]
    weight = weights[shape][0]
    if not torch.backends.mkldnn.is_available():
        return False
    if x.dtype == torch.bfloat16 and not torch.ops.mkldnn._is_mkldnn_bf16_supported():
        return False
    packed = _prepacked(weight, len(x))
    return fastest({True: lambda: _onednn_multiply(x, packed), False: lambda: torch.mm(x, weight)})


def _prepacked(transposed: Tensor, tokens: int) -> Tensor:
    packed: Tensor = torch.ops.mkldnn._reorder_linear_weight(transposed.T, tokens)
    return packed


def _onednn_multiply(x: Tensor, packed: Tensor) -> Tensor:
    product: Tensor = torch.ops.mkldnn._linear_pointwise(x, packed, None, "none", [], "")
    return product


def _captured(work: Callable[[], None]) -> Callable[[], None]:
    """Capture the work in a graph, and return a function that replays it and waits for the device."""
    work()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        work()

    def replay() -> None:
        graph.replay()
        torch.cuda.synchronize()

    return replay
