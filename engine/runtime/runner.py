"""Runs a forest on the device: as one captured graph if it fits a slab, and otherwise in steps."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

import torch
from torch import Tensor

from ...platforms import Platform
from ..decisions.errors import RequestError
from ..media.picture import MAX_PATCHES
from ..model.decoder import Decoder, Result, Steps, finish
from .buckets import make_buckets
from .encoder import Encoder
from .forest import Logits, Segment, one_token
from .layout import Layout
from .planner import Inset, plan
from .state_cache import Reuse, StateCache
from .stepping import paced

GRAPH_PAGES = 2048  # a graph has room for 131,072 cached tokens. A pass that loads more runs in steps.
# Short steps need a queue, or the GPU waits for the host. In a long pass attention makes each step long.
MOST_STEPS_AHEAD, ROWS_AHEAD = 8, 131_072


@dataclass(frozen=True)
class _Graph:
    graph: torch.cuda.CUDAGraph
    tables: Tensor
    tokens: Tensor  # a view of the tables
    embeddings: Tensor
    outputs: list[Tensor]


class Runner:
    def __init__(
        self,
        decoder: Decoder,
        encoder: Encoder | None,
        platform: Platform,
        max_rows: int,
        graphs: bool,
        cache_bytes: int = 0,
    ) -> None:
        self.decoder, self.encoder, self.platform = decoder, encoder, platform
        self.buckets = make_buckets(max_rows)
        # What torch holds on a GPU before the state cache and the graphs: this process's weights.
        self.weight_bytes = torch.cuda.memory_allocated(platform.device.place) if platform.is_gpu else None
        self.cache = StateCache(cache_bytes, decoder.bytes_per_slot, decoder.bytes_per_page)
        decoder.reserve(self.cache.slots, self.cache.pages)
        self.graph_pages = min(self.cache.pages, GRAPH_PAGES)
        self.graphs: dict[Layout, _Graph] = {}
        if platform.compiled:
            self._warm_up(graphs)

    def run(self, forest: Sequence[Segment]) -> Steps[Logits]:
        """At each yield, the device has only some tens of milliseconds of this pass left to run."""
        # As a cause, the error would keep the failed pass's memory.
        with suppress(torch.OutOfMemoryError, MemoryError), self.cache.visit(forest) as reuse:
            return (yield from self._run(forest, reuse))
        tokens = sum(tree.size.rows for tree in forest)
        raise RequestError(f"the device ran out of memory on this request's {tokens} tokens", code="out_of_memory")

    def _run(self, forest: Sequence[Segment], reuse: Reuse) -> Steps[Logits]:
        planned = plan(forest, self.buckets, reuse, self.graph_pages)
        if self.encoder and (pictures := dict.fromkeys(inset.picture for each in planned.insets for inset in each)):
            yield from self._paced(self.encoder.encode(pictures), MAX_PATCHES)
        tables = torch.from_numpy(planned.tables)
        if captured := self.graphs.get(planned.layout):
            captured.tables.copy_(tables, non_blocking=True)
            captured.embeddings.copy_(self._embed(captured.tokens, planned.insets[0]))
            captured.graph.replay()
            outputs = captured.outputs
        else:
            batch = planned.layout.view(tables.to(self.platform.device.place))
            hidden = [
                self._embed(slab.tokens, insets) for slab, insets in zip(batch.slabs, planned.insets, strict=True)
            ]
            outputs = yield from self._paced(self.decoder.forward(hidden, batch), planned.layout.own_rows)
        live = [output[: len(reads)] for output, reads in zip(outputs, planned.options, strict=True)]
        return planned.logits([output.cpu().numpy() for output in live])

    def _embed(self, tokens: Tensor, insets: Sequence[Inset]) -> Tensor:
        embeddings = self.decoder.embed(tokens)
        for inset in insets:
            assert self.encoder, "an engine with no vision tower refuses media"
            embeddings[inset.rows] = self.encoder.features[inset.picture][inset.tokens]
        return embeddings

    def _paced(self, steps: Steps[Result], rows: int) -> Steps[Result]:
        ahead = min(MOST_STEPS_AHEAD, max(1, ROWS_AHEAD // rows))
        return paced(steps, self.platform.device.place, ahead) if self.platform.is_gpu else steps

    def _warm_up(self, graphs: bool) -> None:
        """Run every bucket once. The largest goes first, so that the other graphs reuse its memory."""
        if self.encoder:
            self.encoder.warm_up()
        place, pool = self.platform.device.place, torch.cuda.graph_pool_handle() if graphs else None
        shared_input = self.decoder.embed(torch.zeros(self.buckets[-1].rows, dtype=torch.int32, device=place))
        for bucket in reversed(self.buckets):
            planned = plan([one_token()], [bucket], graph_pages=self.graph_pages)
            tables, embeddings = torch.from_numpy(planned.tables).to(place), shared_input[: bucket.rows]
            batch = planned.layout.view(tables)
            finish(self.decoder.forward([embeddings], batch))
            if graphs:
                graph = torch.cuda.CUDAGraph()
                with torch.cuda.graph(graph, pool=pool, capture_error_mode="thread_local"):
                    outputs = finish(self.decoder.forward([embeddings], batch))
                self.graphs[planned.layout] = _Graph(graph, tables, batch.slabs[0].tokens, embeddings, outputs)
