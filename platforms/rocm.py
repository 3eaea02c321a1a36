"""AMD GPUs. The tiles are sized for gfx942 (MI300X, MI325X): 64-lane waves, 64 KB of LDS, 38 CUs to a die."""

from dataclasses import replace
from types import MappingProxyType

import torch

from ..errors import StartupError
from ..kernels_triton.tiles import AttentionTile, GemmTile, GemmTiles, Launch, RowTile, ScanTile, Tiles, at_panel_depth
from .device import Device

# One matrix instruction and one packing for every tile, so that all of them sum in the same order.
MFMA = MappingProxyType({"matrix_instr_nonkdim": 16, "kpack": 2})
CUS_PER_DIE = 38


def present() -> bool:
    return torch.version.hip is not None and torch.cuda.is_available()


def find() -> Device:
    if torch.version.hip is None:
        raise StartupError(
            f"--platform rocm needs a ROCm build of torch, and this is torch {torch.__version__}. Install torch by "
            "AMD's guide 'Install PyTorch for ROCm', then install oneread beside it."
        )
    if not torch.cuda.is_available():
        raise StartupError(
            "--platform rocm found no AMD GPU. Install the amdgpu driver, and give this user or container access to "
            "/dev/kfd and /dev/dri."
        )
    place = torch.device("cuda", torch.cuda.current_device())  # torch calls a ROCm device "cuda" too
    gpu = torch.cuda.get_device_properties(place)
    cdna = gpu.gcnArchName.startswith("gfx9")
    return Device("rocm", gpu.name, place, tiles(gpu.multi_processor_count) if cdna else None, crowded_stride=512)


def tiles(processors: int) -> Tiles:
    """The costs are estimates from each tile's area and the operands it loads. None has been timed."""
    gemm = (
        GemmTile(rows=256, columns=128, warps=8, stages=2, backend=MFMA, cost=8.0),
        GemmTile(rows=128, columns=128, warps=4, stages=2, backend=MFMA, cost=4.5),
        GemmTile(rows=64, columns=128, warps=4, stages=2, backend=MFMA, cost=2.8),
        GemmTile(rows=64, columns=64, warps=4, stages=2, backend=MFMA, cost=1.8),
    )
    dies, by_rows = max(1, processors // CUS_PER_DIE), RowTile(programs=8 * processors, warps=4, backend=MFMA)
    return Tiles(
        gemm=GemmTiles(candidates=gemm, processors=processors, dies=dies),
        int8_gemm=GemmTiles(candidates=at_panel_depth(gemm), processors=processors, dies=dies),
        attention=(AttentionTile(keys=32, warps=4, backend=MFMA),),
        solve=Launch(warps=4, backend=MFMA),
        scan=ScanTile(values=32, warps=4, backend=MFMA),
        twig=ScanTile(values=64, warps=4, backend=MFMA),
        quantise=replace(by_rows, warps=8),
        rms_norm_int8=by_rows,
        gated_norm_int8=replace(by_rows, warps=8),
        rowwise=Launch(warps=4),
    )
