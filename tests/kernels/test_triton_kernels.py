"""Each Triton kernel against its torch definition, on ragged forests. Padding is NaN, so reading it shows."""

from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

from oneread.kernels_torch.delta_rule import Gates
from oneread.kernels_torch.rope import HeadNorm, KeyValues, Rotary
from oneread.platforms.kernels import torch_kernels, triton_kernels
from support.forests import segment, tables

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
REFERENCE = torch_kernels()
FOREST = [
    segment(130, segment(1, segment(2)), segment(63), segment(65, causal=True), options=255),
    segment(129, segment(64, causal=True, options=255), causal=True),
]


@pytest.fixture
def kernels(tiles):
    return triton_kernels(tiles)


@pytest.fixture
def slab():
    [slab] = tables([segment(65, segment(1), segment(63)), segment(2)], DEVICE).slabs
    return slab


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def random(*shape, dtype=torch.bfloat16):
    return torch.randn(shape, device=DEVICE).to(dtype)


def activation(slab, *shape, dtype=torch.bfloat16):
    x = random(len(slab.tokens), *shape, dtype=dtype)
    x[int(slab.rows.count) :] = torch.nan
    return x


def poisoned(*shape, dtype=torch.bfloat16):
    return torch.full(shape, torch.nan, dtype=dtype, device=DEVICE)


def assert_rows_close(actual, expected, rows=None, tolerance=2**-8):
    """Row by row, so that one wrong row cannot hide among right ones. 2^-8 is one bf16 rounding."""
    live = slice(None if rows is None else int(rows.count))
    actual, expected = (x[live].float().flatten(1) for x in (actual, expected))
    assert ((actual - expected).norm(dim=1) / expected.norm(dim=1)).max() < tolerance


def each_gemm(tiles):
    for tile in tiles.gemm.candidates:
        yield triton_kernels(replace(tiles, gemm=replace(tiles.gemm, candidates=(tile,))))


def test_every_gemm_tile_is_right(tiles, slab):
    x, weight, residual = activation(slab, 192), random(608, 192) / 14, activation(slab, 608, dtype=torch.float32)
    product = x.float() @ weight.float().T
    for kernels in each_gemm(tiles):
        assert_rows_close(kernels.linear(x, weight, None, slab.rows), product, slab.rows)
        swiglu = REFERENCE.linear_swiglu(x.float(), weight.float(), slab.rows)
        assert_rows_close(kernels.linear_swiglu(x, weight, slab.rows), swiglu, slab.rows)
        total = residual.nan_to_num(7.0)
        kernels.linear_add(x, weight, None, total, slab.rows)
        assert_rows_close(total, residual + product, slab.rows, tolerance=1e-5)
        assert (total[int(slab.rows.count) :] == 7).all()


def test_a_product_in_two_stripes_has_the_same_bits(tiles, slab):
    large, *_, small = tiles.gemm.candidates
    waves = {"candidates": (large, replace(small, cost=large.cost / 2)), "processors": 4, "second_launch": 0}
    striped = replace(tiles, gemm=replace(tiles.gemm, **waves))
    columns = 4 // -(-len(slab.tokens) // large.rows) * large.columns + 32
    x, weight, bias = activation(slab, 192), random(columns, 192) / 14, random(columns, dtype=torch.float32)
    assert [len(striped.gemm.choose(len(x), columns, 192, adding)) for adding in (False, True)] == [2, 2]

    def products(kernels):
        total = torch.ones(len(x), columns, device=DEVICE)
        kernels.linear_add(x, weight, bias, total, slab.rows)
        each = total, kernels.linear(x, weight, bias, slab.rows), kernels.linear_swiglu(x, weight, slab.rows)
        return torch.cat(each, 1)[: int(slab.rows.count)]

    # The interpreter sums with numpy, whose order depends on a tile's shape.
    tolerance = 1e-30 if DEVICE == "cuda" else 2**-9
    assert_rows_close(products(triton_kernels(striped)), products(next(each_gemm(tiles))), tolerance=tolerance)


def test_bias_and_both_gelus(kernels, slab):
    x, weight, bias = activation(slab, 192), random(320, 192) / 14, random(320, dtype=torch.float32)
    product, total = x.float() @ weight.float().T + bias, torch.zeros(len(x), 320, device=DEVICE)
    assert_rows_close(kernels.linear(x, weight, bias, slab.rows), product, slab.rows)
    kernels.linear_add(x, weight, bias, total, slab.rows)
    assert_rows_close(total, product, slab.rows, tolerance=1e-5)
    for exact, approximate in ((True, "none"), (False, "tanh")):
        for shift in (0, -3):  # the two differ by more than a rounding only in the tail
            scale = 0.125 if shift else 1
            expected = F.gelu(product * scale + shift, approximate=approximate)
            actual = kernels.linear_gelu(x, weight * scale, bias * scale + shift, exact, slab.rows)
            assert_rows_close(actual, expected, slab.rows)


def test_gemm_covers_every_tile_of_a_tall_product(kernels):
    [slab] = tables([segment(3400)], DEVICE, max_rows=4096).slabs
    x, weight = activation(slab, 64), random(272, 64)
    assert_rows_close(kernels.linear(x, weight, None, slab.rows), x.float() @ weight.float().T, slab.rows)


@pytest.mark.gpu
def test_every_gemm_tile_gives_a_row_the_same_bits_alone_and_in_a_batch(tiles, slab):
    [lone] = tables([segment(1)], DEVICE).slabs
    x, weight, results = activation(slab, 5120), random(1056, 5120) / 70, []
    for kernels in each_gemm(tiles):
        for rows, source, row in ((slab.rows, x, 70), (lone.rows, x[70:134], 0)):
            total = torch.ones(len(source), len(weight), device=DEVICE)
            kernels.linear_add(source, weight, None, total, rows)
            outputs = total, kernels.linear(source, weight, None, rows), kernels.linear_swiglu(source, weight, rows)
            results.append(torch.cat([output[row].float() for output in outputs]))
    assert all(torch.equal(result, results[0]) for result in results)


@pytest.mark.gpu
def test_gemm_reaches_past_two_billion_elements(kernels):
    [slab] = tables([segment(32768)], DEVICE, max_rows=32768).slabs
    x, weight = random(32768, 64), random(66048, 64)
    assert_rows_close(kernels.linear(x, weight, None, slab.rows)[-64:], x[-64:].float() @ weight.float().T)


def test_norms(kernels, slab):
    x, gain = activation(slab, 576, dtype=torch.float32), random(576, dtype=torch.float32)
    expected = REFERENCE.rms_norm(x, gain, 0.1, torch.float32, slab.rows)
    assert_rows_close(kernels.rms_norm(x, gain, 0.1, torch.bfloat16, slab.rows), expected, slab.rows)

    x, bias = x + 2, random(576, dtype=torch.float32)
    expected = F.layer_norm(x, [576], gain, bias, 0.1)
    assert_rows_close(kernels.layer_norm(x, gain, bias, 0.1, torch.bfloat16, slab.rows), expected, slab.rows)

    x, gate, gain = activation(slab, 3, 128), activation(slab, 5, 128)[:, 2:], gain[:128]
    expected = REFERENCE.gated_norm(x.float(), gate, gain, 0.1, slab.rows)
    assert_rows_close(kernels.gated_norm(x, gate, gain, 0.1, slab.rows), expected, slab.rows)


@pytest.mark.parametrize(("dim", "normed"), [(256, True), (64, False)])
def test_rope(kernels, dim, normed):
    batch = tables([segment(65), segment(7)], DEVICE, max_rows=64)
    slab, angles = batch.slabs[1], random(500, 32, dtype=torch.float32)
    rotary = Rotary(angles.cos(), angles.sin(), torch.arange(32, dtype=torch.int32, device=DEVICE) % 3)
    norm = HeadNorm(*random(2, dim, dtype=torch.float32), 0.1) if normed else None
    q, k, v = activation(slab, 12, dim).split([6, 3, 3], 1)
    ours, theirs = (KeyValues(*poisoned(2, 3, batch.row_capacity, dim)) for _ in range(2))
    expected = REFERENCE.rope(q.float(), k, v, norm, rotary, theirs, slab)
    assert_rows_close(kernels.rope(q, k, v, norm, rotary, ours, slab), expected, slab.rows)
    assert not ours.keys[:, 64:72].isnan().any()
    torch.testing.assert_close(ours.keys, theirs.keys, equal_nan=True, rtol=2**-7, atol=1e-5)
    torch.testing.assert_close(ours.values, theirs.values, equal_nan=True, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("heads", "kv_heads", "dim", "gated"), [(4, 2, 256, True), (3, 1, 64, False), (2, 2, 128, False)]
)
def test_attention(kernels, heads, kv_heads, dim, gated):
    batch = tables(FOREST, DEVICE, max_rows=128)
    memory = KeyValues(*random(2, kv_heads, batch.row_capacity, dim))
    for part in memory:
        part[:, sum(tree.size.rows for tree in FOREST) :] = torch.nan
    for slab in batch.slabs:
        q, gate = activation(slab, heads, dim) * 2, activation(slab, heads + 1, dim)[:, 1:] if gated else None
        expected = REFERENCE.attention(q.float(), memory, gate, 0.9 * dim**-0.5, batch.spans, slab.rows)
        assert_rows_close(
            kernels.attention(q, memory, gate, 0.9 * dim**-0.5, batch.spans, slab.rows), expected, slab.rows
        )


def test_conv(kernels):
    batch = tables(FOREST, DEVICE, max_rows=128)
    edges, taps = random(batch.edge_capacity, 3, 128), random(4, 3, 128, dtype=torch.float32)
    for slab in batch.slabs:
        x = activation(slab, 4, 128)[:, :3]
        expected = REFERENCE.conv(x.float(), edges, taps, 2, slab)
        assert_rows_close(kernels.conv(x, edges, taps, 2, slab), expected, slab.rows)


@pytest.mark.parametrize("keys", ["varied", "nearly equal"])
def test_delta_rule(kernels, keys):
    """Nearly equal keys, written at full strength and never forgotten, are the hard case for the inverse."""
    batch = tables(FOREST, DEVICE, max_rows=128)
    ours, theirs = poisoned(2, batch.slot_capacity, 4, 128, 128, dtype=torch.float32)
    rate, bias = -torch.tensor([1e-3, 0.03, 1.0, 20.0], device=DEVICE), torch.tensor([0.0, 1, 0, -9], device=DEVICE)
    common = random(128) * (3 if keys == "nearly equal" else 0)
    for slab in batch.slabs:
        qkv = activation(slab, 8, 128)
        qkv[:, :4] = F.normalize((qkv[:, :4] + common).float(), dim=-1)
        a, b = activation(slab, 8).split(4, 1)
        b += 4 * (keys == "nearly equal")
        (q, k, v), gates = qkv.split([2, 2, 4], 1), Gates(a, b, rate, bias)
        expected = REFERENCE.delta_rule(q, k, v.float(), gates, theirs, slab)
        actual = kernels.delta_rule(q, k, v, gates, ours, slab)
        assert_rows_close(actual, expected, slab.rows, tolerance=2**-5)  # five bf16 products in a chain
    written = ~theirs.isnan().flatten(1).any(1)
    assert written.sum() == 5  # three parents, two of which are cut
    assert_rows_close(ours[written], theirs[written], tolerance=2**-6)


def test_readout(kernels):
    slab = tables(FOREST, DEVICE).slabs[-1]
    x, weight = random(len(slab.options), 576), random(257, 576, dtype=torch.float32)
    actual, expected = kernels.readout(x, weight, slab.options), REFERENCE.readout(x, weight, slab.options)
    counts = slab.options[:, 1].tolist()
    assert {3, 255} < set(counts)
    for read, count in enumerate(counts):
        torch.testing.assert_close(actual[read, :count], expected[read, :count], rtol=1e-5, atol=1e-4)
