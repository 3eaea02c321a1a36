"""The per-head norm, RoPE and the write to the KV cache, in one kernel."""

import triton
import triton.language as tl
from torch import Tensor

from oneread.ops.tables import Tokens
from oneread.ops.types import HeadNorm, KVCache, Rotary

from .overlap import wait_for_previous_kernel
from .tiles import Launch


def rope(
    q: Tensor, k: Tensor, v: Tensor, norm: HeadNorm | None, rotary: Rotary, kv: KVCache, tokens: Tokens[Tensor],
    *, launch: Launch, tile_heads: tuple[int, int] | None = None,
) -> Tensor:  # fmt: skip
    """q, k and v must be slices of one projection, because they share a row stride.

    `tile_heads` gives the whole model's heads and KV heads on a tensor-parallel rank: see `Kernels.tiled_for`.
    """
    out = q.new_empty(q.shape)
    query_gain, key_gain, eps = norm or (None, None, 0.0)
    tile, kv_tile = map(triton.next_power_of_2, tile_heads or (q.shape[1], k.shape[1]))
    _rope[(len(q),)](
        q, k, v, out, *kv, query_gain, key_gain, eps, *rotary, tokens.positions, tokens.key_rows,
        tokens.rows.count, q.stride(0), kv.keys.stride(0),
        HEADS=q.shape[1], KV_HEADS=k.shape[1], TILE=tile, KV_TILE=kv_tile, DIM=q.shape[2], PAIRS=len(rotary.axes),
        **launch.options,
    )  # fmt: skip
    return out


@triton.jit
def _rope(
    q, k, v, out, keys, values, query_gain, key_gain, eps, cos_table, sin_table, axes, positions, key_rows, row_count,
    row_stride, head_stride,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, TILE: tl.constexpr, KV_TILE: tl.constexpr, DIM: tl.constexpr,
    PAIRS: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    """Grid: (rows,). A program takes every head of one row, in tiles of TILE and KV_TILE heads.

    q: [rows, HEADS, DIM], with rows row_stride apart
    k, v: [rows, KV_HEADS, DIM], with rows row_stride apart
    out: [rows, HEADS, DIM], which receives the queries
    keys, values: [KV_HEADS, capacity, DIM], with heads head_stride apart
    query_gain, key_gain: fp32 [DIM], or None for no norm
    cos_table, sin_table, axes: the fields of `Rotary`
    positions, key_rows: [rows, 3] and [rows]
    """
    row = tl.program_id(0).to(tl.int64)
    count = tl.load(row_count)
    pairs = _padded_range(PAIRS)
    key_row = tl.load(key_rows + row).to(tl.int64)
    angles = tl.load(positions + row * 3 + tl.load(axes + pairs, pairs < PAIRS, 0)) * PAIRS + pairs
    cos = tl.load(cos_table + angles, pairs < PAIRS)
    sin = tl.load(sin_table + angles, pairs < PAIRS)
    wait_for_previous_kernel(OVERLAP)
    if row >= count:
        return
    offset = row * row_stride
    _rotate(q + offset, out + row * (HEADS * DIM), DIM, query_gain, eps, cos, sin, HEADS, TILE, DIM, PAIRS)
    _rotate(k + offset, keys + key_row * DIM, head_stride, key_gain, eps, cos, sin, KV_HEADS, KV_TILE, DIM, PAIRS)

    heads = tl.arange(0, KV_TILE)[:, None]
    dims = _padded_range(DIM)
    live = (heads < KV_HEADS) & (dims < DIM)
    value = tl.load(v + offset + (heads * DIM + dims), live)
    tl.store(values + key_row * DIM + (heads.to(tl.int64) * head_stride + dims), value, live)


@triton.jit
def _padded_range(COUNT: tl.constexpr):
    """Return [1, a power of two] with at least COUNT numbers from 0. Only a vision tower's heads need the padding."""
    return tl.arange(0, triton.next_power_of_2(COUNT))[None, :]


@triton.jit
def _rotate(
    source, target, head_stride, gain, eps, cos, sin,
    HEADS: tl.constexpr, TILE: tl.constexpr, DIM: tl.constexpr, PAIRS: tl.constexpr,
):  # fmt: skip
    """Normalise and rotate one row's [HEADS, DIM], and store its heads head_stride apart."""
    heads = tl.arange(0, TILE)[:, None]
    pairs = _padded_range(PAIRS)
    dims = _padded_range(DIM)
    live = (heads < HEADS) & (dims < DIM)
    live_pairs = (heads < HEADS) & (pairs < PAIRS)
    source += heads * DIM
    target += heads.to(tl.int64) * head_stride
    whole = tl.load(source + dims, live, 0.0).to(tl.float32)
    first = tl.load(source + pairs, live_pairs, 0.0).to(tl.float32)
    second = tl.load(source + PAIRS + pairs, live_pairs, 0.0).to(tl.float32)
    if gain is not None:
        tl.static_assert(dims.shape[1] == DIM, "a head with a norm is not padded")
        scale = tl.rsqrt(tl.sum(whole * whole, 1, keep_dims=True) / DIM + eps)
        whole *= scale * tl.load(gain + dims)
        first *= scale * tl.load(gain + pairs)
        second *= scale * tl.load(gain + PAIRS + pairs)
    dtype = target.dtype.element_ty
    tl.store(target + pairs, (first * cos - second * sin).to(dtype), live_pairs)
    tl.store(target + PAIRS + pairs, (second * cos + first * sin).to(dtype), live_pairs)
    tl.store(target + dims, whole.to(dtype), live & (dims >= 2 * PAIRS))
