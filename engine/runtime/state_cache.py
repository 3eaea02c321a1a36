"""Which states the device holds from earlier passes, and where. No GPU code; only the scheduler's thread calls it.

A state takes one slot, for what DeltaNet hands on, and a page for each PAGE rows of its keys and values. Both hold the
very values that the state's children read in the pass that computed it, so a hit gives the bits of a miss.
"""

from collections import OrderedDict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import NamedTuple

from ...kernels_torch.tables import PAGE
from .forest import Segment, Size

SHORTEST = 64  # tokens. A shorter state is read again for next to nothing, and would take a whole slot.


class CacheCounts(NamedTuple):
    hits: int = 0
    misses: int = 0
    tokens_saved: int = 0


@dataclass(eq=False)
class Entry:
    slot: int
    pages: list[int]
    filled: bool = False
    users: int = 0  # passes in progress


@dataclass(frozen=True)
class Reuse:
    """What one pass does with its states."""

    loaded: dict[Segment, Entry] = field(default_factory=dict)
    saved: dict[Segment, Entry] = field(default_factory=dict)
    twins: dict[Segment, Segment] = field(default_factory=dict)  # each with the same state earlier in the pass

    def skips(self, segment: Segment) -> bool:
        return segment in self.loaded or segment in self.twins


class StateCache:
    def __init__(self, size_bytes: int, bytes_per_slot: int, bytes_per_page: int) -> None:
        """A model that needs both slots and pages gives half the bytes to each."""
        share = size_bytes // 2 if bytes_per_slot and bytes_per_page else size_bytes
        self.pages = share // bytes_per_page if bytes_per_page else 0
        self.slots = share // bytes_per_slot if bytes_per_slot else self.pages
        self.counts, self._paged = CacheCounts(), bool(bytes_per_page)
        self._entries: OrderedDict[bytes, Entry] = OrderedDict()  # least recently used first
        self._free_slots, self._free_pages = list(reversed(range(self.slots))), list(reversed(range(self.pages)))

    def work(self, tree: Segment) -> Size:
        """What a pass would have to compute of the tree, if it ran now."""
        entry = self._entries.get(tree.digest) if _is_state(tree) else None
        return tree.size_below if entry and entry.filled else tree.size

    @contextmanager
    def visit(self, forest: Sequence[Segment]) -> Iterator[Reuse]:
        """Nothing that the pass uses is dropped meanwhile. What it saves counts only if it ends well."""
        reuse = self._arrange([tree for tree in forest if _is_state(tree)])
        try:
            yield reuse
            for entry in reuse.saved.values():
                entry.filled = True
        finally:
            for state, entry in (reuse.loaded | reuse.saved).items():
                entry.users -= 1
                if not entry.filled:
                    self._drop(state.digest)

    def _arrange(self, states: Sequence[Segment]) -> Reuse:
        reuse, firsts = Reuse(), dict[bytes, Segment]()
        for state in states:  # hits first, so that no miss drops them
            if (first := firsts.setdefault(state.digest, state)) is not state:
                reuse.twins[state] = first
            elif (entry := self._entries.get(state.digest)) and entry.filled:
                self._entries.move_to_end(state.digest)
                reuse.loaded[state], entry.users = entry, entry.users + 1
        for digest, state in firsts.items():
            if digest not in self._entries and (entry := self._make_room(len(state.tokens))):
                reuse.saved[state] = self._entries[digest] = entry
        spared, (hits, misses, tokens) = [len(state.tokens) for state in states if reuse.skips(state)], self.counts
        self.counts = CacheCounts(hits + len(spared), misses + len(states) - len(spared), tokens + sum(spared))
        return reuse

    def _make_room(self, tokens: int) -> Entry | None:
        """Drops nothing for a state that cannot be kept."""
        pages, busy = -(-tokens // PAGE) * self._paged, [entry for entry in self._entries.values() if entry.users]
        if tokens < SHORTEST or len(busy) == self.slots or pages + sum(len(each.pages) for each in busy) > self.pages:
            return None
        while not self._free_slots or len(self._free_pages) < pages:
            self._drop(next(digest for digest, entry in self._entries.items() if not entry.users))
        return Entry(self._free_slots.pop(), [self._free_pages.pop() for _ in range(pages)], users=1)

    def _drop(self, digest: bytes) -> None:
        entry = self._entries.pop(digest)
        self._free_slots.append(entry.slot)
        self._free_pages += entry.pages


def _is_state(tree: Segment) -> bool:
    return bool(tree.children) and not tree.reads
