"""The linear op. One kernel copies the activation into tiles, and another multiplies them and applies the epilogue."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from oneread.ops.tables import Rows
from oneread.ops.types import STRIP, Activation, Epilogue, Int8Rows, PackedWeight, StripWeight, Weight

from .arrays import LINE_BYTES, Array
from .epilogue import Output, StripEpilogue
from .instruction_sets import InstructionSet
from .ir import LANES, Value, Variable
from .launch import Task, launch, row_tasks, scratch
from .multiply import LINE_WORDS, VNNI_OFFSET, WORD_BYTES, Multiplier
from .packed import decode

# None of these sizes can change a bit. They decide only what stays in which cache, and how work is shared.
BLOCK_BYTES = 32 * 2**10  # This much of a strip stays in the first-level cache while all of a task's rows pass it.
TASK_BYTES = 2**20  # A task's rows take at most this much, so that they stay in the second-level cache.
TASKS_PER_THREAD = 8
DECODED_BYTES = 16 * 2**20  # This much of a packed weight is decoded at a time.


def linear(
    x: Activation,
    weight: Weight,
    bias: Tensor | None,
    out: Tensor,
    epilogue: Epilogue,
    rows: Rows[Tensor],
    *,
    isa: InstructionSet,
) -> None:
    if isinstance(weight, PackedWeight):
        _linear_packed(x, weight, bias, out, epilogue, rows, isa)
        return
    assert isinstance(weight, StripWeight), "the platform lays out the weights"
    values, x_scales, planes = (x.values, x.scales, x.planes) if isinstance(x, Int8Rows) else (x, None, 1)
    live = int(rows.count) * planes
    if not live:
        return
    multiplier = Multiplier.of(isa, values.dtype)
    strips, words, _ = weight.strips.shape
    steps = words * WORD_BYTES // weight.strips.itemsize // multiplier.line
    tiles = torch.empty(-(-live // multiplier.rows), steps, multiplier.rows, multiplier.line, dtype=multiplier.dtype)
    launch(copy_to_tiles, isa, row_tasks(live), values[:live], tiles, multiplier=multiplier)

    wanted = TASKS_PER_THREAD * torch.get_num_threads()
    row_groups = min(len(tiles), max(-(-tiles.nbytes // TASK_BYTES), torch.get_num_threads() // strips))
    strip_groups = min(strips, -(-wanted // row_groups))
    sums_dtype = torch.float32 if x_scales is None else torch.int32
    sums = scratch(2, -(-len(tiles) // row_groups) * multiplier.rows, STRIP, dtype=sums_dtype)
    row_sums = weight.row_sums if multiplier.offsets_bytes else None
    launch(
        gemm, isa, row_groups * strip_groups,
        tiles, weight.strips, sums, row_sums, x_scales, weight.scales, bias, out, live, strip_groups,
        multiplier=multiplier, epilogue=epilogue, planes=planes,
    )  # fmt: skip


def _linear_packed(
    x: Activation,
    weight: PackedWeight,
    bias: Tensor | None,
    out: Tensor,
    epilogue: Epilogue,
    rows: Rows[Tensor],
    isa: InstructionSet,
) -> None:
    """Decode some strips at a time. An output's bits do not depend on the other outputs."""
    width = max(1, DECODED_BYTES // (2 * weight.channels * STRIP)) * STRIP
    per_column = 2 if epilogue == "swiglu" else 1
    for begin in range(0, len(weight), width):
        end = begin + width
        stripe = decode(weight[begin:end], isa)
        target = out[:, begin // per_column : end // per_column]
        linear(x, stripe, None if bias is None else bias[begin:end], target, epilogue, rows, isa=isa)


def copy_to_tiles(task: Task, x: Array, tiles: Array, *, multiplier: Multiplier) -> None:
    """x is [rows, inputs], and tiles [tiles, steps, rows of a tile, line]. Zeros fill the rest."""
    steps = tiles.size(1)
    for unit in task.share(tiles.size() * steps):
        tile = unit // steps
        step = unit % steps
        column = step * multiplier.line
        for row in task.code.loop(multiplier.rows):
            source = x[tile * multiplier.rows + row].empty_unless(tile * multiplier.rows + row < x.size())
            line = source.load_bits(column, multiplier.line) if x.dtype == tiles.dtype else source.load(column)
            tiles[tile, step, row].put(0, line ^ -VNNI_OFFSET if multiplier.offsets_bytes else line)


def gemm(
    task: Task,
    tiles: Array,
    strips: Array,
    sums: Array,
    row_sums: Array | None,
    x_scales: Array | None,
    weight_scales: Array | None,
    bias: Array | None,
    out: Array,
    live: Value,
    strip_groups: Value,
    *,
    multiplier: Multiplier,
    epilogue: Epilogue,
    planes: int,
) -> None:
    """A task multiplies a group of tiles by a group of strips."""
    code = task.code
    row_groups = task.tasks // strip_groups
    first_tile, end_tile = (tiles.size() * (task.number // strip_groups + end) // row_groups for end in (0, 1))
    first_strip, end_strip = (strips.size() * (task.number % strip_groups + end) // strip_groups for end in (0, 1))
    steps = tiles.size(1)
    tiles = tiles.view(tiles.size(), steps, multiplier.rows, multiplier.line)
    step_values = multiplier.line * STRIP  # A step reads this many values of a strip.
    block_steps = BLOCK_BYTES // (LINE_BYTES * STRIP)
    own_sums = sums[task.thread].view(2, sums.size(2), STRIP)
    first_row = first_tile * multiplier.rows
    end_row = (end_tile * multiplier.rows).at_most(live)
    output = Output(out, bias, x_scales, weight_scales, row_sums, epilogue, planes)
    rows_per_step = (multiplier.rows // planes + steps - 1) // steps * planes

    # Each turn multiplies one strip and finishes the one before it, so there is one more turn than there are strips.
    multiplier.begin(code)
    for strip in code.loop(end_strip + 1, start=first_strip):
        weights = strips[strip].view(steps, step_values)
        unfinished = first_row, (strip > first_strip).select(end_row, first_row)
        before = StripEpilogue(output, (strip - 1).at_least(first_strip), own_sums[(strip + 1) % 2], *unfinished)
        for step in code.loop((strip < end_strip).select(steps, 0), step=block_steps):
            count = (steps - step).at_most(block_steps)
            block = weights[step].view(count * step_values)
            if block.dtype != multiplier.dtype:
                block = _widened(block, block_steps * step_values)
            block = block.view(count * LINE_WORDS, STRIP * multiplier.per_word)
            # While this block is multiplied, the next is fetched from memory, a little in each step.
            prefetch = _prefetcher(weights[step + count], end_tile - first_tile)
            # AMX leaves the vector units idle, so they finish rows meanwhile.
            each_step = (prefetch, partial(before.finish, rows_per_step)) if multiplier.uses_amx else (prefetch,)
            for tile in code.loop(end_tile, start=first_tile):
                tile_sums = own_sums[strip % 2].after((tile - first_tile) * multiplier.rows)
                multiplier.multiply(tiles[tile].after(step).swapped(), block, tile_sums, count, step > 0, each_step)
        before.finish(live)
    multiplier.end(code)


def _widened(block: Array, capacity: int) -> Array:
    """Copy a block of bf16 weights to fp32. Each word becomes two, since a bf16 is the top half of an fp32."""
    code = block.code
    pairs = block.view(block.size() // (2 * STRIP), 2 * STRIP)
    floats = Array.on_stack(code, torch.float32, capacity // (2 * STRIP), 2, STRIP)
    for row in code.loop(pairs.size()):
        for half in range(0, STRIP, LANES):
            words = pairs[row].get(2 * half, LANES, "i32")
            floats[row, 0].put(half, words << 16)
            floats[row, 1].put(half, words & -0x10000)
    return floats


def _prefetcher(first_step: Array, tiles: Value) -> Callable[[], None]:
    """Return a function that prefetches from here on. Once each tile has called it, one step's weights are fetched."""
    line = LINE_BYTES // first_step.dtype.itemsize
    share = (first_step.size() // line + tiles - 1) // tiles * line
    fetched = Variable(first_step.code.index(0))

    def prefetch() -> None:
        first_step.prefetch(fetched.value, share)
        fetched.value += share

    return prefetch
