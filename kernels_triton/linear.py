"""A batch-invariant GEMM: every output is one fp32 sum over K, in order, whatever the tile."""

import math

import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from ..kernels_torch.tables import Rows
from .tiles import GemmTiles

GROUP = tl.constexpr(12)  # most row tiles that run side by side, to share weight tiles in L2
GELU_SLOPE = tl.constexpr(math.sqrt(8 / math.pi))


def linear(x: Tensor, weight: Tensor, bias: Tensor | None, rows: Rows[Tensor], *, tiles: GemmTiles) -> Tensor:
    out = x.new_empty(len(x), len(weight))
    _launch(x, weight, bias, out, rows, "store", tiles)
    return out


def linear_add(
    x: Tensor, weight: Tensor, bias: Tensor | None, residual: Tensor, rows: Rows[Tensor], *, tiles: GemmTiles
) -> None:
    _launch(x, weight, bias, residual, rows, "add", tiles)


def linear_swiglu(x: Tensor, weight: Tensor, rows: Rows[Tensor], *, tiles: GemmTiles) -> Tensor:
    out = x.new_empty(len(x), len(weight) // 2)
    _launch(x, weight, None, out, rows, "swiglu", tiles)
    return out


def linear_gelu(
    x: Tensor, weight: Tensor, bias: Tensor | None, exact: bool, rows: Rows[Tensor], *, tiles: GemmTiles
) -> Tensor:
    out = x.new_empty(len(x), len(weight))
    _launch(x, weight, bias, out, rows, "gelu_erf" if exact else "gelu_tanh", tiles)
    return out


def _launch(
    x: Tensor, weight: Tensor, bias: Tensor | None, out: Tensor, rows: Rows[Tensor], epilogue: str, tiles: GemmTiles
) -> None:
    begin, (columns, depth) = 0, weight.shape
    for tile, end in tiles.choose(len(x), columns, depth, adding=epilogue == "add"):
        stripe, target = weight[begin:end], out[:, begin // 2 if epilogue == "swiglu" else begin :]
        operands = (x, stripe)
        if tiles.descriptors:
            operands = (
                TensorDescriptor.from_tensor(x, [tile.rows, tile.depth]),
                TensorDescriptor.from_tensor(stripe, [tile.columns, tile.depth]),
            )
        _gemm[(triton.cdiv(len(x), tile.rows) * triton.cdiv(len(stripe), tile.columns),)](
            *operands, None if bias is None else bias[begin:], target, rows.count, len(stripe), depth,
            x.stride(0), weight.stride(0), out.stride(0),
            BM=tile.rows, BN=tile.columns, BK=tile.depth, DIES=tiles.dies, DESCRIPTORS=tiles.descriptors,
            EPILOGUE=epilogue, **tile.options,
        )  # fmt: skip
        begin = end


@triton.jit
def _gemm(
    x, weight, bias, out, row_count, N, K, x_stride, weight_stride, out_stride,
    BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr, DIES: tl.constexpr, DESCRIPTORS: tl.constexpr,
    EPILOGUE: tl.constexpr,
):  # fmt: skip
    M = tl.load(row_count)
    row_tiles, column_tiles = tl.cdiv(M, BM), tl.cdiv(N, BN)
    if tl.program_id(0) >= row_tiles * column_tiles:
        return
    m, n = _place(tl.program_id(0), row_tiles, column_tiles, DIES)
    first_row, first_column = m * BM, n * BN

    total = tl.zeros((BM, BN), tl.float32)
    if DESCRIPTORS:
        for k in range(0, K, BK):
            total = tl.dot(x.load([first_row, k]), weight.load([first_column, k]).T, total)
    else:
        # Rows and columns past the end repeat the last one, which spares the loop a mask.
        x += first_row.to(tl.int64) * x_stride
        weight += first_column.to(tl.int64) * weight_stride
        x_tile = tl.minimum(tl.arange(0, BM), M - 1 - first_row)[:, None] * x_stride + tl.arange(0, BK)[None, :]
        weight_tile = tl.minimum(tl.arange(0, BN), N - 1 - first_column)[None, :] * weight_stride
        weight_tile += tl.arange(0, BK)[:, None]
        for k in range(0, K, BK):
            total = tl.dot(tl.load(x + k + x_tile), tl.load(weight + k + weight_tile), total)

    out += first_row.to(tl.int64) * out_stride
    if EPILOGUE == "swiglu":
        gate, up = tl.split(tl.reshape(total, (BM, BN // 2, 2)))
        _write(out, out_stride, gate * tl.sigmoid(gate) * up, None, M - first_row, n * (BN // 2), N // 16 * 8, EPILOGUE)
    else:  # in halves, so that the residual's tile fits in registers beside the sums
        left, right = tl.split(tl.permute(tl.reshape(total, (BM, 2, BN // 2)), (0, 2, 1)))
        _write(out, out_stride, left, bias, M - first_row, first_column, N, EPILOGUE)
        _write(out, out_stride, right, bias, M - first_row, first_column + BN // 2, N, EPILOGUE)


@triton.jit
def _place(program, row_tiles, column_tiles, DIES: tl.constexpr):
    """A program's row tile and column tile."""
    if DIES > 1:  # programs are dealt to the dies in turn; give each die consecutive tiles
        tiles, die = row_tiles * column_tiles, program % DIES
        program = die * (tiles // DIES) + tl.minimum(die, tiles % DIES) + program // DIES
    height = tl.cdiv(row_tiles, tl.cdiv(row_tiles, GROUP))  # even groups: a thin one would reread weights
    first = program // (height * column_tiles) * height
    within, height = program % (height * column_tiles), tl.minimum(row_tiles - first, height)
    return first + within % height, within // height


@triton.jit
def _write(out, stride, tile, bias, row_limit, first_column, column_limit, EPILOGUE: tl.constexpr):
    rows, columns = tl.arange(0, tile.shape[0])[:, None], first_column + tl.arange(0, tile.shape[1])[None, :]
    target, live = out + (rows * stride + columns), (rows < row_limit) & (columns < column_limit)
    if bias is not None:
        tile += tl.load(bias + columns, columns < column_limit)
    if EPILOGUE == "add":
        tile += tl.load(target, live)
    elif EPILOGUE == "gelu_erf":
        tile *= 0.5 + 0.5 * tl.erf(tile * 0.5**0.5)
    elif EPILOGUE == "gelu_tanh":  # (1 + tanh(y)) / 2 is sigmoid(2 y)
        tile *= tl.sigmoid(GELU_SLOPE * (tile + 0.044715 * tile * tile * tile))
    tl.store(target, tile.to(out.dtype.element_ty), live)
