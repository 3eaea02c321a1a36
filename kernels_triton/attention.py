"""Tree attention by online softmax. A program takes one chunk, and reads its own segment's keys, then each ancestor's.

Key tiles restart at every segment, so a row's sums do not depend on where the pass put it.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..kernels_torch.rope import KeyValues
from ..kernels_torch.tables import Rows
from .tables import CHUNK, NONE, load_chunk, load_span
from .tiles import AttentionTile


def attention(
    q: Tensor, memory: KeyValues, gate: Tensor | None, spans: Tensor, rows: Rows[Tensor], *, tile: AttentionTile
) -> Tensor:
    out = torch.empty_like(q)
    _, heads, dim = q.shape
    group = heads // len(memory.keys)
    together = math.gcd(group, tile.heads)
    _attention[(len(rows.chunks), heads // together)](
        q, *memory, gate, out, spans, rows.chunks, memory.keys.stride(0), 0 if gate is None else gate.stride(0),
        SCALE=math.log2(math.e) / math.sqrt(dim), HEADS=heads, GROUP=group, TOGETHER=together, DIM=dim, KEYS=tile.keys,
        **tile.options,
    )  # fmt: skip
    return out


@triton.jit
def _attention(
    q, keys, values, gate, out, spans, chunks, head_stride, gate_stride,
    SCALE: tl.constexpr, HEADS: tl.constexpr, GROUP: tl.constexpr, TOGETHER: tl.constexpr, DIM: tl.constexpr,
    KEYS: tl.constexpr,
):  # fmt: skip
    start, size, span, offset = load_chunk(chunks, tl.program_id(0))
    if size == 0:
        return
    start, first_head = start.to(tl.int64), tl.program_id(1) * TOGETHER
    keys += (first_head // GROUP).to(tl.int64) * head_stride
    values += (first_head // GROUP).to(tl.int64) * head_stride

    # The query tile is the chunk's rows for one head, then the same rows for the next head.
    lanes = tl.arange(0, TOGETHER * CHUNK)[:, None]
    rows, columns = lanes % CHUNK, (first_head + lanes // CHUNK) * DIM + tl.arange(0, DIM)[None, :]
    query = tl.load(q + start * (HEADS * DIM) + (rows * (HEADS * DIM) + columns), rows < size, 0.0)

    peak = tl.full((TOGETHER * CHUNK,), float("-inf"), tl.float32)
    weight = tl.zeros((TOGETHER * CHUNK,), tl.float32)
    total = tl.zeros((TOGETHER * CHUNK, DIM), tl.float32)
    own = span
    while span != NONE:
        key_start, key_count, parent, causal = load_span(spans, span)
        diagonal = (causal != 0) & (span == own)
        key_count = tl.where(diagonal, offset + size, key_count)
        seen = tl.where(diagonal, offset + rows + 1, key_count)  # keys of this span that each row may see
        seen_by_all = tl.where(diagonal, offset, key_count) // KEYS * KEYS
        span_keys, span_values = keys + key_start.to(tl.int64) * DIM, values + key_start.to(tl.int64) * DIM
        for first in range(0, seen_by_all, KEYS):
            peak, weight, total = _absorb(
                query, span_keys, span_values, first, None, None, peak, weight, total, SCALE, KEYS
            )
        for first in tl.range(seen_by_all, key_count, KEYS, num_stages=1):
            peak, weight, total = _absorb(
                query, span_keys, span_values, first, key_count, seen, peak, weight, total, SCALE, KEYS
            )
        span = parent

    total *= (1.0 / weight)[:, None]
    if gate is not None:
        opening = tl.load(gate + start * gate_stride + (rows * gate_stride + columns), rows < size, 0.0)
        total *= tl.sigmoid(opening.to(tl.float32))
    tl.store(out + start * (HEADS * DIM) + (rows * (HEADS * DIM) + columns), total.to(query.dtype), rows < size)


@triton.jit
def _absorb(query, keys, values, first, key_count, seen, peak, weight, total, SCALE: tl.constexpr, KEYS: tl.constexpr):
    """Fold one tile of keys into the running softmax. `seen` is None for a tile that every row sees whole."""
    DIM: tl.constexpr = query.shape[1]
    index = first + tl.arange(0, KEYS)
    if seen is None:
        tile = index[:, None] * DIM + tl.arange(0, DIM)[None, :]
    else:  # keys past the end repeat the last one, and are masked below
        tile = tl.minimum(index, key_count - 1)[:, None] * DIM + tl.arange(0, DIM)[None, :]
    scores = tl.dot(query, tl.load(keys + tile).T) * SCALE
    if seen is not None:
        scores = tl.where(index[None, :] < seen, scores, float("-inf"))
    new_peak = tl.maximum(peak, tl.max(scores, 1))
    shares, kept = tl.exp2(scores - new_peak[:, None]), tl.exp2(peak - new_peak)
    total = tl.dot(shares.to(query.dtype), tl.load(values + tile), total * kept[:, None])
    return new_peak, weight * kept + tl.sum(shares, 1), total
