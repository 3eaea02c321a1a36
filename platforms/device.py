"""What a vendor's module reports about the device it found."""

from dataclasses import dataclass

import torch

from ..kernels_triton.tiles import Tiles


@dataclass(frozen=True)
class Device:
    platform: str  # rocm, cuda or cpu
    name: str
    place: torch.device
    tiles: Tiles | None = None  # None where the Triton kernels do not run
    crowded_stride: int | None = None  # rows a multiple of this many bytes apart fall on one memory channel
