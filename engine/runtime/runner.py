"""Runs a forest on the device: as one captured graph if it fits a slab, and otherwise in steps."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from ...platforms import Platform
from ..model.decoder import Decoder, Steps, finish
from .buckets import make_buckets
from .forest import Logits, Read, Segment, text_positions
from .layout import Layout
from .planner import Plan, plan


@dataclass(frozen=True)
class _Graph:
    graph: torch.cuda.CUDAGraph
    tables: Tensor
    outputs: list[Tensor]


class Runner:
    def __init__(self, decoder: Decoder, platform: Platform, max_rows: int, graphs: bool) -> None:
        self.decoder, self.platform = decoder, platform
        self.buckets = make_buckets(max_rows)
        self.graphs: dict[Layout, _Graph] = {}
        if platform.compiled:
            self._warm_up(graphs)

    def run(self, forest: Sequence[Segment]) -> Steps[Logits]:
        """At each yield, the device has at most one step of this pass left to run."""
        planned = plan(forest, self.buckets)
        if captured := self.graphs.get(planned.layout):
            captured.tables.copy_(torch.from_numpy(planned.tables), non_blocking=True)
            captured.graph.replay()
            outputs = captured.outputs
        else:
            outputs = yield from self._paced(self.decoder.forward(planned.layout.view(self._upload(planned))))
        live = [output[: len(reads)] for output, reads in zip(outputs, planned.options, strict=True)]
        return planned.logits([output.cpu().numpy() for output in live])

    def _upload(self, planned: Plan) -> Tensor:
        return torch.from_numpy(planned.tables).to(self.platform.device.place)

    def _paced(self, steps: Steps[list[Tensor]]) -> Steps[list[Tensor]]:
        """Keep the device busy but its queue short, so that other work never waits behind a whole pass."""
        if not self.platform.is_gpu:
            return (yield from steps)
        previous, latest = torch.Event(self.platform.device.place), torch.Event(self.platform.device.place)
        previous.record()
        while True:
            try:
                next(steps)
            except StopIteration as end:
                outputs: list[Tensor] = end.value
                return outputs
            latest.record()
            previous.synchronize()
            previous, latest = latest, previous
            yield

    def _warm_up(self, graphs: bool) -> None:
        """Run every bucket once. The largest goes first, so that the other graphs reuse its memory."""
        pool = torch.cuda.graph_pool_handle() if graphs else None
        for bucket in reversed(self.buckets):
            filler = Segment(np.zeros(1, np.int32), text_positions(0, 1), causal=True, reads=(Read(0, 0, 1),))
            planned = plan([filler], [bucket])
            tables = self._upload(planned)
            batch = planned.layout.view(tables)
            finish(self.decoder.forward(batch))
            if graphs:
                graph = torch.cuda.CUDAGraph()
                with torch.cuda.graph(graph, pool=pool, capture_error_mode="thread_local"):
                    outputs = finish(self.decoder.forward(batch))
                self.graphs[planned.layout] = _Graph(graph, tables, outputs)
