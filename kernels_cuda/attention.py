"""Compiles and launches the prefill attention in attention.cu, which gives the same bits as the Triton kernel."""

import math
from dataclasses import asdict, dataclass
from typing import Any, NamedTuple

import torch
from cuda.bindings import driver
from torch import Tensor

from oneread.ops.tables import Rows
from oneread.ops.types import KVCache

from .compiler import checked, hopper_cubin
from .launch import Kernel
from .wgmma import Operand, wgmma

KEYS = 64  # A step of the softmax takes this many keys.
PANEL_SIDE = 64  # TMA copies this many rows and columns at a time.
FAR = 1 << 30  # See attention_panels.cuh.


class Shape(NamedTuple):
    """What a kernel is compiled for, besides its tile."""

    kv_heads: int
    heads_per_kv: int
    gated: bool

    @classmethod
    def of(cls, q: Tensor, kv: KVCache, gate: Tensor | None) -> "Shape":
        return cls(len(kv.keys), q.shape[1] // len(kv.keys), gate is not None)


@dataclass(frozen=True, kw_only=True)
class Tile:
    """The work of one thread block. attention.cu explains the fields."""

    dim: int
    heads: int = 1
    chunks: int = 1
    columns: int
    held_strips: int
    stages: int
    sharers: int = 1

    @property
    def groups(self) -> int:
        """The number of warpgroups that multiply."""
        return self.heads * self.chunks

    def blocks(self, shape: Shape, chunks: int) -> int:
        per_chunk = shape.kv_heads * (shape.heads_per_kv // self.heads) * (self.dim // self.columns)
        return math.ceil(chunks / self.chunks) * per_chunk

    @property
    def shared_bytes(self) -> int:
        """Return the shared memory for the queries and the stages, and ample room for their barriers."""
        key_panels = math.ceil(self.dim / PANEL_SIDE)
        panels = self.groups * key_panels + self.stages * (key_panels + math.ceil(self.columns / PANEL_SIDE))
        return panels * PANEL_SIDE**2 * torch.bfloat16.itemsize + 512


class Attention:
    """The `attention` op with one tile. It compiles a kernel for each shape at first use."""

    def __init__(self, tile: Tile) -> None:
        self.tile = tile
        self._kernels: dict[Shape, Kernel] = {}

    def __call__(
        self, q: Tensor, kv: KVCache, gate: Tensor | None, scale: float, spans: Tensor, rows: Rows[Tensor],
        out: Tensor | None = None,
    ) -> Tensor:  # fmt: skip
        out = torch.empty_like(q) if out is None else out
        shape = Shape.of(q, kv, gate)
        operands = (q, kv.keys.transpose(0, 1), kv.values.transpose(0, 1), q if gate is None else gate, out)
        clusters = math.ceil(self.tile.blocks(shape, len(rows.chunks)) / self.tile.sharers)
        self._kernel(shape)(
            clusters * self.tile.sharers, *map(ragged_map, operands), spans, rows.chunks, len(rows.chunks),
            scale * math.log2(math.e),
        )  # fmt: skip
        return out

    def suits(self, q: Tensor, kv: KVCache, gate: Tensor | None) -> bool:
        shape = Shape.of(q, kv, gate)
        tile = self.tile
        return q.shape[2] == tile.dim and shape.heads_per_kv % tile.heads == 0 and not (shape.gated and tile.chunks > 1)

    def cubin(self, shape: Shape) -> bytes:
        return hopper_cubin("attention.cu", {"tile.cuh": _tile_header(self.tile, shape)})

    def _kernel(self, shape: Shape) -> Kernel:
        if shape not in self._kernels:
            tile = self.tile
            threads = 128 * (tile.groups + 1)
            self._kernels[shape] = Kernel(
                self.cubin(shape), "attention", threads, tile.shared_bytes, tile.sharers, overlap=True
            )
        return self._kernels[shape]


def ragged_map(tensor: Tensor) -> Any:
    """Return the TMA descriptor that attention_panels.cuh uses, for a bf16 [rows, heads, dim] tensor."""
    _, heads, dim = tensor.shape
    row_bytes, head_bytes, _ = (stride * tensor.itemsize for stride in tensor.stride())
    # A stride cannot be negative. But addresses wrap at 2^64, so FAR steps of this one go back by FAR rows.
    backwards = 2**64 // FAR - row_bytes
    return checked(
        driver.cuTensorMapEncodeTiled(
            driver.CUtensorMapDataType.CU_TENSOR_MAP_DATA_TYPE_BFLOAT16,
            5,
            tensor.data_ptr(),
            [driver.cuuint64_t(size) for size in (dim, FAR, heads, FAR, FAR + 1)],
            [driver.cuuint64_t(stride) for stride in (row_bytes, head_bytes, row_bytes, backwards)],
            [driver.cuuint32_t(size) for size in (PANEL_SIDE, PANEL_SIDE, 1, 1, 1)],
            [driver.cuuint32_t(1)] * 5,
            driver.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
            driver.CUtensorMapSwizzle.CU_TENSOR_MAP_SWIZZLE_128B,
            driver.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
            driver.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
        )
    )


def _tile_header(tile: Tile, shape: Shape) -> str:
    """Return the text of tile.cuh."""
    constants = asdict(tile) | shape._asdict() | {"shared_bytes": tile.shared_bytes}
    return "\n".join(
        [
            *(f"constexpr int {name.upper()} = {int(value)};" for name, value in constants.items()),
            _multiply("multiply_keys", KEYS, from_registers=False, transposed=False),
            _multiply("multiply_keys", KEYS, from_registers=True, transposed=False),
            _multiply("multiply_values", tile.columns, from_registers=True, transposed=True),
        ]
    )


def _multiply(name: str, columns: int, from_registers: bool, transposed: bool) -> str:
    """Return a function that multiplies `first`, [64, 16], by `second`: [columns, 16], or else its transpose."""
    first = "const Fragment& first" if from_registers else "u64 first"
    statement = wgmma(columns, Operand("first", from_registers), "second", transposed=transposed, adding="adding")
    return f"INLINE void {name}(float (&sums)[{columns // 2}], {first}, u64 second, int adding) {{ {statement} }}"
