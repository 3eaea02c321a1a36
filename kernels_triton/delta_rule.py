"""The chunked gated delta rule, in two kernels.

`_solve` does the part that needs no state, for all chunks at once. `_scan` then carries the fp32 state along each run:
it is launched for parents, for their children and for the twigs. A child reads its parent's state where it lies.
"""

from dataclasses import replace

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..kernels_torch import tables
from ..kernels_torch.delta_rule import Gates
from ..kernels_torch.slots import Slots
from .maths import LOG2_E, softplus
from .overlap import take_turn
from .tables import CHUNK, NONE, load_chunk, load_run, slot_address
from .tiles import Launch, ScanTile

# A program for each run that a slab could hold would mostly start only to stop, at a microsecond each.
RUNS_AT_ONCE = 4


def delta_rule(
    q: Tensor, k: Tensor, v: Tensor, gates: Gates, states: Slots, slab: tables.Slab[Tensor],
    *, solve: Launch, scan: ScanTile, twig: ScanTile,
) -> Tensor:  # fmt: skip
    """q, k and v are slices of one tensor, and so are the gates' a and b."""
    out = v.new_empty(v.shape)
    _, heads, dim = v.shape
    chunks = len(slab.rows.chunks)
    shape = {"STRIDE": v.stride(0), "HEADS": heads, "GROUP": heads // k.shape[1], "DIM": dim}
    inverses, scores = (v.new_empty(chunks, heads, tables.CHUNK, tables.CHUNK) for _ in range(2))
    factors = v.new_empty(chunks, heads, 2, tables.CHUNK, dtype=torch.float32)  # log2 of the decay so far, and beta
    _solve[(heads, chunks)](
        q, k, *gates, inverses, scores, factors, slab.rows.chunks, gates.a.stride(0), **shape, **solve.options
    )
    tiles = [replace(scan, stages=scan.parent_stages), *[scan] * (len(slab.runs) - 1), twig]
    for runs, tile in zip((*slab.runs, slab.twigs), tiles, strict=True):
        values, is_twig = min(tile.values, dim), runs is slab.twigs
        _scan[(dim // values, heads, chunks if is_twig else min(chunks, RUNS_AT_ONCE))](
            q, k, v, inverses, scores, factors, *states, out, runs, len(runs),
            TWIG=is_twig, SCALE=dim**-0.5, VALUES=values, **shape, **tile.options,
        )  # fmt: skip
    return out


@triton.jit
def _solve(
    q, k, a, b, rate, bias, inverses, scores, factors, chunks, gate_stride,
    STRIDE: tl.constexpr, HEADS: tl.constexpr, GROUP: tl.constexpr, DIM: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    head, chunk = tl.program_id(0), tl.program_id(1)
    start, size, _, _ = load_chunk(chunks, chunk)
    take_turn(OVERLAP)
    if size == 0:
        return
    start, entry = start.to(tl.int64), (chunk * HEADS + head).to(tl.int64)
    rows = tl.arange(0, CHUNK)
    live, i, j = rows < size, rows[:, None], rows[None, :]

    # Rows past the chunk's end get no decay and no update, so the state passes through them unchanged.
    gate_rows = rows * gate_stride + head
    step = tl.load(a + start * gate_stride + gate_rows, live, 0.0).to(tl.float32) + tl.load(bias + head)
    decay = tl.cumsum(tl.where(live, tl.load(rate + head) * LOG2_E * softplus(step), 0.0))
    beta = tl.where(live, tl.sigmoid(tl.load(b + start * gate_stride + gate_rows, live, 0.0).to(tl.float32)), 0.0)
    tl.store(factors + entry * (2 * CHUNK) + rows, decay)
    tl.store(factors + entry * (2 * CHUNK) + CHUNK + rows, beta)
    between = tl.exp2(tl.where(i >= j, decay[:, None] - decay[None, :], float("-inf")))

    tile = i * STRIDE + head // GROUP * DIM + tl.arange(0, DIM)[None, :]
    query = tl.load(q + start * STRIDE + tile, i < size, 0.0)
    key = tl.load(k + start * STRIDE + tile, i < size, 0.0)
    square = i * CHUNK + j
    tl.store(scores + entry * (CHUNK * CHUNK) + square, (tl.dot(query, key.T) * between).to(key.dtype))
    inverse = _invert_unit_lower(tl.dot(key, key.T) * between * beta[:, None])
    tl.store(inverses + entry * (CHUNK * CHUNK) + square, inverse.to(key.dtype))


@triton.jit
def _invert_unit_lower(lower):
    """The inverse of I + L, where L is the part of `lower` below the diagonal.

    Given the inverses X of the diagonal blocks, those of blocks twice the size are X - X C X, where C is the corners
    that join them. Unit keys keep every entry within [-1, 1], so the products can be fp16: three more bits than bf16.
    """
    i, j = tl.arange(0, CHUNK)[:, None], tl.arange(0, CHUNK)[None, :]
    lower = tl.where(i > j, -lower, 0.0)
    inverse, halved = tl.where(i == j, 1.0, tl.where((i ^ j) == 1, lower, 0.0)), lower.to(tl.float16)
    for level in tl.static_range(1, 6):  # blocks of 2, 4, ... 32 rows
        corners = tl.where((i ^ j) >> level == 1, halved, 0.0)
        blocks = inverse.to(tl.float16)
        inverse = tl.dot(tl.dot(blocks, corners).to(tl.float16), blocks, inverse)
    return inverse


@triton.jit(do_not_specialize=["capacity"])
def _scan(
    q, k, v, inverses, scores, factors, own_states, kept_states, out, runs, capacity,
    TWIG: tl.constexpr, SCALE: tl.constexpr, VALUES: tl.constexpr,
    STRIDE: tl.constexpr, HEADS: tl.constexpr, GROUP: tl.constexpr, DIM: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    """A program takes some columns of one head, for every few runs or for one twig, which needs fewer registers."""
    head, index = tl.program_id(1), tl.program_id(2)
    start, size, first_chunk, load_slot, store_slot = load_run(runs, index)
    take_turn(OVERLAP)
    rows, dims = tl.arange(0, CHUNK), tl.arange(0, DIM)
    columns = tl.program_id(0) * VALUES + tl.arange(0, VALUES)[None, :]
    key_tile = rows[:, None] * STRIDE + head // GROUP * DIM + dims[None, :]
    value_tile = rows[:, None] * STRIDE + head * DIM + columns
    out_tile = rows[:, None] * (HEADS * DIM) + head * DIM + columns
    state_tile = (head * DIM + dims[:, None]) * DIM + columns
    square = rows[:, None] * CHUNK + rows[None, :]

    while size > 0:
        incoming = slot_address(own_states, kept_states, load_slot, HEADS * DIM * DIM)
        state = tl.load(incoming + state_tile, load_slot != NONE, 0.0)
        for step in range(1 if TWIG else tl.cdiv(size, CHUNK)):
            row, entry = (start + step * CHUNK).to(tl.int64), ((first_chunk + step) * HEADS + head).to(tl.int64)
            live = rows[:, None] < size - step * CHUNK
            key = tl.load(k + row * STRIDE + key_tile, live, 0.0)
            query = tl.load(q + row * STRIDE + key_tile, live, 0.0)
            value = tl.load(v + row * STRIDE + value_tile, live, 0.0)
            decay = tl.load(factors + entry * (2 * CHUNK) + rows)[:, None]
            beta = tl.load(factors + entry * (2 * CHUNK) + CHUNK + rows)[:, None]
            final_decay = tl.load(factors + entry * (2 * CHUNK) + (CHUNK - 1))

            rounded, left = state.to(key.dtype), tl.exp2(decay)
            error = (beta * (value - left * tl.dot(key, rounded))).to(key.dtype)
            updates = tl.dot(tl.load(inverses + entry * (CHUNK * CHUNK) + square), error)
            mixed = left * tl.dot(query, rounded)
            mixed = tl.dot(tl.load(scores + entry * (CHUNK * CHUNK) + square), updates.to(key.dtype), mixed)
            tl.store(out + row * (HEADS * DIM) + out_tile, (mixed * SCALE).to(key.dtype), live)
            if not TWIG:
                lasting = (updates * tl.exp2(final_decay - decay)).to(key.dtype)
                state = tl.dot(key.T, lasting, state * tl.exp2(final_decay))
        if not TWIG and store_slot != NONE:
            tl.store(slot_address(own_states, kept_states, store_slot, HEADS * DIM * DIM) + state_tile, state)
        index += tl.num_programs(2)
        start, size, first_chunk, load_slot, store_slot = load_run(runs, tl.minimum(index, capacity - 1))
        size = 0 if TWIG else tl.where(index < capacity, size, 0)
