"""A narrow bf16 GEMM that runs beside the previous kernel, on the SMs which that leaves idle.

It sums over K as the GEMM of linear.py does. Alone, its few programs would leave the GPU nearly idle for as long as one
of them takes to read its rows.
"""

import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from oneread.ops.tables import Rows

from .overlap import let_next_kernel_launch, wait_for_previous_kernel
from .tiles import GemmTile


def side_linear(x: Tensor, weight: Tensor, out: Tensor, rows: Rows[Tensor], *, tile: GemmTile) -> None:
    _side_gemm[(triton.cdiv(len(weight), tile.columns), triton.cdiv(len(x), tile.rows))](
        TensorDescriptor.from_tensor(x, [tile.rows, tile.depth]),
        TensorDescriptor.from_tensor(weight, [tile.columns, tile.depth]),
        out, rows.count, N=len(weight), K=x.shape[1], BM=tile.rows, BN=tile.columns, BK=tile.depth, **tile.options,
    )  # fmt: skip


@triton.jit
def _side_gemm(
    x, weight, out, row_count,
    N: tl.constexpr, K: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    """Grid: (N / BN, rows / BM). A program computes one [BM, BN] tile of x @ weight.T, BK of K at a time.

    x, weight: TMA descriptors of [rows, K] and [N, K]
    out: [rows, N]
    """
    let_next_kernel_launch(OVERLAP)
    first_column = tl.program_id(0) * BN
    first_row = tl.program_id(1) * BM
    count = tl.load(row_count)
    if first_row < count:
        sums = tl.zeros((BM, BN), tl.float32)
        for k in range(0, K, BK):
            sums = tl.dot(x.load([first_row, k]), weight.load([first_column, k]).T, sums)
        rows = first_row + tl.arange(0, BM)[:, None]
        columns = first_column + tl.arange(0, BN)[None, :]
        tl.store(out + (rows * N + columns), sums.to(out.dtype.element_ty), (rows < count) & (columns < N))
    # A program holds its SM while it waits, so this is left to the last one.
    if (tl.program_id(0) == tl.num_programs(0) - 1) & (tl.program_id(1) == tl.num_programs(1) - 1):
        wait_for_previous_kernel(OVERLAP)
