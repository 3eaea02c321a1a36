"""Norms over the last dimension, computed in fp32."""

import torch
from torch import Tensor

from oneread.ops.tables import Rows

from .arrays import Array
from .instruction_sets import InstructionSet
from .ir import LANES, Value, Variable, fma
from .launch import Task, launch, row_tasks, scratch
from .maths import across_lanes, inverse_rms, silu


def rms_norm(
    x: Tensor, gain: Tensor, eps: float, dtype: torch.dtype, rows: Rows[Tensor], *, isa: InstructionSet
) -> Tensor:
    out = x.new_empty(x.shape, dtype=dtype)
    live = int(rows.count)
    launch(_rms_norm, isa, row_tasks(live), x, gain, float(eps), out, live)
    return out


def layer_norm(
    x: Tensor, gain: Tensor, bias: Tensor, eps: float, dtype: torch.dtype, rows: Rows[Tensor], *, isa: InstructionSet
) -> Tensor:
    out = x.new_empty(x.shape, dtype=dtype)
    live = int(rows.count)
    launch(_layer_norm, isa, row_tasks(live), x, gain, bias, float(eps), scratch(x.shape[1]), out, live)
    return out


def gated_norm(x: Tensor, gate: Tensor, gain: Tensor, eps: float, rows: Rows[Tensor], *, isa: InstructionSet) -> Tensor:
    out = x.new_empty(x.shape)
    live = int(rows.count)
    launch(_gated_norm, isa, row_tasks(live), x, gate, gain, float(eps), out, live)
    return out


def _rms_norm(task: Task, x: Array, gain: Array, eps: Value, out: Array, live: Value) -> None:
    for row in task.share(live):
        scale = inverse_rms(x[row], eps)
        for column in gain.columns():
            out[row].store(column, x[row].load(column) * scale * gain.load(column))
            for array in (x, out):
                array[row + 1].prefetch(column, LANES)


def _layer_norm(
    task: Task, x: Array, gain: Array, bias: Array, eps: Value, room: Array, out: Array, live: Value
) -> None:
    centred = room[task.thread]
    for row in task.share(live):
        total = Variable(task.code.floats(0))
        for column in gain.columns():
            total.value += x[row].load(column)
        mean = across_lanes(total.value) / gain.size().cast("sitofp", "float")
        for column in gain.columns():
            centred.store(column, x[row].load(column) - mean)
        scale = inverse_rms(centred, eps)
        for column in gain.columns():
            out[row].store(column, fma(centred.load(column) * scale, gain.load(column), bias.load(column)))


def _gated_norm(task: Task, x: Array, gate: Array, gain: Array, eps: Value, out: Array, live: Value) -> None:
    lanes = task.isa.wide_lanes
    for row in task.share(live):
        for head in task.code.loop(x.size(1)):
            scale = inverse_rms(x[row, head], eps)
            for column in gain.columns(lanes):
                normed = x[row, head].load(column, lanes) * scale * gain.load(column, lanes)
                out[row, head].store(column, normed * silu(gate[row, head].load(column, lanes)))
                for array in (x, gate, out):
                    array[row + 1, head].prefetch(column, lanes)
