"""The chunked gated delta rule for a prefill, in three kernels.

`_solve` does the part that needs no state, for all chunks at once. `_scan` then carries the fp32 state along each
`Scan`, and is launched once for each level of the trees. A child reads its parent's state in place. `_short_leaf` does
both parts for the short leaves.

Most entries of a table are usually empty, so a program for each would mostly start only to stop. Instead the last axis
of each grid has a limited number of programs, which stride over the table.

The kernels share these operands:

q, k: [rows, HEADS / GROUP, DIM], with rows STRIDE apart
v: [rows, HEADS, DIM], with rows STRIDE apart
a, b: [rows, HEADS], with rows gate_stride apart
rate, bias: fp32 [HEADS]
inverses, scores: [chunks, HEADS, CHUNK, CHUNK]
factors: fp32 [chunks, HEADS, 2, CHUNK], which holds log2 of the cumulative decay, and beta
scratch_states, cached_states: fp32 [slots, HEADS, DIM of the key, DIM of the value]
out: [rows, HEADS, DIM]
"""

from dataclasses import replace

import torch
import triton
import triton.language as tl
from torch import Tensor

from oneread.ops import tables
from oneread.ops.types import Gates, Slots

from .delta_chunk import load_gates, load_rows, mix, solve
from .overlap import end_after_previous_kernel, let_next_kernel_launch, wait_for_previous_kernel
from .tables import CHUNK, NONE, load_chunk, load_scan, slot_address
from .tiles import SMALL_MICRO_BATCH, RowTile, ScanTile

NARROW_HEAD = 32


def delta_rule(
    q: Tensor, k: Tensor, v: Tensor, gates: Gates, states: Slots, micro_batch: tables.MicroBatch[Tensor],
    *, solve: RowTile, scan: ScanTile, short_leaf: ScanTile,
) -> Tensor:  # fmt: skip
    """q, k and v must be slices of one tensor, and so must the gates' a and b, because each set shares a stride."""
    out = v.new_empty(v.shape)
    rows, heads, dim = v.shape
    chunks = len(micro_batch.rows.chunks)
    shape = {"STRIDE": v.stride(0), "HEADS": heads, "GROUP": heads // k.shape[1], "DIM": dim}
    inverses, scores = (v.new_empty(chunks, heads, tables.CHUNK, tables.CHUNK) for _ in range(2))
    factors = v.new_empty(chunks, heads, 2, tables.CHUNK, dtype=torch.float32)

    is_small = rows <= SMALL_MICRO_BATCH
    if is_small:
        solve = replace(solve, registers=None)
        short_leaf = replace(short_leaf, registers=None)
    # Two warps avoid wgmma. At this width, the code from ptxas 12.8 reads a wgmma descriptor before it has set it.
    if dim <= NARROW_HEAD:
        scan = replace(scan, warps=2)
        short_leaf = replace(short_leaf, warps=2, registers=None)

    def program_count(tile: RowTile, programs_per_entry: int) -> int:
        return max(1, min(chunks, tile.programs // programs_per_entry))

    _solve[(heads, program_count(solve, heads))](
        q, k, *gates, inverses, scores, factors, micro_batch.rows.chunks, micro_batch.tail_slots, chunks,
        gates.a.stride(0), **shape, **solve.options,
    )  # fmt: skip
    values = min(scan.values, dim)
    for level, scans in enumerate(micro_batch.scans):
        _scan[(dim // values, heads, program_count(scan, dim // values * heads))](
            q, k, v, inverses, scores, factors, *states, out, scans, chunks,
            VALUES=values, **shape, **(scan if level else replace(scan, stages=scan.parent_stages)).options,
        )  # fmt: skip
    values = min(short_leaf.values, dim)
    column_programs = dim // values if is_small else 1
    _short_leaf[(column_programs, heads, program_count(short_leaf, column_programs * heads))](
        q, k, v, *gates, *states, out, micro_batch.short_leaves, chunks, gates.a.stride(0),
        VALUES=values, **shape, **short_leaf.options,
    )  # fmt: skip
    return out


@triton.jit(do_not_specialize=["capacity"])
def _solve(
    q, k, a, b, rate, bias, inverses, scores, factors, chunks, tail_slots, capacity, gate_stride,
    STRIDE: tl.constexpr, HEADS: tl.constexpr, GROUP: tl.constexpr, DIM: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    """Grid: (HEADS, programs). A program writes one head's inverses, scores and factors, a chunk at a time.

    `chunks` and `tail_slots` are the tables of `Tokens`, with `capacity` entries.
    """
    head = tl.program_id(0)
    rows = tl.arange(0, CHUNK)
    for chunk in tl.range(tl.program_id(1), capacity, tl.num_programs(1), disable_licm=True):
        start, size, _, offset = load_chunk(chunks, chunk)
        # A short leaf that fills its chunk looks like the start of a longer segment here, so it is solved twice.
        is_short_leaf = (offset == 0) & (size < CHUNK) & (tl.load(tail_slots + chunk) == NONE)
        if (size > 0) & (not is_short_leaf):
            wait_for_previous_kernel(OVERLAP)
            row = start.to(tl.int64)
            entry = tl.cast(chunk * HEADS + head, tl.int64)
            key_offset = row * STRIDE + head // GROUP * DIM
            gate_offset = row * gate_stride + head
            query = load_rows(q + key_offset, size, STRIDE, DIM)
            key = load_rows(k + key_offset, size, STRIDE, DIM)
            decay, beta = load_gates(a + gate_offset, b + gate_offset, rate + head, bias + head, size, gate_stride)
            tl.store(factors + entry * (2 * CHUNK) + rows, decay)
            tl.store(factors + entry * (2 * CHUNK) + CHUNK + rows, beta)
            chunk_scores, inverse = solve(query, key, decay, beta)
            matrix_offsets = entry * (CHUNK * CHUNK) + (rows[:, None] * CHUNK + rows[None, :])
            tl.store(scores + matrix_offsets, chunk_scores)
            tl.store(inverses + matrix_offsets, inverse)
    end_after_previous_kernel(OVERLAP)


@triton.jit(do_not_specialize=["capacity"])
def _scan(
    q, k, v, inverses, scores, factors, scratch_states, cached_states, out, scans, capacity, VALUES: tl.constexpr,
    STRIDE: tl.constexpr, HEADS: tl.constexpr, GROUP: tl.constexpr, DIM: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    """Grid: (DIM / VALUES, HEADS, programs). A program carries VALUES columns of one head's state along a scan.

    It writes the same columns of `out`. `scans` is one level's table of `Scan`, with `capacity` entries.
    """
    first = tl.program_id(0) * VALUES
    head = tl.program_id(1)
    index = tl.program_id(2)
    let_next_kernel_launch(OVERLAP)  # A level is often empty, and its launch is then hidden altogether.
    start, size, first_chunk, load_slot, store_slot = load_scan(scans, index)
    if size == 0:
        end_after_previous_kernel(OVERLAP)
        return
    wait_for_previous_kernel(OVERLAP)
    rows = tl.arange(0, CHUNK)
    state_tile = _state_tile(head, first, VALUES, DIM)
    while size > 0:
        incoming = slot_address(scratch_states, cached_states, load_slot, HEADS * DIM * DIM)
        state = tl.load(incoming + state_tile, load_slot != NONE, 0.0)
        for chunk in range(tl.cdiv(size, CHUNK)):
            row = (start + chunk * CHUNK).to(tl.int64)
            entry = ((first_chunk + chunk) * HEADS + head).to(tl.int64)
            key_offset = row * STRIDE + head // GROUP * DIM
            rows_left = size - chunk * CHUNK
            key = load_rows(k + key_offset, rows_left, STRIDE, DIM)
            query = load_rows(q + key_offset, rows_left, STRIDE, DIM)
            value = load_rows(v + row * STRIDE + head * DIM + first, rows_left, STRIDE, VALUES)
            gates = factors + entry * (2 * CHUNK)
            decay = tl.load(gates + rows)
            beta = tl.load(gates + CHUNK + rows)
            final_decay = tl.load(gates + CHUNK - 1)
            inverse = load_rows(inverses + entry * (CHUNK * CHUNK), CHUNK, CHUNK, CHUNK)
            chunk_scores = load_rows(scores + entry * (CHUNK * CHUNK), CHUNK, CHUNK, CHUNK)

            mixed, updates = mix(query, key, value, state, decay, beta, chunk_scores, inverse)
            _store_rows(out + (row * HEADS + head) * DIM + first, mixed, rows_left, HEADS, DIM)
            decayed_updates = (updates * tl.exp2(final_decay - decay)[:, None]).to(key.dtype)
            state = tl.dot(key.T, decayed_updates, state * tl.exp2(final_decay))
        if store_slot != NONE:
            tl.store(slot_address(scratch_states, cached_states, store_slot, HEADS * DIM * DIM) + state_tile, state)
        index += tl.num_programs(2)
        start, size, first_chunk, load_slot, store_slot = load_scan(scans, tl.minimum(index, capacity - 1))
        size = tl.where(index < capacity, size, 0)


@triton.jit(do_not_specialize=["capacity"])
def _short_leaf(
    q, k, v, a, b, rate, bias, scratch_states, cached_states, out, short_leaves, capacity, gate_stride,
    VALUES: tl.constexpr,
    STRIDE: tl.constexpr, HEADS: tl.constexpr, GROUP: tl.constexpr, DIM: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    """Grid: (1 or DIM / VALUES, HEADS, programs). A program computes one head's output, a short leaf at a time.

    Programs along the first axis each solve the same chunk, and then take their own columns of the state. No state is
    written. `short_leaves` is a table of `Scan`, with `capacity` entries.

    A program solves its first leaf while the scans still run. Its inputs were complete when `_solve` let those launch.
    """
    CACHE: tl.constexpr = ".cg" if OVERLAP else ""  # Loads before the wait skip L1, which may be stale until then.
    head = tl.program_id(1)
    for index in tl.range(tl.program_id(2), capacity, tl.num_programs(2), disable_licm=True):
        start, size, _, load_slot, _ = load_scan(short_leaves, index)
        if size > 0:
            row = start.to(tl.int64)
            key_offset = row * STRIDE + head // GROUP * DIM
            gate_offset = row * gate_stride + head
            query = load_rows(q + key_offset, size, STRIDE, DIM, CACHE)
            key = load_rows(k + key_offset, size, STRIDE, DIM, CACHE)
            decay, beta = load_gates(
                a + gate_offset, b + gate_offset, rate + head, bias + head, size, gate_stride, CACHE
            )
            scores, inverse = solve(query, key, decay, beta)
            wait_for_previous_kernel(OVERLAP)
            incoming = slot_address(scratch_states, cached_states, load_slot, HEADS * DIM * DIM)
            for part in range(tl.program_id(0), DIM // VALUES, tl.num_programs(0)):
                state = tl.load(incoming + _state_tile(head, part * VALUES, VALUES, DIM), load_slot != NONE, 0.0)
                value = load_rows(v + row * STRIDE + head * DIM + part * VALUES, size, STRIDE, VALUES)
                mixed = mix(query, key, value, state, decay, beta, scores, inverse)[0]
                _store_rows(out + (row * HEADS + head) * DIM + part * VALUES, mixed, size, HEADS, DIM)
    end_after_previous_kernel(OVERLAP)


@triton.jit
def _state_tile(head, first, VALUES: tl.constexpr, DIM: tl.constexpr):
    """Return the offsets within a slot of VALUES columns of one head's state, as [DIM, VALUES]."""
    return (head * DIM + tl.arange(0, DIM)[:, None]) * DIM + first + tl.arange(0, VALUES)[None, :]


@triton.jit
def _store_rows(first, mixed, size, HEADS: tl.constexpr, DIM: tl.constexpr):
    """Store a chunk's outputs, scaled by 1 / sqrt(DIM)."""
    rows = tl.arange(0, CHUNK)[:, None]
    columns = tl.arange(0, mixed.shape[1])[None, :]
    tl.store(first + (rows * (HEADS * DIM) + columns), (mixed * DIM**-0.5).to(first.dtype.element_ty), rows < size)
