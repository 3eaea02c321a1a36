"""x @ weight.T, in the three forms that a decoder layer needs."""

import torch.nn.functional as F
from torch import Tensor

from .tables import Rows


def linear(x: Tensor, weight: Tensor, rows: Rows[Tensor]) -> Tensor:
    out = x.new_empty(len(x), len(weight))
    for chunk in rows.slices():
        out[chunk] = F.linear(x[chunk].clone(), weight)  # a fresh copy: BLAS rounding can depend on alignment
    return out


def linear_add(x: Tensor, weight: Tensor, residual: Tensor, rows: Rows[Tensor]) -> None:
    """Add the product to the fp32 `residual`, in place."""
    residual += linear(x, weight, rows)


def linear_swiglu(x: Tensor, weight: Tensor, rows: Rows[Tensor]) -> Tensor:
    """silu(gate) * up, where the weight's rows alternate: gate 0, up 0, gate 1, up 1, ..."""
    both = linear(x, weight, rows)
    out = x.new_empty(len(x), len(weight) // 2)
    for chunk in rows.slices():
        gate, up = both[chunk, 0::2].float(), both[chunk, 1::2].float()
        out[chunk] = F.silu(gate.contiguous()) * up
    return out
