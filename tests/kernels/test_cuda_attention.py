"""Each tile of the CUDA attention gives the bits of the Triton kernel, on a Hopper GPU."""

from dataclasses import replace

import pytest
import torch

from oneread.platforms import select_platform
from oneread.platforms.attentions import Attentions
from support.tensors import DEVICE, activation, keys_and_values, poisoned
from support.trees import segment, tables

pytestmark = pytest.mark.gpu

# Neighbouring chunks share all their keys, or some, or none. The longest segments go round the stages several times.
TREES = [
    segment(700, segment(1, segment(2)), segment(63), segment(65, causal=True), segment(200)),
    segment(449, segment(64, causal=True), segment(130), causal=True),
    segment(3),
    segment(256),
]
# These are the 27B's heads, those of one of its eight ranks, the 4B's, and its vision tower's.
SHAPES = [(24, 4, 256, True), (3, 1, 256, True), (16, 4, 256, False), (16, 16, 96, False)]


@pytest.fixture
def attentions():
    attention = select_platform("auto", "auto", "auto").kernels.attention
    if not isinstance(attention, Attentions):
        pytest.skip("this GPU has no hand-written attention")
    return attention


@pytest.mark.parametrize(("heads", "kv_heads", "dim", "gated"), SHAPES)
def test_every_tile_gives_the_bits_of_triton_and_writes_only_its_chunks(attentions, heads, kv_heads, dim, gated):
    triton = select_platform("auto", "triton", "auto").kernels.attention
    batch = tables(TREES, DEVICE, max_rows=1024)
    kv = keys_and_values(batch, TREES, kv_heads, dim)
    for micro_batch in batch.micro_batches:
        q = activation(micro_batch, heads, dim) * 2
        q[::7] *= 30  # In these rows most probabilities underflow, and so do some of the rescaled sums.
        gate = (activation(micro_batch, heads + 1, dim) * 30)[:, 1:] if gated else None
        candidates = attentions.candidates_for(q, kv, gate)
        assert candidates
        for chunks in (slice(None), slice(1, 12)):
            rows = replace(micro_batch.rows, chunks=micro_batch.rows.chunks[chunks])
            arguments = (q, kv, gate, 0.9 * dim**-0.5, batch.spans, rows)
            expected = triton(*arguments, poisoned(*q.shape))
            assert not any(expected[live].isnan().any() for live in rows.slices())
            for candidate in candidates:
                actual = candidate.run(*arguments, poisoned(*q.shape))
                assert torch.equal(actual.view(torch.int16), expected.view(torch.int16)), candidate.run.tile
