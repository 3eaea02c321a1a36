"""NVIDIA GPUs, from Ampere on."""

import torch

from ..errors import StartupError
from ..kernels_triton.tiles import AttentionTile, GemmTile, GemmTiles, Launch, ScanTile, Tiles
from .device import Device

AMPERE, HOPPER = 8, 9  # major compute capabilities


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
    place = torch.device("cuda", torch.cuda.current_device())
    gpu = torch.cuda.get_device_properties(place)
    tiles = hopper_tiles if gpu.major == HOPPER else portable_tiles
    return Device("cuda", gpu.name, place, tiles(gpu.multi_processor_count) if gpu.major >= AMPERE else None)


def hopper_tiles(processors: int) -> Tiles:
    gemm = (
        GemmTile(rows=128, columns=256, warps=8, stages=4, cost=8.0),
        GemmTile(rows=128, columns=128, warps=4, stages=3, cost=4.4),
        GemmTile(rows=64, columns=128, warps=4, stages=4, cost=2.8),
        GemmTile(rows=64, columns=64, warps=4, stages=6, cost=1.9),
    )
    return Tiles(
        gemm=GemmTiles(candidates=gemm, processors=processors, descriptors=True),
        attention=(
            AttentionTile(keys=64, heads=2, warps=8, stages=2, descriptors=True),
            AttentionTile(keys=64, warps=4, stages=2, descriptors=True),
        ),
        solve=Launch(warps=4),
        scan=ScanTile(values=64, warps=4),
        rowwise=Launch(warps=4),
    )


def portable_tiles(processors: int) -> Tiles:
    """Tiles that fit the 99 KB of shared memory that every supported GPU has. The costs are estimates."""
    gemm = (
        GemmTile(rows=128, columns=128, warps=8, stages=3, cost=4.0),
        GemmTile(rows=64, columns=128, warps=4, stages=3, cost=2.4),
        GemmTile(rows=64, columns=64, warps=4, stages=4, cost=1.5),
    )
    return Tiles(
        gemm=GemmTiles(candidates=gemm, processors=processors),
        attention=(AttentionTile(keys=32, warps=8),),
        solve=Launch(warps=4),
        scan=ScanTile(values=32, warps=4),
        rowwise=Launch(warps=4),
    )
