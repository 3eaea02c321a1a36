"""Runs planned prefills on the decoder, as captured graphs or eagerly. It knows nothing of requests."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from oneread.engine.batching.buckets import make_buckets
from oneread.engine.batching.layout import Layout
from oneread.engine.batching.planner import LEVELS, Plan, plan_in_steps
from oneread.engine.batching.prefix_cache import NO_RESERVE, CachePlan, Reserve
from oneread.engine.batching.segments import BatchSize, Ints, Segment, one_token
from oneread.engine.model.decoder import Decoder
from oneread.engine.resumable import Resumable, finish

from .capture import GraphCapturer
from .decode_runner import DecodeRunner
from .graph import PictureEmbeddings, PrefillGraph
from .pacing import Pacer, eager_steps_ahead
from .piecewise import SharedHidden
from .transfers import Download, download

GRAPH_PAGES = 2048  # A graph has room for 131,072 cached tokens. A prefill that loads more runs eagerly.

# It takes the decoder's output for each micro-batch, and returns that micro-batch's logits.
ToLogits = Callable[[list[Tensor]], list[Tensor]]


def no_logits(outputs: list[Tensor]) -> list[Tensor]:
    return [output[:0] for output in outputs]


@dataclass(frozen=True)
class RunnerConfig:
    """All that is allocated, compiled or captured at start-up follows from this."""

    max_rows: int  # of the largest graph
    max_eager_rows: int = 0  # A larger prefill runs in micro-batches of this size, or of `max_rows` if that is more.
    graphs: bool = False
    levels: int = LEVELS
    slots: int = 0  # of the prefix cache
    pages: int = 0
    prefix_caching: bool = True
    thoughts: int = 0  # the most sequences that decode at once
    reserve: Reserve = NO_RESERVE


class Executor:
    def __init__(self, decoder: Decoder, config: RunnerConfig) -> None:
        self.decoder = decoder
        self.platform = decoder.platform
        self.config = config
        batched = make_buckets(config.max_rows)
        self.largest_batch = batched[-1]
        self.buckets = (
            *batched,
            *(bucket for bucket in make_buckets(config.max_eager_rows) if bucket.rows > config.max_rows),
        )
        # Before the prefix cache and the graphs are allocated, all that torch holds on a GPU is the weights.
        self.weight_bytes = (
            torch.cuda.memory_allocated(self.platform.device.torch_device) if self.platform.is_gpu else None
        )
        decoder.reserve(config.slots, config.pages)
        self.pacer = Pacer(self.platform.device.torch_device)
        self.graphs: dict[Layout, PrefillGraph] = {}
        self.capturer = GraphCapturer(self.platform) if config.graphs and self.platform.compiled else None
        if self.platform.compiled:
            self._warm_up()
        self.decode_runner = self._make_decode_runner() if config.thoughts else None

    def free_memory(self) -> int:
        return self.platform.free_memory()

    def plan(
        self, trees: Sequence[Segment], cache_plan: CachePlan | None = None, bucket: BatchSize | None = None
    ) -> Resumable[Plan]:
        buckets = [bucket] if bucket else self.buckets
        return plan_in_steps(trees, buckets, cache_plan, min(self.config.pages, GRAPH_PAGES), self.config.levels)

    def run(
        self, layout: Layout, tables: Ints, pictures: Sequence[PictureEmbeddings], head: ToLogits = no_logits
    ) -> Resumable[Download]:
        """Launch a prefill, and the download of each micro-batch's [reads, options] logits.

        If the decoder has no readout, the `head` gives the logits. A worker has no head, since only the driver answers.
        """
        if graph := self.graphs.get(layout):
            return self.pacer.paced(self._downloading(graph.replay(tables, pictures[0]), head), steps_ahead=1)
        steps = self._downloading(self._forward(layout, tables, pictures), head)
        return self.pacer.paced(steps, eager_steps_ahead(layout.computed_rows))

    def _downloading(self, steps: Resumable[list[Tensor]], head: ToLogits) -> Resumable[Download]:
        """The head and the download are queued before any pause, because the next graph may overwrite the outputs."""
        outputs = yield from steps
        return download(head(outputs) if self.decoder.readout is None else outputs)

    def _make_decode_runner(self) -> DecodeRunner:
        return DecodeRunner(self.decoder, self.config.thoughts, self.config.pages, self.capturer)

    def _forward(self, layout: Layout, tables: Ints, pictures: Sequence[PictureEmbeddings]) -> Resumable[list[Tensor]]:
        batch = layout.view(torch.from_numpy(tables).to(self.platform.device.torch_device))
        hidden = []
        for micro_batch, micro_batch_pictures in zip(batch.micro_batches, pictures, strict=True):
            hidden.append(self.decoder.embed(micro_batch.tokens))
            for rows, features in micro_batch_pictures:
                hidden[-1][rows] = features
            yield  # The allocator may have had to ask the driver for this memory, which is slow.
        return (yield from self.decoder.forward(hidden, batch))

    def _warm_up(self) -> None:
        """Run every bucket once. The largest goes first, so that the other graphs reuse its memory."""
        device = self.platform.device.torch_device
        hidden = (
            SharedHidden(self.largest_batch.rows, self.decoder.config.hidden_size, device) if self.capturer else None
        )
        for bucket in reversed(self.buckets):
            planned = finish(self.plan([one_token()], bucket=bucket))
            if hidden and bucket.fits(self.largest_batch):
                self.graphs[planned.layout] = PrefillGraph(self.decoder, planned, hidden)
            else:
                finish(self._forward(planned.layout, planned.tables, [[]]))
        if self.capturer:
            self.capturer.capture([stage for graph in self.graphs.values() for stage in graph.stages])
