"""A batch-invariant GEMM. Whatever the tile, an output is one fp32 sum over K in order, or one exact int32 sum."""

import math

import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from oneread.kernels_torch.int8 import FINE
from oneread.ops.tables import Rows
from oneread.ops.types import Activation, Epilogue, Int8Rows, Int8Weight, PackedWeight, Weight

from .overlap import wait_for_previous_kernel
from .tiles import GemmTiles

GROUP = tl.constexpr(12)  # Up to this many row tiles run side by side, so that they share weight tiles in L2.
FINE_UNIT = tl.constexpr(1 / FINE)
GELU_SLOPE = tl.constexpr(math.sqrt(8 / math.pi))


def linear(
    x: Activation, weight: Weight, bias: Tensor | None, out: Tensor, epilogue: Epilogue, rows: Rows[Tensor],
    *, tiles: GemmTiles,
) -> None:  # fmt: skip
    """Launch the GEMM once for each stripe of output columns. `GemmTiles.choose` gives one stripe or two."""
    assert not isinstance(weight, PackedWeight), "packed.py has the GEMMs for packed weights"
    inputs = x.values if isinstance(x, Int8Rows) else x
    x_scales = x.scales if isinstance(x, Int8Rows) else None
    matrix = weight.panels if isinstance(weight, Int8Weight) else weight
    assert isinstance(matrix, Tensor)
    scales = weight.scales if isinstance(weight, Int8Weight) else None
    begin = 0
    depth = inputs.shape[1]
    for tile, end in tiles.choose(len(inputs), len(weight), depth, adding=epilogue == "add"):
        stripe = matrix[..., begin:end, :]
        target = out[:, begin // 2 if epilogue == "swiglu" else begin :]
        operands = (inputs, stripe)
        # TMA pads K with zeros, and int8 has whole panels. Other loads have no mask, so their steps must divide K.
        step = tile.depth if tiles.descriptors or scales is not None else math.gcd(depth, tile.depth)
        if tiles.descriptors:
            operands = (
                TensorDescriptor.from_tensor(inputs, [tile.rows, tile.depth]),
                TensorDescriptor.from_tensor(stripe, [1, tile.columns, tile.depth][-stripe.dim() :]),
            )
        _gemm[(triton.cdiv(len(inputs), tile.rows) * triton.cdiv(end - begin, tile.columns),)](
            *operands, x_scales, *(None if vector is None else vector[begin:] for vector in (scales, bias)), target,
            rows.count, end - begin, depth, inputs.stride(0), matrix.stride(-2), matrix.stride(0), out.stride(0),
            BM=tile.rows, BN=tile.columns, BK=step, DIES=tiles.dies, DESCRIPTORS=tiles.descriptors,
            PLANES=len(inputs) // len(x), EPILOGUE=epilogue, **tile.options | {"enable_fp_fusion": scales is None},
        )  # fmt: skip
        begin = end


@triton.jit
def _gemm(
    x, weight, x_scales, weight_scales, bias, out, row_count, N, K, x_stride, weight_stride, panel_stride, out_stride,
    BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr, DIES: tl.constexpr, DESCRIPTORS: tl.constexpr,
    PLANES: tl.constexpr, EPILOGUE: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    """Grid: (row tiles * column tiles,). A program computes one [BM, BN] tile of x @ weight.T, BK of K at a time.

    x: bf16 [rows, K] or int8 [rows * PLANES, K], with rows x_stride apart
    weight: bf16 [N, K], or int8 [K / BK, N, BK] with panels panel_stride apart. Its rows are weight_stride apart.
    x_scales, weight_scales: fp32 [rows] and [N] in int8, and otherwise None
    bias: fp32 [N], or None
    out: as `Epilogue` says, with rows out_stride apart

    With DESCRIPTORS, x and weight are TMA descriptors of those tensors.
    """
    INT8: tl.constexpr = x_scales is not None
    M = tl.load(row_count) * PLANES
    wait_for_previous_kernel(OVERLAP)
    row_tiles = tl.cdiv(M, BM)
    column_tiles = tl.cdiv(N, BN)
    if tl.program_id(0) >= row_tiles * column_tiles:
        return
    m, n = _tile_position(tl.program_id(0), row_tiles, column_tiles, DIES)
    first_row = m * BM
    first_column = n * BN
    # Rows and columns past the end repeat the last one, which spares the loop a mask.
    rows = tl.minimum(tl.arange(0, BM), M - 1 - first_row)
    columns = tl.minimum(tl.arange(0, BN), N - 1 - first_column)

    accumulator = tl.zeros((BM, BN), tl.int32 if INT8 else tl.float32)
    if DESCRIPTORS:
        for k_tile in range(tl.cdiv(K, BK)):
            if INT8:
                tile = weight.load([k_tile, first_column, 0]).reshape(BN, BK)
            else:
                tile = weight.load([first_column, k_tile * BK])
            accumulator = tl.dot(x.load([first_row, k_tile * BK]), tile.T, accumulator, out_dtype=accumulator.dtype)
    else:
        x += first_row.to(tl.int64) * x_stride
        weight += first_column.to(tl.int64) * weight_stride
        x_tile = rows[:, None] * x_stride + tl.arange(0, BK)[None, :]
        weight_tile = columns[None, :] * weight_stride + tl.arange(0, BK)[:, None]
        for k_tile in range(tl.cdiv(K, BK)):
            tile = tl.load(weight + k_tile * (panel_stride if INT8 else BK) + weight_tile)
            accumulator = tl.dot(tl.load(x + k_tile * BK + x_tile), tile, accumulator, out_dtype=accumulator.dtype)

    if EPILOGUE == "partial":
        out += first_row.to(tl.int64) * out_stride
        _write(out, out_stride, accumulator, None, M - first_row, first_column, N, EPILOGUE)
        return
    sums = accumulator.to(tl.float32)
    if PLANES == 2:  # The planes are combined, so from here on a row is a token.
        sums *= tl.where(tl.arange(0, BM) % 2 == 0, 1.0, FINE_UNIT)[:, None]
        sums = tl.sum(tl.reshape(sums, (BM // 2, 2, BN)), 1)
        first_row = first_row // 2
        M = M // 2
        rows = tl.minimum(tl.arange(0, BM // 2), M - 1 - first_row)
    if INT8:
        sums *= tl.load(x_scales + first_row + rows)[:, None]
        sums *= tl.load(weight_scales + first_column + columns)[None, :]
    _finish(out, out_stride, sums, bias, first_row, n, M, N, EPILOGUE)


@triton.jit
def _finish(out, out_stride, sums, bias, first_row, n, M, N, EPILOGUE: tl.constexpr):
    """Write the fp32 sums of column tile n through the epilogue."""
    BM: tl.constexpr = sums.shape[0]
    BN: tl.constexpr = sums.shape[1]
    first_column = n * BN
    out += first_row.to(tl.int64) * out_stride
    if EPILOGUE == "swiglu":
        gate, up = tl.split(tl.reshape(sums, (BM, BN // 2, 2)))
        _write(out, out_stride, gate * tl.sigmoid(gate) * up, None, M - first_row, n * (BN // 2), N // 16 * 8, EPILOGUE)
    else:  # The tile is written in halves, so that the residual's tile fits in registers beside the sums.
        left, right = tl.split(tl.permute(tl.reshape(sums, (BM, 2, BN // 2)), (0, 2, 1)))
        _write(out, out_stride, left, bias, M - first_row, first_column, N, EPILOGUE)
        _write(out, out_stride, right, bias, M - first_row, first_column + BN // 2, N, EPILOGUE)


@triton.jit
def _tile_position(program, row_tiles, column_tiles, DIES: tl.constexpr):
    """Return a program's row tile and column tile, in an order that lets neighbouring programs share L2."""
    if DIES > 1:  # The GPU assigns programs to dies round-robin. This gives each die consecutive tiles.
        tiles = row_tiles * column_tiles
        die = program % DIES
        program = die * (tiles // DIES) + tl.minimum(die, tiles % DIES) + program // DIES
    # The groups are of even height, because a thin one would read all the weights again for few rows.
    height = tl.cdiv(row_tiles, tl.cdiv(row_tiles, GROUP))
    first = program // (height * column_tiles) * height
    within = program % (height * column_tiles)
    height = tl.minimum(row_tiles - first, height)
    return first + within % height, within // height


@triton.jit
def _write(out, stride, tile, bias, row_limit, first_column, column_limit, EPILOGUE: tl.constexpr):
    """Add the bias, apply the epilogue, and store the part of the tile that lies within both limits."""
    rows = tl.arange(0, tile.shape[0])[:, None]
    columns = first_column + tl.arange(0, tile.shape[1])[None, :]
    target = out + (rows * stride + columns)
    live = (rows < row_limit) & (columns < column_limit)
    if bias is not None:
        tile += tl.load(bias + columns, columns < column_limit)
    if EPILOGUE == "add":
        tile += tl.load(target, live)
    elif EPILOGUE == "gelu_erf":
        tile *= 0.5 + 0.5 * tl.erf(tile * 0.5**0.5)
    elif EPILOGUE == "gelu_tanh":  # (1 + tanh(y)) / 2 equals sigmoid(2 y).
        tile *= tl.sigmoid(GELU_SLOPE * (tile + 0.044715 * tile * tile * tile))
    tl.store(target, tile.to(out.dtype.element_ty), live)
