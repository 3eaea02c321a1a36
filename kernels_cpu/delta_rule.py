"""The gated delta rule, token by token, as `kernels_torch.delta_rule` states it.

The columns of a head's state S do not interact. So a task takes as many of them as stay in the first-level cache, and
passes over them once for each token. That pass updates S, multiplies it by the token's query, and multiplies it by the
next token's key.

The decay is kept out of that pass. S is held as a matrix times a scalar factor, and only the factor decays. The factor
is multiplied in when it grows small, and after each chunk, where a scan may be cut without changing a bit.

With AMX, a prefill in bf16 takes the form in `delta_blocks` instead.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from oneread.ops.tables import CHUNK, NONE, DecodeStep, MicroBatch, Scan
from oneread.ops.types import DeferredSteps, Gates, Slots

from .arrays import Array, slot_of
from .delta_blocks import scan_in_blocks
from .instruction_sets import InstructionSet
from .ir import LANES, Value, Variable, fma
from .launch import Task, launch, live_entries, row_tasks, scratch
from .maths import exp, rsqrt, sigmoid, softplus

AHEAD = 4  # A head's rows lie too far apart for the CPU to prefetch them, so a task asks for them this early.
SMALLEST_FACTOR = 2.0**-40  # An update is divided by the factor, and must stay far from overflow.


def delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    gates: Gates,
    states: Slots,
    micro_batch: MicroBatch[Tensor],
    *,
    isa: InstructionSet,
) -> Tensor:
    levels = [*micro_batch.scans, micro_batch.short_leaves]
    run_scans = scan_in_blocks if isa.has_amx and v.dtype == torch.bfloat16 else _scan_by_token
    return _run(run_scans, q, k, v, gates, states, levels, int(micro_batch.rows.count), isa)


def delta_step(
    q: Tensor, k: Tensor, v: Tensor, gates: Gates, states: Slots, deferred: DeferredSteps, batch: DecodeStep[Tensor],
    *, isa: InstructionSet,
) -> Tensor:  # fmt: skip
    assert not deferred.capacity, "only a GPU defers steps"
    live = int(batch.rows.count)
    scans = [Scan(row, 1, row, slot, slot) for row, slot in enumerate(batch.tail_slots[:live].tolist())]
    table = torch.tensor(scans, dtype=torch.int32).view(-1, len(Scan._fields))
    return _run(_scan_by_token, q, k, v, gates, states, [table], live, isa)


def _run(
    run_scans: Callable[..., None],
    q: Tensor,
    k: Tensor,
    v: Tensor,
    gates: Gates,
    states: Slots,
    levels: list[Tensor],
    live: int,
    isa: InstructionSet,
) -> Tensor:
    out = v.new_empty(v.shape)
    decays, betas = torch.empty(2, live, v.shape[1])
    launch(_gates, isa, row_tasks(live), *gates, decays, betas)
    for level in levels:
        if count := live_entries(level):
            run_scans(isa, level[:count], out, q, k, v, decays, betas, *states)
    return out


def _scan_by_token(isa: InstructionSet, scans: Tensor, out: Tensor, *operands: Tensor) -> None:
    _, heads, dim = out.shape
    room = scratch(dim, isa.wide_lanes), scratch(3, dim + -dim % LANES)
    launch(_scan, isa, len(scans) * heads * -(-dim // isa.wide_lanes), *operands, scans, *room, out)


def _gates(task: Task, a: Array, b: Array, rate: Array, bias: Array, decays: Array, betas: Array) -> None:
    for row in task.share(decays.size()):
        for head in rate.columns():
            decays[row].store(head, exp(rate.load(head) * softplus(a[row].load(head) + bias.load(head))))
            betas[row].store(head, sigmoid(b[row].load(head)))


def _scan(
    task: Task,
    q: Array,
    k: Array,
    v: Array,
    decays: Array,
    betas: Array,
    scratch_states: Array,
    cached_states: Array,
    scans: Array,
    state_room: Array,
    vector_room: Array,
    out: Array,
) -> None:
    code = task.code
    heads = v.size(1)
    dim = v.size(2)
    width = task.isa.wide_lanes
    parts = (dim + width - 1) // width
    first = task.number % parts * width
    head = task.number // parts % heads
    key_head = head // (heads // k.size(1))
    start, size, _, load_slot, store_slot = scans.record(task.number // (parts * heads), len(Scan._fields))
    end = start + size
    state = state_room[task.thread].view(dim, width)
    columns = range(0, width, LANES)
    query = vector_room[task.thread, 2]
    scale = rsqrt(dim.cast("sitofp", "float"))

    def key_of(row: Value) -> Array:
        """Return the room for a row's key in fp32. Neighbouring rows take turns at two places."""
        return vector_room[task.thread, row % 2]

    def widen(source: Array, target: Array) -> None:
        for column in source.columns():
            target.put(column, source.load(column))

    recalled = [Variable(code.floats(0)) for _ in columns]  # This is the held matrix's product with the next key.
    factor = Variable(code.constant("float", 1))

    def apply_factor() -> None:
        for index in code.loop(dim):
            for column in columns:
                state[index].put(column, state[index].get(column) * factor.value)
        factor.value = factor.value.like(1)

    def recall(key: Array) -> None:
        for total in recalled:
            total.value = code.floats(0)
        for index in code.loop(dim):
            for column, total in zip(columns, recalled, strict=True):
                total.value = fma(state[index].get(column), key.item(index), total.value)

    def take_token(row: Value) -> None:
        key = key_of(row)
        next_key = key_of(row + 1)
        widen(q[row, key_head], query)
        widen(k[(row + 1).at_most(end - 1), key_head], next_key)
        factor.value *= decays[row].item(head)
        errors = [
            v[row, head].load(first + column) - total.value * factor.value
            for column, total in zip(columns, recalled, strict=True)
        ]
        with code.when(factor.value < SMALLEST_FACTOR):
            apply_factor()
        updates = [error * (betas[row].item(head) / factor.value) for error in errors]
        mixed = [Variable(code.floats(0)) for _ in columns]
        for total in recalled:
            total.value = code.floats(0)
        for index in code.loop(dim):
            key_value, query_value, next_value = (vector.item(index).splat() for vector in (key, query, next_key))
            for column, update, output, total in zip(columns, updates, mixed, recalled, strict=True):
                updated = fma(update, key_value, state[index].get(column))
                state[index].put(column, updated)
                output.value = fma(updated, query_value, output.value)
                total.value = fma(updated, next_value, total.value)
        for column, output in zip(columns, mixed, strict=True):
            out[row, head].store(first + column, output.value * (factor.value * scale))

    for index in code.loop(dim):
        loaded = slot_of(scratch_states, cached_states, load_slot)[head, index]
        for column in columns:
            state[index].put(column, code.floats(0))
            with code.when(load_slot.differs(NONE)):
                state[index].put(column, loaded.load(first + column))
    widen(k[start, key_head], key_of(start))
    for chunk_start in code.loop(end, start=start, step=CHUNK):
        recall(key_of(chunk_start))
        for row in code.loop((chunk_start + CHUNK).at_most(end), start=chunk_start):
            for array, own_head in ((q, key_head), (k, key_head), (v, head), (out, head)):
                array[row + AHEAD, own_head].prefetch()
            take_token(row)
        apply_factor()
    with code.when(store_slot.differs(NONE)):
        for index in code.loop(dim):
            stored = slot_of(scratch_states, cached_states, store_slot)[head, index]
            for column in columns:
                stored.store(first + column, state[index].get(column))
