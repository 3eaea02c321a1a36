"""x @ weight.T + bias, in the forms that a layer needs. A bias is fp32, or None."""

import torch.nn.functional as F
from torch import Tensor

from .tables import Rows


def linear(x: Tensor, weight: Tensor, bias: Tensor | None, rows: Rows[Tensor]) -> Tensor:
    out = x.new_empty(len(x), len(weight))
    for chunk in rows.slices():
        out[chunk] = _product(x[chunk], weight, bias)
    return out


def linear_add(x: Tensor, weight: Tensor, bias: Tensor | None, residual: Tensor, rows: Rows[Tensor]) -> None:
    """Add the result to the fp32 `residual`, in place."""
    for chunk in rows.slices():
        residual[chunk] += _product(x[chunk], weight, bias)


def linear_swiglu(x: Tensor, weight: Tensor, rows: Rows[Tensor]) -> Tensor:
    """silu(gate) * up, where the weight's rows alternate: gate 0, up 0, gate 1, up 1, ..."""
    out = x.new_empty(len(x), len(weight) // 2)
    for chunk in rows.slices():
        both = _product(x[chunk], weight, None)
        out[chunk] = F.silu(both[:, 0::2].contiguous()) * both[:, 1::2]
    return out


def linear_gelu(x: Tensor, weight: Tensor, bias: Tensor | None, exact: bool, rows: Rows[Tensor]) -> Tensor:
    """The GELU of the result: by erf if `exact`, and otherwise by its tanh approximation."""
    out = x.new_empty(len(x), len(weight))
    for chunk in rows.slices():
        out[chunk] = F.gelu(_product(x[chunk], weight, bias), approximate="none" if exact else "tanh")
    return out


def _product(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    product = F.linear(x.clone(), weight).float()  # a fresh copy: BLAS rounding can depend on alignment
    return product if bias is None else product + bias
