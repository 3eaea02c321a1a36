"""The prefix cache's bookkeeping: which states the device still holds from earlier prefills, and where.

An entry takes one slot, for DeltaNet's recurrent state, and one KV cache page for each PAGE tokens. Both hold exactly
the values that later tokens read in the prefill that computed them, so a hit gives the same bits as a miss. An entry
holds a whole state, a causal state's prefix, or a running thought. A state and its prefixes share their pages.

There is no GPU code here, and only the scheduler's thread calls it.
"""

from collections import OrderedDict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import NamedTuple

from oneread.ops.tables import CHUNK, PAGE

from .segments import BatchSize, Segment, Thought, walk

# A shorter state or prefix costs next to nothing to prefill again, and would take a whole slot.
MIN_STATE_TOKENS = 64
MIN_PREFIX_TOKENS = 128
# A saved prefix stops this many tokens before its state's end. When a conversation grows, its last few tokens change:
# the new turn goes in before the closing brackets.
PREFIX_MARGIN = 32
# This much is set aside for the roots that open every prompt.
PINNED_SLOTS = 2
PINNED_PAGES = 8

Key = bytes | Thought  # A state's key is the digests of its ancestors, followed by its own.


class CacheCounts(NamedTuple):
    hits: int = 0  # Finding only a prefix counts too.
    misses: int = 0
    tokens_saved: int = 0


class Reserve(NamedTuple):
    """The slots and pages that stay free for as long as any entry can be evicted instead."""

    slots: int
    pages: int


NO_RESERVE = Reserve(0, 0)


@dataclass(eq=False)
class Entry:
    slot: int
    pages: list[int]
    tokens: int
    key: Key = b""
    filled: bool = False  # A prefill has written it to the end.
    users: int = 0  # the prefills and sequences that are using it, which keep it from being evicted


@dataclass
class CachePlan:
    """What one prefill takes from the cache, and what it puts there."""

    loaded: dict[Segment, Entry] = field(default_factory=dict)  # An entry may hold only a prefix of its segment.
    saved: dict[Segment, Entry] = field(default_factory=dict)
    prefixes: dict[Segment, Entry] = field(default_factory=dict)  # prefixes that are saved along the way
    duplicates: dict[Segment, Segment] = field(default_factory=dict)  # to the equal state earlier in the batch

    def cached_tokens(self, segment: Segment) -> int:
        """How many of the segment's first tokens the prefill need not compute."""
        if segment in self.duplicates:
            return len(segment.tokens)
        return self.loaded[segment].tokens if segment in self.loaded else 0


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE)


class PrefixCache:
    def __init__(self, slots: int, pages: int, is_enabled: bool = True, reserve: Reserve = NO_RESERVE) -> None:
        """With prefix caching off, only pinned system prompts and running sequences are stored."""
        self.slots = slots
        self.pages = pages
        self.is_enabled = is_enabled
        self.reserve = reserve
        self.counts = CacheCounts()
        self._entries: OrderedDict[Key, Entry] = OrderedDict()  # least recently used first
        self._free_slots = list(reversed(range(slots)))
        self._free_pages = list(reversed(range(pages)))
        self._page_references = [0] * pages  # how many entries hold each page
        self._in_use: set[Entry] = set()  # the entries that have users
        self._pinned: list[Entry] = []

    def uncached_size(self, tree: Segment) -> BatchSize:
        """How much of the tree a prefill would have to compute, if it ran now."""
        size = tree.size
        for _, entry in self._hits([tree]):
            hit = BatchSize.of(entry.tokens)
            size = BatchSize(size.rows - hit.rows, size.chunks - hit.chunks, size.reads)
        return size

    @contextmanager
    def reserve_for_prefill(self, trees: Sequence[Segment]) -> Iterator[CachePlan]:
        """Nothing in the plan is evicted during the block. What it saves can be hit only if the block succeeds."""
        cache_plan = self._plan(trees)
        written = [*cache_plan.prefixes.values(), *cache_plan.saved.values()]
        try:
            yield cache_plan
            for entry in written:
                entry.filled = True
            for segment, entry in cache_plan.saved.items():
                if segment.pinned:
                    self._pin(entry)
            self._count(trees, cache_plan)
        finally:
            self.release([*cache_plan.loaded.values(), *written])

    def reserve_for_thought(self, path: Sequence[Segment], thought: Thought) -> list[Entry] | None:
        """Reserve an entry for each state above a thought, and one for its leaf and its whole budget.

        The prompt's prefill fills them. Returns None if there is no room now.
        """
        *states, leaf = path
        held = []
        parent_key = b""
        for state in states:
            held.append(self._entry_for(state, parent_key, self._longest(state, parent_key)))
            parent_key = _key(state, parent_key)
        held.append(self._allocate(thought, len(leaf.tokens) + thought.budget))
        if len(entries := [entry for entry in held if entry]) == len(path):
            return entries
        self.release(entries)
        return None

    def release(self, entries: Sequence[Entry]) -> None:
        for entry in reversed(entries):  # In this order, a state is evicted before its parent.
            entry.users -= 1
            self._entries.move_to_end(entry.key)
            if not entry.users:
                self._in_use.remove(entry)
                if not (entry.filled and self.is_enabled and isinstance(entry.key, bytes)):
                    self._evict(entry)

    def _plan(self, trees: Sequence[Segment]) -> CachePlan:
        cache_plan = CachePlan()
        firsts: dict[bytes, Segment] = {}
        states = list(_states(trees))
        for state, parent_key in states:
            if (first := firsts.setdefault(_key(state, parent_key), state)) is not state:
                cache_plan.duplicates[state] = first
        for state, hit in self._hits(trees):  # Hits are acquired first, so that no miss evicts them.
            if state not in cache_plan.duplicates:
                cache_plan.loaded[state] = self._acquire(hit)
        for state, parent_key in states:
            if cache_plan.cached_tokens(state) < len(state.tokens):
                self._save(state, parent_key, cache_plan)
        for leaf, _ in walk([tree for tree in trees if tree.thinks]):
            if leaf.thought:
                cache_plan.saved[leaf] = self._acquire(self._entries[leaf.thought])
        return cache_plan

    def _save(self, state: Segment, parent_key: bytes, cache_plan: CachePlan) -> None:
        length = len(state.tokens)
        known = self._entries.get(_key(state, parent_key))
        is_wanted = not known.filled if known else state.pinned or (self.is_enabled and length >= MIN_STATE_TOKENS)
        if not is_wanted or not (whole := self._entry_for(state, parent_key, cache_plan.loaded.get(state))):
            return
        cache_plan.saved[state] = whole
        cut = (length - PREFIX_MARGIN) // CHUNK * CHUNK
        if state.causal and self.is_enabled and cut >= max(MIN_PREFIX_TOKENS, cache_plan.cached_tokens(state) + 1):
            key = parent_key + state.digests[cut]
            if key not in self._entries and (prefix := self._allocate(key, cut, whole.pages[: cut // PAGE])):
                cache_plan.prefixes[state] = prefix

    def _hits(self, trees: Iterable[Segment], parent_key: bytes = b"") -> Iterator[tuple[Segment, Entry]]:
        """Yields each cached state with its entry. A state is looked up only if its parent was found whole."""
        for state in filter(_is_state, trees):
            if entry := self._longest(state, parent_key):
                yield state, entry
                if entry.tokens == len(state.tokens):
                    yield from self._hits(state.children, _key(state, parent_key))

    def _longest(self, state: Segment, parent_key: bytes) -> Entry | None:
        """The longest filled entry that the state begins with.

        If an entry for the whole state is waiting to be filled, only a prefix that shares its pages can be used.
        """
        whole = self._entries.get(_key(state, parent_key))
        for digest in reversed(state.digests.values()):
            entry = self._entries.get(parent_key + digest)
            if entry and entry.filled and (not whole or whole.pages[: len(entry.pages)] == entry.pages):
                return entry
        return None

    def _entry_for(self, state: Segment, parent_key: bytes, prefix: Entry | None) -> Entry | None:
        key = _key(state, parent_key)
        if key in self._entries:
            return self._acquire(self._entries[key])
        return self._allocate(key, len(state.tokens), prefix.pages if prefix else [])

    def _allocate(self, key: Key, tokens: int, shared: Sequence[int] = ()) -> Entry | None:
        """Allocate and acquire an entry, evicting the least recently used. If it cannot fit, nothing is evicted."""
        new = pages_for(tokens) - len(shared)
        held_pages = set(shared).union(*(entry.pages for entry in self._in_use))
        if len(self._in_use) == self.slots or new + len(held_pages) > self.pages:
            return None
        for page in shared:
            self._page_references[page] += 1
        while len(self._entries) > len(self._in_use) and self._would_use_reserve(new):
            self._evict(next(entry for entry in self._entries.values() if not entry.users))
        pages = [self._free_pages.pop() for _ in range(new)]
        for page in pages:
            self._page_references[page] = 1
        entry = Entry(self._free_slots.pop(), [*shared, *pages], tokens, key)
        self._entries[key] = entry
        return self._acquire(entry)

    def _would_use_reserve(self, new_pages: int) -> bool:
        return len(self._free_slots) <= self.reserve.slots or len(self._free_pages) - new_pages < self.reserve.pages

    def _acquire(self, entry: Entry) -> Entry:
        entry.users += 1
        self._in_use.add(entry)
        return entry

    def _evict(self, entry: Entry) -> None:
        del self._entries[entry.key]
        self._free_slots.append(entry.slot)
        for page in entry.pages:
            self._page_references[page] -= 1
            if not self._page_references[page]:
                self._free_pages.append(page)

    def _pin(self, root: Entry) -> None:
        roots = {*self._pinned, root}
        if (
            root not in self._pinned
            and len(roots) <= PINNED_SLOTS
            and sum(len(entry.pages) for entry in roots) <= PINNED_PAGES
        ):
            self._pinned.append(self._acquire(root))

    def _count(self, trees: Sequence[Segment], cache_plan: CachePlan) -> None:
        """Add a prefill's hits and misses to the cache's counts, and to each request's usage."""
        hits, misses, tokens_saved = self.counts
        for state, _ in _states(trees):
            cached_tokens = cache_plan.cached_tokens(state)
            tokens_saved += cached_tokens
            if not state.pinned:
                hits += cached_tokens > 0
                misses += cached_tokens == 0
            if state.scope:
                state.scope.usage.cached_tokens += cached_tokens
                if state in cache_plan.saved:
                    state.scope.usage.written_tokens += len(state.tokens) - cached_tokens
        self.counts = CacheCounts(hits, misses, tokens_saved)


def _key(state: Segment, parent_key: bytes) -> bytes:
    """The key of the whole state."""
    return parent_key + state.digests[len(state.tokens)]


def _is_state(segment: Segment) -> bool:
    """Only a segment that has children, and no logits of its own to give, can be skipped on a hit."""
    return bool(segment.children) and not segment.reads


def _states(trees: Iterable[Segment], parent_key: bytes = b"") -> Iterator[tuple[Segment, bytes]]:
    """Yields each state with its parent's key."""
    for state in filter(_is_state, trees):
        yield state, parent_key
        yield from _states(state.children, _key(state, parent_key))
