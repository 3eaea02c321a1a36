"""DeltaNet's causal convolution, SiLU and unit-length scaling, in one kernel."""

import triton
import triton.language as tl
from torch import Tensor

from oneread.kernels_torch.conv import UNIT_EPS
from oneread.ops import tables
from oneread.ops.types import Slots

from .maths import silu
from .overlap import end_after_previous_kernel, wait_for_previous_kernel
from .tables import HISTORY, NONE, load_chunk, select_pointer, slot_address
from .tiles import SMALL_MICRO_BATCH, Launch

PROGRAM_ROWS = 8
FEW_PROGRAM_ROWS = 4  # These serve a small micro-batch. Fewer than HISTORY would not work.
PROGRAM_CHANNELS = 1024


def conv(
    x: Tensor, tails: Slots, taps: Tensor, unit_heads: int, tokens: tables.Tokens[Tensor], *, launch: Launch
) -> Tensor:
    out = x.new_empty(x.shape)
    _, heads, dim = x.shape
    tile_heads = PROGRAM_CHANNELS // dim
    is_decode = isinstance(tokens, tables.DecodeStep)  # In a decode step, each chunk is one row.
    program_rows = FEW_PROGRAM_ROWS if len(x) <= SMALL_MICRO_BATCH else PROGRAM_ROWS
    rows = 1 if is_decode else program_rows
    programs_per_chunk = 1 if is_decode else tables.CHUNK // program_rows
    _conv[(triton.cdiv(heads, tile_heads), programs_per_chunk, len(tokens.rows.chunks))](
        x, *tails, taps, out, tokens.rows.chunks, tokens.history, tokens.tail_slots, x.stride(0),
        HEADS=heads, UNIT_HEADS=unit_heads, TILE_HEADS=tile_heads, DIM=dim, ROWS=rows, EPS=UNIT_EPS,
        **launch.options,
    )  # fmt: skip
    return out


@triton.jit
def _conv(
    x, scratch_tails, cached_tails, taps, out, chunks, history, tail_slots, x_stride,
    HEADS: tl.constexpr, UNIT_HEADS: tl.constexpr, TILE_HEADS: tl.constexpr, DIM: tl.constexpr, ROWS: tl.constexpr,
    EPS: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    """Grid: (HEADS / TILE_HEADS, programs per chunk, chunks). A program takes ROWS rows of TILE_HEADS heads.

    Each thread keeps its channels of all those rows, so it loads an input once.

    x: [rows, HEADS, DIM], with rows x_stride apart
    scratch_tails, cached_tails: [slots, HISTORY, HEADS, DIM]
    taps: fp32 [HISTORY + 1, HEADS, DIM], oldest first
    out: [rows, HEADS, DIM]
    chunks, history, tail_slots: the tables of `Tokens`
    """
    WIDTH: tl.constexpr = HEADS * DIM
    first = tl.program_id(1) * ROWS
    chunk = tl.program_id(2)
    start, size, _, _ = load_chunk(chunks, chunk)
    tail_slot = tl.load(tail_slots + chunk)
    if first >= size:
        end_after_previous_kernel(OVERLAP)
        return
    heads = tl.program_id(0) * TILE_HEADS + tl.arange(0, TILE_HEADS)[:, None]
    channels = heads * DIM + tl.arange(0, DIM)[None, :]
    live = heads < HEADS
    first_row = (start + first).to(tl.int64)
    rows_left = size - first  # The chunk has this many rows from first_row on.

    weights: tl.tuple = ()
    for tap in tl.static_range(HISTORY + 1):
        weights += (tl.load(taps + tap * WIDTH + channels, live, 0.0),)
    earlier: tl.tuple = ()  # For each of the HISTORY rows before the program's own: its address, and whether it exists.
    for i in tl.static_range(HISTORY):
        conv_input = history + (chunk * HISTORY + i) * 2
        slot = tl.load(conv_input, first == 0, NONE)
        row = tl.load(conv_input + 1, first == 0, start + first - HISTORY + i)
        in_slot = slot_address(scratch_tails, cached_tails, slot, HISTORY * WIDTH) + row * WIDTH
        earlier += ((select_pointer(slot == NONE, x + row.to(tl.int64) * x_stride, in_slot), row != NONE),)
    wait_for_previous_kernel(OVERLAP)

    window: tl.tuple = ()  # This holds the HISTORY rows before the program's own, and then its own.
    for i in tl.static_range(HISTORY):
        window += (tl.load(earlier[i][0] + channels, live & earlier[i][1], 0.0),)
    for i in tl.static_range(ROWS):
        window += (tl.load(x + (first_row + i) * x_stride + channels, live & (i < rows_left), 0.0),)

    if (tail_slot != NONE) & (rows_left <= ROWS):  # The chunk's last program stores its last HISTORY inputs.
        tail = slot_address(scratch_tails, cached_tails, tail_slot, HISTORY * WIDTH)
        for i in tl.static_range(1, HISTORY + ROWS):
            tl.store(
                tail + (i - rows_left) * WIDTH + channels,
                window[i],
                live & (i >= rows_left) & (i < rows_left + HISTORY),
            )
    for i in tl.static_range(ROWS):
        y = window[i].to(tl.float32) * weights[0]
        for tap in tl.static_range(1, HISTORY + 1):
            y += window[i + tap].to(tl.float32) * weights[tap]
        y = silu(y)
        y *= tl.where(heads < UNIT_HEADS, tl.rsqrt(tl.sum(y * y, 1, keep_dims=True) + EPS), 1.0)
        tl.store(out + (first_row + i) * WIDTH + channels, y.to(out.dtype.element_ty), live & (i < rows_left))
