"""Every shipped kernel compiles for its GPU and fits it, at the dimensions of each d3 size and of a Llama."""

import functools
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from oneread.platforms import rocm
from support.checkpoints import QWEN

MATRIX_KERNELS = {"_gemm", "_attention", "_solve", "_scan", "_short_leaf", "_quantise", "_gated_quantise", "_attend"}
ROW_KERNELS = {"_norm", "_gated_norm", "_rope", "_conv", "_move_pages", "_readout", "_join", "_delta_step", "_sample"}
ROW_KERNELS |= {"_add_sums"}
MAIN_TARGETS = [
    pytest.param("gfx942", marks=pytest.mark.gfx942),
    pytest.param("sm_90", marks=pytest.mark.nvidia_compile),
]


def qwen(hidden, inner, heads, kv_heads, value_heads):
    return QWEN | {
        "model_type": "qwen3_5_text",
        "num_hidden_layers": 2,
        "layer_types": ["linear_attention", "full_attention"],
        "hidden_size": hidden,
        "intermediate_size": inner,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "head_dim": 256,
        "linear_num_key_heads": 16,
        "linear_num_value_heads": value_heads,
        "linear_key_head_dim": 128,
        "linear_value_head_dim": 128,
    }


def llama(hidden, inner, heads, kv_heads):
    sizes = {"hidden_size": hidden, "intermediate_size": inner, "num_attention_heads": heads}
    fixed = {"model_type": "llama", "vocab_size": 512, "num_hidden_layers": 2, "max_position_embeddings": 512}
    return sizes | fixed | {"num_key_value_heads": kv_heads}


def tower(hidden, inner, heads, out):
    sizes = {"hidden_size": hidden, "intermediate_size": inner, "num_heads": heads, "out_hidden_size": out}
    return {"vision_config": sizes | {"depth": 1}}


INT8 = {"quantization": "int8"}
SHAPES = [
    qwen(5120, 17408, 24, 4, 48) | tower(1152, 4304, 16, 5120),
    qwen(5120, 17408, 24, 4, 48) | INT8 | {"thoughts": 64},
    qwen(5120, 17408, 24, 4, 48) | INT8 | {"thoughts": 1, "ranks": 4},
    qwen(1024, 3584, 8, 2, 16) | INT8,
    qwen(1024, 3584, 8, 2, 16) | tower(768, 3072, 12, 1024),
    qwen(4096, 12288, 16, 4, 32) | tower(1152, 4304, 16, 4096),
    qwen(2560, 9216, 16, 4, 32) | tower(1024, 4096, 16, 2560) | {"thoughts": 2},
    qwen(2048, 6144, 8, 2, 16) | tower(1024, 4096, 16, 2048),
    llama(576, 1536, 9, 3),
    llama(4096, 14336, 32, 8),
]
SHAPES_IN_CI = {"gfx942": 5, "sm_90": 3, "sm_86": 2}


@functools.cache
def report(target):
    return compile_for(target, SHAPES[: SHAPES_IN_CI[target]])


def compile_for(target, shapes, *flags):
    environment = {key: value for key, value in os.environ.items() if key != "TRITON_INTERPRET"}
    command = [sys.executable, "-m", "support.compile_report", target, json.dumps(shapes), *flags]
    run = subprocess.run(command, cwd=Path(__file__).parents[1], env=environment, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    return json.loads(run.stdout)


@pytest.mark.gfx942
def test_gfx942_compiles_every_kernel_and_every_gemm_tile():
    kernels = report("gfx942")["kernels"]
    assert {kernel["name"] for kernel in kernels} == MATRIX_KERNELS | ROW_KERNELS
    gemms = [kernel["constants"] for kernel in kernels if kernel["name"] == "_gemm"]
    tiles = rocm.tiles(304)
    assert {(gemm["BM"], gemm["BN"], gemm["BK"], gemm["EPILOGUE"]) for gemm in gemms} >= {
        (tile.rows, tile.columns, tile.depth, epilogue)
        for tile in (*tiles.gemm.candidates, *tiles.int8_gemm.candidates)
        for epilogue in ("store", "add", "swiglu")
    }
    assert {gemm["EPILOGUE"] for gemm in gemms} >= {"gelu_tanh", "gelu_erf"}


@pytest.mark.gfx942
@pytest.mark.parametrize("every_shape", [False, pytest.param(True, marks=pytest.mark.matrix)])
def test_gfx942_kernels_use_one_mfma_shape_spill_nothing_and_fit_lds(every_shape):
    for kernel in (compile_for("gfx942", SHAPES) if every_shape else report("gfx942"))["kernels"]:
        expected = ["v_mfma_f32_16x16x16_bf16"] if kernel["name"] in MATRIX_KERNELS else []
        if kernel["name"] in ("_solve", "_short_leaf"):
            expected.append("v_mfma_f32_16x16x16_f16")
        if kernel["name"] == "_gemm" and "x_scales" not in kernel["constants"]:
            expected = ["v_mfma_i32_16x16x32_i8"]
        assert kernel["matrix_instructions"] == expected, kernel
        assert kernel["vgpr_spill_count"] == kernel["private_segment_fixed_size"] == 0, kernel
        assert kernel["shared_bytes"] <= 65536, kernel
        assert not kernel["unguarded_barriers"], kernel


@pytest.mark.nvidia_compile
@pytest.mark.parametrize(("target", "instruction", "limit"), [("sm_90", "wgmma", 232448), ("sm_86", "mma", 101376)])
def test_nvidia_kernels_use_tensor_cores_and_fit_shared_memory(target, instruction, limit):
    for kernel in report(target)["kernels"]:
        name = kernel["name"]
        used = set(kernel["matrix_instructions"])
        # wgmma needs 64 rows. Some products have fewer and use mma, and in these small kernels all of them do.
        is_small = name == "_attend" or (name == "_quantise" and kernel["constants"]["HEAD"] < 64)
        if name in ("_quantise", "_solve", "_short_leaf") and not is_small:
            used -= {"mma"} - {instruction}
        assert used == ({"mma" if is_small else instruction} if name in MATRIX_KERNELS | {"_side_gemm"} else set()), (
            kernel
        )
        assert kernel["shared_bytes"] <= limit, kernel


@pytest.mark.matrix
@pytest.mark.parametrize(
    ("target", "instruction", "kib"),
    [
        ("sm_80", "mma", 163),
        ("sm_89", "mma", 99),
        ("sm_90", "wgmma", 227),
        ("sm_90 as Ada", "mma", 99),
        ("sm_100", "tcgen05.mma", 227),
        ("sm_120", "mma", 99),
    ],
)
def test_every_nvidia_gpu_fits_every_kernel_and_its_gemms_sum_in_one_order(target, instruction, kib):
    """This covers the packed GEMMs, and the tiles that only tuning chooses. CI compiles Hopper's other kernels."""
    kernels = compile_for(target, [] if target == "sm_90" else SHAPES[:2], "--every-gemm")["kernels"]
    others = set() if target == "sm_90" else MATRIX_KERNELS | ROW_KERNELS - {"_add_sums"}
    assert {kernel["name"] for kernel in kernels} >= {"_gemm", "_packed_gemm", "_decode"} | others
    assert [kernel for kernel in kernels if kernel["shared_bytes"] > kib * 1024] == []
    assert {kernel["ptx_target"].removesuffix("a") for kernel in kernels} == {target.split()[0]}
    for kernel in kernels:
        # int8 sums are exact in any order. In bf16, a width of 2 leaves the channels in the instruction's own order.
        if kernel["name"] == "_packed_gemm" or (kernel["name"] == "_gemm" and "x_scales" in kernel["constants"]):
            assert kernel["matrix_instructions"] == [instruction], kernel
            assert kernel["k_widths"] == ["2"] or (instruction != "mma" and not kernel["k_widths"]), kernel
        if instruction == "mma":
            assert set(kernel["matrix_instructions"]) <= {"mma"}, kernel
            assert not kernel["uses_tma"], kernel


@pytest.mark.parametrize("target", MAIN_TARGETS)
@pytest.mark.parametrize(("name", "heads"), [("_rope", 24), ("_conv", 80), ("_gated_quantise", 48)])
def test_a_rank_sums_each_head_in_the_layout_of_one_gpu(target, name, heads):
    def sums(count):
        kernels = (kernel for kernel in report(target)["kernels"] if kernel["name"] == name)
        return {tile for kernel in kernels if kernel["constants"]["HEADS"] == count for tile in kernel["float_sums"]}

    assert sums(heads // 4) == sums(heads) != set()


@pytest.mark.parametrize("target", MAIN_TARGETS)
def test_nothing_compiles_after_warm_up(target):
    assert report(target)["compiled_after_warm_up"] == 0
