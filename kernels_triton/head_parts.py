"""A head as a tuple of tiles that lie side by side, because a tile's width must be a power of two.

A head of 96 channels has a part of 64 and a part of 32. Any other head is one part.
"""

import triton
import triton.language as tl

SPLIT_DIM = tl.constexpr(96)
FIRST_PART = tl.constexpr(64)


def part_widths(dim: int) -> tuple[int, ...]:
    return (FIRST_PART.value, dim - FIRST_PART.value) if dim == SPLIT_DIM.value else (dim,)


@triton.jit
def part_channels(DIM: tl.constexpr):
    """Return each part's channels, as [1, width]."""
    if DIM == SPLIT_DIM:
        parts = (tl.arange(0, FIRST_PART)[None, :], tl.arange(FIRST_PART, DIM)[None, :])
    else:
        parts = (tl.arange(0, DIM)[None, :],)  # type: ignore[assignment]
    return parts


@triton.jit
def load_parts(base, starts, DIM: tl.constexpr):
    """Load the heads at the offsets `starts`, which is [rows, 1]."""
    return [tl.load(base + (starts + channels)) for channels in part_channels(DIM)]


@triton.jit
def zero_parts(ROWS: tl.constexpr, DIM: tl.constexpr):
    return [tl.zeros((ROWS, channels.shape[1]), tl.float32) for channels in part_channels(DIM)]


@triton.jit
def dot_products(query, key):
    """Return the scores [queries, keys]. Their sums run through the parts in order, as they would through one tile."""
    scores = tl.dot(query[0], key[0].T)
    if len(query) == 2:
        scores = tl.dot(query[1], key[1].T, scores)
    return scores


@triton.jit
def add_weighted(weights, value, sums):
    """Add weights [queries, keys] times the values to the sums."""
    result = (tl.dot(weights, value[0], sums[0]),)
    if len(value) == 2:
        result += (tl.dot(weights, value[1], sums[1]),)  # type: ignore[assignment]
    return result
