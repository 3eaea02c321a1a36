"""The choice among attention kernels, and the check that they agree. torch's kernel stands in for each of them."""

from dataclasses import replace
from functools import partial

import pytest
import torch

from oneread.engine.checks.checked_kernels import CheckedKernels
from oneread.kernels_torch.attention import attention
from oneread.ops.types import KVCache
from oneread.platforms import cuda
from oneread.platforms.attentions import AttentionCandidate, Attentions
from oneread.platforms.kernels import torch_kernels
from support.trees import segment, tables


@pytest.mark.parametrize(
    ("rows", "heads", "kv_heads", "dim", "expected"),
    [
        (64, 24, 4, 256, {"heads": 1, "columns": 128}),
        (256, 24, 4, 256, {"heads": 1, "columns": 256}),
        (1024, 24, 4, 256, {"heads": 2, "sharers": 1}),
        (8192, 24, 4, 256, {"heads": 2, "sharers": 2}),
        (8192, 3, 1, 256, {"heads": 1, "columns": 256}),
        (512, 16, 16, 96, {"chunks": 3}),
        (8192, 9, 3, 64, {"source": "triton"}),
    ],
)
def test_hopper_takes_a_tile_that_suits_the_heads_and_fills_the_gpu(rows, heads, kv_heads, dim, expected):
    pytest.importorskip("cuda.bindings")
    described = [replace(each, run=lambda *_, tile=each.run.tile: vars(tile)) for each in cuda.hopper_attentions(132)]
    attentions = Attentions("cuda", described, lambda *_: {"source": "triton"})
    q = torch.empty(rows, heads, dim, device="meta")
    kv = KVCache(*torch.empty(2, kv_heads, rows, dim, device="meta"))
    assert expected.items() <= attentions(q, kv, None, 1.0, None, None).items()


def one_bit_off(*arguments):
    out = attention(*arguments)
    out.view(torch.int32)[65, 1, 3] ^= 1
    return out


@pytest.mark.parametrize(
    ("for_large_batches", "passes"), [(attention, True), (one_bit_off, False), (lambda *given: given[-1], False)]
)
def test_the_check_runs_the_kernel_that_a_larger_batch_would_get(for_large_batches, passes):
    candidate = partial(AttentionCandidate, suits=lambda *_: True)
    attentions = Attentions("cuda", [candidate(for_large_batches, min_queries=10**6), candidate(attention)], attention)
    checker = CheckedKernels(replace(torch_kernels(), attention=attentions), every_gemm=False)
    batch = tables([segment(65, segment(2))])
    [micro_batch] = batch.micro_batches
    q = torch.randn(len(micro_batch.positions), 2, 16)
    kv = KVCache(*torch.randn(2, 1, batch.row_capacity, 16))
    checker.kernels.attention(q, kv, None, 0.25, batch.spans, micro_batch.rows)
    assert {result.check: result.passed for result in checker.results} == {"attention": True, "same bits": passes}
