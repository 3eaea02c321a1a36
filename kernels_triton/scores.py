"""Attention's scores, with the queries either held in registers or loaded a slice at a time."""

import triton
import triton.language as tl

from .head_parts import dot_products, load_parts


@triton.jit
def key_scores(query, keys, starts, DIM: tl.constexpr):
    """Multiply the queries by the keys at the offsets `starts`, which is [keys, 1].

    `query` is the parts of [queries, DIM]. Where they would not fit in registers, its one part holds the addresses of a
    narrower first slice.
    """
    if query[0].dtype.is_ptr():
        DEPTH: tl.constexpr = query[0].shape[1]
        tile = starts + tl.arange(0, DEPTH)[None, :]
        scores = tl.zeros((query[0].shape[0], starts.shape[0]), tl.float32)
        for first in tl.range(0, DIM, DEPTH, num_stages=1):
            scores = tl.dot(tl.load(query[0] + first), tl.load(keys + (first + tile)).T, scores)
    else:
        scores = dot_products(query, load_parts(keys, starts, DIM))
    return scores
