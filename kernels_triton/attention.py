"""Prefill attention over segment trees, by online softmax as in FlashAttention, or by the softmax of fixed_max.py.

Key tiles restart at every segment, so a row's sums do not depend on where the segment lies in the batch.
"""

import math
from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from oneread.ops.tables import Rows
from oneread.ops.types import KVCache

from .fixed_max import fixed_max_sums
from .head_parts import FIRST_PART, add_weighted, dot_products, load_parts, part_channels, part_widths, zero_parts
from .overlap import wait_for_previous_kernel
from .tables import CHUNK, NONE, load_chunk, load_span
from .tiles import AttentionTile


def attention(
    q: Tensor, kv: KVCache, gate: Tensor | None, scale: float, spans: Tensor, rows: Rows[Tensor],
    out: Tensor | None = None, *, tiles: Sequence[AttentionTile],
) -> Tensor:  # fmt: skip
    out = torch.empty_like(q) if out is None else out
    _, heads, dim = q.shape
    kv_heads, capacity, _ = kv.keys.shape
    fitting = (tile for tile in tiles if heads // kv_heads % tile.heads == 0)
    tile = next(tile for tile in fitting if len(q) // CHUNK.value * heads // tile.heads >= tile.min_programs)
    descriptors: list[TensorDescriptor | None] = [None] * 4
    if tile.descriptors:
        boxes = [[tile.keys, width] for width in part_widths(dim)]
        descriptors[: 2 * len(boxes)] = (
            TensorDescriptor.from_tensor(cache.flatten(0, 1), box) for box in boxes for cache in kv
        )
    _attention[(len(rows.chunks), heads // tile.heads)](
        q, *kv, *descriptors, gate, out, spans, rows.chunks, capacity, 0 if gate is None else gate.stride(0),
        SCALE=scale * math.log2(math.e), HEADS=heads, GROUP=heads // kv_heads, TILE_HEADS=tile.heads, DIM=dim,
        KEYS=tile.keys, FIXED_MAX=tile.fixed_max, DEPTH=math.gcd(dim, tile.depth or dim), **tile.options,
    )  # fmt: skip
    return out


@triton.jit(do_not_specialize=["capacity"])
def _attention(
    q, keys, values, key_descriptor, value_descriptor, second_key_descriptor, second_value_descriptor, gate, out, spans,
    chunks, capacity, gate_stride,
    SCALE: tl.constexpr, HEADS: tl.constexpr, GROUP: tl.constexpr, TILE_HEADS: tl.constexpr, DIM: tl.constexpr,
    KEYS: tl.constexpr, FIXED_MAX: tl.constexpr, DEPTH: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    """Grid: (chunks, HEADS / TILE_HEADS). A program attends from one chunk, for TILE_HEADS heads of one KV head.

    It reads the keys of the chunk's own segment, and then those of each ancestor, KEYS at a time.

    q, out: [rows, HEADS, DIM]
    gate: the same with rows gate_stride apart, or None
    keys, values: [HEADS / GROUP, capacity, DIM]
    key_descriptor, value_descriptor: TMA descriptors of those as [KV heads * capacity, DIM], or None
    second_key_descriptor, second_value_descriptor: the same for a head's second part, if it has one
    spans, chunks: tables of `Span` and `Chunk`
    SCALE: the softmax's scale times log2(e)
    """
    start, size, span, offset = load_chunk(chunks, tl.program_id(0))
    wait_for_previous_kernel(OVERLAP)
    if size == 0:
        return
    start = start.to(tl.int64)
    first_head = tl.program_id(1) * TILE_HEADS

    # The query tile is the chunk's rows for one head, then the same rows for the next head.
    tile_rows = tl.arange(0, TILE_HEADS * CHUNK)[:, None]
    rows = tile_rows % CHUNK
    columns = [(first_head + tile_rows // CHUNK) * DIM + channels for channels in part_channels(DIM)]
    if DEPTH == DIM:
        query = [tl.load(q + start * (HEADS * DIM) + (rows * (HEADS * DIM) + at), rows < size, 0.0) for at in columns]
    else:  # The query is loaded a slice at a time, for each key tile. Rows past the end repeat the last one.
        first_slice = (first_head + tile_rows // CHUNK) * DIM + tl.arange(0, DEPTH)[None, :]
        query = [q + start * (HEADS * DIM) + (tl.minimum(rows, size - 1) * (HEADS * DIM) + first_slice)]

    first_key = first_head // GROUP * capacity
    if FIXED_MAX:
        head = first_key.to(tl.int64) * DIM
        total, accumulator = fixed_max_sums(
            query, keys + head, values + head, spans, span, offset, size, rows, SCALE, KEYS, DIM
        )
    else:
        total, accumulator = _online_sums(
            query, keys, values, key_descriptor, value_descriptor, second_key_descriptor, second_value_descriptor,
            first_key, spans, span, offset, size, rows, SCALE, KEYS, DIM,
        )  # fmt: skip

    for part in tl.static_range(len(columns)):
        mixed = accumulator[part] * (1.0 / total)[:, None]
        if gate is not None:
            gate_logits = tl.load(gate + start * gate_stride + (rows * gate_stride + columns[part]), rows < size, 0.0)
            mixed *= tl.sigmoid(gate_logits.to(tl.float32))
        target = out + start * (HEADS * DIM) + (rows * (HEADS * DIM) + columns[part])
        tl.store(target, mixed.to(out.dtype.element_ty), rows < size)


@triton.jit
def _online_sums(
    query, keys, values, key_descriptor, value_descriptor, second_key_descriptor, second_value_descriptor, first_key,
    spans, span, offset, size, rows, SCALE: tl.constexpr, KEYS: tl.constexpr, DIM: tl.constexpr,
):  # fmt: skip
    """Return the softmax's denominators [queries] and numerators [queries, dim]. The KV head starts at `first_key`."""
    QUERIES: tl.constexpr = rows.shape[0]
    running_max = tl.full((QUERIES,), float("-inf"), tl.float32)
    running_sum = tl.zeros((QUERIES,), tl.float32)
    accumulator = zero_parts(QUERIES, DIM)
    own_span = span
    while span != NONE:
        key_start, key_count, parent, causal = load_span(spans, span)
        key_start += first_key
        span_keys = keys + key_start.to(tl.int64) * DIM
        span_values = values + key_start.to(tl.int64) * DIM
        is_diagonal = (causal != 0) & (span == own_span)
        key_count = tl.where(is_diagonal, offset + size, key_count)
        visible = tl.where(is_diagonal, offset + rows + 1, key_count)  # Each row sees this many of the span's keys.
        unmasked = tl.where(is_diagonal, offset, key_count) // KEYS * KEYS
        for first in range(0, unmasked, KEYS):
            if key_descriptor is None:
                starts = (first + tl.arange(0, KEYS))[:, None] * DIM
                key = load_parts(span_keys, starts, DIM)
                value = load_parts(span_values, starts, DIM)
            else:
                key = _load_boxes(key_descriptor, second_key_descriptor, key_start + first)
                value = _load_boxes(value_descriptor, second_value_descriptor, key_start + first)
            running_max, running_sum, accumulator = online_softmax(
                dot_products(query, key), value, running_max, running_sum, accumulator, SCALE
            )
        # The remaining tiles cross the causal diagonal or the segment's end, so they need a mask.
        for first in tl.range(unmasked, key_count, KEYS, num_stages=1):
            index = first + tl.arange(0, KEYS)
            starts = tl.minimum(index, key_count - 1)[:, None] * DIM  # Keys past the end repeat the last one.
            scores = dot_products(query, load_parts(span_keys, starts, DIM))
            scores = tl.where(index[None, :] < visible, scores, float("-inf"))
            running_max, running_sum, accumulator = online_softmax(
                scores, load_parts(span_values, starts, DIM), running_max, running_sum, accumulator, SCALE
            )
        span = parent
    return running_sum, accumulator


@triton.jit
def _load_boxes(descriptor, second_descriptor, row):
    """Load the parts of a tile of keys or values through TMA."""
    parts = (descriptor.load([row, 0]),)
    if second_descriptor is not None:
        parts += (second_descriptor.load([row, FIRST_PART]),)  # type: ignore[assignment]
    return parts


@triton.jit
def online_softmax(scores, value, running_max, running_sum, accumulator, SCALE: tl.constexpr):
    """Fold one tile of scores [queries, keys] and the parts of its values into the running softmax, in base 2."""
    new_max = tl.maximum(running_max, tl.max(scores, 1) * SCALE)
    probabilities = tl.exp2(scores * SCALE - new_max[:, None])
    rescale = tl.exp2(running_max - new_max)
    weights = probabilities.to(value[0].dtype)
    accumulator = add_weighted(weights, value, [part * rescale[:, None] for part in accumulator])
    return new_max, running_sum * rescale + tl.sum(probabilities, 1), accumulator
