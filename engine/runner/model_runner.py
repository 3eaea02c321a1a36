"""The model on its device, as the scheduler sees it. A prefill goes through the planner, vision tower and decoder."""

from collections.abc import Sequence
from contextlib import suppress
from functools import partial

import torch

from oneread.engine.batching.decode_row import DecodeRow
from oneread.engine.batching.planner import EmbeddingSlice
from oneread.engine.batching.prefix_cache import CachePlan
from oneread.engine.batching.runner_interface import PendingDecode, PendingLogits, RunnerLimits
from oneread.engine.batching.segments import Segment
from oneread.engine.decisions.errors import EngineFault
from oneread.engine.resumable import Resumable
from oneread.ops.tables import CHUNK, Page

from .executor import Executor, no_logits
from .graph import PictureEmbeddings
from .head_runner import HeadRunner
from .pacing import step_rows
from .vision_runner import VisionRunner


class ModelRunner:
    def __init__(
        self, executor: Executor, vision_runner: VisionRunner | None = None, head_runner: HeadRunner | None = None
    ) -> None:
        self.head_runner = head_runner
        self.executor = executor
        self.vision_runner = vision_runner
        self.platform = executor.platform
        config = executor.config
        self.limits = RunnerLimits(
            largest_batch=executor.largest_batch,
            cache_slots=config.slots,
            cache_pages=config.pages,
            prefix_caching=config.prefix_caching,
            max_sequences=config.thoughts,
            # A CPU computes one chunk at a time, so it gains nothing from a larger batch.
            brief_rows=min(2 * step_rows(executor.decoder), config.max_rows) if self.platform.is_gpu else CHUNK,
            cache_reserve=config.reserve,
        )
        if vision_runner and self.platform.compiled:
            vision_runner.warm_up(executor.capturer)
        if head_runner and executor.capturer:
            head_runner.capture(executor.capturer, executor.buckets[-1].rows)

    def select_device(self) -> None:
        if self.platform.is_gpu:
            torch.cuda.set_device(self.platform.device.torch_device)

    def synchronize(self) -> None:
        if self.platform.is_gpu:
            torch.cuda.synchronize(self.platform.device.torch_device)

    def prefill(self, trees: Sequence[Segment], cache_plan: CachePlan) -> Resumable[PendingLogits]:
        with suppress(torch.OutOfMemoryError, MemoryError):
            return (yield from self._prefill(trees, cache_plan))
        # Raise outside the handler: a chained traceback would keep the failed batch's tensors alive.
        tokens = sum(tree.size.rows for tree in trees)
        raise EngineFault(f"the device ran out of memory on this request's {tokens} tokens", code="out_of_memory")

    def start_sequence(self, sequence_id: int, token: int, pages: Sequence[Page]) -> None:
        assert self.executor.decode_runner, "only an engine that thinks is given thoughts"
        self.executor.decode_runner.start_sequence(sequence_id, token, pages)

    def decode(self, rows: Sequence[DecodeRow]) -> PendingDecode:
        assert self.executor.decode_runner, "only an engine that thinks is given thoughts"
        return self.executor.decode_runner.launch(rows)

    def _prefill(self, trees: Sequence[Segment], cache_plan: CachePlan) -> Resumable[PendingLogits]:
        plan = yield from self.executor.plan(trees, cache_plan)
        pictures = dict.fromkeys(part.picture for slices in plan.embedding_slices for part in slices)
        if self.vision_runner and pictures:
            yield from self.executor.pacer.paced(self.vision_runner.encode(pictures), self.vision_runner.steps_ahead)
        embeddings = [self._embeddings(slices) for slices in plan.embedding_slices]
        head = partial(self.head_runner.run, plan) if self.head_runner else no_logits
        outputs = yield from self.executor.run(plan.layout, plan.tables, embeddings, head)
        return PendingLogits(outputs.is_ready, lambda: plan.logits(outputs.wait()))

    def _embeddings(self, slices: Sequence[EmbeddingSlice]) -> PictureEmbeddings:
        if not slices:
            return []
        assert self.vision_runner, "an engine with no vision tower refuses media"
        return [(part.rows, self.vision_runner.features[part.picture][part.tokens]) for part in slices]
