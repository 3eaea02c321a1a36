"""Inputs for the kernels' tests. Padding is NaN, so a kernel that reads it fails."""

import torch

from oneread.ops.types import DeferredSteps, KVCache

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def random(*shape, dtype=torch.bfloat16):
    return torch.randn(shape, device=DEVICE).to(dtype)


def activation(micro_batch, *shape, dtype=torch.bfloat16):
    x = random(len(micro_batch.positions), *shape, dtype=dtype)
    x[int(micro_batch.rows.count) :] = torch.nan
    return x


def keys_and_values(batch, trees, kv_heads, dim):
    kv = KVCache(*random(2, kv_heads, batch.row_capacity, dim))
    for part in kv:
        part[:, sum(tree.size.rows for tree in trees) :] = torch.nan
    return kv


def poisoned(*shape, dtype=torch.bfloat16):
    return torch.full(shape, torch.nan, dtype=dtype, device=DEVICE)


def assert_rows_close(actual, expected, rows=None, tolerance=2**-8):
    """Compares row by row, so that one wrong row cannot hide among right ones. 2^-8 is one bf16 rounding."""
    live = slice(None if rows is None else int(rows.count))
    actual, expected = (x[live].float().flatten(1) for x in (actual, expected))
    assert ((actual - expected).norm(dim=1) / expected.norm(dim=1)).max() < tolerance


def product(gemm, x, weight, epilogue, rows, bias=None, dtype=torch.bfloat16):
    """Runs a GEMM and returns its output. The output starts as ones, which the "add" epilogue adds to."""
    columns = len(weight) // 2 if epilogue == "swiglu" else len(weight)
    out = torch.ones(len(x), columns, dtype=torch.float32 if epilogue == "add" else dtype, device=DEVICE)
    gemm(x, weight, bias, out, epilogue, rows)
    return out


def deferred_steps(slots, capacity, key_heads, heads, dim):
    """Returns room for deferred steps, filled with NaN."""
    updates = torch.full((slots, capacity, heads, dim), torch.nan, device=DEVICE)
    return DeferredSteps(updates[:, :, :key_heads].bfloat16().contiguous(), updates, updates[..., 0].contiguous())
