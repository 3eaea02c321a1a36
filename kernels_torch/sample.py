"""Picks each thought's next token."""

from typing import NamedTuple

import torch
from torch import Tensor

from .tables import Rows

MOST_CANDIDATES = 256  # the largest top_k
DRAWS = 1 << 24  # a draw is a whole number below this, which fp32 holds exactly


class Sampling(NamedTuple):
    """Applied in this order. A top_k of 1 is greedy."""

    temperature: float  # above 0
    top_k: int
    top_p: float


def sample(logits: Tensor, draws: Tensor, sampling: Sampling, rows: Rows[Tensor]) -> Tensor:
    """From fp32 [rows, vocabulary] and uniform [rows] to int32 [rows]. Of equal logits, the lower token ranks first."""
    out = torch.zeros_like(draws)
    for row in range(int(rows.count)):
        best, tokens = (each[: sampling.top_k] for each in logits[row].sort(descending=True, stable=True))
        weights = ((best - best[0]) / sampling.temperature).exp()
        before = weights.cumsum(0) - weights
        kept = weights[before <= sampling.top_p * weights.sum()]
        out[row] = tokens[(before[1 : len(kept)] <= draws[row] / DRAWS * kept.sum()).sum()]
    return out
