"""Builds segment trees of random tokens, and the tables that kernels take for them."""

import numpy as np
import torch

from oneread.engine.batching.buckets import make_buckets
from oneread.engine.batching.planner import plan
from oneread.engine.batching.segments import ReadoutRequest, Segment
from oneread.ops.tables import CACHED_SLOT, HISTORY, PAGE, Chunk, DecodeStep, Rows
from support.tensors import DEVICE


def segment(length, *children, causal=False, options=3):
    """Returns a segment whose tokens and positions depend only on its length.

    A leaf has a readout at its last token.
    """
    generator = np.random.default_rng(length)
    tokens, positions = (generator.integers(0, 500, shape, dtype=np.int32) for shape in (length, (length, 3)))
    return Segment(tokens, positions, causal, () if children else (ReadoutRequest(length - 1, 2, options),), children)


def tables(trees, device="cpu", max_rows=1024, cache_plan=None):
    planned = plan(trees, make_buckets(max_rows), cache_plan)
    return planned.layout.view(torch.from_numpy(planned.tables).to(device))


def step_of(seen, capacity, steps=(0,)):
    """Returns a decode step whose row i has sequence id and slot i + 1, and sees the (page, size) pairs in seen[i]."""

    def table(rows):
        rows = torch.tensor(list(rows), dtype=torch.int32, device=DEVICE)
        return torch.cat([rows, rows.new_zeros(capacity - len(rows), *rows.shape[1:])])

    sequence_ids = range(1, len(seen) + 1)
    pages = torch.zeros(capacity + 1, 32, 2, dtype=torch.int32, device=DEVICE)
    for sequence_id, (*earlier, (last, _)) in zip(sequence_ids, seen, strict=True):
        pages[sequence_id, : len(earlier) + 2] = torch.tensor([*earlier, (last, PAGE), (23, PAGE)])
    return DecodeStep(
        rows=Rows(table([len(seen)])[:1], table(Chunk(row, 1) for row in range(len(seen))), planes=2),
        positions=table([[0, 0, 0]]),
        key_rows=table(page * PAGE + size - 1 for *_, (page, size) in seen),
        history=table([(CACHED_SLOT + sequence_id, row) for row in range(HISTORY)] for sequence_id in sequence_ids),
        tail_slots=table(CACHED_SLOT + sequence_id for sequence_id in sequence_ids),
        sequence_ids=table(sequence_ids),
        steps=table(steps),
        draws=table([0]),
        page_counts=table(map(len, seen)),
        pages=pages,
    )
