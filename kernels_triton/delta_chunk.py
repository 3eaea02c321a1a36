"""Device functions for the gated delta rule on one chunk of one head. `delta_rule.py` has the kernels."""

import triton
import triton.language as tl

from .maths import LOG2_E, softplus
from .tables import CHUNK

BLOCK = tl.constexpr(16)  # One warp's matrix instruction takes this many rows.
BLOCKS = tl.constexpr(CHUNK.value // BLOCK.value)
DEFAULT_CACHE = tl.constexpr("")


@triton.jit
def load_rows(first, size, STRIDE: tl.constexpr, WIDTH: tl.constexpr, CACHE: tl.constexpr = DEFAULT_CACHE):
    """Load a [CHUNK, WIDTH] tile whose rows are STRIDE apart. Rows from `size` on are zeros."""
    rows = tl.arange(0, CHUNK)[:, None]
    return tl.load(first + (rows * STRIDE + tl.arange(0, WIDTH)[None, :]), rows < size, 0.0, cache_modifier=CACHE)


@triton.jit
def load_gates(a, b, rate, bias, size, stride, CACHE: tl.constexpr = DEFAULT_CACHE):
    """Return log2 of the cumulative decay, and beta, each [CHUNK].

    Rows past the end neither decay nor update the state, so it passes through them unchanged.
    """
    rows = tl.arange(0, CHUNK)
    live = rows < size
    gate_input = tl.load(a + rows * stride, live, 0.0, cache_modifier=CACHE).to(tl.float32) + tl.load(bias)
    beta = tl.where(live, tl.sigmoid(tl.load(b + rows * stride, live, 0.0, cache_modifier=CACHE).to(tl.float32)), 0.0)
    return tl.cumsum(tl.where(live, tl.load(rate) * LOG2_E * softplus(gate_input), 0.0)), beta


@triton.jit
def solve(query, key, decay, beta):
    """Compute the part that needs no state, from a query and a key of [CHUNK, dim].

    It returns two [CHUNK, CHUNK] matrices. The scores say how much of each row's update a later row reads. The inverse
    solves the triangular system by which each update depends on those before it.
    """
    i = tl.arange(0, CHUNK)[:, None]
    j = tl.arange(0, CHUNK)[None, :]
    pair_decay = tl.exp2(tl.where(i >= j, decay[:, None] - decay[None, :], float("-inf")))
    scores = (tl.dot(query, key.T) * pair_decay).to(key.dtype)
    return scores, _invert(tl.where(i > j, tl.dot(key, key.T) * pair_decay * -beta[:, None], 0.0)).to(key.dtype)


@triton.jit
def mix(query, key, value, state, decay, beta, scores, inverse):
    """Return each row's output and update, both [CHUNK, columns], for some columns of the state [dim, columns]."""
    rounded = state.to(key.dtype)
    state_decay = tl.exp2(decay)[:, None]
    updates = tl.dot(inverse, (beta[:, None] * (value - state_decay * tl.dot(key, rounded))).to(key.dtype))
    return tl.dot(scores, updates.to(key.dtype), state_decay * tl.dot(query, rounded)), updates


@triton.jit
def _invert(lower):
    """Return the inverse of I - L, for a strictly lower L. It is built from diagonal blocks that double in size.

    Until they have BLOCK rows, only the diagonal's blocks of that size are held, which is a quarter of the work.
    """
    i = tl.arange(0, CHUNK)[:, None]
    j = tl.arange(0, CHUNK)[None, :]
    on_diagonal = i // BLOCK == j // BLOCK
    blocks = tl.sum(tl.where(on_diagonal, lower, 0.0).reshape(CHUNK, BLOCKS, BLOCK), 1).reshape(BLOCKS, BLOCK, BLOCK)
    distance = tl.arange(0, BLOCK)[None, :, None] ^ tl.arange(0, BLOCK)[None, None, :]
    inverse = _double(tl.where(distance == 0, 1.0, tl.where(distance == 1, blocks, 0.0)), blocks, distance, 1, 4)
    spread = inverse.reshape(CHUNK, 1, BLOCK).broadcast_to(CHUNK, BLOCKS, BLOCK).reshape(CHUNK, CHUNK)
    return _double(tl.where(on_diagonal, spread, 0.0), lower, i ^ j, 4, 6)


@triton.jit
def _double(inverse, lower, distance, FROM: tl.constexpr, TO: tl.constexpr):
    """Grow the inverses X of diagonal blocks from 2^FROM rows to 2^TO. Each level adds X C X, where C joins two.

    `distance` is each entry's row XOR its column, so its top bit gives the level at which the entry joins a block. Unit
    keys keep every entry within [-1, 1], so the products can be fp16, which has three more bits than bf16.
    """
    lower_fp16 = lower.to(tl.float16)
    for level in tl.static_range(FROM, TO):
        known = inverse.to(tl.float16)
        corners = tl.where(distance >> level == 1, tl.dot(known, lower_fp16), 0.0)
        inverse = tl.dot(corners.to(tl.float16), known, inverse)
    return inverse
