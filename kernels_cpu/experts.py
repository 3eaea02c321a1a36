"""The grouped GEMM. Rows are gathered by expert into whole tiles, and one launch runs the dense GEMM on each group."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from oneread.kernels_torch.experts import gather
from oneread.ops.tables import Rows
from oneread.ops.types import STRIP, Activation, ExpertEpilogue, Int8Rows, Routing, StripWeight, Weight

from .arrays import Array
from .instruction_sets import InstructionSet
from .ir import Value
from .launch import Task, launch, row_tasks, scratch
from .linear import TASK_BYTES, TASKS_PER_THREAD, copy_to_tiles, gemm
from .multiply import Multiplier


def expert_linear(
    x: Activation,
    weight: Weight,
    routing: Routing,
    out: Tensor,
    epilogue: ExpertEpilogue,
    rows: Rows[Tensor],
    *,
    isa: InstructionSet,
) -> None:
    assert isinstance(weight, StripWeight), "the platform lays out the weights"
    order = routing.order[: int(rows.count) * routing.active].long()
    if not len(order):
        return
    dtype, planes = (torch.int8, x.planes) if isinstance(x, Int8Rows) else (x.dtype, 1)
    multiplier = Multiplier.of(isa, dtype)
    height = multiplier.rows // planes  # A tile holds this many assignments.
    task_tiles = max(1, TASK_BYTES // (multiplier.rows * weight.shape[1] * multiplier.dtype.itemsize))
    positions, groups = _grouped(routing.bounds.numpy(), height, task_tiles)
    assignments = order.new_zeros(int(positions[-1]) + 1).index_copy_(0, positions, order)
    inputs = gather(x, assignments // routing.active, assignments % routing.active, routing.active, epilogue)
    values, x_scales = (inputs.values, inputs.scales) if isinstance(inputs, Int8Rows) else (inputs, None)
    steps = weight.shape[1] // multiplier.line
    tiles = torch.empty(-(-len(assignments) // height), steps, multiplier.rows, multiplier.line, dtype=multiplier.dtype)
    launch(copy_to_tiles, isa, row_tasks(len(values)), values, tiles, multiplier=multiplier)

    strips = weight.strips.unflatten(0, (routing.expert_count, -1))
    strip_groups = min(strips.shape[1], -(-TASKS_PER_THREAD * torch.get_num_threads() // len(groups)))
    sums = scratch(2, task_tiles * multiplier.rows, STRIP, dtype=torch.float32 if x_scales is None else torch.int32)
    row_sums = weight.row_sums if multiplier.offsets_bytes else None
    results = torch.empty(len(assignments), out.shape[2])
    launch(
        _grouped_gemm, isa, len(groups) * strip_groups,
        groups, tiles, strips, sums, row_sums, x_scales, weight.scales, results, strip_groups,
        multiplier=multiplier, epilogue=epilogue, planes=planes,
    )  # fmt: skip
    results = results[positions]
    if epilogue == "swiglu":
        results *= routing.weights.flatten()[order, None]
    out.flatten(0, 1).index_copy_(0, order, results.to(out.dtype))


def _grouped(bounds: np.ndarray, height: int, task_tiles: int) -> tuple[Tensor, Tensor]:
    """Start each expert's assignments at a new tile, and cut them into groups of up to `task_tiles` tiles.

    Returns the position of each sorted assignment, and for each group its expert, first tile and size.
    """
    sizes = np.diff(bounds)
    tiles = -(-sizes // height)
    first_tiles = tiles.cumsum() - tiles
    positions = np.arange(bounds[-1]) + np.repeat(first_tiles * height - bounds[:-1], sizes)
    groups = [
        (expert, first_tiles[expert] + tile, min(task_tiles * height, sizes[expert] - tile * height))
        for expert in sizes.nonzero()[0]
        for tile in range(0, tiles[expert], task_tiles)
    ]
    return torch.from_numpy(positions), torch.from_numpy(np.array(groups, np.int32))


def _grouped_gemm(
    task: Task,
    groups: Array,
    tiles: Array,
    strips: Array,
    sums: Array,
    row_sums: Array | None,
    x_scales: Array | None,
    weight_scales: Array | None,
    out: Array,
    strip_groups: Value,
    **constants: Any,
) -> None:
    """A task multiplies one group's tiles by some of its expert's strips."""
    height = constants["multiplier"].rows // constants["planes"]
    expert, first_tile, size = groups.record(task.number // strip_groups, 3)
    first_row = first_tile * height
    first_output = expert * strips.size(1) * STRIP
    gemm(
        task._replace(number=task.number % strip_groups, tasks=strip_groups),
        tiles.after(first_tile).view((size + (height - 1)) // height, *tiles.shape[1:]),
        strips[expert],
        sums,
        row_sums and row_sums.after(first_output),
        x_scales and x_scales.after(first_row),
        weight_scales and weight_scales.after(first_output),
        None,
        out.after(first_row),
        size * constants["planes"],
        strip_groups,
        **constants,
    )
