"""Compiles and launches the kernels in quantise.cu, which give the same bits as Triton's with Hopper's tiles."""

from dataclasses import replace
from math import ceil
from types import MappingProxyType
from typing import Any

import torch
from torch import Tensor

from oneread.kernels_torch.int8 import FINE, LARGEST, SMALLEST_PEAK
from oneread.ops.interface import Kernels
from oneread.ops.tables import Rows
from oneread.ops.types import Int8Rows

from .compiler import hopper_cubin
from .launch import Kernel

WARP_CHANNELS = 1024
HEAD_DIM = 128
# Outside these limits, a thread block would not fit an SM, or Triton's kernel adds in another order.
MAX_WIDTH = 32 * WARP_CHANNELS
MAX_NORM_WIDTH = 8 * WARP_CHANNELS
MIN_HEADS = 16
REGISTERS = MappingProxyType({"quantise": 56, "rms_norm_int8": 96, "gated_norm_int8": 64})  # for each thread


class Quantisers:
    """The three ops that quantise. Each compiles a kernel for a width at first use, or leaves the width to `others`."""

    def __init__(self, others: Kernels) -> None:
        self._others = others
        self._kernels: dict[tuple[str, int, int], Kernel] = {}

    def quantise(self, x: Tensor, rows: Rows[Tensor], min_scales: Tensor | None = None) -> Int8Rows:
        if x.shape[1] > MAX_WIDTH:
            return self._others.quantise(x, rows, min_scales)
        return self._launch("quantise", x, (), rows, min_scales)

    def rms_norm_int8(
        self, x: Tensor, gain: Tensor, eps: float, dtype: torch.dtype, keep_source: bool, rows: Rows[Tensor]
    ) -> Int8Rows:
        if x.shape[1] > MAX_NORM_WIDTH:
            return self._others.rms_norm_int8(x, gain, eps, dtype, keep_source, rows)
        source = torch.empty_like(x, dtype=dtype) if keep_source else None
        return replace(self._launch("rms_norm_int8", x, (gain, source, float(eps)), rows), source=source)

    def gated_norm_int8(
        self, x: Tensor, gate: Tensor, gain: Tensor, eps: float, rows: Rows[Tensor], min_scales: Tensor | None = None,
        **tile: Any,
    ) -> Int8Rows:  # fmt: skip
        """`tile` comes from `Kernels.tiled_for`. Only Triton's kernel needs it."""
        _, heads, dim = x.shape
        if dim != HEAD_DIM or not MIN_HEADS <= heads <= MAX_NORM_WIDTH // dim:
            return self._others.gated_norm_int8(x, gate, gain, eps, rows, min_scales, **tile)
        return self._launch("gated_norm_int8", x.flatten(1), (gate, gain, float(eps), gate.stride(0)), rows, min_scales)

    def _launch(
        self, op: str, x: Tensor, arguments: tuple[Any, ...], rows: Rows[Tensor], min_scales: Tensor | None = None
    ) -> Int8Rows:
        count, width = x.shape
        variant = (op, width, rows.planes)
        if variant not in self._kernels:
            self._kernels[variant] = Kernel(cubin(*variant), op, _threads(op, width), overlap=True)
        out = Int8Rows.empty(count, width, x.device, rows.planes)
        self._kernels[variant](
            count, x, *arguments, min_scales, out.values, out.scales, rows.count, out.values.stride(0)
        )
        return out


def cubin(op: str, width: int, planes: int) -> bytes:
    # The Triton kernel holds a row in two tiles, whose sizes are powers of two.
    head = max(WARP_CHANNELS, _next_power_of_two(width) // 2)
    tail = max(WARP_CHANNELS, _next_power_of_two(max(1, width - head)))
    threads = _threads(op, width)
    shape = f"""
        #define {op.upper()}
        constexpr int WIDTH = {width}, HEAD = {head}, TAIL = {tail}, PLANES = {planes};
        constexpr int THREADS = {threads}, RESIDENT = {min(32, 65536 // REGISTERS[op] // threads)};
        constexpr float LARGEST = {LARGEST}, FINE = {FINE}, SMALLEST_PEAK = {SMALLEST_PEAK};
    """
    return hopper_cubin("quantise.cu", {"shape.cuh": shape})


def _threads(op: str, width: int) -> int:
    """Four warps sum an RMS norm's squares, even in a narrow row."""
    return 32 * max(ceil(width / WARP_CHANNELS), 4 if op == "rms_norm_int8" else 1)


def _next_power_of_two(number: int) -> int:
    return 1 << (number - 1).bit_length()
