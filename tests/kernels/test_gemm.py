"""The Triton GEMM in bf16 agrees with its torch reference, with every tile and epilogue."""

from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

from oneread.kernels_torch.linear import linear
from oneread.kernels_triton.tiles import GemmTiles
from oneread.platforms import cuda, select_platform
from oneread.platforms.kernels import triton_kernels
from support.tensors import DEVICE, activation, assert_rows_close, product, random
from support.trees import segment, tables

EPILOGUES = ("store", "add", "swiglu")


def gemms_by_tile(kernels):
    return [candidate.run for candidate in kernels.linear.candidates if candidate.precision == "bf16"][1:]


@pytest.mark.parametrize(("epilogue", "tolerance"), [("store", 2**-8), ("add", 1e-5), ("swiglu", 2**-8)])
def test_every_tile_is_right(kernels, micro_batch, epilogue, tolerance):
    x = activation(micro_batch, 192)
    weight = random(608, 192) / 14
    expected = product(linear, x.float(), weight.float(), epilogue, micro_batch.rows, dtype=torch.float32)
    for gemm in gemms_by_tile(kernels):
        actual = product(gemm, x, weight, epilogue, micro_batch.rows)
        assert_rows_close(actual, expected, micro_batch.rows, tolerance)
        assert (actual[int(micro_batch.rows.count) :] == 1).all()


def test_a_tile_that_is_deeper_than_the_rows_reads_nothing_past_them(micro_batch):
    deep = max(cuda.portable_tiles(8).gemm.candidates, key=lambda tile: tile.depth)
    kernels = triton_kernels(replace(cuda.portable_tiles(8), gemm=GemmTiles(candidates=(deep,), processors=8)))
    x = activation(micro_batch, deep.depth + 64)
    weight = random(48, deep.depth + 64) / 18
    assert_rows_close(
        product(kernels.linear, x, weight, "store", micro_batch.rows), x.float() @ weight.float().T, micro_batch.rows
    )


@pytest.mark.parametrize("columns", [8, 96])
def test_the_side_gemm_gives_the_same_bits(micro_batch, columns):
    tiles = select_platform("auto", "triton", "auto").device.tiles if DEVICE == "cuda" else cuda.hopper_tiles(132)
    kernels = triton_kernels(tiles)
    if not kernels.side_linear:
        pytest.skip("needs a Hopper GPU")
    x = activation(micro_batch, 320)
    weight = random(columns, 320) / 18
    expected = product(kernels.linear, x, weight, "store", micro_batch.rows)
    actual = torch.ones_like(expected)
    kernels.side_linear(x, weight, actual, micro_batch.rows)
    # The interpreter sums with numpy, whose order depends on a tile's shape.
    torch.testing.assert_close(actual, expected, rtol=0 if DEVICE == "cuda" else 2**-7, atol=0)


def test_a_product_in_two_stripes_has_the_same_bits(tiles, kernels, micro_batch):
    large = tiles.gemm.candidates[0]
    small = next(tile for tile in tiles.gemm.candidates if tile.columns == 64)
    small = replace(small, cost=large.cost / 2)
    striped = replace(tiles.gemm, candidates=(large, small), processors=4, second_launch=0)
    columns = 4 // -(-len(micro_batch.tokens) // large.rows) * large.columns + 16
    x = activation(micro_batch, 192)
    weight = random(columns, 192) / 14
    bias = random(columns, dtype=torch.float32)
    assert [len(striped.choose(len(x), columns, 192, adding)) for adding in (False, True)] == [2, 2]

    def products(gemm):
        outputs = [
            product(gemm, x, weight, name, micro_batch.rows, None if name == "swiglu" else bias) for name in EPILOGUES
        ]
        return torch.cat(outputs, 1)[: int(micro_batch.rows.count)]

    # The interpreter sums with numpy, whose order depends on a tile's shape.
    tolerance = 1e-30 if DEVICE == "cuda" else 2**-9
    in_stripes = products(triton_kernels(replace(tiles, gemm=striped)).linear)
    assert_rows_close(in_stripes, products(gemms_by_tile(kernels)[0]), tolerance=tolerance)


def test_bias_and_both_gelus(kernels, micro_batch):
    x = activation(micro_batch, 192)
    weight = random(320, 192) / 14
    bias = random(320, dtype=torch.float32)
    sums = x.float() @ weight.float().T + bias
    assert_rows_close(product(kernels.linear, x, weight, "store", micro_batch.rows, bias), sums, micro_batch.rows)
    assert_rows_close(
        product(kernels.linear, x, weight, "add", micro_batch.rows, bias), sums + 1, micro_batch.rows, tolerance=1e-5
    )
    for epilogue, approximate in (("gelu_erf", "none"), ("gelu_tanh", "tanh")):
        for shift in (0, -3):  # The two GELUs differ by more than a rounding only in the negative tail.
            scale = 0.125 if shift else 1
            expected = F.gelu(sums * scale + shift, approximate=approximate)
            actual = product(kernels.linear, x, weight * scale, epilogue, micro_batch.rows, bias * scale + shift)
            assert_rows_close(actual, expected, micro_batch.rows)


def test_every_tile_of_a_tall_product_is_covered(kernels):
    [micro_batch] = tables([segment(3400)], DEVICE, max_rows=4096).micro_batches
    x = activation(micro_batch, 64)
    weight = random(272, 64)
    assert_rows_close(
        product(kernels.linear, x, weight, "store", micro_batch.rows), x.float() @ weight.float().T, micro_batch.rows
    )


@pytest.mark.gpu
@pytest.mark.parametrize("epilogue", EPILOGUES)
def test_every_tile_gives_a_row_the_same_bits_alone_and_in_a_batch(kernels, micro_batch, epilogue):
    [lone] = tables([segment(1)], DEVICE).micro_batches
    x = activation(micro_batch, 5120)
    weight = random(1056, 5120) / 70
    results = [
        product(gemm, source, weight, epilogue, rows)[row]
        for gemm in gemms_by_tile(kernels)
        for rows, source, row in ((micro_batch.rows, x, 70), (lone.rows, x[70:134], 0))
    ]
    assert all(torch.equal(result, results[0]) for result in results)


@pytest.mark.gpu
def test_it_reaches_past_two_billion_elements(kernels):
    [micro_batch] = tables([segment(32768)], DEVICE, max_rows=32768).micro_batches
    x = random(32768, 64)
    weight = random(66048, 64)
    assert_rows_close(
        product(kernels.linear, x, weight, "store", micro_batch.rows)[-64:], x[-64:].float() @ weight.float().T
    )
