"""What to give up where a GPU's memory is short, so that a long state still fits. No choice here changes any bit."""

import logging
from collections.abc import Iterator
from dataclasses import dataclass, replace

from oneread.engine.batching.buckets import LARGEST_MICRO_BATCH
from oneread.ops.types import SCRATCH_BYTES

from .memory import OVERHEAD_FACTOR, WORKING_MICRO_BATCHES
from .sizing import THINKING_SHARE, default_cache_bytes
from .vision_runner import CACHE_BYTES

WANTED_TOKENS = 32_768 + 4096  # a long state, and its questions
GRAPH_MICRO_BATCHES = 3  # The graphs' pool is taken to be this many times the largest graph's activations.

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class MemoryPlan:
    max_rows: int  # of the largest graph
    max_eager_rows: int
    embedding_on_host: bool = False
    picture_cache_bytes: int = CACHE_BYTES
    scratch_bytes: int = SCRATCH_BYTES

    @classmethod
    def roomy(cls, max_rows: int, graphs: bool) -> "MemoryPlan":
        # Outside a graph the host launches every kernel. At one graph's rows the GPU would outrun it, so eager
        # micro-batches are twice as large.
        return cls(max_rows, min(2 * max_rows, LARGEST_MICRO_BATCH) if graphs else max_rows)

    def tighter(self) -> Iterator["MemoryPlan"]:
        """Yield this plan, and then plans that take ever less memory. The savings that cost least time come first."""
        yield self
        plan = replace(self, embedding_on_host=True)
        yield plan
        plan = replace(plan, max_eager_rows=plan.max_rows, picture_cache_bytes=CACHE_BYTES // 4)
        yield plan
        for most in (2048, 1024):
            rows = min(most, plan.max_rows)
            plan = replace(plan, max_rows=rows, max_eager_rows=rows, scratch_bytes=plan.scratch_bytes // 2)
            yield plan

    def announce(self) -> None:
        if self.embedding_on_host:
            log.info(
                "GPU memory is short, so the embedding stays on the host, and a micro-batch has at most %d tokens.",
                self.max_eager_rows,
            )


@dataclass(frozen=True)
class MemoryNeeds:
    """What one model needs on a GPU, as estimated before it loads. `MemoryBudget` measures what is left afterwards."""

    weight_bytes: int  # This includes the embedding.
    embedding_bytes: int
    bytes_per_row: int
    context_tokens: int
    cache_bytes: int | None  # of the prefix cache; None stands for the default
    graphs: bool
    packed: bool
    pictures: bool
    tower_graph_bytes: int
    thinks: bool

    def device_bytes(self, embedding_on_host: bool) -> int:
        return self.weight_bytes - self.embedding_bytes * embedding_on_host

    def plan(self, free: int, max_rows: int) -> MemoryPlan:
        """Return the roomiest plan that leaves room for a long state, or else the tightest."""
        plans = list(MemoryPlan.roomy(max_rows, self.graphs).tighter())
        wanted = min(WANTED_TOKENS, self.context_tokens)
        return next((plan for plan in plans if self.tree_tokens(free, plan) >= wanted), plans[-1])

    def tree_tokens(self, free: int, plan: MemoryPlan) -> int:
        """Estimate the most tokens of one state and its questions. It follows `with_cache` and `MemoryBudget`."""
        left = max(0, free - self.device_bytes(plan.embedding_on_host))
        left -= default_cache_bytes(left) if self.cache_bytes is None else self.cache_bytes
        if self.thinks:
            left -= int(left * THINKING_SHARE)
        row = int(OVERHEAD_FACTOR * self.bytes_per_row)
        scratch = plan.scratch_bytes * self.packed
        if self.graphs:
            left -= GRAPH_MICRO_BATCHES * plan.max_rows * row + scratch + self.tower_graph_bytes
        left -= WORKING_MICRO_BATCHES * plan.max_eager_rows * row + scratch + plan.picture_cache_bytes * self.pictures
        return max(0, left // row)
