"""The packed GEMMs decode exactly what loading decodes, and give the bits of the bf16 GEMM."""

from dataclasses import replace
from functools import partial

import pytest
import torch

from oneread.engine.checks.packed_gemms import check_packed_gemms
from oneread.kernels_torch.packed import decode, select_channels
from oneread.kernels_triton import packed
from oneread.platforms import cuda, select_platform
from oneread.platforms.gemms import IN_SCRATCH, Candidate, GemmShape
from oneread.platforms.kernels import triton_kernels
from oneread.platforms.tuning_table import TuningTable
from support.packed import packed_weight
from support.tensors import DEVICE, activation, assert_rows_close, product, random
from support.trees import segment, tables

# Each has the arguments of `packed_weight`, and an epilogue.
USUAL = {
    "fp8": (("fp8",), "store"),
    "int4 by 128 with zero points": (("int4", 128, False), "swiglu"),
    "nvfp4": (("nvfp4", 16), "add"),
}
OTHERS = {
    "fp8 by 64, fp32 scales": (("fp8", 64, True, torch.float32), "add"),
    "int4 by channel with zero points": (("int4", None, False), "store"),
    "int4 by 16": (("int4", 16), "add"),
    "int4 by 32 with zero points, fp16 scales": (("int4", 32, False, torch.float16), "store"),
    "int4 by 48 with zero points": (("int4", 48, False), "swiglu"),
    "int4 by 64": (("int4", 64), "add"),
    "int4 by 256": (("int4", 256), "store"),
    "nvfp4 by 32": (("nvfp4", 32), "swiglu"),
}
CASES = USUAL | OTHERS


def cases(quick):
    return [pytest.param(name, marks=[] if name in quick else pytest.mark.slow) for name in CASES]


def sums_in_order(tiles):
    """Triton's interpreter sums with numpy, whose order depends on a tile's shape. Machine code does not."""
    return DEVICE == "cuda" or not tiles.gemm.descriptors


def assert_bits_of_bf16(tiles, kernels, gemms, x, weight, epilogue, rows):
    live = int(rows.count)
    bias = None if epilogue == "swiglu" else random(len(weight), dtype=torch.float32)
    expected = product(kernels.linear, x, decode(weight), epilogue, rows, bias)
    for gemm in gemms:
        actual = product(gemm, x, weight, epilogue, rows, bias)
        assert_rows_close(actual, expected, rows)
        assert torch.equal(actual[:live], expected[:live]) or not sums_in_order(tiles)
        assert (actual[live:] == 1).all()


def ragged_batch():
    return tables([segment(70)], DEVICE).micro_batches[0]


@pytest.mark.parametrize("case", cases(quick=USUAL))
def test_the_default_gemm_gives_the_bits_of_the_decoded_weight(tiles, kernels, case):
    """The depth ends in half a panel, and the columns in part of a tile."""
    arguments, epilogue = CASES[case]
    batch = ragged_batch()
    weight = packed_weight(80, 320, *arguments)
    assert_bits_of_bf16(tiles, kernels, [kernels.linear], activation(batch, 320), weight, epilogue, batch.rows)


@pytest.mark.matrix
@pytest.mark.slow
@pytest.mark.parametrize("case", CASES)
def test_every_candidate_gives_those_bits(tiles, kernels, case):
    arguments, epilogue = CASES[case]
    batch = ragged_batch()
    x = activation(batch, 1216)
    weight = packed_weight(144, 1216, *arguments)
    gemms = [gemm.run for gemm in kernels.linear.candidates_for(GemmShape.of(x, weight, epilogue))]
    assert len(gemms) == 2 + len(tiles.packed_gemm.candidates)
    assert_bits_of_bf16(tiles, kernels, gemms, x, weight, epilogue, batch.rows)


@pytest.mark.parametrize("case", cases(quick=["nvfp4"]))
def test_a_large_batch_decodes_in_stripes_that_fit_the_scratch(tiles, kernels, case):
    arguments, epilogue = CASES[case]
    batch = ragged_batch()
    weight = replace(packed_weight(336, 192, *arguments), scratch_bytes=256 * 192 * 2)
    stripes = []

    def recording(x, stripe, *rest):
        stripes.append(stripe.clone())
        kernels.linear(x, stripe, *rest)

    gemm = partial(packed.linear, tiles=replace(tiles, scratch_rows=64), bf16_gemm=lambda *shape: recording)
    assert_bits_of_bf16(tiles, kernels, [gemm], activation(batch, 192), weight, epilogue, batch.rows)
    assert list(map(len, stripes)) == [256, 80]
    assert torch.equal(torch.cat(stripes).view(torch.int16), decode(weight).view(torch.int16))


def test_the_scratch_is_multiplied_by_the_tables_choice_for_the_whole_weight():
    stripes = []
    tuned = Candidate(
        "cuda", "tuned", "bf16", lambda x, stripe, bias, out, *_: stripes.append((len(stripe), out.shape[1]))
    )
    shapes = {"bf16 swiglu 336x64": {128: {tuned.name: 1}}, "int4 swiglu 336x64": {128: {f"triton {IN_SCRATCH}": 1}}}
    kernels = triton_kernels(cuda.portable_tiles(8), [tuned], TuningTable(device="", shapes=shapes))
    batch = ragged_batch()
    weight = replace(packed_weight(336, 64, "int4"), scratch_bytes=256 * 64 * 2)
    product(kernels.linear, activation(batch, 64), weight, "swiglu", batch.rows)
    assert stripes == [(256, 128), (80, 40)]


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("channels", [slice(0, 192), slice(192, 384), slice(64, 128), slice(96, 192)])
def test_a_range_of_channels_decodes_to_those_columns(case, channels):
    weight = packed_weight(5, 384, *CASES[case][0])
    assert torch.equal(decode(select_channels(weight, channels)), decode(weight)[:, channels])


@pytest.mark.matrix
@pytest.mark.slow
def test_the_check_passes_and_catches_a_wrong_decoder(tiles, kernels, monkeypatch):
    if not sums_in_order(tiles):
        pytest.skip("the check compares bits")
    platform = select_platform("auto", "torch", "bfloat16")
    platform = replace(platform, kernels=kernels)
    operands = packed._operands
    monkeypatch.setattr(packed, "_operands", lambda weight: operands(weight) | {"zero_points": None})
    results = list(check_packed_gemms(platform))
    assert {(format, result.check) for format, result in results if not result.passed} == {
        ("int4", "linear, int4"),
        ("int4", "same bits"),
    }
    assert sum(result.subject.endswith("packed and decoded") for _, result in results) == 3
