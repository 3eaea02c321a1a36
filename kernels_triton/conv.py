"""DeltaNet's convolution, SiLU and unit-length scaling. A program takes part of one chunk, for one head."""

import triton
import triton.language as tl
from torch import Tensor

from ..kernels_torch import tables
from ..kernels_torch.conv import UNIT_EPS
from .tables import HISTORY, NONE, load_chunk
from .tiles import Launch

PROGRAM_ROWS = 32


def conv(
    x: Tensor, edges: Tensor, taps: Tensor, unit_heads: int, slab: tables.Slab[Tensor], *, launch: Launch
) -> Tensor:
    out = x.new_empty(x.shape)
    _, heads, dim = x.shape
    _conv[(heads, tables.CHUNK // PROGRAM_ROWS, len(slab.rows.chunks))](
        x, edges, taps, out, slab.rows.chunks, slab.history, x.stride(0),
        WIDTH=heads * dim, UNIT_HEADS=unit_heads, DIM=dim, ROWS=PROGRAM_ROWS, EPS=UNIT_EPS, **launch.options,
    )  # fmt: skip
    return out


@triton.jit
def _conv(
    x, edges, taps, out, chunks, history, x_stride,
    WIDTH: tl.constexpr, UNIT_HEADS: tl.constexpr, DIM: tl.constexpr, ROWS: tl.constexpr, EPS: tl.constexpr,
):  # fmt: skip
    head, first, chunk = tl.program_id(0), tl.program_id(1) * ROWS, tl.program_id(2)
    start, size, _, _ = load_chunk(chunks, chunk)
    if first >= size:
        return
    rows, columns = first + tl.arange(0, ROWS)[:, None], head * DIM + tl.arange(0, DIM)[None, :]
    x += start.to(tl.int64) * x_stride

    y = tl.zeros((ROWS, DIM), tl.float32)
    for tap in tl.static_range(HISTORY + 1):
        source = rows + (tap - HISTORY)  # negative where the tap reaches back past the chunk
        value = tl.load(x + (source * x_stride + columns), (source >= 0) & (rows < size), 0.0)
        if tap < HISTORY:
            edge = tl.load(history + (chunk + 1) * HISTORY + source, source < 0, NONE)
            before = tl.load(edges + (edge.to(tl.int64) * WIDTH + columns), edge != NONE, 0.0)
            value = tl.where(source < 0, before, value)
        y += value.to(tl.float32) * tl.load(taps + tap * WIDTH + columns)
    y *= tl.sigmoid(y)
    if head < UNIT_HEADS:
        y *= tl.rsqrt(tl.sum(y * y, 1, keep_dims=True) + EPS)
    tl.store(out + start.to(tl.int64) * WIDTH + (rows * WIDTH + columns), y.to(out.dtype.element_ty), rows < size)
