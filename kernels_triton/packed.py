"""The `linear` op for packed weights, with the bits that `linear.py` gives for the decoded matrix.

A small batch is bound by reading the weights, so they are decoded in registers. A large batch would decode each weight
once for every row tile, so it decodes them into scratch memory first.
"""

from collections.abc import Callable
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from oneread.kernels_torch.packed import SYMMETRIC_ZERO
from oneread.ops.interface import Gemm
from oneread.ops.tables import Rows
from oneread.ops.types import PANEL, Activation, Epilogue, PackedWeight, Weight

from .linear import _finish, _tile_position
from .overlap import wait_for_previous_kernel
from .tiles import GemmTiles, Tiles

DEPTH = tl.constexpr(PANEL)
# A panel is decoded and multiplied in slices of this many channels, each of which is one field of some words. So the
# decoding is elementwise, and Triton does it in the matrix instruction's own registers, not by way of shared memory.
# A narrower slice would reorder K on AMD, where two instructions share each 32 channels.
SLICE = tl.constexpr(32)
ZERO = tl.constexpr(SYMMETRIC_ZERO)
DECODE_OUTPUTS = 64  # A program of `_decode` takes one panel of this many outputs.
STRIPE_ALIGNMENT = 256  # A stripe of the scratch ends with a tile, whichever tile is chosen.
SCRATCH_PADDING = 64  # With this many more elements, the scratch's rows do not all fall on one memory channel.

# This chooses a bf16 GEMM by its epilogue, rows, columns and depth.
Bf16Gemm = Callable[[Epilogue, int, int, int], Gemm]


def linear(
    x: Activation, weight: Weight, bias: Tensor | None, out: Tensor, epilogue: Epilogue, rows: Rows[Tensor],
    *, tiles: Tiles, bf16_gemm: Bf16Gemm,
) -> None:  # fmt: skip
    if len(x) > tiles.scratch_rows:
        linear_in_scratch(x, weight, bias, out, epilogue, rows, tiles=tiles, bf16_gemm=bf16_gemm)
    else:
        linear_in_registers(x, weight, bias, out, epilogue, rows, tiles=tiles.packed_gemm)


def linear_in_registers(
    x: Activation, weight: Weight, bias: Tensor | None, out: Tensor, epilogue: Epilogue, rows: Rows[Tensor],
    *, tiles: GemmTiles,
) -> None:  # fmt: skip
    assert isinstance(x, Tensor)
    assert isinstance(weight, PackedWeight)
    [(tile, columns)] = tiles.choose(len(x), *weight.shape, adding=epilogue == "add")
    source = TensorDescriptor.from_tensor(x, [tile.rows, SLICE.value]) if tiles.descriptors else x
    _packed_gemm[(triton.cdiv(len(x), tile.rows) * triton.cdiv(columns, tile.columns),)](
        source, bias, out, rows.count, x.stride(0), out.stride(0), **_operands(weight),
        BM=tile.rows, BN=tile.columns, TAIL=weight.channels % PANEL, DIES=tiles.dies, DESCRIPTORS=tiles.descriptors,
        WEIGHTS_FIRST=tile.weights_first, EPILOGUE=epilogue, **tile.options,
    )  # fmt: skip


def linear_in_scratch(
    x: Activation, weight: Weight, bias: Tensor | None, out: Tensor, epilogue: Epilogue, rows: Rows[Tensor],
    *, tiles: Tiles, bf16_gemm: Bf16Gemm,
) -> None:  # fmt: skip
    """Decode the weight, in even stripes of outputs if it exceeds `scratch_bytes`, and run the bf16 GEMM on each."""
    assert isinstance(weight, PackedWeight)
    outputs, channels = weight.shape
    stripes = triton.cdiv(2 * outputs * channels, weight.scratch_bytes)
    width = min(outputs, triton.cdiv(outputs, stripes * STRIPE_ALIGNMENT) * STRIPE_ALIGNMENT)
    scratch = out.new_empty(width, channels + SCRATCH_PADDING, dtype=torch.bfloat16)[:, :channels]
    gemm = bf16_gemm(epilogue, len(x), outputs, channels)
    per_column = 2 if epilogue == "swiglu" else 1
    for begin in range(0, outputs, width):
        stripe = weight[begin : begin + width]
        _decode[triton.cdiv(len(stripe), DECODE_OUTPUTS), triton.cdiv(channels, PANEL)](
            scratch, scratch.stride(0), **_operands(stripe), BN=DECODE_OUTPUTS, **tiles.rowwise.options
        )
        if tiles.rowwise.overlap:
            _finish_decoding[(1,)](**tiles.rowwise.options)
        target = out[:, begin // per_column : (begin + width) // per_column]
        gemm(x, scratch[: len(stripe)], None if bias is None else bias[begin : begin + width], target, epilogue, rows)


def _operands(weight: PackedWeight) -> dict[str, Any]:
    """The arguments by which both kernels take a weight."""
    return {
        "codes": weight.codes,
        "scales": weight.scales,
        "zero_points": weight.zero_points,
        "global_scales": weight.global_scales,
        "N": len(weight),
        "K": weight.channels,
        "stride": weight.codes.stride(0) // weight.codes.shape[2],
        "FORMAT": weight.format,
        "SCALE": str(weight.scale_dtype).removeprefix("torch."),
        "GROUP": 0 if weight.group_size >= weight.channels else weight.group_size,
    }


@triton.jit
def _packed_gemm(
    x, bias, out, row_count, x_stride, out_stride, codes, scales, zero_points, global_scales, N, K, stride,
    FORMAT: tl.constexpr, SCALE: tl.constexpr, GROUP: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr,
    TAIL: tl.constexpr, DIES: tl.constexpr, DESCRIPTORS: tl.constexpr, WEIGHTS_FIRST: tl.constexpr,
    EPILOGUE: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    """Grid: (row tiles * column tiles,). This is `_gemm` in bf16, with the weights decoded as they arrive.

    codes, scales, zero_points, global_scales: N outputs of a `PackedWeight` that has `stride` outputs in all
    SCALE: the name of the scales' dtype
    GROUP: the group size, or 0 if each output has one scale
    TAIL: the channels past the last whole panel
    """
    M = tl.load(row_count)
    wait_for_previous_kernel(OVERLAP)
    row_tiles = tl.cdiv(M, BM)
    column_tiles = tl.cdiv(N, BN)
    if tl.program_id(0) >= row_tiles * column_tiles:
        return
    m, n = _tile_position(tl.program_id(0), row_tiles, column_tiles, DIES)
    first_row = m * BM
    outputs = tl.minimum(n * BN + tl.arange(0, BN), N - 1)
    rows = tl.minimum(tl.arange(0, BM), M - 1 - first_row)
    if not DESCRIPTORS:
        x += first_row.to(tl.int64) * x_stride + (rows[:, None] * x_stride + tl.arange(0, SLICE)[None, :])
    # The weights are decoded in the shape in which they are multiplied, as a transpose would go through shared memory.
    outputs = outputs[:, None] if WEIGHTS_FIRST else outputs[None, :]
    channels = tl.arange(0, SLICE)[None, :] if WEIGHTS_FIRST else tl.arange(0, SLICE)[:, None]

    sums = tl.zeros((BN, BM) if WEIGHTS_FIRST else (BM, BN), tl.float32)
    for panel in range(K // DEPTH):
        for offset in tl.static_range(0, DEPTH, SLICE):
            weights = _decoded(
                codes, scales, zero_points, global_scales, stride, outputs, channels, panel,
                offset, FORMAT, SCALE, GROUP,
            )  # fmt: skip
            sums = _multiply(x, weights, sums, first_row, panel * DEPTH + offset, DESCRIPTORS, WEIGHTS_FIRST)
    for offset in tl.static_range(0, TAIL, SLICE):
        weights = _decoded(
            codes, scales, zero_points, global_scales, stride, outputs, channels, K // DEPTH,
            offset, FORMAT, SCALE, GROUP,
        )  # fmt: skip
        sums = _multiply(x, weights, sums, first_row, K - TAIL + offset, DESCRIPTORS, WEIGHTS_FIRST)
    _finish(out, out_stride, sums.T if WEIGHTS_FIRST else sums, bias, first_row, n, M, N, EPILOGUE)


@triton.jit
def _multiply(x, weights, sums, first_row, k, DESCRIPTORS: tl.constexpr, WEIGHTS_FIRST: tl.constexpr):
    """Add one slice's product to the sums."""
    inputs = x.load([first_row, k]) if DESCRIPTORS else tl.load(x + k)
    return tl.dot(weights, inputs.T, sums) if WEIGHTS_FIRST else tl.dot(inputs, weights, sums)


@triton.jit
def _decode(
    matrix, matrix_stride, codes, scales, zero_points, global_scales, N, K, stride,
    FORMAT: tl.constexpr, SCALE: tl.constexpr, GROUP: tl.constexpr, BN: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    """Grid: (output tiles, panels). It writes the bf16 matrix [N, K], whose rows are matrix_stride apart."""
    wait_for_previous_kernel(OVERLAP)
    outputs = tl.program_id(0) * BN + tl.arange(0, BN)[:, None]
    channels = tl.arange(0, SLICE)[None, :]
    panel = tl.program_id(1)
    matrix += outputs * matrix_stride + panel * DEPTH + channels
    for offset in tl.static_range(0, DEPTH, SLICE):
        if panel * DEPTH + offset < K:
            weights = _decoded(
                codes, scales, zero_points, global_scales, stride, tl.minimum(outputs, N - 1), channels, panel,
                offset, FORMAT, SCALE, GROUP,
            )  # fmt: skip
            tl.store(matrix + offset, weights, outputs < N)


@triton.jit
def _finish_decoding(OVERLAP: tl.constexpr):
    """A GEMM may read its weights before the previous kernel ends. So this empty one comes between it and `_decode`."""
    wait_for_previous_kernel(OVERLAP)


@triton.jit
def _decoded(
    codes, scales, zero_points, global_scales, stride, outputs, channels, panel,
    OFFSET: tl.constexpr, FORMAT: tl.constexpr, SCALE: tl.constexpr, GROUP: tl.constexpr,
):  # fmt: skip
    """Return the bf16 weights of a slice, which starts at a panel's channel OFFSET. `PackedWeight` gives the layout.

    `outputs` and `channels` are a column and a row of indices, or the other way round, and give the result's shape.
    Slices that need the same words compute the same addresses, so the compiler merges their loads.
    """
    BITS: tl.constexpr = 8 if FORMAT == "fp8" else 4
    WORDS: tl.constexpr = DEPTH * BITS // 16
    FIELD: tl.constexpr = OFFSET // WORDS
    places = outputs * WORDS + (OFFSET - FIELD * WORDS) + channels
    fields = tl.load(codes + panel * stride * WORDS + places).to(tl.int32) >> (FIELD * BITS)

    scale, zero = _group(scales, zero_points, global_scales, stride, outputs, panel, OFFSET, SCALE, GROUP)
    if GROUP // SLICE * SLICE != GROUP:  # The slice's halves may lie in two groups.
        HALF: tl.constexpr = SLICE // 2
        late = _group(scales, zero_points, global_scales, stride, outputs, panel, OFFSET + HALF, SCALE, GROUP)
        is_early = _as_loaded(channels, scales, stride) < HALF
        scale = tl.where(is_early, scale, late[0])
        zero = tl.where(is_early, zero, late[1])

    if FORMAT == "int4":
        values = _plus_two_to_23(fields) - zero
    else:
        values = _e4m3(fields) if FORMAT == "fp8" else _small_float(fields, 4, 1) * 2.0**14
    return (values * scale).to(tl.bfloat16)


@triton.jit
def _group(
    scales, zero_points, global_scales, stride, outputs, panel,
    OFFSET: tl.constexpr, SCALE: tl.constexpr, GROUP: tl.constexpr,
):  # fmt: skip
    """Return the scale of a panel's channel OFFSET, and 2^23 plus its zero point. Both are fp32, for each output."""
    BITS: tl.constexpr = 32 if SCALE == "float32" else 8 if SCALE == "float8_e4m3fn" else 16
    field = _group_field(scales, outputs, stride, panel, OFFSET, GROUP, BITS)
    if SCALE == "float8_e4m3fn":
        scale = _e4m3(field)
    elif SCALE == "float16":
        scale = field.to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32)
    else:  # bf16 is the upper half of fp32.
        scale = (field << (32 - BITS)).to(tl.float32, bitcast=True)
    if global_scales is not None:
        scale = tl.div_rn(scale, tl.load(global_scales + outputs))
    if zero_points is None:
        zero = tl.full(outputs.shape, ZERO, tl.int32)
    else:
        zero = _group_field(zero_points, outputs, stride, panel, OFFSET, GROUP, 4)
    return scale, _plus_two_to_23(zero)


@triton.jit
def _group_field(words, outputs, stride, panel, OFFSET: tl.constexpr, GROUP: tl.constexpr, BITS: tl.constexpr):
    """Load the word of a channel's group, and shift that group's field into the lowest bits."""
    FIELDS: tl.constexpr = 32 // BITS
    if GROUP == 0:
        field = tl.load(words + outputs)
    else:
        word = tl.load(words + _quotient(panel, OFFSET, GROUP * FIELDS) * stride + outputs)
        if FIELDS == 1 or DEPTH % (GROUP * FIELDS) == 0:  # The field is the same in every panel.
            field = word >> (OFFSET // GROUP % FIELDS * BITS)
        else:
            shift = tl.full(outputs.shape, _quotient(panel, OFFSET, GROUP) % FIELDS * BITS, tl.int32)
            field = word >> _as_loaded(shift, words, stride)
    return field


@triton.jit
def _as_loaded(values, pointer, positive):
    """Return int32 `values` as the result of a load that reads nothing.

    Triton decodes an operand in the matrix instruction's own registers only if it comes from loads and constants.
    """
    return tl.load(pointer + values, positive < 0, values)


@triton.jit
def _quotient(panel, OFFSET: tl.constexpr, SIZE: tl.constexpr):
    """Divide a channel by SIZE. OFFSET is rounded down first, so that equal quotients are the same expression."""
    STEP: tl.constexpr = SIZE & -SIZE  # This is the largest power of two that divides SIZE.
    return (panel * DEPTH + OFFSET // STEP * STEP) // SIZE


@triton.jit
def _plus_two_to_23(fields):
    """Return 2^23 plus the lowest 4 bits, in fp32. Setting the mantissa is quicker than converting an integer."""
    return ((fields & 15) | 0x4B000000).to(tl.float32, bitcast=True)


@triton.jit
def _e4m3(fields):
    return _small_float(fields, 8, 3) * 2.0**8


@triton.jit
def _small_float(fields, BITS: tl.constexpr, MANTISSA_BITS: tl.constexpr):
    """Read the lowest bits as a float with fp16's exponent bias. This needs no FP8 or FP4 hardware."""
    SIGN: tl.constexpr = 1 << (BITS - 1)
    moved = ((fields & SIGN) << (16 - BITS)) | ((fields & (SIGN - 1)) << (10 - MANTISSA_BITS))
    return moved.to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32)
