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
    """The costs were timed on an H200, at the 27B's shapes."""
    gemm = (
        GemmTile(rows=128, columns=256, warps=8, stages=4, cost=11.4, adding=1.13),
        GemmTile(rows=256, columns=128, warps=8, stages=4, cost=11.7, adding=0.92),
        GemmTile(rows=128, columns=128, warps=4, stages=6, cost=6.5, adding=0.95),
        GemmTile(rows=64, columns=128, depth=128, warps=4, stages=4, cost=4.3),
        GemmTile(rows=64, columns=64, depth=128, warps=4, stages=4, cost=3.6),
    )
    return Tiles(
        gemm=GemmTiles(candidates=gemm, processors=processors, descriptors=True, second_launch=5),
        attention=(
            AttentionTile(keys=64, heads=2, warps=8, stages=2, descriptors=True),
            AttentionTile(keys=64, warps=4, stages=3, descriptors=True),
        ),
        solve=Launch(warps=4),
        scan=ScanTile(values=64, warps=4, parent_stages=2),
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
        scan=ScanTile(values=64, warps=4),  # 32 values fault on an H200 with Triton 3.6
        rowwise=Launch(warps=4),
    )
