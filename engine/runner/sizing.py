"""How many slots and KV cache pages to allocate, out of the memory that the weights leave free."""

from dataclasses import replace
from typing import NamedTuple

from oneread.engine.batching.planner import LEVELS
from oneread.engine.batching.prefix_cache import NO_RESERVE, PINNED_PAGES, PINNED_SLOTS, Reserve
from oneread.engine.model.decoder import Decoder
from oneread.errors import StartupError

from .executor import RunnerConfig

CACHE_SHARE = 1 / 8  # of the free memory
LARGEST_DEFAULT_CACHE = 8 * 2**30  # bytes
# On a CPU, the cache shares 1 GiB with Python, its libraries and the activations. A large model's slots may need more.
CPU_DEFAULT_CACHE = 256 * 2**20
FEWEST_SLOTS = 2  # for one state and its prefix
THINKING_SHARE = 0.4  # of what the prefix cache leaves free
# Each sequence gets enough for a thought of 4,096 tokens, and for a state of its own of 1,000.
THOUGHT_SLOTS = 2
THOUGHT_PAGES = 80


class MemoryShare(NamedTuple):
    """One model's part of the free memory, from which its cache is sized. Models on one device get equal parts."""

    models: int
    later_weights: int  # the bytes of the models that have yet to load

    def of(self, free: int) -> int:
        return max(0, free - self.later_weights) // self.models


ALONE = MemoryShare(models=1, later_weights=0)


def default_cache_bytes(free: int) -> int:
    return min(int(free * CACHE_SHARE), LARGEST_DEFAULT_CACHE)


def with_cache(config: RunnerConfig, decoder: Decoder, free: int, asked: int | None, causal: bool) -> RunnerConfig:
    """The prefix cache gets `asked` bytes, half for slots and half for pages.

    Room for thoughts comes on top of that. On a GPU, the prefix cache uses it while no thought does. On a CPU it takes
    no memory until it is used, so the cache leaves it alone.
    """
    per_slot = decoder.bytes_per_slot
    per_page = decoder.bytes_per_page
    is_gpu = decoder.platform.is_gpu
    size = default_cache_bytes(free) if asked is None else asked
    if asked is None and not is_gpu:
        size = min(size, max(CPU_DEFAULT_CACHE, 2 * FEWEST_SLOTS * per_slot))
    if size > free:
        raise StartupError(
            f"a prefix cache of {size / 2**30:.1f} GiB does not fit in the {free / 2**30:.1f} GiB left free"
        )
    share = size // 2 if per_slot and per_page else size
    slots = share // (per_slot or per_page)
    pages = share // (per_page or per_slot)
    config = replace(config, slots=slots, pages=pages, prefix_caching=bool(slots and pages))
    if not causal:
        return config
    fitting = int((free - size) * THINKING_SHARE) // (THOUGHT_SLOTS * per_slot + THOUGHT_PAGES * per_page)
    thoughts = min(config.thoughts, max(1, fitting))
    reserve = Reserve(thoughts * THOUGHT_SLOTS, thoughts * THOUGHT_PAGES)
    return replace(
        config,
        levels=LEVELS + 1,  # A state's prefix is scanned a level before the rest of it.
        slots=slots + PINNED_SLOTS + reserve.slots,
        pages=pages + PINNED_PAGES + reserve.pages,
        reserve=NO_RESERVE if is_gpu else reserve,
    )
