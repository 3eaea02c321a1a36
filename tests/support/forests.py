"""Forests of random tokens, and their tables."""

import numpy as np
import torch

from oneread.engine.runtime.buckets import make_buckets
from oneread.engine.runtime.forest import Read, Segment
from oneread.engine.runtime.planner import plan


def segment(length, *children, causal=False, options=3):
    """A leaf is read at its last token. Tokens and positions depend on the length alone."""
    generator = np.random.default_rng(length)
    tokens, positions = (generator.integers(0, 500, shape, dtype=np.int32) for shape in (length, (length, 3)))
    return Segment(tokens, positions, causal, () if children else (Read(length - 1, 2, options),), children)


def tables(forest, device="cpu", max_rows=1024, reuse=None):
    planned = plan(forest, make_buckets(max_rows), reuse)
    return planned.layout.view(torch.from_numpy(planned.tables).to(device))
