"""Device-side readers for the records of `kernels_torch.tables`, with the fields in the same order."""

import triton
import triton.language as tl

from ..kernels_torch import tables

CHUNK = tl.constexpr(tables.CHUNK)
HISTORY = tl.constexpr(tables.HISTORY)
NONE = tl.constexpr(tables.NONE)


@triton.jit
def load_span(spans, index):
    record = spans + index * 4
    return tl.load(record), tl.load(record + 1), tl.load(record + 2), tl.load(record + 3)


@triton.jit
def load_chunk(chunks, index):
    record = chunks + index * 4
    return tl.load(record), tl.load(record + 1), tl.load(record + 2), tl.load(record + 3)


@triton.jit
def load_run(runs, index):
    record = runs + index * 5
    return tl.load(record), tl.load(record + 1), tl.load(record + 2), tl.load(record + 3), tl.load(record + 4)
