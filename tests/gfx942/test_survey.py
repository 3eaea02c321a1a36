"""Measures each kernel's registers, LDS, occupancy and inner loop at the 27B's sizes.

With -s, it prints the table for docs/benchmarks.md.
"""

from dataclasses import replace

import pytest
import torch

from oneread.kernels_hip.linear import Gemm
from oneread.kernels_hip.runtime import Runtime
from oneread.ops.types import Gates, KVCache, Slots
from oneread.platforms import rocm
from oneread.platforms.kernels import triton_kernels
from support.gfx942 import anatomy
from support.gfx942.products import Product
from support.trees import segment, tables

pytestmark = pytest.mark.gfx942

ROWS = 337
DEPTH = 5120
# The interpreter is slow, so it runs a twentieth of a 5,120-wide product on a twentieth of the GPU.
COLUMNS = 256
PROCESSORS = 15


def gemms(runs, kernels):
    for precision, tiles in (("bf16", rocm.HIP_TILES), ("int8", rocm.HIP_TILES + rocm.HIP_SPLIT_TILES)):
        product = Product.random(precision, ROWS, COLUMNS, DEPTH, biased=False)
        weight = product.weight.panels if precision == "int8" else product.weight
        named = {
            candidate.name: candidate.run for candidate in kernels.linear.candidates if candidate.precision == precision
        }
        del named["triton by estimate"]
        named |= {f"hip {tile.name}": Gemm((tile,), PROCESSORS, 8, Runtime().launch) for tile in tiles}
        for name, gemm in named.items():
            runs.clear()
            product.by(gemm, "add")
            fetched = runs[0].bytes_fetched[weight.data_ptr()] / weight.numel()
            yield f"GEMM {precision}, {name}", runs[0], f"{fetched:.2f}"


def mixers(runs, tiles):
    batch = tables([segment(256, segment(9))])
    [micro_batch] = batch.micro_batches

    def zeros(*shape):
        return torch.zeros(len(micro_batch.tokens), *shape, dtype=torch.bfloat16)

    memory = KVCache(*torch.zeros(2, 4, batch.row_capacity, 256, dtype=torch.bfloat16))
    for tile in tiles.attention:
        attention = triton_kernels(replace(tiles, attention=(replace(tile, min_programs=0),))).attention
        attention(zeros(24, 256), memory, zeros(24, 256), 1.0, batch.spans, micro_batch.rows)
        yield f"Attention, {tile.heads} x 256 wide", runs[-1], ""

    runs.clear()
    gates = Gates(*zeros(96).split(48, 1), *torch.zeros(2, 48))
    states = Slots(*torch.zeros(2, batch.slot_capacity, 48, 128, 128))
    triton_kernels(tiles).delta_rule(*zeros(80, 128).split([16, 16, 48], 1), gates, states, micro_batch)
    solve, parents, _, short_leaves = runs
    yield "DeltaNet solve", solve, ""
    yield "DeltaNet scan", parents, ""
    yield "DeltaNet, a whole short leaf", short_leaves, ""


def test_mfmas_take_at_least_65_percent_of_attentions_inner_loop(runs):
    name, run, _ = next(mixers(runs, rocm.tiles(304)))
    assert name == "Attention, 2 x 256 wide"
    assert anatomy.mfma_share(anatomy.inner_loop(run)) >= 0.65


@pytest.mark.slow
def test_every_matrix_kernel_keeps_each_simd_of_a_cu_supplied(hip, runs):
    tiles = rocm.tiles(304)
    print("\n| Kernel | Registers | LDS, KB | Waves per CU | Inner loop's MFMAs | Share of cycles | Bytes per weight |")
    print("|---|---:|---:|---:|---:|---:|---:|")
    for name, run, fetched in (*gemms(runs, triton_kernels(tiles)), *mixers(runs, tiles)):
        loop = anatomy.inner_loop(run)
        waves = anatomy.waves_per_cu(run)
        mfmas = f"{sum(map(anatomy.is_mfma, loop))} of {len(loop)}"
        share = f"{anatomy.mfma_share(loop):.0%}"
        cells = name, run.kernel.metadata["vgpr_count"], run.lds_bytes // 1024, waves, mfmas, share, fetched
        print(f"| {' | '.join(map(str, cells))} |")
        assert waves >= anatomy.SIMDS, name
        if fetched:
            assert {line.mnemonic[-2:] for line in loop if anatomy.is_load(line)} == {"x4"}, name
