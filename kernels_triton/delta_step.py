"""The gated delta rule for a decode step, on each sequence's state in the prefix cache.

Most steps do not store the state. They keep their three small factors, and the next steps repeat the arithmetic.
"""

import triton
import triton.language as tl
from torch import Tensor

from oneread.ops.tables import DecodeStep
from oneread.ops.types import DeferredSteps, Gates, Slots

from .maths import softplus
from .overlap import wait_for_previous_kernel
from .tables import CACHED_SLOT
from .tiles import Launch

PROGRAM_COLUMNS = 32


def delta_step(
    q: Tensor, k: Tensor, v: Tensor, gates: Gates, states: Slots, deferred: DeferredSteps, batch: DecodeStep[Tensor],
    *, launch: Launch,
) -> Tensor:  # fmt: skip
    """q, k and v must be slices of one tensor, and so must the gates' a and b, because each set shares a stride."""
    out = v.new_empty(v.shape)
    rows, heads, dim = v.shape
    columns = min(PROGRAM_COLUMNS, dim)
    _delta_step[(dim // columns, heads, rows)](
        q, k, v, *gates, states.cached, *deferred, out, batch.tail_slots, batch.steps,
        batch.rows.count, gates.a.stride(0), SCALE=dim**-0.5, DEFERRED=deferred.capacity,
        COLUMNS=columns, STRIDE=v.stride(0), HEADS=heads, GROUP=heads // k.shape[1], DIM=dim, **launch.options,
    )  # fmt: skip
    return out


@triton.jit
def _delta_step(
    q, k, v, a, b, rate, bias, states, keys, updates, decays, out, slots, steps, row_count, gate_stride,
    SCALE: tl.constexpr, DEFERRED: tl.constexpr, COLUMNS: tl.constexpr,
    STRIDE: tl.constexpr, HEADS: tl.constexpr, GROUP: tl.constexpr, DIM: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    """Grid: (DIM / COLUMNS, HEADS, rows). A program updates COLUMNS value columns of one head's state.

    q, k: [rows, HEADS / GROUP, DIM], with rows STRIDE apart
    v: [rows, HEADS, DIM], with rows STRIDE apart
    a, b: [rows, HEADS], with rows gate_stride apart
    rate, bias: fp32 [HEADS]
    states: fp32 [slots, HEADS, DIM of the key, DIM of the value]
    keys, updates, decays: the fields of `DeferredSteps`, with room for DEFERRED steps
    out: [rows, HEADS, DIM]
    slots, steps: [rows]. The slots are numbered from CACHED_SLOT.
    """
    head = tl.program_id(1)
    row = tl.program_id(2)
    dims = tl.arange(0, DIM)
    columns = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    live = row < tl.load(row_count)
    slot = (tl.load(slots + row) - CACHED_SLOT).to(tl.int64)
    state_pointers = states + (slot * HEADS + head) * (DIM * DIM) + (dims[:, None] * DIM + columns[None, :])
    count = tl.load(steps + row) % (DEFERRED + 1)
    first = slot * DEFERRED
    keys += (first * (HEADS // GROUP) + head // GROUP) * DIM + dims
    updates += (first * HEADS + head) * DIM + columns
    decays += first * HEADS + head

    # All this was last written a whole decode step ago, so the loads need not wait for the previous kernel.
    state = tl.load(state_pointers, live, 0.0, eviction_policy="evict_first")
    head_rate = tl.load(rate + head)
    head_bias = tl.load(bias + head)
    old_decays: tl.tuple = ()
    old_updates: tl.tuple = ()
    old_keys: tl.tuple = ()
    for step in tl.static_range(DEFERRED):  # The steps past the count change nothing.
        old_decays += (tl.load(decays + step * HEADS, step < count, 1.0),)
        old_updates += (tl.load(updates + step * (HEADS * DIM), step < count, 0.0),)
        old_keys += (tl.load(keys + step * (HEADS // GROUP * DIM), step < count, 0.0),)
    wait_for_previous_kernel(OVERLAP)

    # Every load is issued before any is used, so that their latencies overlap.
    key_offsets = row * STRIDE + head // GROUP * DIM + dims
    gate_input = tl.load(a + row * gate_stride + head)
    beta_input = tl.load(b + row * gate_stride + head)
    value = tl.load(v + row * STRIDE + head * DIM + columns)
    # Loaded as columns, these would make Triton lay the state out by columns too, which takes thrice the instructions.
    query = tl.load(q + key_offsets)
    key = tl.load(k + key_offsets)

    for step in tl.static_range(DEFERRED):
        state = tl.fma(_column(old_keys[step]), old_updates[step][None, :], state * old_decays[step])
    decay = tl.exp(head_rate * softplus(gate_input.to(tl.float32) + head_bias))
    state *= decay
    update = tl.sigmoid(beta_input.to(tl.float32)) * (value.to(tl.float32) - tl.sum(state * _column(key), 0))
    state = tl.fma(_column(key), update[None, :], state)

    tl.store(state_pointers, state, live & (count == DEFERRED), eviction_policy="evict_first")
    defers = live & (count < DEFERRED)
    is_first = defers & (tl.program_id(0) == 0)
    tl.store(keys + count * (HEADS // GROUP * DIM), key, is_first & (head % GROUP == 0))
    tl.store(updates + count * (HEADS * DIM), update, defers)
    tl.store(decays + count * HEADS, decay, is_first)
    mixed = tl.sum(state * _column(query), 0) * SCALE
    tl.store(out + (row * HEADS + head) * DIM + columns, mixed.to(out.dtype.element_ty))


@triton.jit
def _column(vector):
    return vector.to(tl.float32)[:, None]
