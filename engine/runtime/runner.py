"""Runs a forest on the device: as one captured graph if it fits a slab, and otherwise in steps."""

from collections.abc import Iterator, Sequence
from contextlib import suppress

import torch
from torch import Tensor

from ...platforms import Platform
from ..decisions.errors import RequestError
from ..media.picture import MAX_PATCHES
from ..model.decoder import Decoder, Result, Steps, finish
from .buckets import make_buckets
from .encoder import Encoder
from .forest import Logits, Segment, one_token
from .graph import Graph
from .layout import Layout
from .planner import Inset, Plan, plan
from .state_cache import Reuse, StateCache
from .stepping import paced

GRAPH_PAGES = 2048  # a graph has room for 131,072 cached tokens. A pass that loads more runs in steps.
# Short steps need a queue, or the GPU waits for the host. In a long pass attention makes each step long.
MOST_STEPS_AHEAD, ROWS_AHEAD = 8, 65_536


class Runner:
    def __init__(
        self,
        decoder: Decoder,
        encoder: Encoder | None,
        platform: Platform,
        max_rows: int,
        graphs: bool,
        cache_bytes: int = 0,
        step_rows: int = 0,
    ) -> None:
        """A graph has up to `max_rows`. Larger work runs in slabs of that size, or of `step_rows` if that is more."""
        self.decoder, self.encoder, self.platform = decoder, encoder, platform
        batched = make_buckets(max_rows)
        self.capacity = batched[-1]
        self.buckets = (*batched, *(bucket for bucket in make_buckets(step_rows) if bucket.rows > max_rows))
        # What torch holds on a GPU before the state cache and the graphs: this process's weights.
        self.weight_bytes = torch.cuda.memory_allocated(platform.device.place) if platform.is_gpu else None
        self.cache = StateCache(cache_bytes, decoder.bytes_per_slot, decoder.bytes_per_page)
        decoder.reserve(self.cache.slots, self.cache.pages)
        self.graph_pages = min(self.cache.pages, GRAPH_PAGES)
        self.graphs: dict[Layout, Graph] = {}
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
        if graph := self.graphs.get(planned.layout):
            return planned.logits([graph(planned.tables, self._shown(planned.insets[0]))])
        outputs = yield from self._paced(self._forward(planned), planned.layout.own_rows)
        live = [output[: len(reads)] for output, reads in zip(outputs, planned.options, strict=True)]
        return planned.logits([output.cpu().numpy() for output in live])

    def _forward(self, planned: Plan) -> Steps[list[Tensor]]:
        batch = planned.layout.view(torch.from_numpy(planned.tables).to(self.platform.device.place))
        hidden = [self.decoder.embed(slab.tokens) for slab in batch.slabs]
        for embeddings, insets in zip(hidden, planned.insets, strict=True):
            for rows, features in self._shown(insets):
                embeddings[rows] = features
        return self.decoder.forward(hidden, batch)

    def _shown(self, insets: Sequence[Inset]) -> Iterator[tuple[slice, Tensor]]:
        for inset in insets:
            assert self.encoder, "an engine with no vision tower refuses media"
            yield inset.rows, self.encoder.features[inset.picture][inset.tokens]

    def _paced(self, steps: Steps[Result], rows: int) -> Steps[Result]:
        ahead = min(MOST_STEPS_AHEAD, max(1, ROWS_AHEAD // rows))
        return paced(steps, self.platform.device.place, ahead) if self.platform.is_gpu else steps

    def _warm_up(self, graphs: bool) -> None:
        """Run every bucket once. The largest goes first, so that the other graphs reuse its memory."""
        if self.encoder:
            self.encoder.warm_up()
        pool = torch.cuda.graph_pool_handle() if graphs else None
        picture_rows = self.platform.empty(self.capacity.rows, self.decoder.embedding.shape[1])
        for bucket in reversed(self.buckets):
            planned = plan([one_token()], [bucket], graph_pages=self.graph_pages)
            if graphs and bucket.fits(self.capacity):
                self.graphs[planned.layout] = Graph(self.decoder, planned, picture_rows, pool)
            else:
                finish(self._forward(planned))
