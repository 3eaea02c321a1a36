"""The prefix cache's bookkeeping. test_same_bits.py checks that a hit gives the same bits as a miss."""

from dataclasses import replace
from unittest import mock

import numpy as np
import pytest
from hypothesis import given, settings, strategies

from oneread import Engine, StartupError
from oneread.engine.batching import segments
from oneread.engine.batching.prefix_cache import PrefixCache, Reserve
from oneread.ops.tables import PAGE
from support.media import photo
from support.requests import TICKET
from support.trees import segment


def state(length):
    return segment(length, segment(5))


def cache(slots=3, pages=6):
    return PrefixCache(slots, pages)


def prefill(cache, *lengths):
    """Visits states of these lengths in one batch, and returns whether each of them had cached tokens."""
    trees = [state(length) for length in lengths]
    with cache.reserve_for_prefill(trees) as cache_plan:
        return [cache_plan.cached_tokens(tree) > 0 for tree in trees]


def cached_lengths(cache):
    return [length for length in range(1, 8 * PAGE) if cache.uncached_size(state(length)).rows == 5]


def test_the_least_recently_used_state_leaves_first_for_a_slot_or_for_pages():
    small = cache()
    assert prefill(small, 64) + prefill(small, 65) + prefill(small, 66) == [False] * 3
    assert prefill(small, 64) == [True]
    prefill(small, 67)
    assert cached_lengths(small) == [64, 66, 67]
    prefill(small, 4 * PAGE)
    assert cached_lengths(small) == [67, 4 * PAGE]
    assert small.counts == (1, 5, 64)


def test_a_state_too_short_or_too_long_to_keep_drops_no_other():
    small = cache()
    prefill(small, 64, 65, 66)
    prefill(small, 63, 6 * PAGE + 1)
    assert cached_lengths(small) == [64, 65, 66]


def test_equal_states_in_one_batch_are_prefilled_once_even_with_no_cache():
    assert prefill(PrefixCache(0, 0), 9, 70, 9, 70, 70) == [False, False, True, True, True]


def test_a_prefill_that_fails_or_is_dropped_leaves_nothing_half_written():
    small = cache()
    prefill(small, 64)
    with pytest.raises(GeneratorExit), small.reserve_for_prefill([state(64), state(65)]):
        raise GeneratorExit
    assert cached_lengths(small) == [64]
    assert prefill(small, 65, 66) + prefill(small, 64, 65, 66) == [False] * 2 + [True] * 3


def test_tokens_positions_and_the_mask_all_tell_states_apart():
    original = state(70)
    others = [
        replace(original, causal=True),
        *(replace(original, **{name: getattr(original, name) + 1}) for name in ("tokens", "positions")),
    ]
    assert len({tree.digests[70] for tree in (original, *others)}) == 4
    assert replace(original, children=(segment(9),)).digests == original.digests


def test_a_state_is_hashed_once_and_before_it_is_submitted(engine):
    request = engine.core.prepare(TICKET)
    with mock.patch.object(segments, "hashlib") as hashing:
        [tree] = request.salted_trees()
        with cache().reserve_for_prefill([tree, tree.with_children(tree.children[:1])]) as cache_plan:
            assert list(cache_plan.duplicates.values()) == [tree]
    hashing.sha256.assert_not_called()


@settings(max_examples=100, derandomize=True, deadline=None, database=None)
@given(strategies.lists(strategies.lists(strategies.sampled_from([64, 65, 130, 200, 300]), max_size=3), min_size=1))
def test_what_a_prefill_loads_is_what_was_saved_while_a_long_prefill_is_in_progress(batches):
    small = cache()
    # Each slot and each page holds the length of the state that wrote it.
    slots = np.zeros(3)
    pages = np.zeros(6)

    def run(cache_plan):
        for tree, entry in cache_plan.saved.items():
            slots[entry.slot] = len(tree.tokens)
            pages[entry.pages] = len(tree.tokens)

    def check(entries):
        for tree, entry in entries.items():
            assert len(entry.pages) * PAGE >= len(tree.tokens)
            assert {slots[entry.slot], *pages[entry.pages]} == {len(tree.tokens)}

    for long_batch in batches[:3]:
        with small.reserve_for_prefill([state(length) for length in long_batch]) as outer:
            for lengths in batches:
                with small.reserve_for_prefill([state(length) for length in lengths]) as inner:
                    run(inner)
                    check(inner.loaded | inner.saved)
            run(outer)
            check(outer.loaded | outer.saved)


def test_a_picture_is_part_of_its_state(tiny):
    requests = [TICKET | {"images": [photo(256, 256, seed)]} for seed in (0, 1, 0)]
    with Engine(tiny, platform="cpu") as engine:
        first, other, again = (engine.system_one(**request) for request in requests)
        assert first == again != other
        assert engine.core.status().cache_counts[:2] == (1, 2)


@pytest.mark.parametrize(("gib", "cause"), [(-1, "0 or more"), (float("nan"), "0 or more"), (1e6, "does not fit")])
def test_an_impossible_size_is_refused(tiny, gib, cause):
    with pytest.raises(StartupError, match=cause):
        Engine(tiny, platform="cpu", state_cache_gib=gib)


@pytest.mark.parametrize("reserve", [Reserve(slots=4, pages=0), Reserve(slots=0, pages=8)], ids=["slots", "pages"])
def test_idle_states_leave_the_reserve_free_but_states_in_use_may_take_it(reserve):
    held = PrefixCache(6, 12, reserve=reserve)
    for length in (65, 66, 67, 68):
        prefill(held, length)
    assert cached_lengths(held) == [67, 68]
    prefill(held, 70, 71, 72, 73)
    assert cached_lengths(held) == [70, 71, 72, 73]
    prefill(held, 74)
    assert cached_lengths(held) == [70, 74]  # A batch is released from its end, so its first state is the newest.
