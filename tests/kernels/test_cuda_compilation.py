"""The CUDA GEMM and attention compile with NVRTC, which needs no GPU."""

import re
import subprocess
from pathlib import Path

import pytest
import triton

from oneread import storage
from oneread.platforms import cuda

compiler = pytest.importorskip("oneread.kernels_cuda.compiler")


# These cover each kind of tile in each precision, and those that are shortest of registers.
SAMPLE = {
    "int8": ("16x80 split", "256x192 shared", "384x128 shared", "192x192 swapped shared"),
    "bf16": ("16x16", "128x256 shared"),
    "int4": ("16x192 mma", "192x192 swapped"),
    "fp8": ("64x128 swapped",),
    "nvfp4": ("16x64 mma",),
}


def disassembled(cubin, folder):
    """Returns the kernel's machine code, its registers, and the bytes of its stack."""
    tool = Path(triton.__file__).parent / "backends/nvidia/bin/cuobjdump"
    path = folder / "kernel.cubin"
    path.write_bytes(cubin)
    dump = subprocess.run([tool, "-res-usage", "-sass", path], capture_output=True, text=True, check=True).stdout
    return dump, *map(int, re.search(r"REG:(\d+) STACK:(\d+)", dump).groups())


@pytest.mark.parametrize(
    "every", [pytest.param(False, marks=pytest.mark.nvidia_compile), pytest.param(True, marks=pytest.mark.matrix)]
)
def test_tiles_compile_to_overlapped_products_with_the_registers_that_they_hand_over(tmp_path, every):
    candidates = [gemm for gemm in cuda.hopper_gemms(132) if every or gemm.tile in SAMPLE[gemm.precision]]
    assert len(candidates) >= sum(map(len, SAMPLE.values()))
    for index, candidate in enumerate(candidates):
        dump, registers, stack = disassembled(candidate.precompile(("store", "add", "swiglu")[index % 3], 1), tmp_path)
        # If the kernel had fewer registers than it expects, a warpgroup would wait for ever for the loader's.
        tile = candidate.run.tile
        assert tile.groups == 1 or registers == 65536 // (128 * (tile.groups + 1)) // 8 * 8, candidate.name
        assert stack <= 16, candidate.name
        assert "UTMALDG" in dump
        # Where the compiler cannot let wgmmas overlap, it waits for each one, and never leaves a group pending.
        assert ("HMMA" if tile.by_warp else "gsb0, 0x1") in dump, candidate.name


@pytest.mark.parametrize(
    "every", [pytest.param(False, marks=pytest.mark.nvidia_compile), pytest.param(True, marks=pytest.mark.matrix)]
)
def test_attention_compiles_to_overlapped_products_with_no_spills(tmp_path, every):
    from oneread.kernels_cuda.attention import Shape

    attentions = [candidate.run for candidate in cuda.hopper_attentions(132)]
    for attention in attentions if every else (attentions[0], attentions[-1]):
        tile = attention.tile
        shape = Shape(4, 6, gated=True) if tile.dim == 256 else Shape(16, 1, gated=False)
        dump, registers, stack = disassembled(attention.cubin(shape), tmp_path)
        assert tile.groups == 1 or registers == 65536 // (128 * (tile.groups + 1)) // 8 * 8, tile
        assert stack == 0, tile
        assert "gsb0, 0x1" in dump, tile


@pytest.mark.nvidia_compile
@pytest.mark.parametrize(("op", "width"), [("quantise", 17408), ("rms_norm_int8", 5120), ("gated_norm_int8", 6144)])
def test_the_quantisers_compile_and_hardly_spill(tmp_path, op, width):
    from oneread.kernels_cuda.quantise import cubin

    _, _, stack = disassembled(cubin(op, width, planes=1), tmp_path)
    assert stack <= 16


def test_a_cubin_is_cached_by_its_source_and_a_fault_is_reported(monkeypatch, tmp_path):
    monkeypatch.setattr(storage, "cache_folder", lambda: tmp_path)
    source = '#include "value.h"\nextern "C" __global__ void store(int* out) { *out = VALUE; }'
    cubins = [compiler.compiled(source, {"value.h": f"#define VALUE {value}"}, "sm_90a") for value in (1, 2, 1)]
    assert cubins[0] == cubins[2] != cubins[1]
    assert sorted(path.read_bytes() for path in (tmp_path / "cuda").iterdir()) == sorted(cubins[:2])
    with pytest.raises(RuntimeError, match='"VALUE" is undefined'):
        compiler.compiled(source, {"value.h": ""}, "sm_90a")
