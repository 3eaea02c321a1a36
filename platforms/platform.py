"""`Platform` is all that the model knows about where it runs: a device, a precision and a set of kernels."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Literal

import psutil
import torch
from torch import Tensor

from oneread.errors import StartupError
from oneread.kernels_cpu.weights import held_dtype, in_strips
from oneread.kernels_torch.int8 import quantise_weight
from oneread.ops.interface import Kernels
from oneread.ops.types import SCRATCH_BYTES, Int8Weight, StripWeight

from . import memory
from .device import Device
from .group import TensorParallelGroup
from .host import return_freed_memory

Quantization = Literal["int8"]

ROW_PADDING = 64  # Padding of this many elements keeps rows aligned for 16-byte loads.
LARGE_WEIGHT_BYTES = 4 * 2**20


@dataclass(frozen=True)
class Platform:
    device: Device
    dtype: torch.dtype
    kernels: Kernels
    quantization: Quantization | None = None  # This applies only to the decoder's projections.
    group: TensorParallelGroup | None = None  # This is None unless the decoder is split among ranks.
    keeps_packed: bool = False  # The projections that the checkpoint has quantised stay so in memory.
    scratch_bytes: int = SCRATCH_BYTES  # A GEMM may decode this much of a packed weight into memory at a time.

    @property
    def is_gpu(self) -> bool:
        return self.device.torch_device.type == "cuda"

    @property
    def compiled(self) -> bool:
        """Whether the kernels compile at first use. They also read their tables on the device, as graphs need."""
        return self.kernels.compiled

    @property
    def precision(self) -> str:
        """The precision of the decoder's projections, by the name that flags and messages use."""
        return self.quantization or str(self.dtype).removeprefix("torch.")

    def free_memory(self) -> int:
        """Return the bytes that this process could still allocate on the device."""
        if not self.is_gpu:
            return psutil.virtual_memory().available
        return memory.free_bytes(self.device.torch_device)

    def cap_memory(self, utilization: float | None) -> None:
        """Keep the whole process within this fraction of the GPU's memory, from now on."""
        if utilization is None:
            return
        if not self.is_gpu:
            raise StartupError("--gpu-memory-utilization caps a GPU's memory, and this engine runs on a CPU")
        memory.cap(self.device.torch_device, utilization)

    def on_host(self, tensor: Tensor) -> Tensor:
        """Move a tensor of the device's to host memory. The device's kernels can still read the result."""
        return memory.on_host(tensor) if self.is_gpu else tensor

    def empty(self, *shape: int) -> Tensor:
        return torch.empty(shape, dtype=self.dtype, device=self.device.torch_device)

    def held_dtype(self, stored: torch.dtype) -> torch.dtype:
        """Return the dtype in which `pack` holds a weight."""
        return held_dtype(stored, self.dtype) if self.kernels.is_cpu_set else self.dtype

    def pack(self, weight: Tensor) -> Tensor | StripWeight:
        """Copy a linear layer's [out, in] weight to the device, in a layout that suits this platform's GEMMs."""
        self._close_gaps(weight)
        if self.kernels.is_cpu_set:
            return in_strips(weight, self.dtype)
        rows, columns = weight.shape
        conflict_stride = self.device.channel_conflict_stride
        padding = ROW_PADDING if conflict_stride and columns * self.dtype.itemsize % conflict_stride == 0 else 0
        return self.empty(rows, columns + padding)[:, :columns].copy_(weight)

    def pack_int8(self, weight: Tensor, channels: slice | None = None) -> Int8Weight | StripWeight:
        """Quantise a linear layer's [out, in] weight, and lay it out for this platform's GEMMs.

        Compiled kernels get each panel contiguous, so that a tile is one block of memory. The torch kernels want whole
        rows. With `channels`, only those input channels are kept, but the scales are still those of the whole rows.
        """
        self._close_gaps(weight)
        packed = quantise_weight(weight.to(self.device.torch_device))
        if channels:
            packed = Int8Weight.in_panels(packed.matrix[:, channels].clone(), packed.scales)
        if self.kernels.is_cpu_set:
            return in_strips(packed, self.dtype)
        return replace(packed, panels=packed.panels.contiguous()) if self.compiled else packed

    def _close_gaps(self, weight: Tensor) -> None:
        """Laying out a weight leaves freed copies in the heap, which malloc seldom reuses. They must not add up."""
        if not self.is_gpu and weight.nbytes >= LARGE_WEIGHT_BYTES:
            return_freed_memory()

    def check_shapes(self, widths: Iterable[int], head_sizes: Iterable[int]) -> None:
        """Refuse a model whose projection inputs or heads do not divide into these kernels' tiles."""
        if not self.compiled:
            return
        faults = [f"a layer width of {width} is not a multiple of 64" for width in widths if width % 64]
        faults += [f"a head size of {size} is not a power of two up to 256" for size in head_sizes if 256 % size]
        if faults:
            raise StartupError(f"the Triton kernels cannot run this model: {faults[0]}. Pass --kernels torch.")
