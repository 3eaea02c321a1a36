"""Each Triton prefill kernel agrees with its torch reference, on segment trees of ragged lengths."""

import pytest
import torch
import torch.nn.functional as F

from oneread.engine.batching.planner import plan
from oneread.engine.batching.prefix_cache import CachePlan, Entry
from oneread.engine.batching.segments import BatchSize
from oneread.kernels_triton.tiles import SMALL_MICRO_BATCH
from oneread.ops.tables import HISTORY, PAGE
from oneread.ops.types import Gates, HeadNorm, KVCache, Rotary, Slots
from oneread.platforms.kernels import torch_kernels
from support.tensors import DEVICE, activation, assert_rows_close, keys_and_values, poisoned, random
from support.trees import segment, tables

REFERENCE = torch_kernels()
TREES = [
    segment(130, segment(1, segment(2)), segment(63), segment(65, causal=True), options=255),
    segment(129, segment(64, causal=True, options=255), causal=True),
]


def test_norms(kernels, micro_batch):
    x = activation(micro_batch, 576, dtype=torch.float32)
    gain = random(576, dtype=torch.float32)
    expected = REFERENCE.rms_norm(x, gain, 0.1, torch.float32, micro_batch.rows)
    assert_rows_close(kernels.rms_norm(x, gain, 0.1, torch.bfloat16, micro_batch.rows), expected, micro_batch.rows)

    x = x + 2
    bias = random(576, dtype=torch.float32)
    expected = F.layer_norm(x, [576], gain, bias, 0.1)
    assert_rows_close(
        kernels.layer_norm(x, gain, bias, 0.1, torch.bfloat16, micro_batch.rows), expected, micro_batch.rows
    )

    x = activation(micro_batch, 3, 128)
    gate = activation(micro_batch, 5, 128)[:, 2:]
    gain = gain[:128]
    expected = REFERENCE.gated_norm(x.float(), gate, gain, 0.1, micro_batch.rows)
    assert_rows_close(kernels.gated_norm(x, gate, gain, 0.1, micro_batch.rows), expected, micro_batch.rows)


@pytest.mark.parametrize(("dim", "pairs", "normed"), [(256, 32, True), (64, 32, False), (96, 48, False)])
def test_rope(kernels, dim, pairs, normed):
    batch = tables([segment(65), segment(7)], DEVICE, max_rows=64)
    micro_batch = batch.micro_batches[1]
    angles = random(500, pairs, dtype=torch.float32)
    rotary = Rotary(angles.cos(), angles.sin(), torch.arange(pairs, dtype=torch.int32, device=DEVICE) % 3)
    norm = HeadNorm(*random(2, dim, dtype=torch.float32), 0.1) if normed else None
    q, k, v = activation(micro_batch, 12, dim).split([6, 3, 3], 1)
    ours, theirs = (KVCache(*poisoned(2, 3, batch.row_capacity, dim)) for _ in range(2))
    expected = REFERENCE.rope(q.float(), k, v, norm, rotary, theirs, micro_batch)
    assert_rows_close(kernels.rope(q, k, v, norm, rotary, ours, micro_batch), expected, micro_batch.rows)
    assert not ours.keys[:, 64:72].isnan().any()
    torch.testing.assert_close(ours.keys, theirs.keys, equal_nan=True, rtol=2**-7, atol=1e-5)
    torch.testing.assert_close(ours.values, theirs.values, equal_nan=True, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("heads", "kv_heads", "dim", "gated"), [(4, 2, 256, True), (3, 1, 64, False), (2, 2, 96, False)]
)
def test_attention(kernels, heads, kv_heads, dim, gated):
    batch = tables(TREES, DEVICE, max_rows=128)
    memory = keys_and_values(batch, TREES, kv_heads, dim)
    for micro_batch in batch.micro_batches:
        q = activation(micro_batch, heads, dim) * 2
        gate = activation(micro_batch, heads + 1, dim)[:, 1:] if gated else None
        expected = REFERENCE.attention(q.float(), memory, gate, 0.9 * dim**-0.5, batch.spans, micro_batch.rows)
        assert_rows_close(
            kernels.attention(q, memory, gate, 0.9 * dim**-0.5, batch.spans, micro_batch.rows),
            expected,
            micro_batch.rows,
        )


def test_attention_with_scores_too_far_apart_for_one_shift(kernels):
    """Some rows score 160 on one early key, and near 0 on the others. Their neighbours must keep their bits."""
    batch = tables([segment(100, segment(40, causal=True))], DEVICE)
    [micro_batch] = batch.micro_batches
    memory = KVCache(*random(2, 1, batch.row_capacity, 256))
    memory.keys[:, :, 0] = 0
    memory.keys[:, 5, 0] = 40
    mild = activation(micro_batch, 4, 256)
    mild[:, :, 0] = 0
    peaked = mild.clone()
    peaked[:140:3, 1, 0] = 64
    arguments = (memory, None, 256**-0.5, batch.spans, micro_batch.rows)
    before, after = (kernels.attention(q, *arguments) for q in (mild, peaked))
    assert_rows_close(after, REFERENCE.attention(peaked.float(), *arguments), micro_batch.rows)
    assert torch.equal((before != after)[:140].any(-1), (mild != peaked)[:140].any(-1))


def with_cache(max_rows=128):
    """Returns a batch that saves the first tree's state to slot 1, and loads one more state from slot 0."""
    cached = segment(70, segment(2), segment(66))
    cache_plan = CachePlan(loaded={cached: Entry(0, [4, 1], 70)}, saved={TREES[0]: Entry(1, [3, 0, 2], 130)})
    return tables([*TREES, cached], DEVICE, max_rows, cache_plan)


def slots_twice(batch, *shape, dtype=torch.bfloat16):
    own = poisoned(batch.slot_capacity, *shape, dtype=dtype)
    kept = poisoned(2, *shape, dtype=dtype)
    kept[0] = random(*shape) / 8
    return Slots(own, kept), Slots(own.clone(), kept.clone())


def test_move_pages(kernels):
    batch = with_cache()
    ours = [random(2, 2, batch.row_capacity, 256), random(2, 2, 5, PAGE, 256)]
    before, theirs = ([tensor.clone() for tensor in ours] for _ in range(2))
    kernels.move_pages(*(KVCache(*tensor) for tensor in ours), batch.page_copies)
    REFERENCE.move_pages(*(KVCache(*tensor) for tensor in theirs), batch.page_copies)
    assert all(map(torch.equal, ours, theirs))
    assert [int((new != old).any(-1)[0, 0].sum()) for new, old in zip(ours, before, strict=True)] == [70, 130]


@pytest.mark.parametrize("max_rows", [128, 1024])
def test_conv(kernels, max_rows):
    batch = with_cache(max_rows)
    taps = random(4, 9, 128, dtype=torch.float32)
    ours, theirs = slots_twice(batch, HISTORY, 9, 128)
    for micro_batch in batch.micro_batches:
        x = activation(micro_batch, 10, 128)[:, :9]
        expected = REFERENCE.conv(x.float(), theirs, taps, 2, micro_batch)
        assert_rows_close(kernels.conv(x, ours, taps, 2, micro_batch), expected, micro_batch.rows)
    assert not ours.cached.isnan().any()
    torch.testing.assert_close(ours, theirs, equal_nan=True, rtol=0, atol=0)


@pytest.mark.parametrize(("keys", "dim"), [("varied", 128), ("nearly equal", 128), ("varied", 32)])
def test_delta_rule(kernels, keys, dim):
    """Nearly equal keys, written at full strength and never forgotten, are the hard case for the inverse."""
    batch = with_cache()
    ours, theirs = slots_twice(batch, 4, dim, dim, dtype=torch.float32)
    rate = -torch.tensor([1e-3, 0.03, 1.0, 20.0], device=DEVICE)
    bias = torch.tensor([0.0, 1, 0, -9], device=DEVICE)
    common = random(dim) * (3 if keys == "nearly equal" else 0)
    for micro_batch in batch.micro_batches:
        qkv = activation(micro_batch, 8, dim)
        qkv[:, :4] = F.normalize((qkv[:, :4] + common).float(), dim=-1)
        a, b = activation(micro_batch, 8).split(4, 1)
        b += 4 * (keys == "nearly equal")
        q, k, v = qkv.split([2, 2, 4], 1)
        gates = Gates(a, b, rate, bias)
        expected = REFERENCE.delta_rule(q, k, v.float(), gates, theirs, micro_batch)
        actual = kernels.delta_rule(q, k, v, gates, ours, micro_batch)
        # The result passes through five bf16 products in a chain.
        assert_rows_close(actual, expected, micro_batch.rows, tolerance=2**-5)
    ours = torch.cat(ours)
    theirs = torch.cat(theirs)
    written = ~theirs.isnan().flatten(1).any(1)
    assert written.sum() == 6  # There are four parents, and two of them are cut by a micro-batch boundary.
    assert_rows_close(ours[written], theirs[written], tolerance=2**-6)


@pytest.mark.slow
def test_delta_net_gives_a_small_micro_batch_the_bits_of_a_large_one(kernels):
    """Their rows are dealt out to programs differently, and so are their short leaves' columns."""
    live = 70
    x = random(live, 3, 128)
    gate_inputs = random(live, 2)
    taps = random(4, 3, 128, dtype=torch.float32)
    rate = torch.tensor([-0.03], device=DEVICE)

    def mixed(rows):
        planned = plan([segment(10, segment(58)), segment(2)], [BatchSize(rows, 4, 4)])
        [micro_batch] = planned.layout.view(torch.from_numpy(planned.tables).to(DEVICE)).micro_batches
        tails = Slots(*x.new_zeros(2, 1, HISTORY, 3, 128))
        states = Slots(*taps.new_zeros(2, 1, 1, 128, 128))
        qkv = kernels.conv(F.pad(x, (0, 0, 0, 0, 0, rows - live)), tails, taps, 2, micro_batch)
        gates = Gates(*F.pad(gate_inputs, (0, 0, 0, rows - live)).split(1, 1), rate, -rate)
        return torch.cat([qkv, kernels.delta_rule(*qkv.split(1, 1), gates, states, micro_batch)], 1)[:live]

    assert torch.equal(mixed(SMALL_MICRO_BATCH), mixed(SMALL_MICRO_BATCH + 64))


def test_readout(kernels):
    micro_batch = tables(TREES, DEVICE).micro_batches[-1]
    x = random(len(micro_batch.options), 576)
    weight = random(257, 576, dtype=torch.float32)
    actual = kernels.readout(x, weight, micro_batch.options)
    expected = REFERENCE.readout(x, weight, micro_batch.options)
    counts = micro_batch.options[:, 1].tolist()
    assert {3, 255} < set(counts)
    for read, count in enumerate(counts):
        torch.testing.assert_close(actual[read, :count], expected[read, :count], rtol=1e-5, atol=1e-4)
