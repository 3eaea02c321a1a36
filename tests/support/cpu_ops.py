"""Runs each op of a kernel set on fixed inputs of awkward sizes. Padding is NaN, so a kernel that reads it fails.

Each function returns what its op wrote, as tensors with one row for each token, key or slot.
"""

from dataclasses import replace

import torch
import torch.nn.functional as F

from oneread.engine.batching.prefix_cache import CachePlan, Entry
from oneread.kernels_cpu.weights import in_strips
from oneread.kernels_torch import int8, packed
from oneread.ops.tables import HISTORY, PAGE, Chunk, Rows
from oneread.ops.types import DeferredSteps, Gates, HeadNorm, KVCache, Rotary, Slots
from support.trees import segment, step_of, tables

TREES = [
    segment(130, segment(1, segment(2)), segment(63), segment(65, causal=True)),
    segment(193, segment(17, causal=True), causal=True),
]
SEEN = [[(3, 1)], [(0, 30), (2, 64), (1, 6), (4, 33)]]  # These are the (page, size) pairs of two sequences.


def rows_of(count, planes=1):
    chunks = [Chunk(start, min(64, count - start)) for start in range(0, count, 64)]
    return Rows(torch.tensor([count], dtype=torch.int32), torch.tensor(chunks, dtype=torch.int32), planes)


class Inputs:
    """Draws the same values for every kernel set. All fit in bf16, and only the reference gets them in fp32."""

    def __init__(self, kernels, dtype):
        self.generator = torch.Generator().manual_seed(0)
        self.kernels = kernels
        self.dtype = torch.float32 if kernels.is_reference else dtype

    def floats(self, *shape):
        return torch.randn(shape, generator=self.generator).bfloat16().float()

    def activation(self, rows, *shape):
        x = self.floats(int(rows.count) + 3, *shape).to(self.dtype)
        x[int(rows.count) :] = torch.nan
        return x

    def weight(self, weight):
        if not self.kernels.is_reference:
            return in_strips(weight, self.dtype)
        return weight.float() if isinstance(weight, torch.Tensor) else weight

    def slots(self, count, *shape, dtype):
        return Slots(torch.zeros(count, *shape, dtype=dtype), (self.floats(3, *shape) / 8).to(dtype))


def linear(inputs, epilogue, count=45, outputs=70, depth=600):
    rows = rows_of(count)
    x = inputs.activation(rows, depth + 5)[:, :depth]
    weight = inputs.weight((inputs.floats(outputs, depth) * depth**-0.5).bfloat16())
    out = _output(len(x), outputs, epilogue, inputs.dtype)
    inputs.kernels.linear(x, weight, inputs.floats(outputs), out, epilogue, rows)
    assert (out[count:] == 1).all()
    return [out[:count]]


def packed_linear(inputs, format, group_size):
    weight = packed.random_packed(format, (70, 320), group_size, False, 0.05, inputs.generator)
    rows = rows_of(5)
    out = _output(5, 70, "add", inputs.dtype)
    inputs.kernels.linear(inputs.activation(rows, 320), weight, None, out, "add", rows)
    return [out]


def int8_linear(inputs, epilogue, planes=1, count=45, outputs=70, depth=1088):
    rows = rows_of(count, planes)
    x = int8.quantise(inputs.floats(count, depth), rows)
    weight = int8.quantise_weight(inputs.floats(outputs, depth) * depth**-0.5)
    # Whole rows of the largest bytes would saturate 16-bit sums.
    x.values[0] = 127
    x.values[-1] = -127
    weight.panels[:, 0] = 127
    weight.panels[:, 1] = -127
    out = _output(count * (planes if epilogue == "partial" else 1), outputs, epilogue, inputs.dtype)
    inputs.kernels.linear(x, inputs.weight(weight), None, out, epilogue, rows)
    return [out]


def norms(inputs):
    rows = rows_of(5)
    x = inputs.activation(rows, 100).float() + 2
    gain, bias = inputs.floats(2, 100)
    heads, gate = inputs.activation(rows, 6, 40).split(3, 1)
    results = [
        inputs.kernels.rms_norm(x, gain, 0.1, inputs.dtype, rows),
        inputs.kernels.layer_norm(x, gain, bias, 0.1, inputs.dtype, rows),
        inputs.kernels.gated_norm(heads, gate * 32, gain[:40], 0.1, rows),
    ]
    return [result[:5] for result in results]


def quantise(inputs):
    """The values are restored from two planes, so that a byte which rounds the other way hardly shows."""
    rows = rows_of(5, planes=2)
    x = inputs.activation(rows, 192)
    quantised = inputs.kernels.quantise(x, rows, torch.tensor([0, 0.05, 0, 0, 0]))
    return [int8.joined(quantised.values, 2)[:5] * quantised.scales[:5, None], quantised.scales[:5, None]]


def rope(inputs, dim, pairs, normed):
    batch = tables([segment(65), segment(7)], max_rows=64)
    tokens = batch.micro_batches[1]
    angles = inputs.floats(500, pairs)
    rotary = Rotary(angles.cos(), angles.sin(), torch.arange(pairs, dtype=torch.int32) % 3)
    norm = HeadNorm(*inputs.floats(2, dim), 0.1) if normed else None
    q, k, v = inputs.activation(tokens.rows, 12, dim).split([6, 3, 3], 1)
    kv = KVCache(*torch.ones(2, 3, batch.row_capacity, dim, dtype=inputs.dtype))
    queries = inputs.kernels.rope(q, k, v, norm, rotary, kv, tokens)
    return [queries[: int(tokens.rows.count)], *(part.transpose(0, 1) for part in kv)]


def move_pages(inputs):
    batch = _with_cache()
    kv, pages = (inputs.floats(2, 2, *rows, 24).to(inputs.dtype) for rows in ([batch.row_capacity], [5, PAGE]))
    inputs.kernels.move_pages(KVCache(*kv), KVCache(*pages), batch.page_copies)
    return [kv.flatten(0, -2), pages.flatten(0, -2)]


def attention(inputs, heads, kv_heads, dim):
    batch = tables(TREES, max_rows=256)
    kv = KVCache(*inputs.floats(2, kv_heads, batch.row_capacity, dim).to(inputs.dtype))
    for part in kv:
        part[:, sum(tree.size.rows for tree in TREES) :] = torch.nan
    results = []
    for micro_batch in batch.micro_batches:
        q, gate = inputs.activation(micro_batch.rows, 2 * heads, dim).split(heads, 1)
        mixed = inputs.kernels.attention(q * 2, kv, gate, 0.9 * dim**-0.5, batch.spans, micro_batch.rows)
        results.append(mixed[: int(micro_batch.rows.count)])
    return results


def attention_step(inputs):
    step = _step()
    pages = inputs.floats(2, 2, 5, PAGE, 40).to(inputs.dtype)
    for page, size in (visible for seen in SEEN for visible in seen):
        pages[:, :, page, size:] = torch.nan
    q = inputs.activation(step.rows, 6, 40)
    return [inputs.kernels.attention_step(q, KVCache(*pages.flatten(2, 3)), None, 0.3, step)[: len(SEEN)]]


def conv(inputs):
    batch = _with_cache()
    tails = inputs.slots(batch.slot_capacity, HISTORY, 5, 24, dtype=inputs.dtype)
    taps = inputs.floats(HISTORY + 1, 5, 24)
    results = []
    for tokens in [*batch.micro_batches, _step()]:
        x = inputs.activation(tokens.rows, 6, 24)[:, :5]
        results.append(inputs.kernels.conv(x, tails, taps, 2, tokens)[: int(tokens.rows.count)])
    return [*results, *tails]


def delta_rule(inputs, dim):
    batch = _with_cache()
    states = inputs.slots(batch.slot_capacity, 4, dim, dim, dtype=torch.float32)
    rate = -torch.tensor([1e-3, 0.03, 1.0, 20.0])
    bias = torch.tensor([0.0, 1, 0, -9])
    kernels = inputs.kernels
    results = []
    no_room = DeferredSteps(*torch.empty(3, len(states.cached), 0, 0))
    calls = [
        *((kernels.delta_rule, (), each) for each in batch.micro_batches),
        (kernels.delta_step, [no_room], _step()),
    ]
    for op, deferred, tokens in calls:
        qkv = inputs.activation(tokens.rows, 8, dim)
        qkv[:, :4] = F.normalize(qkv[:, :4].float(), dim=-1).bfloat16()
        gates = Gates(*inputs.activation(tokens.rows, 8).split(4, 1), rate, bias)
        results.append(op(*qkv.split([2, 2, 4], 1), gates, states, *deferred, tokens)[: int(tokens.rows.count)])
    return [*results, *states]


def _output(rows, outputs, epilogue, dtype):
    dtype = {"add": torch.float32, "partial": torch.int32}.get(epilogue, dtype)
    return torch.ones(rows, outputs // 2 if epilogue == "swiglu" else outputs, dtype=dtype)


def _step():
    """Returns a decode step, whose tables are on the CPU even where there is a GPU."""
    step = step_of(SEEN, capacity=3)
    on_cpu = {name: table.cpu() for name, table in vars(step).items() if name != "rows"}
    return replace(step, rows=Rows(step.rows.count.cpu(), step.rows.chunks.cpu()), **on_cpu)


def _with_cache():
    """Returns a batch that saves the first tree's state to slot 1, and loads one more state from slot 0."""
    cached = segment(70, segment(2), segment(66))
    cache_plan = CachePlan(loaded={cached: Entry(0, [4, 1], 70)}, saved={TREES[0]: Entry(1, [3, 0, 2], 130)})
    return tables([*TREES, cached], max_rows=256, cache_plan=cache_plan)


CASES = {
    **{f"linear-{name}": (linear, name) for name in ("store", "add", "swiglu", "gelu_erf", "gelu_tanh")},
    "nvfp4": (packed_linear, "nvfp4", 16),
    "int8-swiglu": (int8_linear, "swiglu"),
    "norms": (norms,),
    "quantise": (quantise,),
    "rope-partial": (rope, 72, 20, True),
    "rope-whole": (rope, 64, 32, False),
    "move-pages": (move_pages,),
    "attention-grouped": (attention, 6, 1, 72),
    "attention-plain": (attention, 2, 2, 64),
    "attention-step": (attention_step,),
    "conv": (conv,),
    "delta-rule-128": (delta_rule, 128),
    "delta-rule-40": (delta_rule, 40),
}


def run(case, kernels, dtype):
    function, *arguments = CASES[case]
    return function(Inputs(kernels, dtype), *arguments)
