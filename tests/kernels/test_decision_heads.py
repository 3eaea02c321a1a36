"""Kev's and Clef's heads on the Triton kernels: each op against its torch definition, and the same bits in a batch."""

from dataclasses import replace

import pytest
import torch

from oneread.engine.batching.planner import PlacedSegment
from oneread.engine.checks.checked_kernels import CheckedKernels
from oneread.engine.checks.truncated_model import OPTIONS, segment
from oneread.engine.families.clef.config import HeadConfig
from oneread.engine.families.clef.head import JointHead
from oneread.engine.families.kev.head import PointerHead
from oneread.engine.model.weights import dummy_weights
from oneread.engine.runner.head_graphs import HeadGraphs
from oneread.platforms import cuda, rocm, select_platform
from oneread.platforms.kernels import triton_kernels
from support.gfx942 import triton_driver

HIDDEN = 64


def pointer_head(platform):
    shapes = {"q.weight": (256, HIDDEN), "k.weight": (256, HIDDEN), "q.bias": (256,), "k.bias": (256,)}
    draw = dummy_weights(shapes, torch.device("cpu"))
    return PointerHead({name: draw(name) for name in shapes}, platform)


def joint_head(platform):
    config = HeadConfig(hidden_size=HIDDEN, width=64, routing_layers=1, layers=1, heads=1, feedforward=64)
    draw = dummy_weights(config.tensor_shapes() | {"lm_head.weight": (256, HIDDEN)}, torch.device("cpu"))
    return JointHead(draw, draw("lm_head.weight"), config, platform)


@pytest.fixture(params=[pytest.param("hopper", marks=pytest.mark.slow), pytest.param("amd", marks=pytest.mark.matrix)])
def kernels(request, monkeypatch):
    """Hopper's tiles run in Triton's interpreter, and gfx942's in emulation. Both take too long for CI."""
    if torch.cuda.is_available():
        pytest.skip("the interpreter is off where there is a GPU")
    if request.param == "amd":
        triton_driver.install(monkeypatch)
    return triton_kernels(rocm.tiles(304) if request.param == "amd" else cuda.hopper_tiles(304))


@pytest.mark.parametrize("make", [pointer_head, joint_head])
def test_each_op_is_right_and_a_leaf_keeps_its_bits(kernels, make):
    platform = select_platform("cpu", "torch", "bfloat16")
    checker = CheckedKernels(kernels, every_gemm=False)
    states = torch.randn(128, HIDDEN).bfloat16()
    leaves = [PlacedSegment(segment(9), 3), PlacedSegment(segment(70), 20)]

    def logits(kernels, leaves):
        head = make(replace(platform, kernels=kernels))
        padded = head(lambda numbers, rows: states.index_select(0, numbers), leaves, HeadGraphs())
        return padded[: len(leaves), :OPTIONS]

    together = logits(checker.kernels, leaves)
    assert "readout" in {result.check for result in checker.results}
    assert [result for result in checker.results if not result.passed] == []
    torch.testing.assert_close(together, logits(platform.kernels, leaves), rtol=0, atol=0.05)
    assert torch.equal(logits(kernels, leaves[1:]), together[1:])
