"""Each CPU kernel agrees with its torch reference, and keeps its bits in any batch and on any CPU."""

from functools import cache

import pytest
import torch

from oneread.kernels_cpu.packed import decode
from oneread.kernels_cpu.weights import in_strips
from oneread.kernels_torch import packed
from oneread.kernels_torch.int8 import quantise_weight
from oneread.ops.types import Int8Rows
from oneread.platforms import cpu
from oneread.platforms.kernels import cpu_kernels, torch_kernels
from support import cpu_ops
from support.cpu_ops import Inputs, rows_of

PRESENT = cpu.instruction_sets()
FASTEST = cpu_kernels(PRESENT[0])
DTYPES = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
# The worst row's relative error. 2^-8 is one bf16 rounding.
TOLERANCES = {torch.float32: 1e-5, torch.bfloat16: 2**-8}
# Each instruction set compiles every kernel anew. CI has time for the widest and the narrowest.
OTHERS = [pytest.param(isa, id=isa.name, marks=[] if isa == PRESENT[-1] else pytest.mark.slow) for isa in PRESENT[1:]]


@cache
def reference(case):
    return cpu_ops.run(case, torch_kernels(), torch.float32)


def same(first, second):
    return all(torch.equal(*pair) for pair in zip(first, second, strict=True))


@pytest.fixture
def threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


@DTYPES
@pytest.mark.parametrize("case", cpu_ops.CASES)
def test_an_op_agrees_with_its_reference_and_keeps_its_bits_on_any_number_of_threads(case, dtype, threads):
    threads(1)
    results = cpu_ops.run(case, FASTEST, dtype)
    for actual, expected in zip(results, reference(case), strict=True):
        errors = (actual - expected).flatten(1).norm(dim=1)
        assert (errors <= TOLERANCES[dtype] * expected.flatten(1).norm(dim=1)).all()
    threads(13)
    assert same(cpu_ops.run(case, FASTEST, dtype), results)


@pytest.mark.skipif(not OTHERS, reason="this CPU has only one instruction set")
@pytest.mark.parametrize("isa", OTHERS)
def test_every_instruction_set_gives_the_same_bits_in_fp32(kernels):
    def differs(case):
        return not same(cpu_ops.run(case, kernels, torch.float32), cpu_ops.run(case, FASTEST, torch.float32))

    assert list(filter(differs, cpu_ops.CASES)) == []


@pytest.mark.slow
@pytest.mark.parametrize("isa", [isa for isa in PRESENT if not isa.has_amx], ids=lambda isa: isa.name)
def test_bf16_is_right_without_amx(kernels):
    for case in cpu_ops.CASES:
        for actual, expected in zip(cpu_ops.run(case, kernels, torch.bfloat16), reference(case), strict=True):
            assert ((actual - expected).flatten(1).norm(dim=1) <= 2**-8 * expected.flatten(1).norm(dim=1)).all(), case


@pytest.mark.parametrize(("epilogue", "planes"), [("add", 1), ("store", 2), ("partial", 2)])
def test_int8_has_the_references_bits_even_for_rows_of_the_largest_bytes(kernels, epilogue, planes):
    actual, expected = (
        cpu_ops.int8_linear(Inputs(each, torch.float32), epilogue, planes) for each in (kernels, torch_kernels())
    )
    assert same(actual, expected)


@pytest.mark.parametrize("precision", ["float32", "bfloat16", "int8"])
@pytest.mark.parametrize(("outputs", "depth"), [(2, 64), (33, 192), (96, 1088), (40, 3584)])
def test_a_row_of_a_product_has_the_same_bits_in_any_batch(kernels, precision, outputs, depth):
    """The counts lie around the heights of all the tiles, and the largest needs several tasks' worth of rows."""
    x = torch.randn(330, depth)
    matrix = torch.randn(outputs, depth).bfloat16()
    dtype = torch.float32 if precision == "float32" else torch.bfloat16
    weight = in_strips(quantise_weight(matrix) if precision == "int8" else matrix, dtype)

    def product(start, count):
        rows = x[start : start + count].to(dtype)
        if precision == "int8":
            rows = Int8Rows((rows * 20).to(torch.int8), torch.ones(count))
        out = torch.zeros(count, outputs)
        kernels.linear(rows, weight, None, out, "add", rows_of(count))
        return out

    whole = product(0, len(x))
    assert whole.count_nonzero() > 0.99 * whole.numel()
    for count in (1, 2, 3, 4, 5, 6, 7, 11, 12, 13, 16, 31, 32, 33, 63, 64, 65, 200):
        for start in (0, 1, 97):
            assert torch.equal(product(start, count), whole[start : start + count]), (start, count)


def test_a_bf16_weight_stays_in_bf16_and_gives_the_bits_of_its_fp32_copy():
    x = torch.randn(20, 200)
    matrix = torch.randn(50, 200).bfloat16()
    weights = [in_strips(stored, torch.float32) for stored in (matrix, matrix.float())]
    assert [weight.strips.dtype for weight in weights] == [torch.bfloat16, torch.float32]
    outs = torch.zeros(2, 20, 50)
    for weight, out in zip(weights, outs, strict=True):
        assert torch.equal(weight.unpacked(), matrix)
        FASTEST.linear(x, weight, None, out, "add", rows_of(20))
    assert outs.all()
    assert torch.equal(*outs)


@pytest.mark.parametrize(
    ("format", "group_size", "symmetric"),
    [("fp8", 128, True), ("fp8", 320, True), ("int4", 32, True), ("int4", 128, False), ("nvfp4", 16, True)],
)
@pytest.mark.parametrize("outputs", [1, 70])
def test_a_packed_weight_decodes_to_the_references_bits(format, group_size, symmetric, outputs):
    weight = packed.random_packed(format, (outputs, 320), group_size, symmetric, 0.05, torch.Generator())
    weight.codes.random_(-(2**15), 2**15)  # Every code is tried, and the smallest are subnormal.
    assert torch.equal(decode(weight, PRESENT[0]).unpacked(), packed.decode(weight))


@pytest.mark.parametrize("poison", [torch.nan, torch.inf])
def test_a_value_that_is_not_finite_spoils_its_own_int8_row_and_no_other(poison):
    x = torch.randn(3, 128)
    x[1, 77] = poison
    out = torch.zeros(3, 40)
    weight = in_strips(quantise_weight(torch.randn(40, 128)), torch.float32)
    FASTEST.linear(FASTEST.quantise(x, rows_of(3)), weight, None, out, "add", rows_of(3))
    assert out.isfinite().sum(1).tolist() == [40, 0, 40]
