"""A tuning table that names a kernel which does not exist causes one warning."""

import pytest
import torch

from oneread.ops.types import KVCache
from oneread.platforms import cuda, vendor
from oneread.platforms.gemms import Candidate, Gemms, GemmShape
from oneread.platforms.kernels import triton_kernels
from oneread.platforms.tuning_table import TuningTable

SHAPES = [GemmShape("int8", "add", 5120, 6144), GemmShape("int8", "store", 64, 64)]
CANDIDATES = [Candidate("triton", tile, "int8", print) for tile in ("by estimate", "small")]


def gemms_with(times):
    return Gemms(CANDIDATES, TuningTable(device="A GPU", shapes={str(shape): {64: times} for shape in SHAPES}))


def chosen_by(gemms):
    return {gemms.choose(shape, rows).name for shape in SHAPES for rows in (8, 64, 999)}


@pytest.mark.parametrize(
    ("times", "chosen"),
    [
        ({"triton renamed": 1}, "triton by estimate"),
        ({"triton renamed": 1, "triton small": 2}, "triton small"),
        ({"gluon small": 1, "triton small": 2}, "triton small"),
    ],
)
def test_a_stale_gemm_is_named_once_and_the_model_is_not_tuned(caplog, times, chosen):
    gemms = gemms_with(times)
    assert chosen_by(gemms) == {chosen}
    [warning] = caplog.messages
    assert f"for int8 add 5120x6144 it names '{next(iter(times))}'" in warning
    assert "oneread tune" in warning
    assert not gemms.is_tuned("int8")


def test_a_source_that_is_left_out_here_is_not_stale(caplog):
    gemms = gemms_with({"cuda 64x96": 1, "vendor BLAS": 2, "triton small": 3})
    assert chosen_by(gemms) == {"triton small"}
    assert caplog.messages == []
    assert gemms.is_tuned("int8")


def test_a_stale_attention_is_named_once(caplog):
    table = TuningTable(device="A GPU", shapes={"attention 4/2x8": {64: {"cudnn": 1, "triton": 2}}})
    choice = vendor.AttentionChoice(lambda *_: "ours", table)
    arguments = torch.zeros(64, 4, 8), KVCache(*torch.zeros(2, 2, 64, 8)), None, 1.0, None, None
    assert [choice(*arguments) for _ in range(2)] == ["ours", "ours"]
    [warning] = caplog.messages
    assert "for attention 4/2x8 it names 'cudnn'" in warning


@pytest.mark.parametrize("others", ["none", "cuda", "cuda and vendor"])
@pytest.mark.parametrize("names", [cuda.TUNED_HOPPERS, cuda.TUNED_HOPPERS[::-1]])
def test_the_shipped_tables_are_not_stale_under_any_flags(caplog, others, names):
    pytest.importorskip("cuda.bindings")
    table = TuningTable.for_device(*names)
    more = {"none": [], "cuda": cuda.hopper_gemms(132), "cuda and vendor": [*cuda.hopper_gemms(132), vendor.BLAS]}[
        others
    ]
    gemms = triton_kernels(cuda.hopper_tiles(132), more, table).linear
    for key in (key for key in table.shapes if not key.startswith("attention")):
        precision, epilogue, size = key.split()
        for rows in table.shapes[key]:
            gemms.choose(GemmShape(precision, epilogue, *map(int, size.split("x"))), rows)
    assert caplog.messages == []
    assert gemms.is_tuned("bf16")
    assert gemms.is_tuned("int8")
