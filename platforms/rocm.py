"""The platform for AMD GPUs: how to find one, and its tiles and hand-written kernels.

The tiles are sized for gfx942 (MI300X, MI325X), which has 64-lane waves, 64 KB of LDS and 38 CUs to a die.
Radeon's are in `rocm_radeon.py`.
"""

import math
from dataclasses import replace
from functools import partial
from types import MappingProxyType

import torch

from oneread.errors import StartupError
from oneread.kernels_hip import int8
from oneread.kernels_hip.linear import Gemm, Tile
from oneread.kernels_hip.runtime import Runtime
from oneread.kernels_triton.tiles import (
    AttentionTile,
    GemmTile,
    GemmTiles,
    Launch,
    RowTile,
    ScanTile,
    Tiles,
    at_panel_depth,
)
from oneread.ops.interface import Kernels, from_source
from oneread.ops.types import PANEL

from . import rocm_radeon, rocm_triton, visibility
from .device import Device, NativeKernels
from .gemms import Candidate, Gemms
from .rocm_alternatives import alternatives

DRIVER_FILE = "/dev/kfd"

# These are the Instinct architectures that the kernels are compiled for.
# Each value is the number of CUs that share an L2 cache.
CUS_PER_DIE = MappingProxyType({"gfx90a": 110, "gfx942": 38, "gfx950": 32})

HIP_TILES = (Tile(256, 256), Tile(256, 128), Tile(128, 128), Tile(64, 64), Tile(None, 128), Tile(None, 64))
HIP_SPLIT_TILES = tuple(Tile(None, columns, fill) for columns in (128, 64) for fill in (1, 2))
FULL_HEIGHT_MAX_ROWS = 1024  # Past this many rows, tiles as tall as the whole batch are not worth timing.


def present() -> bool:
    return torch.version.hip is not None and torch.cuda.is_available()


def find() -> Device:
    if torch.version.hip is None:
        raise StartupError(
            f"--platform rocm needs a ROCm build of torch, and this is torch {torch.__version__}. Install torch by "
            "AMD's guide 'Install PyTorch for ROCm', then install oneread beside it."
        )
    if not torch.cuda.is_available():
        hidden = "".join(f" Check that {setting} does not hide it." for setting in visibility.restrictions())
        raise StartupError(
            "--platform rocm found no AMD GPU. Install the amdgpu driver, and give this user or container access to "
            f"/dev/kfd and /dev/dri.{hidden}"
        )
    torch_device = torch.device("cuda", torch.cuda.current_device())  # torch calls a ROCm device "cuda" too.
    gpu = torch.cuda.get_device_properties(torch_device)
    architecture = gpu.gcnArchName.partition(":")[0]
    processors = gpu.multi_processor_count
    table = tiles(processors, architecture) if architecture in (*CUS_PER_DIE, *rocm_radeon.ARCHITECTURES) else None
    native = NativeKernels("hip", partial(hip_gemms, processors), prefer_hip) if architecture == "gfx942" else None
    hardware = f"{architecture}, {processors} CUs"  # Without a recent amdgpu.ids, every GPU is "AMD Radeon Graphics".
    return Device(
        "rocm",
        gpu.name,
        torch_device,
        table,
        channel_conflict_stride=512,
        native=native,
        processors=processors,
        hardware=hardware,
        is_untested=architecture != "gfx942",
    )


def hip_gemms(processors: int) -> list[Candidate]:
    """Return a candidate for each tile of the HIP GEMM. One is compiled now, so that a bad set-up fails early."""
    runtime = Runtime()
    candidates = []
    gemm = Gemm(HIP_TILES, processors, _dies(processors, "gfx942"), runtime.launch)
    runtime.probe(gemm.program(64, 64, int8=True, epilogue="store"), "gemm")
    for precision, choices in (("bf16", HIP_TILES), ("int8", HIP_TILES + HIP_SPLIT_TILES)):
        candidates.append(Candidate("hip", "by estimate", precision, replace(gemm, tiles=choices), gemm.suits))
        for tile in choices:
            alone = replace(gemm, tiles=(tile,))
            max_rows = math.inf if tile.rows else FULL_HEIGHT_MAX_ROWS
            candidates.append(Candidate("hip", tile.name, precision, alone, gemm.suits, max_rows=max_rows))
    return candidates


def prefer_hip(kernels: Kernels) -> Kernels:
    """Switch to the HIP quantising kernels, and to the HIP GEMM wherever no table has found another to be faster."""
    assert isinstance(kernels.linear, Gemms)
    gemms = sorted(kernels.linear.candidates, key=lambda gemm: gemm.source != "hip")
    runtime = Runtime()
    runtime.probe(int8.program(width=128, head=128), "quantise")
    return replace(
        kernels,
        linear=Gemms(gemms, kernels.linear.table),
        quantise=from_source("hip", int8.quantise, launch=runtime.launch),
        rms_norm_int8=from_source("hip", int8.rms_norm_int8, launch=runtime.launch),
        gated_norm_int8=from_source("hip", int8.gated_norm_int8, launch=runtime.launch),
    )


def _dies(processors: int, architecture: str) -> int:
    return max(1, processors // CUS_PER_DIE[architecture])


def tiles(processors: int, architecture: str = "gfx942") -> Tiles:
    """Return an AMD GPU's tiles. Instinct's are chosen by the cost model in tests/support/gfx942/cost.py."""
    if architecture in rocm_radeon.ARCHITECTURES:
        return rocm_radeon.tiles(processors)
    # Every tile uses one matrix instruction and one packing, so that all of them sum in the same order.
    mfma = {"matrix_instr_nonkdim": 16, "kpack": 1 if architecture == "gfx950" else 2}
    # Within 256 registers, two waves fit a SIMD, and the compiler stops copying sums to and from the AGPRs.
    paired = mfma | {"waves_per_eu": 2}
    gemm = (
        GemmTile(rows=256, columns=128, warps=8, stages=2, backend=mfma, cost=23.7),
        GemmTile(rows=128, columns=128, warps=4, stages=2, backend=paired, cost=10.4),
        GemmTile(rows=64, columns=128, warps=4, stages=2, backend=paired, cost=5.8),
        GemmTile(rows=64, columns=64, warps=4, stages=2, backend=mfma, cost=3.4),
    )
    release = rocm_triton.release()
    # With two stages, Triton 3.8 leaves an LDS write in flight at the barrier that starts this kernel's loop.
    packed_stages = 2 if release in ((3, 6), (3, 9)) else 1
    packed_gemm = (
        GemmTile(rows=64, columns=128, depth=PANEL, warps=8, stages=packed_stages, backend=mfma, cost=4.4),
        GemmTile(rows=64, columns=64, depth=PANEL, warps=4, stages=packed_stages, backend=mfma, cost=2.8),
        GemmTile(rows=16, columns=64, depth=PANEL, warps=4, stages=packed_stages, backend=mfma, cost=2.0, max_rows=64),
    )
    # Later releases would spill if they were held to 256 registers.
    one_head = AttentionTile(keys=32, warps=4, backend=paired if release == (3, 6) else mfma, fixed_max=True)
    # With 4 waves, each reads half as much from LDS for an MFMA, and needs the AGPRs. Triton 3.6 copies sums to and
    # from those in the loop. With 8 waves, each has only 256 registers, and later releases spill.
    warps = 8 if release == (3, 6) else 4
    two_heads = replace(one_head, heads=2, warps=warps, stages=2, backend=mfma, min_programs=processors)
    # This kernel uses nearly all of 256 registers. Only the releases named here fit it without spilling.
    short_leaf = paired if release in ((3, 6), (3, 9)) else mfma
    dies = _dies(processors, architecture)
    by_rows = RowTile(programs=2 * processors, warps=4, backend=mfma)
    chosen = Tiles(
        gemm=GemmTiles(candidates=gemm, processors=processors, dies=dies),
        int8_gemm=GemmTiles(candidates=at_panel_depth(gemm), processors=processors, dies=dies),
        packed_gemm=GemmTiles(candidates=packed_gemm, processors=processors, dies=dies),
        scratch_rows=256,
        expert_gemm=tuple(
            GemmTile(rows=rows, columns=PANEL, warps=warps, stages=2, backend=paired)
            for rows, warps in ((32, 4), (64, 4), (128, 8))
        ),
        # On gfx90a, two heads would spill registers.
        attention=(one_head,) if architecture == "gfx90a" else (two_heads, one_head),
        attention_step=AttentionTile(keys=32, warps=4, backend=paired),
        solve=RowTile(programs=8 * processors, warps=4, backend=paired),
        scan=ScanTile(programs=4 * processors, values=32, warps=4, backend=mfma),
        short_leaf=ScanTile(programs=4 * processors, values=32, warps=4, backend=short_leaf),
        quantise=replace(by_rows, warps=8),
        rms_norm_int8=by_rows,
        gated_norm_int8=replace(by_rows, warps=8),
        rowwise=Launch(warps=4),
        set_up_compiler=rocm_triton.set_up,
    )
    return replace(chosen, alternatives=alternatives(chosen)) if architecture == "gfx942" else chosen
