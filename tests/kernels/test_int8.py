"""The int8 kernels agree with their torch references, and the references approximate the unquantised product."""

from dataclasses import replace

import pytest
import torch

from oneread.kernels_torch import int8
from oneread.kernels_torch.linear import linear
from oneread.platforms import select_platform
from oneread.platforms.gemms import precompile
from support.tensors import DEVICE, activation, assert_rows_close, product, random
from support.trees import segment, tables

EPILOGUES = ("store", "add", "swiglu")


def operands(micro_batch, columns, depth):
    x = int8.quantise(activation(micro_batch, depth), micro_batch.rows)
    x.scales[int(micro_batch.rows.count) :] = torch.nan
    weight = int8.quantise_weight(random(columns, depth) * depth**-0.5)
    return x, replace(weight, panels=weight.panels.contiguous())


def assert_same_steps(actual, expected, rows, fraction=0.01):
    """Allows a few values to differ by one int8 step, because a value near the midpoint may round either way."""
    live = slice(int(rows.count))
    steps = (actual.values[live].int() - expected.values[live].int()).abs()
    assert steps.max() <= 1
    assert steps.float().mean() < fraction
    torch.testing.assert_close(actual.scales[live], expected.scales[live], rtol=2**-8, atol=0)


def test_rotation_spreads_outliers_and_keeps_the_product(micro_batch):
    x = activation(micro_batch, 960, dtype=torch.float32)
    weight = random(96, 960, dtype=torch.float32)
    x[:, [5, 700]] *= 100
    weight[:, [5, 700]] /= 100
    torch.testing.assert_close(int8.rotate(int8.rotate(weight)), weight)
    actual = (
        product(linear, int8.quantise(x, micro_batch.rows), int8.quantise_weight(weight), "add", micro_batch.rows) - 1
    )
    steps = x.abs().amax(1, keepdim=True) / int8.LARGEST
    live = int(micro_batch.rows.count)
    exact = x @ weight.T
    unrotated = (x / steps).round() * steps @ weight.T
    assert (actual - exact)[:live].norm() < (unrotated - exact)[:live].norm() / 5


@pytest.mark.parametrize("width", [192, 5120, 17408])
def test_quantise(kernels, width):
    [micro_batch] = tables([segment(5)], DEVICE).micro_batches
    x = activation(micro_batch, width)
    x[1] = 0
    x[2, -1] = 300
    x[3, 0] = -300
    assert_same_steps(
        kernels.quantise(x, micro_batch.rows), int8.quantise(x, micro_batch.rows), micro_batch.rows, fraction=1e-3
    )
    x[4, 77] = torch.nan
    assert kernels.quantise(x, micro_batch.rows).scales[:5].isnan().tolist() == [False] * 4 + [True]


@pytest.mark.parametrize(("width", "heads"), [(576, 3), (5120, 48)])
def test_norms_that_quantise(kernels, width, heads):
    [micro_batch] = tables([segment(5)], DEVICE).micro_batches
    x = activation(micro_batch, width, dtype=torch.float32)
    gain = random(width, dtype=torch.float32)
    expected = int8.rms_norm_int8(x, gain, 0.1, torch.bfloat16, True, micro_batch.rows)
    for keep in (False, True):
        actual = kernels.rms_norm_int8(x, gain, 0.1, torch.bfloat16, keep, micro_batch.rows)
        assert_same_steps(actual, expected, micro_batch.rows)
    assert_rows_close(actual.source, expected.source, micro_batch.rows)

    gated = (
        activation(micro_batch, heads, 128),
        activation(micro_batch, heads + 2, 128)[:, 2:],
        gain[:128],
        0.1,
        micro_batch.rows,
    )
    assert_same_steps(kernels.gated_norm_int8(*gated), int8.gated_norm_int8(*gated), micro_batch.rows)


@pytest.mark.gpu
@pytest.mark.parametrize(("width", "planes"), [(1024, 1), (2560, 2), (4096, 1), (5120, 1), (6144, 2), (17408, 1)])
def test_the_default_quantisers_give_the_bits_of_tritons(width, planes):
    [micro_batch] = tables([segment(1000)], DEVICE).micro_batches
    rows = replace(micro_batch.rows, planes=planes)
    # Magnitudes that lie far apart make a sum depend on its order.
    x = activation(micro_batch, width, dtype=torch.float32) * (3 * activation(micro_batch, width)).exp()
    gain = random(width, dtype=torch.float32)
    gate = activation(micro_batch, width // 128 + 2, 128)[:, 2:]

    def results(kernels):
        normed = kernels.rms_norm_int8(x, gain, 1e-6, torch.bfloat16, True, rows)
        gated = kernels.gated_norm_int8(x.bfloat16().unflatten(1, (-1, 128)), gate, gain[:128], 1e-6, rows)
        yield normed.source[:1000]
        for out in normed, gated, kernels.quantise(x.bfloat16(), rows, normed.scales):
            yield from (out.values[: 1000 * planes], out.scales[:1000])

    default, triton = (results(select_platform("auto", name, "auto").kernels) for name in ("auto", "triton"))
    assert list(map(torch.equal, default, triton)) == [True] * 7


@pytest.mark.parametrize("epilogue", EPILOGUES)
def test_every_triton_tile_is_exact(kernels, micro_batch, epilogue):
    x, weight = operands(micro_batch, 304, 320)
    expected = product(linear, x, weight, epilogue, micro_batch.rows)
    for candidate in (gemm for gemm in kernels.linear.candidates if gemm.precision == "int8"):
        actual = product(candidate.run, x, weight, epilogue, micro_batch.rows)
        torch.testing.assert_close(actual, expected, rtol=2**-7 if epilogue == "swiglu" else 0, atol=0)


@pytest.mark.gpu
@pytest.mark.parametrize("epilogue", EPILOGUES)
@pytest.mark.parametrize(("rows", "columns", "depth"), [(1, 48, 576), (337, 1104, 5120), (4500, 2576, 960)])
def test_every_candidate_of_this_gpu_gives_the_same_bits(epilogue, rows, columns, depth):
    [micro_batch] = tables([segment(rows)], DEVICE, max_rows=8192).micro_batches
    x, weight = operands(micro_batch, columns, depth)
    gemms = select_platform("auto", "auto", "auto").kernels.linear
    first, *others = (gemm for gemm in gemms.candidates if gemm.precision == "int8")
    precompile((gemm, epilogue, 1) for gemm in others)
    expected = product(first.run, x, weight, epilogue, micro_batch.rows)
    assert_rows_close(expected, product(linear, x, weight, epilogue, micro_batch.rows), micro_batch.rows)
    assert [
        gemm.name for gemm in others if not product(gemm.run, x, weight, epilogue, micro_batch.rows).equal(expected)
    ] == []


@pytest.mark.parametrize("planes", [1, 2])
def test_parts_of_a_row_on_shared_scales_add_up_to_the_whole_products_bits(kernels, planes):
    [micro_batch] = tables([segment(5)], DEVICE).micro_batches
    rows = replace(micro_batch.rows, planes=planes)
    x = activation(micro_batch, 384)
    weight = int8.quantise_weight(random(1040, 384))
    x[1, 7] = 50
    x[2, 300] = -50

    def packed(channels):
        own = int8.Int8Weight.in_panels(weight.matrix[:, channels], weight.scales)
        return replace(own, panels=own.panels.contiguous())

    halves = {half: x[:, 192 * half : 192 * (half + 1)].contiguous() for half in range(2)}
    scales = torch.maximum(*(kernels.quantise(part, rows).scales for part in halves.values()))
    sums = torch.zeros(2, len(x) * planes, 1040, dtype=torch.int32, device=DEVICE)
    for half, part in halves.items():
        own = packed(slice(192 * half, 192 * (half + 1)))
        kernels.linear(kernels.quantise(part, rows, scales), own, None, sums[half], "partial", rows)
    actual = kernels.add_sums(torch.ones(len(x), 1040, device=DEVICE), sums[0] + sums[1], scales, weight.scales, rows)
    assert actual.equal(product(kernels.linear, kernels.quantise(x, rows), packed(slice(None)), "add", rows))
