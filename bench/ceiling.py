"""The projections of a pass alone, in the vendor's BLAS. No engine can be much faster at this precision."""

from collections.abc import Callable
from itertools import repeat

import torch
import torch.nn.functional as F

from ..engine.model.config import DecoderConfig, LayerType
from ..platforms import Platform
from .timing import Timing, time_calls

COPIES = 4  # of each weight, taken in turn, so that none stays in the cache


def time_projections(config: DecoderConfig, platform: Platform, tokens: int) -> Timing:
    def random(*shape: int) -> torch.Tensor:  # zeros would draw less power, and so run faster
        return torch.randn(shape, dtype=platform.dtype, device=platform.device.place)

    layers = [_fused_shapes(config, kind) for kind in config.layer_types]
    shapes = {shape for layer in layers for shape in layer}
    weights = {shape: [random(*shape) * shape[1] ** -0.5 for _ in range(COPIES)] for shape in shapes}
    inputs = {width: random(tokens, width) for _, width in shapes}

    def project() -> None:
        for index, layer in enumerate(layers):
            for shape in layer:
                F.linear(inputs[shape[1]], weights[shape][index % COPIES])

    run = _captured(project) if platform.is_gpu else project
    return time_calls(lambda _: run(), repeat(None))


def _fused_shapes(config: DecoderConfig, kind: LayerType) -> list[tuple[int, int]]:
    """A layer's four GEMMs, with the projections that share an input joined as the engine joins them."""
    matrices = {name: shape for name, shape in config.layer_shapes(kind).items() if len(shape) == 2}
    *inputs, out = (shape for name, shape in matrices.items() if not name.startswith("mlp."))
    hidden, inner = config.hidden_size, config.intermediate_size
    return [(sum(shape[0] for shape in inputs), hidden), (hidden, out[1]), (2 * inner, hidden), (hidden, inner)]


def _captured(work: Callable[[], None]) -> Callable[[], None]:
    work()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        work()

    def replay() -> None:
        graph.replay()
        torch.cuda.synchronize()

    return replay
