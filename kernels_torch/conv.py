"""DeltaNet's short causal convolution, which reaches back into the parent segment."""

import torch
import torch.nn.functional as F
from torch import Tensor

from .tables import NONE, Slab

UNIT_EPS = 1e-6


def conv(x: Tensor, edges: Tensor, taps: Tensor, unit_heads: int, slab: Slab[Tensor]) -> Tensor:
    """silu of the convolution, with the first `unit_heads` heads (queries and keys) then scaled to unit length.

    x is [rows, heads, dim], edges [edges, heads, dim], and taps [HISTORY + 1, heads, dim], oldest first.
    """
    out = x.new_empty(x.shape)
    for chunk, history in zip(slab.rows.slices(), slab.history.tolist(), strict=False):
        before = torch.stack([torch.zeros_like(x[0]) if edge == NONE else edges[edge] for edge in history])
        window, size = torch.cat([before, x[chunk]]).float(), chunk.stop - chunk.start
        y = F.silu(torch.stack([window[i : i + size] * tap for i, tap in enumerate(taps)]).sum(0))
        unit = y[:, :unit_heads]
        unit *= torch.rsqrt(unit.square().sum(-1, keepdim=True) + UNIT_EPS)
        out[chunk] = y
    return out
