"""The kernels of a decode step agree with their torch references."""

import pytest
import torch
import torch.nn.functional as F

from oneread.kernels_torch import int8
from oneread.kernels_torch.linear import linear
from oneread.ops.tables import DRAWS, HISTORY, PAGE, Rows
from oneread.ops.types import DeferredSteps, Gates, KVCache, Sampling, Slots
from oneread.platforms import select_platform
from oneread.platforms.kernels import torch_kernels
from support.tensors import DEVICE, activation, assert_rows_close, deferred_steps, product, random
from support.trees import step_of

REFERENCE = torch_kernels()
EPILOGUES = ("store", "add", "swiglu")
# These are the (page, size) pairs of three sequences: one has a single key, one has partly filled pages, and one has
# more pages than the kernel has splits.
SEEN = [[(3, 1)], [(0, 30), (2, 64), (1, 6), (4, 33)], [(page, 64) for page in range(22, 4, -1)]]


@pytest.fixture
def step():
    return step_of(SEEN, capacity=4)


@pytest.mark.parametrize(("heads", "kv_heads", "dim", "gated"), [(6, 1, 256, True), (2, 2, 64, False)])
def test_attention_step(kernels, step, heads, kv_heads, dim, gated):
    pages = random(2, kv_heads, 24, PAGE, dim)
    for page, size in (visible for seen in SEEN for visible in seen):
        pages[:, :, page, size:] = torch.nan
    q = activation(step, heads, dim) * 2
    gate = activation(step, heads + 1, dim)[:, 1:] if gated else None
    arguments = KVCache(*pages.flatten(2, 3)), gate, 0.9 * dim**-0.5, step
    assert_rows_close(kernels.attention_step(q, *arguments), REFERENCE.attention_step(q.float(), *arguments), step.rows)


def test_conv_updates_its_own_slots(kernels, step):
    tails = random(4, HISTORY, 8, 128)
    ours, theirs = (Slots(*[tails.clone()] * 2) for _ in range(2))
    x = activation(step, 9, 128)[:, :8]
    taps = random(4, 8, 128, dtype=torch.float32)
    assert_rows_close(kernels.conv(x, ours, taps, 4, step), REFERENCE.conv(x.float(), theirs, taps, 4, step), step.rows)
    assert torch.equal(ours.cached, theirs.cached)


def test_delta_step_gives_the_same_bits_when_it_defers_its_stores(kernels):
    start = random(4, 2, 64, 64, dtype=torch.float32) / 8
    deferring, storing, theirs = (Slots(*[start.clone()] * 2) for _ in range(3))
    deferred = deferred_steps(4, 2, 1, 2, 64)
    no_room = DeferredSteps(*(part[:, :0] for part in deferred))
    rate = -torch.tensor([0.03, 20.0], device=DEVICE)
    bias = torch.tensor([1.0, -9], device=DEVICE)
    for index in range(3):
        assert torch.equal(deferring.cached, start)
        step = step_of(SEEN[:2], capacity=3, steps=[index, index + 3])
        q, k, v = F.normalize(activation(step, 4, 64), dim=-1).split([1, 1, 2], 1)
        gates = Gates(*activation(step, 4).split(2, 1), rate, bias)
        actual = kernels.delta_step(q, k, v, gates, deferring, deferred, step)
        assert torch.equal(actual[:2], kernels.delta_step(q, k, v, gates, storing, no_room, step)[:2])
        assert_rows_close(actual, REFERENCE.delta_step(q, k, v.float(), gates, theirs, no_room, step), step.rows)
    assert torch.equal(deferring.cached, storing.cached)
    torch.testing.assert_close(deferring.cached, theirs.cached, rtol=1e-5, atol=1e-5)
    assert (deferring.cached == start).flatten(1).all(1).tolist() == [True, False, False, True]


@pytest.mark.parametrize("sampling", [Sampling(0.6, 20, 0.95), Sampling(1.0, 1, 1.0), Sampling(3.0, 5, 0.5)], ids=str)
def test_sample(kernels, sampling):
    step = step_of([SEEN[0]] * 7, capacity=8)
    logits = random(8, 5000).float() - 3  # The values come from bf16, so many are tied.
    logits[1, [7, 7 + 2048, 7 + 4096]] = 9  # These three columns fall in the same lane.
    logits[2] -= 10
    draws = torch.randint(DRAWS, (8,), dtype=torch.int32, device=DEVICE)
    draws[1] = DRAWS * 5 // 6
    draws[3] = 0
    draws[4] = DRAWS - 1
    expected = REFERENCE.sample(logits, draws, sampling, step.rows)
    assert kernels.sample(logits, draws, sampling, step.rows).tolist() == expected.tolist()


def test_tokens_are_drawn_as_often_as_transformers_filters_imply():
    import transformers

    logits = torch.randn(1, 300) * 1.5
    count = 2000
    filters = (
        transformers.TemperatureLogitsWarper(0.6),
        transformers.TopKLogitsWarper(20),
        transformers.TopPLogitsWarper(0.95),
    )
    expected = transformers.LogitsProcessorList(filters)(None, logits).softmax(1)[0]
    draws = (torch.arange(count) * DRAWS // count).int()
    rows = Rows(torch.tensor([count]), None)
    drawn = REFERENCE.sample(logits.expand(count, -1), draws, Sampling(0.6, 20, 0.95), rows)
    assert 1 < expected.count_nonzero() < 20
    torch.testing.assert_close(drawn.bincount(minlength=300) / count, expected, rtol=0, atol=1 / count)


def test_two_planes_are_finer_than_bf16(kernels, step):
    def error(quantised, exact):
        restored = int8.joined(quantised.values, 2) * quantised.scales[:, None]
        return (restored - int8.rotate(exact))[:3].norm() / exact[:3].float().norm()

    x = activation(step, 1088)
    gain = random(1088, dtype=torch.float32)
    x[:, 5] *= 30
    rounding = (int8.rotate(x).bfloat16() - int8.rotate(x))[:3].norm() / x[:3].float().norm()
    assert error(kernels.quantise(x, step.rows), x) < rounding / 4
    assert error(REFERENCE.quantise(x, step.rows), x) < rounding / 4
    normed = kernels.rms_norm_int8(x.float(), gain, 0.1, torch.bfloat16, True, step.rows)
    assert error(normed, normed.source) < rounding / 4
    gated = activation(step, 3, 128), activation(step, 3, 128), gain[:128], 0.1, step.rows
    assert error(kernels.gated_norm_int8(*gated), REFERENCE.gated_norm(*gated).flatten(1)) < rounding


def planes_product(gemms, epilogue, rows, columns, depth):
    step = step_of([SEEN[0]] * rows, capacity=rows + 1)
    x = activation(step, depth)
    matrix = random(columns, depth) * depth**-0.5
    weight = int8.quantise_weight(matrix)
    weight = int8.Int8Weight(weight.panels.contiguous(), weight.scales)
    operands = int8.quantise(x, step.rows), weight, epilogue, step.rows
    expected = product(linear, *operands)
    if epilogue == "store":
        exact = F.linear(int8.rotate(x), weight.matrix[:, :depth] * weight.scales[:, None])
        assert_rows_close(expected, exact, step.rows)
    return expected, {gemm.name: product(gemm.run, *operands) for gemm in gemms if gemm.precision == "int8"}


@pytest.mark.parametrize("epilogue", EPILOGUES)
def test_every_triton_tile_joins_two_planes_exactly(kernels, epilogue):
    expected, results = planes_product(kernels.linear.candidates, epilogue, 35, 80, 320)
    for actual in results.values():
        torch.testing.assert_close(actual, expected, rtol=2**-7 if epilogue == "swiglu" else 0, atol=0)


@pytest.mark.gpu
@pytest.mark.parametrize("epilogue", EPILOGUES)
@pytest.mark.parametrize("rows", [1, 63])
def test_every_candidate_of_this_gpu_joins_two_planes_alike(epilogue, rows):
    gemms = select_platform("auto", "auto", "auto").kernels.linear.candidates
    expected, results = planes_product(gemms, epilogue, rows, 1104, 5120)
    first = next(iter(results.values()))
    assert_rows_close(first, expected)
    assert [name for name, actual in results.items() if not actual.equal(first)] == []
