"""The platform for NVIDIA GPUs from Ampere on: how to find one, and its tiles."""

import math
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from oneread.errors import StartupError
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

from .cuda_attentions import hopper_attentions
from .cuda_gemms import hopper_gemms
from .device import Device, NativeKernels

DRIVER_FILE = "/dev/nvidiactl"
# These are major compute capabilities.
AMPERE = 8
HOPPER = 9
DATA_CENTRE_BLACKWELL = (10, 11)  # The GeForce and RTX PRO ones are 12, and multiply as Ada does.
A100 = (8, 0)

# Tables ship for these GPUs. Their choices fill whole waves, so they suit any Hopper with as many SMs, and no other.
TUNED_HOPPERS = ("NVIDIA H200", "NVIDIA H100 80GB HBM3")
TUNED_PROCESSORS = 132

# A block may take this much shared memory on any supported GPU, and the second on an A100 or a data-centre Blackwell.
SHARED_BYTES = 99 * 1024
LARGE_SHARED_BYTES = 163 * 1024


def present() -> bool:
    return torch.version.cuda is not None and torch.cuda.is_available()


def find() -> Device:
    if torch.version.cuda is None:
        raise StartupError(
            f"--platform cuda needs a CUDA build of torch, and this is torch {torch.__version__}. Install one: on "
            "Linux, pip's default torch is a CUDA build."
        )
    if not torch.cuda.is_available():
        raise StartupError(
            f"--platform cuda found no NVIDIA GPU. Install a driver for CUDA {torch.version.cuda}, and check that "
            "nvidia-smi lists the GPU and that CUDA_VISIBLE_DEVICES does not hide it."
        )
    torch_device = torch.device("cuda", torch.cuda.current_device())
    gpu = torch.cuda.get_device_properties(torch_device)
    if gpu.major == HOPPER:
        gemms = partial(hopper_gemms, gpu.multi_processor_count)
        attentions = partial(hopper_attentions, gpu.multi_processor_count)
        return Device(
            "cuda",
            gpu.name,
            torch_device,
            hopper_tiles(gpu.multi_processor_count),
            native=NativeKernels("cuda", gemms, attentions=attentions, quantisers=with_hopper_quantisers),
            processors=gpu.multi_processor_count,
            relatives=TUNED_HOPPERS if gpu.multi_processor_count == TUNED_PROCESSORS else (),
        )
    tiles = other_tiles(gpu.major, gpu.minor, gpu.multi_processor_count) if gpu.major >= AMPERE else None
    return Device("cuda", gpu.name, torch_device, tiles, processors=gpu.multi_processor_count)


def _max_rows(rows: int, columns: int) -> float:
    """Return the most rows for which `oneread tune` may choose a tile of this size.

    A long prefill runs at the GPU's power limit. A small tile reads more for each sum, so there it is up to a tenth
    slower, even if it wins a short trial.
    """
    return 1024 if rows * columns < 256 * 128 else math.inf


def with_hopper_quantisers(kernels: Kernels) -> Kernels:
    """Switch to the CUDA quantising kernels. They leave unusual widths to Triton's."""
    from oneread.kernels_cuda.quantise import Quantisers

    quantisers = Quantisers(kernels)
    return replace(
        kernels,
        quantise=from_source("cuda+triton", quantisers.quantise),
        rms_norm_int8=from_source("cuda+triton", quantisers.rms_norm_int8),
        gated_norm_int8=from_source("cuda+triton", quantisers.gated_norm_int8),
    )


def hopper_tiles(processors: int) -> Tiles:
    """Return Hopper's tiles. The bf16 costs were timed on an H200 at the 27B's shapes; the int8 ones are estimates."""

    def tile(rows: int, columns: int, **settings: Any) -> GemmTile:
        return GemmTile(rows=rows, columns=columns, overlap=True, max_rows=_max_rows(rows, columns), **settings)

    gemm = (
        tile(rows=128, columns=256, warps=8, stages=4, cost=11.4, adding=1.13),
        tile(rows=256, columns=128, warps=8, stages=4, cost=11.7, adding=0.92),
        tile(rows=128, columns=128, warps=4, stages=6, cost=6.5, adding=0.95),
        tile(rows=64, columns=128, depth=128, warps=4, stages=4, cost=4.3),
        tile(rows=64, columns=64, depth=128, warps=4, stages=4, cost=3.6),
        tile(rows=64, columns=16, depth=256, warps=4, stages=5, cost=1.6),  # This suits DeltaNet's gates.
    )
    int8_gemm = (
        tile(rows=256, columns=128, depth=PANEL, warps=8, stages=4, cost=6.2),
        tile(rows=128, columns=128, depth=PANEL, warps=4, stages=6, cost=3.7),
        tile(rows=64, columns=128, depth=PANEL, warps=4, stages=8, cost=2.4),
        tile(rows=64, columns=64, depth=PANEL, warps=4, stages=8, cost=1.8),
    )
    # With the weights first, wgmma reads them from registers. That swaps its operands, so such a tile runs only where
    # tuning has found that it keeps the bits.
    packed = partial(GemmTile, depth=PANEL, overlap=True)
    swapped = partial(packed, weights_first=True, variant="swapped")
    packed_gemm = (
        packed(rows=128, columns=128, warps=8, stages=3, cost=9.0),
        packed(rows=64, columns=64, warps=4, stages=4, cost=3.6),
        swapped(rows=256, columns=128, warps=8, stages=2),
        swapped(rows=128, columns=128, warps=8, stages=4),
        swapped(rows=128, columns=64, warps=4, stages=3, max_rows=1024),
        swapped(rows=64, columns=64, warps=4, stages=4, max_rows=512),
        swapped(rows=16, columns=64, warps=4, stages=8, max_rows=64),
    )
    return Tiles(
        gemm=GemmTiles(candidates=gemm, processors=processors, descriptors=True, second_launch=5),
        int8_gemm=GemmTiles(candidates=int8_gemm, processors=processors, descriptors=True, second_launch=5),
        packed_gemm=GemmTiles(candidates=packed_gemm, processors=processors, descriptors=True),
        scratch_rows=512,
        # Two or three of each fit an SM, so that one's loads are in flight while another looks up its rows.
        expert_gemm=tuple(tile(rows=rows, columns=PANEL, warps=4, stages=3) for rows in (32, 64, 128)),
        attention=(
            AttentionTile(
                keys=64, heads=2, min_programs=processors // 2, warps=8, stages=2, descriptors=True, overlap=True
            ),
            AttentionTile(keys=64, warps=4, stages=3, descriptors=True, overlap=True),
        ),
        attention_step=AttentionTile(keys=64, warps=4, overlap=True),
        solve=RowTile(programs=12 * processors, warps=4, registers=168, overlap=True),
        scan=ScanTile(programs=3 * processors, values=64, warps=4, parent_stages=3, overlap=True),
        short_leaf=ScanTile(programs=12 * processors, values=64, warps=4, registers=168, overlap=True),
        quantise=RowTile(programs=4 * processors, warps=8, stages=2, overlap=True),
        rms_norm_int8=RowTile(programs=4 * processors, warps=4, registers=128, overlap=True),
        gated_norm_int8=RowTile(programs=3 * processors, warps=8, registers=80, overlap=True),
        rowwise=Launch(warps=4, overlap=True),
        side_gemm=tile(rows=64, columns=32, depth=256, warps=4, stages=4),
    )


def other_tiles(major: int, minor: int, processors: int) -> Tiles:
    """Return the tiles of an Ampere, Ada or Blackwell GPU with this compute capability."""
    if major in DATA_CENTRE_BLACKWELL:
        # Triton uses tcgen05 from 64 rows on. A shorter tile would use mma, which may round differently.
        return portable_tiles(processors, LARGE_SHARED_BYTES, min_rows=64)
    return portable_tiles(processors, LARGE_SHARED_BYTES if (major, minor) == A100 else SHARED_BYTES)


def portable_tiles(processors: int, shared_bytes: int = SHARED_BYTES, min_rows: int = 16) -> Tiles:
    """Return tiles that need neither wgmma nor TMA. The costs are estimates, and the tiles with none are for tuning."""

    def pipelined(rows: int, columns: int, depth: int, itemsize: int, variant: str = "", programs: int = 1) -> GemmTile:
        """It has as many stages as fit, with this many programs on an SM. One stage is in registers."""
        buffers = shared_bytes // programs // ((rows + columns) * depth * itemsize)
        return GemmTile(
            rows=rows,
            columns=columns,
            depth=depth,
            warps=8 if rows * columns > 128 * 128 else 4,
            stages=1 + min(buffers, 6),
            variant=variant,
            max_rows=4 * rows if rows < 64 else math.inf,
        )

    def tall_enough(*tiles: GemmTile) -> tuple[GemmTile, ...]:
        return tuple(tile for tile in tiles if tile.rows >= min_rows)

    gemm = (
        GemmTile(rows=128, columns=128, warps=8, stages=3, cost=4.0),
        GemmTile(rows=64, columns=128, warps=4, stages=3, cost=2.4),
        GemmTile(rows=64, columns=64, warps=4, stages=4, cost=1.5),
    )
    wide = GemmTile(rows=128, columns=256, warps=8, stages=3, cost=6.8)  # It reads the least from L2 for each sum.
    # The large tiles suit prefills, and the short ones decode steps. The last suits DeltaNet's gates.
    bf16_for_tuning = (
        *(pipelined(rows, columns, 64, 2) for rows, columns in ((256, 128), (128, 64), (32, 64), (16, 64))),
        pipelined(128, 256, 32, 2, "shallow"),
        pipelined(128, 128, 32, 2, "paired", programs=2),
        GemmTile(rows=128, columns=128, warps=4, stages=3, variant="4 warps"),
        pipelined(64, 16, 256, 2),
    )
    int8_sizes = ((128, 256), (256, 128), (128, 64), (32, 64), (16, 64))
    int8_for_tuning = (pipelined(rows, columns, PANEL, 1) for rows, columns in int8_sizes)
    # Each is wider than it is tall. Triton then gives each warp its own columns, so no weight is decoded twice.
    packed_gemm = (
        GemmTile(rows=64, columns=128, depth=PANEL, warps=8, stages=3, cost=3.0),
        GemmTile(rows=32, columns=64, depth=PANEL, warps=4, stages=4, cost=1.1, max_rows=256),
        GemmTile(rows=16, columns=64, depth=PANEL, warps=4, stages=4, cost=0.9, max_rows=64),
        GemmTile(rows=16, columns=32, depth=PANEL, warps=4, stages=6, max_rows=64),
    )
    by_rows = RowTile(programs=4 * processors, warps=8)
    return Tiles(
        gemm=GemmTiles(candidates=tall_enough(*gemm, wide, *bf16_for_tuning), processors=processors, second_launch=2),
        int8_gemm=GemmTiles(candidates=tall_enough(*at_panel_depth(gemm), *int8_for_tuning), processors=processors),
        packed_gemm=GemmTiles(candidates=tall_enough(*packed_gemm), processors=processors),
        expert_gemm=tuple(
            GemmTile(rows=rows, columns=PANEL, warps=warps, stages=3) for rows, warps in ((32, 4), (64, 4), (128, 8))
        ),
        attention=(AttentionTile(keys=32, warps=8),),
        attention_step=AttentionTile(keys=32, warps=4),
        solve=replace(by_rows, warps=4),
        scan=ScanTile(programs=4 * processors, values=64, warps=8),  # Four warps would spill far more.
        short_leaf=ScanTile(programs=4 * processors, values=64, warps=4),
        quantise=by_rows,
        rms_norm_int8=by_rows,
        gated_norm_int8=by_rows,
        rowwise=Launch(warps=4),
    )
