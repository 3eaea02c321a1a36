"""Paged attention for a decode step, split over the keys as in Flash-Decoding.

One query for each sequence would leave the GPU idle, so `_attend` divides a sequence's pages among SPLITS programs, and
`_join` combines their results. Which pages are summed together depends only on their order in the sequence.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from oneread.ops.tables import DecodeStep
from oneread.ops.types import KVCache

from .attention import online_softmax
from .overlap import wait_for_previous_kernel
from .scores import key_scores
from .tables import PAGE
from .tiles import AttentionTile

SPLITS = tl.constexpr(16)
MIN_QUERIES = 16  # A matrix instruction takes at least this many rows.


def attention_step(
    q: Tensor, kv: KVCache, gate: Tensor | None, scale: float, batch: DecodeStep[Tensor], *, tile: AttentionTile
) -> Tensor:
    out = torch.empty_like(q)
    rows, heads, dim = q.shape
    kv_heads = len(kv.keys)
    split_outputs = q.new_empty(rows, heads, SPLITS.value, dim, dtype=torch.float32)
    split_lse = split_outputs.new_empty(rows, heads, SPLITS.value)
    group = heads // kv_heads
    _attend[(SPLITS.value, kv_heads, rows)](
        q, *kv, split_outputs, split_lse, batch.sequence_ids, batch.key_rows, batch.page_counts, batch.pages,
        batch.pages.stride(0), kv.keys.stride(0), SCALE=scale * math.log2(math.e), HEADS=heads, GROUP=group,
        QUERIES=max(MIN_QUERIES, triton.next_power_of_2(group)), DIM=dim, KEYS=tile.keys,
        DEPTH=min(dim, tile.depth or dim), **tile.options,
    )  # fmt: skip
    _join[(heads, rows)](
        split_outputs,
        split_lse,
        gate,
        out,
        batch.page_counts,
        0 if gate is None else gate.stride(0),
        heads,
        dim,
        **tile.options,
    )
    return out


@triton.jit
def _attend(
    q, keys, values, split_outputs, split_lse, sequence_ids, key_rows, page_counts, pages, sequence_stride,
    head_stride, SCALE: tl.constexpr, HEADS: tl.constexpr, GROUP: tl.constexpr, QUERIES: tl.constexpr,
    DIM: tl.constexpr, KEYS: tl.constexpr, DEPTH: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    """Grid: (SPLITS, KV heads, rows). A program attends to every SPLITS-th page of one sequence.

    Its query tile is the GROUP heads that share the KV head, padded to QUERIES rows.

    q: [rows, HEADS, DIM]
    keys, values: [KV heads, pages * PAGE, DIM], with heads head_stride apart
    split_outputs: fp32 [rows, HEADS, SPLITS, DIM], which receives each split's normalised output
    split_lse: fp32 [rows, HEADS, SPLITS], which receives the base-2 log of each split's softmax denominator
    sequence_ids, key_rows, page_counts: [rows]
    pages: [sequences, capacity, Page], with sequences sequence_stride apart
    SCALE: the softmax's scale times log2(e)
    """
    split = tl.program_id(0)
    kv_head = tl.program_id(1)
    row = tl.program_id(2)
    count = tl.load(page_counts + row)
    own_key = tl.load(key_rows + row)
    pages += tl.load(sequence_ids + row) * sequence_stride
    wait_for_previous_kernel(OVERLAP)
    if split >= count:
        return
    tile_rows = tl.arange(0, QUERIES)
    dims = tl.arange(0, DIM)[None, :]
    heads = row * HEADS + kv_head * GROUP + tile_rows
    live = tile_rows < GROUP
    if DEPTH == DIM:
        query = tl.load(q + heads[:, None] * DIM + dims, live[:, None], 0.0)
    else:  # The query is loaded a slice at a time, for each key tile. Its padding repeats the first head.
        query = q + tl.where(live, heads, heads - tile_rows)[:, None] * DIM + tl.arange(0, DEPTH)[None, :]

    running_max = tl.full((QUERIES,), float("-inf"), tl.float32)
    running_sum = tl.zeros((QUERIES,), tl.float32)
    accumulator = (tl.zeros((QUERIES, DIM), tl.float32),)  # A decoder's head is one part: see head_parts.py.
    for index in range(split, count, SPLITS):
        page = tl.load(pages + 2 * index)
        size = tl.where(index == count - 1, own_key % PAGE + 1, tl.load(pages + 2 * index + 1))
        start = kv_head.to(tl.int64) * head_stride + page.to(tl.int64) * (PAGE * DIM)
        for first in tl.static_range(0, PAGE, KEYS):
            within = first + tl.arange(0, KEYS)
            starts = tl.minimum(within, size - 1)[:, None] * DIM  # Keys past the end repeat the last one.
            tile = starts + dims
            if DEPTH == DIM:
                key = tl.load(keys + start + tile)
                value = tl.load(values + start + tile)
                scores = tl.where(within[None, :] < size, tl.dot(query, key.T), float("-inf"))
            else:
                scores = key_scores((query,), keys + start, starts, DIM)
                scores = tl.where(within[None, :] < size, scores, float("-inf"))
                value = tl.load(values + start + tile)
            running_max, running_sum, accumulator = online_softmax(
                scores, (value,), running_max, running_sum, accumulator, SCALE
            )
    tl.store(
        split_outputs + (heads[:, None] * SPLITS + split) * DIM + dims,
        accumulator[0] * (1.0 / running_sum)[:, None],
        live[:, None],
    )
    tl.store(split_lse + heads * SPLITS + split, running_max + tl.log2(running_sum), live)


@triton.jit
def _join(
    split_outputs,
    split_lse,
    gate,
    out,
    page_counts,
    gate_stride,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    OVERLAP: tl.constexpr,
):
    """Grid: (HEADS, rows). A program averages one head's splits by their softmax denominators, and applies the gate.

    split_outputs, split_lse: as `_attend` wrote them
    gate: [rows, HEADS, DIM] with rows gate_stride apart, or None
    out: [rows, HEADS, DIM]
    page_counts: [rows]
    """
    head = tl.program_id(0)
    row = tl.program_id(1)
    count = tl.load(page_counts + row)
    wait_for_previous_kernel(OVERLAP)
    if count == 0:
        return
    dims = tl.arange(0, DIM)
    live = tl.arange(0, SPLITS)[:, None] < count
    splits = (row * HEADS + head) * SPLITS + tl.arange(0, SPLITS)[:, None]
    lse = tl.load(split_lse + splits, live, float("-inf"))
    weights = tl.exp2(lse - tl.max(lse))
    mixed = tl.sum(tl.load(split_outputs + splits * DIM + dims[None, :], live, 0.0) * weights, 0) / tl.sum(weights)
    if gate is not None:
        mixed *= tl.sigmoid(tl.load(gate + row * gate_stride + head * DIM + dims).to(tl.float32))
    tl.store(out + (row * HEADS + head) * DIM + dims, mixed.to(out.dtype.element_ty))
