"""Tuning picks the fastest kernel with the right bits, and the vendor kernels that it times are correct."""

from contextlib import contextmanager
from dataclasses import replace
from types import SimpleNamespace
from typing import get_args
from unittest import mock

import pytest
import torch
from typer.testing import CliRunner

from oneread import Engine
from oneread.engine.batching.buckets import make_buckets
from oneread.engine.batching.planner import plan
from oneread.engine.batching.segments import one_token
from oneread.engine.checks.agreement import difference
from oneread.engine.model.decoder import Decoder
from oneread.engine.model.gemm_shapes import gemm_shapes
from oneread.engine.model.weights import dummy_weights
from oneread.engine.resumable import finish
from oneread.kernels_torch import attention, linear
from oneread.launcher.cli import app
from oneread.ops.types import Epilogue, KVCache
from oneread.platforms import cuda, rocm, select_platform, tuning, tuning_table, vendor
from oneread.platforms.gemms import GemmShape
from oneread.platforms.group import TensorParallelGroup
from oneread.platforms.kernels import triton_kernels
from oneread.platforms.tuning_table import TuningTable
from support import fake_gpu
from support.fake_gpu import candidate
from support.requests import TICKET
from support.tensors import DEVICE, activation, assert_rows_close, product, random
from support.trees import segment, tables

SHAPE = GemmShape("int8", "add", 32, 192)


@pytest.fixture
def platform(monkeypatch):
    monkeypatch.setattr(tuning, "_timer", fake_gpu.timer)
    return select_platform("cpu", "torch", "bfloat16")


def measured(platform, candidates, shape=SHAPE, row_counts=(64, 128)):
    tuner = tuning.GemmTuner(platform, candidates, shape)
    tuner.measure(row_counts)
    return tuner.times


def multiplied_shapes(config, quantization, ranks):
    """Runs one token through a decoder, and returns the shapes of its GEMMs."""
    shapes = set()
    platform = select_platform("cpu", "torch", "bfloat16", quantization)

    def record(x, weight, bias, out, epilogue, rows):
        shapes.add(GemmShape.of(x, weight, epilogue))

    record.source = "torch"
    group = TensorParallelGroup(0, ranks) if ranks > 1 else None
    platform = replace(platform, kernels=replace(platform.kernels, linear=record), group=group)
    weights = dummy_weights(config.tensor_shapes(), torch.device("cpu"))
    decoder = Decoder(weights, torch.zeros(1, config.hidden_size), config, platform)
    decoder.reserve(slots=0, pages=0)
    planned = plan([one_token()], make_buckets(1))
    batch = planned.layout.view(torch.from_numpy(planned.tables))
    finish(decoder.forward([decoder.embed(batch.micro_batches[0].tokens)], batch))
    return shapes


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("quantization", [None, "int8"])
@pytest.mark.parametrize("changes", [{}, {"layer_types": ("full_attention",), "num_key_value_heads": 1}])
def test_the_shapes_are_those_that_the_model_multiplies(engine, changes, quantization, ranks):
    config = engine.core.model.config.model_copy(update={"intermediate_size": 256} | changes)
    assert sorted(gemm_shapes(config, quantization, ranks)) == sorted(multiplied_shapes(config, quantization, ranks))


def test_the_shapes_with_the_most_work_come_first(engine):
    config = engine.core.model.config.model_copy(
        update={"layer_types": ("linear_attention",) * 9 + ("full_attention",)}
    )
    assert list(map(str, gemm_shapes(config, "int8"))) == [
        "int8 swiglu 384x128",
        "int8 store 384x128",
        "int8 add 128x192",
        "int8 add 128x128",
        "int8 store 768x128",
        "int8 add 128x256",
        "bf16 store 8x128",
    ]


def test_the_fastest_of_each_source_is_kept(platform):
    candidates = [candidate("triton slow", 9), candidate("triton quick", 7), candidate("vendor BLAS", 1)]
    candidates += [candidate("cuda large", 5), candidate("cuda small", 2, max_rows=64)]
    assert measured(platform, candidates) == {
        64: {"cuda small": 2, "triton quick": 7},
        128: {"cuda large": 5, "triton quick": 7},
    }


def test_only_the_candidates_with_the_lowest_estimates_are_compiled_and_timed(platform, monkeypatch):
    monkeypatch.setattr(tuning, "PROMISING", 2)
    compiled = set()

    def estimated(name, microseconds, at_64_rows, at_512_rows):
        return candidate(
            f"cuda {name}",
            microseconds,
            estimate=lambda rows, columns, depth: at_64_rows if rows <= 64 else at_512_rows,
            precompile=lambda epilogue, planes: compiled.add((name, planes)),
        )

    candidates = [estimated("first", 5, 100, 100), estimated("second", 4, 110, 200), estimated("third", 1, 120, 300)]
    tuner = tuning.GemmTuner(platform, [candidate("triton default", 9), *candidates], SHAPE)
    tuning.compile_for([tuner], [64, 512])
    tuner.measure([64, 512])
    assert compiled == {("first", 1), ("first", 2), ("second", 1), ("second", 2)}
    assert tuner.times == {64: {"cuda second": 4, "triton default": 9}, 512: {"cuda first": 5, "triton default": 9}}


@pytest.mark.parametrize(
    ("precision", "epilogue"),
    [
        *(("int8", epilogue) for epilogue in get_args(Epilogue)),
        *(("bf16", epilogue) for epilogue in get_args(Epilogue) if epilogue != "partial"),
    ],
)
def test_a_candidate_that_differs_in_one_bit_is_dropped(platform, caplog, precision, epilogue):
    """It is listed first, as HIP's are under --kernels hip, and still is not the reference."""
    candidates = [
        candidate("hip wrong", 1, lambda rows: True),
        candidate("triton default", 9),
        candidate("hip right", 5),
    ]
    times = measured(platform, candidates, GemmShape(precision, epilogue, 32, 192), [64])
    assert times == {64: {"hip right": 5, "triton default": 9}}
    [warning] = caplog.messages
    assert warning.startswith(f"hip wrong lacks the bits of triton default on {precision} {epilogue} 32x192")


@pytest.mark.parametrize(
    ("is_wrong", "at_64_rows"),
    [
        pytest.param(lambda rows: int(rows.count) > 64, {}, id="at a later row count"),
        pytest.param(lambda rows: rows.planes == 2, {"cuda right": 5}, id="in a decode step"),
        pytest.param(lambda rows: 1 / 0, {"cuda right": 5}, id="by raising"),
    ],
)
def test_a_candidate_that_is_ever_wrong_serves_no_row_count(platform, caplog, is_wrong, at_64_rows):
    candidates = [candidate("triton default", 9), candidate("cuda wrong", 1, is_wrong), candidate("cuda right", 5)]
    assert measured(platform, candidates) == {
        64: {"triton default": 9} | at_64_rows,
        128: {"triton default": 9, "cuda right": 5},
    }
    [warning] = caplog.messages
    assert warning.startswith("cuda wrong ")


@pytest.mark.parametrize("gpu_tiles", [cuda.hopper_tiles(132), cuda.portable_tiles(108), rocm.tiles(304)])
def test_a_table_chooses_nothing_but_gemms_and_alternatives_and_is_not_in_the_fingerprint(gpu_tiles):
    """The fingerprint covers the ops' sources. The other ops' settings hold the key tiles and the order of sums."""
    pytest.importorskip("triton")
    more = [candidate("hip quick", 1)]
    table = TuningTable(device="", shapes={str(SHAPE): {64: {"hip quick": 1}}})
    untuned, tuned = triton_kernels(gpu_tiles, more), triton_kernels(gpu_tiles, more, table)
    assert [kernels.linear.choose(SHAPE, 64).name for kernels in (untuned, tuned)] == [
        "triton by estimate",
        "hip quick",
    ]
    assert untuned.sources() == tuned.sources()
    assert vars(untuned.expert_linear) == vars(tuned.expert_linear)
    chosen = dict.fromkeys(["linear", "expert_linear", *gpu_tiles.alternatives])
    assert repr(replace(untuned, **chosen)) == repr(replace(tuned, **chosen))


def test_the_warm_up_and_the_capture_share_a_stream_and_a_failed_capture_is_ended(monkeypatch):
    events = []

    @contextmanager
    def on_stream(stream):
        events.append("enter stream")
        yield

    def launch():
        events.append("launch")
        if "begin" in events:
            raise RuntimeError("not permitted while capturing")

    graph = SimpleNamespace(capture_begin=lambda: events.append("begin"), capture_end=lambda: events.append("end"))
    fakes = {"CUDAGraph": lambda: graph, "stream": on_stream, "Stream": mock.Mock(), "current_stream": mock.Mock()}
    for name, fake in fakes.items():
        monkeypatch.setattr(torch.cuda, name, fake)
    with pytest.raises(RuntimeError, match="not permitted"):
        tuning._timer([launch])
    assert events == ["enter stream", "launch", "begin", "launch", "end"]


@pytest.mark.parametrize(
    ("fault", "status", "sources"),
    [
        (None, 0, {"triton", "cuda", "vendor"}),
        (RuntimeError, 0, {"triton", "cuda"}),
        (SystemExit(1), 1, {"triton", "cuda"}),
    ],
)
def test_a_vendor_library_that_fails_or_exits_does_not_lose_the_table(
    tiny, tmp_path, monkeypatch, caplog, fault, status, sources
):
    fake_gpu.install(monkeypatch, tmp_path)
    monkeypatch.setattr(tuning, "ATTENTION_KEYS", 64)
    monkeypatch.setattr(tuning, "_microseconds", lambda work: 1.0)
    monkeypatch.setattr(vendor, "attention", mock.Mock(side_effect=fault))
    monkeypatch.setattr(vendor, "BLAS", replace(vendor.BLAS, run=mock.Mock(side_effect=fault, return_value=3)))
    run = CliRunner().invoke(app, ["tune", str(tiny), "--max-num-batched-tokens=64"])
    assert run.exit_code == status, run.exception
    shapes = TuningTable.for_device(fake_gpu.HARDWARE).shapes
    gemms = [by_rows[64] for shape, by_rows in shapes.items() if shape.startswith("bf16")]
    assert [{name.split()[0] for name in times} for times in gemms] == [sources] * 7
    assert any(shape.startswith("attention") for shape in shapes) == (fault is None)
    assert ("could not be timed" in caplog.text) == (fault is RuntimeError)


def test_the_torch_kernels_have_nothing_to_tune(tiny):
    run = CliRunner().invoke(app, ["tune", str(tiny), "--platform", "cpu"])
    assert "nothing to tune" in str(run.exception)


@pytest.mark.parametrize("epilogue", ["store", "add", "swiglu", "gelu_erf"])
def test_vendor_blas(micro_batch, epilogue):
    x = activation(micro_batch, 192)
    weight = random(64, 192) / 14
    expected = product(linear.linear, x.float(), weight.float(), epilogue, micro_batch.rows, dtype=torch.float32)
    assert_rows_close(product(vendor.linear, x, weight, epilogue, micro_batch.rows), expected, micro_batch.rows, 2**-6)


def test_vendor_attention_takes_only_micro_batches_that_lie_in_one_long_bidirectional_state(monkeypatch):
    monkeypatch.setattr(vendor, "LONG_STATE", 200)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: False)
    trees = [segment(128), segment(256, causal=True), segment(300, segment(20), segment(256))]
    batch = tables(trees, DEVICE, max_rows=128)
    ours = []
    table = TuningTable(device="", shapes={"attention 4/2x256": {128: {"triton": 2, "vendor": 1}}})
    choice = vendor.AttentionChoice(lambda *given: ours.append(given[5]) or attention.attention(*given), table)
    memory = KVCache(*random(2, 2, batch.row_capacity, 256))
    for micro_batch in batch.micro_batches:
        q = activation(micro_batch, 4, 256)
        gate = activation(micro_batch, 4, 256)
        expected = attention.attention(q.float(), memory, gate, 0.05, batch.spans, micro_batch.rows)
        assert_rows_close(
            choice(q, memory, gate, 0.05, batch.spans, micro_batch.rows), expected, micro_batch.rows, 2**-7
        )
    assert [
        index
        for index, micro_batch in enumerate(batch.micro_batches)
        if all(micro_batch.rows is not rows for rows in ours)
    ] == [3, 4]


@pytest.mark.gpu
def test_an_untuned_model_gets_a_hint_and_tuning_keeps_its_bits(tiny, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(tuning_table, "cache_folder", lambda: tmp_path)
    caplog.set_level("INFO", "oneread")

    def answers(**settings):
        caplog.clear()
        with Engine(tiny, quantization="int8", max_num_batched_tokens=256, tune=False, **settings) as engine:
            return engine.system_one(**TICKET)["answers"], "oneread tune" in caplog.text

    before, hinted = answers()
    run = CliRunner().invoke(app, ["tune", str(tiny), "--quantization=int8", "--max-num-batched-tokens=256"])
    assert hinted
    assert "Stored in" in run.stdout, run.exception
    assert "lacks the bits" not in caplog.text
    assert answers() == (before, False)
    loose, _ = answers(deterministic=False)
    assert "Vendor kernels are allowed" in caplog.text
    assert max(difference(before[name], loose[name]).gap for name in before) < 0.05


@pytest.mark.parametrize("format", ["fp8", "int4", "nvfp4"])
def test_packed_gemms_are_tuned_on_packed_weights_and_without_the_vendor(platform, caplog, format):
    seen = set()
    shape = GemmShape(format, "swiglu", 32, 192)
    default = candidate("triton default", 9, precision=format)

    def recording(x, weight, bias, out, epilogue, rows):
        seen.add(GemmShape.of(x, weight, epilogue))
        return default.run(x, weight, bias, out, epilogue, rows)

    candidates = [replace(default, run=recording), candidate("triton wrong", 1, lambda rows: True, format)]
    tuner = tuning.GemmTuner(platform, [*candidates, candidate("triton right", 5, precision=format)], shape)
    tuner.measure([64])
    tuner.add_vendor([64])
    assert (tuner.times, seen) == ({64: {"triton right": 5}}, {shape})
    assert caplog.messages[0].startswith("triton wrong lacks the bits")
