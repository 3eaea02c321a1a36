"""Attention's softmax with a fixed shift, for GPUs on which rescaling would crowd out the matrix instructions.

Online softmax tracks each row's maximum, and rescales its sums at every key tile. But any shift of the scores gives the
same softmax unless it overflows, and bf16 and fp32 are as precise at any magnitude. So here a row is shifted by the
maximum of the first key tile that it meets. If that overflows, a second pass finds the maximum of all the row's scores,
and a third uses it.
"""

import triton
import triton.language as tl

from .head_parts import add_weighted, load_parts, zero_parts
from .scores import key_scores
from .tables import NONE, load_span

# A denominator below this leaves room in fp32 for its products with the values. To reach it, a score must be about 66
# above the first tile's maximum.
LARGEST_SUM = tl.constexpr(2.0**96)
PASSES = tl.constexpr(3)


@triton.jit
def fixed_max_sums(
    query, keys, values, spans, span, offset, size, rows, SCALE: tl.constexpr, KEYS: tl.constexpr, DIM: tl.constexpr
):
    """Return the softmax's denominators [queries] and numerators [queries, DIM], over one head's keys and values.

    `query` is as `key_scores` takes it, and the numerators come in parts.
    """
    QUERIES: tl.constexpr = rows.shape[0]
    shift = tl.full((QUERIES,), float("-inf"), tl.float32)
    overflowed = tl.zeros((QUERIES,), tl.int1)
    total = tl.zeros((QUERIES,), tl.float32)
    accumulator = zero_parts(QUERIES, DIM)
    done = 0
    while done < PASSES:
        total, accumulator, shift = _one_pass(
            query, keys, values, spans, span, offset, size, rows, shift, overflowed, done == 1, SCALE, KEYS, DIM
        )
        overflowed |= (total >= LARGEST_SUM) & (done == 0)
        done = tl.where((tl.max(total) >= LARGEST_SUM) | (done == 1), done + 1, PASSES)
    return total, accumulator


@triton.jit
def _one_pass(
    query, keys, values, spans, own_span, offset, size, rows, shift, overflowed, masks_every_tile,
    SCALE: tl.constexpr, KEYS: tl.constexpr, DIM: tl.constexpr,
):  # fmt: skip
    """Return the denominators, the numerators and the shifts.

    A span's masked tiles come first, and include at least its last one. Only they change a shift: the first of all sets
    it, and the others raise it if its row has overflowed. So a row's bits do not depend on whether its neighbours have.
    """
    QUERIES: tl.constexpr = rows.shape[0]
    totals = tl.zeros((QUERIES, KEYS // 2), tl.float32)  # Lanes add their totals together only at the end.
    accumulator = zero_parts(QUERIES, DIM)
    span = own_span
    while span != NONE:
        key_start, key_count, parent, causal = load_span(spans, span)
        span_keys = keys + key_start.to(tl.int64) * DIM
        span_values = values + key_start.to(tl.int64) * DIM
        is_diagonal = (causal != 0) & (span == own_span)
        key_count = tl.where(is_diagonal, offset + size, key_count)
        visible = tl.where(is_diagonal, offset + rows + 1, key_count)  # Each row sees this many of the span's keys.
        unmasked = tl.where(masks_every_tile, 0, tl.where(is_diagonal, offset, key_count - 1) // KEYS * KEYS)
        for first in tl.range(unmasked, key_count, KEYS, num_stages=1):
            index = first + tl.arange(0, KEYS)
            starts = tl.minimum(index, key_count - 1)[:, None] * DIM  # Keys past the end repeat the last one.
            scores = tl.where(index[None, :] < visible, key_scores(query, span_keys, starts, DIM), float("-inf"))
            may_rise = overflowed | (shift == float("-inf"))
            shift = tl.where(may_rise, tl.maximum(shift, tl.max(scores, 1) * SCALE), shift)
            totals, accumulator = _add_tile(scores, span_values, starts, shift, totals, accumulator, SCALE, DIM)
        for first in range(0, unmasked, KEYS):
            starts = (first + tl.arange(0, KEYS))[:, None] * DIM
            scores = key_scores(query, span_keys, starts, DIM)
            totals, accumulator = _add_tile(scores, span_values, starts, shift, totals, accumulator, SCALE, DIM)
        span = parent
    return tl.sum(totals, 1), accumulator, shift


@triton.jit
def _add_tile(scores, values, starts, shift, totals, accumulator, SCALE: tl.constexpr, DIM: tl.constexpr):
    """Add one tile of scores [queries, keys] and its values [keys, dim] to the totals and the numerators, in base 2.

    On gfx942, rounding a weight to bf16 takes five instructions, and truncating it takes one. The denominator sums the
    same truncated weights, so their bias cancels.
    """
    bits = tl.exp2(scores * SCALE - shift[:, None]).to(tl.uint32, bitcast=True) & 0xFFFF0000
    weights = (bits >> 16).to(tl.uint16).to(tl.bfloat16, bitcast=True)
    # The tile's halves lie in the same lanes, and adding them first saves registers.
    totals += tl.sum(bits.to(tl.float32, bitcast=True).reshape(totals.shape[0], 2, totals.shape[1]), 1)
    return totals, add_weighted(weights, load_parts(values, starts, DIM), accumulator)
