"""The hand-written Hopper GEMM gives the Triton GEMM's bits, with bf16 and with packed weights."""

import pytest
import torch

from oneread.kernels_torch.packed import decode
from oneread.platforms import select_platform
from oneread.platforms.gemms import precompile
from support.packed import packed_weight
from support.tensors import DEVICE, activation, random
from support.trees import segment, tables

pytestmark = pytest.mark.gpu

EPILOGUES = ("add", "store", "swiglu", "gelu_tanh")
# These are rows, columns and depth. Each leaves its last tile and its last stage partly empty.
SIZES = ((1, 48, 1088), (70, 400, 64), (337, 1104, 5184), (4500, 2576, 960))
USUAL = {"fp8": (), "int4": (128,), "nvfp4": (16,)}


@pytest.fixture(scope="module")
def gemms():
    platform = select_platform("auto", "auto", "auto")
    if not platform.device.native or platform.device.native.name != "cuda":
        pytest.skip("needs a GPU with Hopper's instructions")
    return platform.kernels.linear.candidates


def differing(gemms, uses, make_weight):
    """Returns those of the (candidate, epilogue) whose output differs from Triton's, in a live row or past them."""
    reference = next(gemm for gemm in gemms if gemm.precision == "bf16")
    wrong = []
    for rows, columns, depth in SIZES:
        [batch] = tables([segment(rows)], DEVICE, max_rows=8192).micro_batches
        x = activation(batch, depth)
        weight = make_weight(columns, depth)
        matrix = weight if isinstance(weight, torch.Tensor) else decode(weight)
        for gemm, epilogue in uses:
            bias = None if epilogue == "swiglu" else random(columns, dtype=torch.float32)
            dtype = torch.float32 if epilogue == "add" else torch.bfloat16
            expected = random(len(x), columns // 2 if epilogue == "swiglu" else columns, dtype=dtype)
            actual = expected.clone()
            reference.run(x, matrix, bias, expected, epilogue, batch.rows)
            gemm.run(x, weight, bias, actual, epilogue, batch.rows)
            if not torch.equal(actual, expected):
                wrong.append((gemm.name, epilogue, rows))
    return wrong


@pytest.mark.parametrize("precision", ["bf16", *USUAL])
def test_every_tile(gemms, precision):
    """The tiles take the epilogues in turn, since each pair has to be compiled."""
    tiles = [gemm for gemm in gemms if gemm.source == "cuda" and gemm.precision == precision]
    epilogues = EPILOGUES if precision == "bf16" else EPILOGUES[:3]
    uses = [(gemm, epilogues[index % len(epilogues)]) for index, gemm in enumerate(tiles)]
    precompile((*use, 1) for use in uses)

    def make_weight(columns, depth):
        if precision == "bf16":
            return random(columns, depth) * depth**-0.5
        return packed_weight(columns, depth, precision, *USUAL[precision])

    assert uses
    assert differing(gemms, uses, make_weight) == []


@pytest.mark.parametrize(
    "scheme",
    [
        ("fp8", 64, True, torch.float32),
        ("fp8", 128),
        ("int4", None, False),
        ("int4", 16),
        ("int4", 32, False),
        ("int4", 32, False, torch.float16),
        ("int4", 48, False),
        ("int4", 64, True, torch.float32),
        ("int4", 256),
        ("nvfp4", 32),
    ],
    ids=str,
)
def test_every_grouping_in_stages_of_both_depths(gemms, scheme):
    names = ("cuda 16x64 mma", "cuda 64x128 swapped")
    uses = [(gemm, "add") for gemm in gemms if gemm.precision == scheme[0] and gemm.name in names]
    assert len(uses) == len(names)
    assert differing(gemms, uses, lambda columns, depth: packed_weight(columns, depth, *scheme)) == []
