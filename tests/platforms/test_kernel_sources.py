"""The ops' names and sources are part of the fingerprint, so they must not change when code moves."""

import re
from dataclasses import fields
from pathlib import Path

import pytest

from oneread.bench.device_time import ATTENTION_WORD, GEMM_WORD
from oneread.kernels_torch import conv
from oneread.ops.interface import Kernels
from oneread.platforms import rocm, select_platform
from oneread.platforms.kernels import torch_kernels, triton_kernels

ROOT = Path(__file__).parents[2]


def test_a_kernel_that_moves_keeps_its_source_and_a_cpu_stays_uncompiled(monkeypatch):
    monkeypatch.setattr(conv.conv, "__module__", "oneread.reference.conv")
    platform = select_platform("cpu", "torch", "auto")
    assert set(platform.kernels.sources().values()) == {"torch"}
    assert not platform.compiled


def test_every_op_has_a_source():
    # The side GEMM is left out, because it has the bits of `linear`.
    assert {*torch_kernels().sources(), "side_linear"} == {field.name for field in fields(Kernels)}


def test_a_ranks_kernels_keep_their_sources_and_take_the_whole_models_heads():
    pytest.importorskip("triton")
    whole = triton_kernels(rocm.tiles(304))
    rank = whole.tiled_for(24, 4, 48)
    assert rank.sources() == whole.sources()
    assert set(rank.sources().values()) == {"triton"}
    assert rank.rope.keywords["tile_heads"] == (24, 4)
    assert rank.gated_norm_int8.keywords["tile_heads"] == 48


def test_the_profile_knows_the_gemms_and_attention_by_their_functions_names():
    pytest.importorskip("triton")
    from oneread.kernels_triton import attention, linear

    hand_written = [(ROOT / file).read_text() for file in ("kernels_cuda/gemm.cu", "kernels_hip/gemm.hip")]
    gemms = [re.search(r"^(?:KERNEL|extern).* (\w+)\($", text, re.MULTILINE)[1] for text in hand_written]
    gemms.append(linear._gemm.fn.__name__)
    assert [name for name in gemms if GEMM_WORD not in name] == []
    assert ATTENTION_WORD in attention._attention.fn.__name__
