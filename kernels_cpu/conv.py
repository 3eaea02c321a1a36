"""DeltaNet's causal convolution, SiLU and unit-length scaling, in one kernel."""

import torch
from torch import Tensor

from oneread.kernels_torch.conv import UNIT_EPS
from oneread.ops.tables import HISTORY, NONE, ConvInput, Tokens
from oneread.ops.types import Slots

from .arrays import Array, slot_of
from .instruction_sets import InstructionSet
from .ir import Value, Variable, fma
from .launch import Task, launch, live_entries, scratch
from .maths import across_lanes, rsqrt, silu

TASK_CHANNELS = 1024  # The taps and the latest inputs of this many channels stay in the first-level cache.


def conv(
    x: Tensor, tails: Slots, taps: Tensor, unit_heads: int, tokens: Tokens[Tensor], *, isa: InstructionSet
) -> Tensor:
    out = x.new_empty(x.shape)
    _, heads, dim = x.shape
    chunks = live_entries(tokens.rows.chunks)
    parts = min(heads, max(heads * dim // TASK_CHANNELS, 2 * torch.get_num_threads() // max(1, chunks), 1))
    launch(
        _conv, isa, chunks * parts,
        x, *tails, taps, unit_heads, tokens.rows.chunks, tokens.history, tokens.tail_slots, parts,
        scratch(heads, dim), scratch(heads), out,
    )  # fmt: skip
    return out


def _conv(
    task: Task,
    x: Array,
    scratch_tails: Array,
    cached_tails: Array,
    taps: Array,
    unit_heads: Value,
    chunks: Array,
    history: Array,
    tail_slots: Array,
    parts: Value,
    result_room: Array,
    scale_room: Array,
    out: Array,
) -> None:
    """A task takes one chunk, and one part of the heads."""
    code = task.code
    chunk = task.number // parts
    first_head, end_head = (x.size(1) * (task.number % parts + end) // parts for end in (0, 1))
    start, size = chunks.record(chunk, 2)
    results = result_room[task.thread]
    scales = scale_room[task.thread]
    lanes = task.isa.wide_lanes

    def input_at(position: Value) -> Array:
        """Return the [heads, dim] at a position in the chunk. Those before it come from its history, or are empty."""
        slot, row = history[chunk].record((position + HISTORY).at_most(HISTORY - 1), len(ConvInput._fields))
        row = (position < 0).select(row, start + position)
        in_slot = (position < 0) & slot.differs(NONE)
        source = x[row].unless(in_slot, slot_of(scratch_tails, cached_tails, slot)[row])
        return source.empty_unless(row.differs(NONE))

    for row in code.loop(size):
        window = [input_at(row + tap - HISTORY) for tap in range(HISTORY + 1)]
        for head in code.loop(end_head, start=first_head):
            squares = Variable(code.floats(0))
            for column in results[head].columns(lanes):
                total = code.floats(0, lanes)
                for tap, inputs in enumerate(window):
                    total = fma(inputs[head].load(column, lanes), taps[tap, head].load(column, lanes), total)
                total = silu(total)
                results[head].store(column, total)
                for part in total.split():
                    squares.value = fma(part, part, squares.value)
                for array in (x, out):
                    array[start + row + 1, head].prefetch(column, lanes)
            scales.put(head, (head < unit_heads).select(rsqrt(across_lanes(squares.value) + UNIT_EPS), 1))
        # A loop of its own never waits for the latest head's square root.
        for head in code.loop(end_head, start=first_head):
            for column in results[head].columns(lanes):
                out[start + row, head].store(column, results[head].load(column, lanes) * scales.item(head))

    tail_slot = tail_slots.item(chunk)
    with code.when(tail_slot.differs(NONE)):
        # The history may be in this very slot. Going from the oldest input on, none is overwritten before it is read.
        for index in code.loop(HISTORY):
            inputs = input_at(size + index - HISTORY)
            for head in code.loop(end_head, start=first_head):
                tail = slot_of(scratch_tails, cached_tails, tail_slot)[index, head]
                for column in tail.columns():
                    tail.store_bits(column, inputs[head].load_bits(column))
