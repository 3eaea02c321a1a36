"""The model runner together with the bookkeeping that the scheduler keeps for it. One thread at a time may use it."""

from collections.abc import Sequence

from oneread.engine.batching.prefix_cache import PrefixCache
from oneread.engine.batching.runner_interface import PendingLogits, Runner
from oneread.engine.batching.segments import Logits, Segment
from oneread.engine.resumable import Resumable, finish

from .decode import DecodeScheduler


class CachedRunner:
    def __init__(self, runner: Runner) -> None:
        self._runner = runner
        self.limits = runner.limits
        self.select_device = runner.select_device
        limits = self.limits
        self.cache = PrefixCache(limits.cache_slots, limits.cache_pages, limits.prefix_caching, limits.cache_reserve)
        self.decodes = DecodeScheduler(runner, self.cache)

    def prefill(self, trees: Sequence[Segment]) -> Resumable[PendingLogits]:
        """Compute what the prefix cache lacks of these trees, and store their states in it.

        The states can be hit as soon as the last kernel is launched, because the device runs its queue in order.
        """
        with self.cache.reserve_for_prefill(trees) as cache_plan:
            return (yield from self._runner.prefill(trees, cache_plan))

    def synchronize(self) -> None:
        self._runner.synchronize()

    def logits(self, trees: Sequence[Segment]) -> Logits:
        """Run a prefill with no pause, and wait for it."""
        return finish(self.prefill(trees)).wait()
