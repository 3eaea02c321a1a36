"""For any segment trees and any micro-batch size, the planner's tables describe those trees."""

from dataclasses import replace

import numpy as np
from hypothesis import given, settings, strategies

from oneread.engine.batching.buckets import make_buckets
from oneread.engine.batching.planner import plan
from oneread.engine.batching.segments import ReadoutRequest, walk
from oneread.ops.tables import CHUNK, HISTORY, NONE, Scan, Span
from support.trees import segment

lengths = strategies.sampled_from([1, 2, 3, 63, 64, 65, 130])
trees = strategies.recursive(
    lengths.map(segment),
    lambda inner: strategies.builds(
        lambda n, children: segment(n, *children), lengths, strategies.lists(inner, max_size=5)
    ),
    max_leaves=12,
)
any_plan = given(strategies.lists(trees, min_size=1, max_size=4), strategies.sampled_from([64, 192, 1024]))
quick = settings(max_examples=150, derandomize=True, deadline=None, database=None)


def planned(trees, max_rows):
    made = plan(trees, make_buckets(max_rows))
    return made.layout.view(made.tables)


@quick
@any_plan
def test_segments_are_packed_in_order_on_their_own_chunk_grid(trees, max_rows):
    batch = planned(trees, max_rows)
    order = list(walk(trees))
    tokens = np.concatenate([micro_batch.tokens[: micro_batch.rows.count[0]] for micro_batch in batch.micro_batches])
    segments = [node for node, _ in order]
    assert tokens.tolist() == [token for node in segments for token in node.tokens]
    spans = [Span(*span) for span in batch.spans[: len(order)].tolist()]
    assert [span.parent for span in spans] == [segments.index(parent) if parent else NONE for _, parent in order]
    chunks = [
        (micro_batch.first_row, chunk)
        for micro_batch in batch.micro_batches
        for chunk in micro_batch.rows.live_chunks()
    ]
    assert [(first + chunk.start, chunk.size, chunk.offset) for first, chunk in chunks] == [
        (span.start + offset, min(CHUNK, span.size - offset), offset)
        for span in spans
        for offset in range(0, span.size, CHUNK)
    ]
    reads = [
        micro_batch.first_row + row
        for micro_batch in batch.micro_batches
        for row in micro_batch.read_rows[: micro_batch.reads.count[0]]
    ]
    assert reads == [span.start + span.size - 1 for span, node in zip(spans, segments, strict=True) if node.reads]
    with_reads = [
        (micro_batch.first_row, chunk)
        for micro_batch in batch.micro_batches
        for chunk in replace(micro_batch.rows, chunks=micro_batch.chunks_with_reads).live_chunks()
    ]
    assert with_reads == [(first, chunk) for first, chunk in chunks if first + chunk.start + chunk.size - 1 in reads]


@quick
@any_plan
def test_history_and_states_follow_each_rows_ancestors(trees, max_rows):
    """This test models a DeltaNet state as the list of the rows that it has absorbed."""
    batch = planned(trees, max_rows)
    before = {}
    after = {None: []}
    row = 0
    for node, parent in walk(trees):
        after[node] = after[parent]
        for _ in node.tokens:
            before[row] = after[node]
            after[node] = [*after[node], row]
            row += 1
    states = {NONE: []}
    tails = {}
    for micro_batch in batch.micro_batches:
        # A chunk may read this micro-batch's rows and earlier tails, but no tail that this micro-batch writes.
        computed_rows = range(micro_batch.first_row, micro_batch.first_row + micro_batch.rows.count[0])
        known = tails | {NONE: computed_rows}
        for chunk, history, slot in zip(
            micro_batch.rows.live_chunks(), micro_batch.history.tolist(), micro_batch.tail_slots, strict=False
        ):
            first = micro_batch.first_row + chunk.start
            found = [None if at == NONE else known[of][at] for of, at in history]
            assert found == ([None] * HISTORY + before[first])[-HISTORY:]
            tails[slot] = [*found, *range(first, first + chunk.size)][-HISTORY:]
        assert micro_batch.scans[..., 1].sum() + micro_batch.short_leaves[:, 1].sum() == micro_batch.rows.count[0]
        for level in [*micro_batch.scans.tolist(), micro_batch.short_leaves.tolist()]:
            stored = {}  # The runs of one level execute in parallel, so none sees another's state.
            for run in (Scan(*run) for run in level if Scan(*run).size):
                first = micro_batch.first_row + run.start
                assert states[run.load_slot] == before[first]
                assert run.store_slot < batch.slot_capacity
                stored[run.store_slot] = [*before[first], *range(first, first + run.size)]
            states |= stored | {NONE: []}


def test_a_micro_batch_ends_before_the_chunk_whose_reads_it_has_no_room_for():
    assert make_buckets(192)[-1].reads == 16
    reads = tuple(ReadoutRequest(offset, 0, 2) for offset in range(0, 192, 8))
    batch = planned([replace(segment(192), reads=reads)], 192)
    assert [(part.rows.count[0], part.reads.count[0]) for part in batch.micro_batches] == [(128, 16), (64, 8)]


@quick
@any_plan
def test_a_prefill_of_one_micro_batch_has_the_layout_of_a_captured_graph(trees, max_rows):
    buckets = make_buckets(max_rows)
    layout = plan(trees, buckets).layout
    assert len(layout.buckets) > 1 or layout == plan([segment(1)], layout.buckets).layout
