"""`oneread check` and the start-up check find faults that are planted in the kernels.

The torch kernels in bf16 replace a GPU's here, since Triton's interpreter is too slow to run for every fault.
"""

import json
import logging
import re
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from itertools import count
from unittest import mock

import pytest
import torch
from typer.testing import CliRunner

from oneread import Engine, StartupError, platforms
from oneread.engine.batching.segments import BatchSize
from oneread.engine.checks.end_to_end import all_answered, built_in_answers
from oneread.engine.checks.startup import check_at_startup
from oneread.engine.checks.truncated_model import TruncatedModel
from oneread.engine.loading import Model
from oneread.engine.model.checkpoint import Checkpoint
from oneread.engine.runner import vision_runner as encoder
from oneread.engine.runner.decode_runner import DecodeRunner
from oneread.launcher.cli import app
from oneread.ops.interface import Kernels
from oneread.ops.tables import NONE
from oneread.ops.types import CODE_BITS
from oneread.platforms import cpu, rocm, select_platform
from oneread.platforms.gemms import Candidate, Gemms
from oneread.platforms.group import TensorParallelGroup
from oneread.platforms.kernels import torch_kernels
from oneread.platforms.tuning_table import TuningTable
from oneread.server import serving
from support import experts, startlux
from support.checkpoints import write_chat
from support.ranks import write_divisible
from support.requests import TICKET

SETTINGS = {"platform": "cpu", "kernels": "triton", "dtype": "bfloat16", "max_num_batched_tokens": 256}
SETTINGS |= {"state_cache_gib": 0.01}
FLAGS = [f"--{name.replace('_', '-')}={value}" for name, value in SETTINGS.items()]


def untiled(kernel, *arguments, tile_heads=None):
    return kernel(*arguments)


@pytest.fixture
def plant(monkeypatch):
    """Returns a function that installs kernels with faults, by op name.

    A fault is called with the correct kernel and then that kernel's arguments. `native` is a fault in a GEMM that the
    tuning table picks only for 4,096 rows.
    """
    device = replace(cpu.find(), tiles=rocm.tiles(304))
    monkeypatch.setattr(cpu, "find", lambda: device)
    monkeypatch.setattr(encoder, "CAPACITY", BatchSize(320, 10, 1))

    def plant(native=None, side_linear=None, **faults):
        ops = {"side_linear": side_linear}
        right = torch_kernels()
        for op in right.sources():
            kernel = getattr(right, op)
            ops[op] = partial(untiled, partial(faults[op], kernel) if op in faults else kernel)
            ops[op].source = "triton"
        gemms = [Candidate("triton", "any", precision, ops["linear"]) for precision in ("bf16", "int8", *CODE_BITS)]
        gemms += [Candidate("hip", "large", "int8", partial(native, right.linear))] if native else []
        table = TuningTable(device="", shapes={"int8 add 128x192": {256: {"triton any": 1}, 4096: {"hip large": 1}}})
        monkeypatch.setattr(platforms, "triton_kernels", lambda *_: Kernels(**ops | {"linear": Gemms(gemms, table)}))

    return plant


def check(*arguments):
    """Runs `oneread check`. Returns its exit status, and its table's rows as (precision, check, subject, result)."""
    run = CliRunner().invoke(app, ["check", *map(str, arguments)], catch_exceptions=False)
    cells = [re.split(r" *\| *", line)[1:-1] for line in run.stdout.splitlines() if line.startswith("|")]
    return run.exit_code, [(*row[:3], row[-1]) for row in cells[2:]]


def failures(*arguments):
    status, rows = check(*arguments)
    failed = {(name, of) for _, name, of, result in rows if result != "ok"}
    assert status == bool(failed)
    return failed


def test_with_no_model_every_op_is_checked_in_both_precisions(plant):
    plant()
    status, rows = check(*FLAGS)
    assert (status, {row[3] for row in rows}) == (0, {"ok"})
    assert {name.partition(",")[0] for _, name, _, _ in rows} == {*torch_kernels().sources(), "same bits"} - {
        "add_sums"
    }
    assert {row[0] for row in rows} == {"bfloat16", "int8", *CODE_BITS}


def test_the_torch_kernels_are_not_compared_with_themselves(tiny):
    status, rows = check(tiny, "--platform=cpu", "--kernels=torch")
    assert (status, {row[1] for row in rows}) == (0, {"same bits", "built-in requests"})
    assert not [row for row in rows if "torch" in row[2]]


def one_wrong_row(kernel, *arguments):
    out = kernel(*arguments)
    out[0] *= 1.02
    return out


def stores_in_place_of_adding(kernel, x, weight, bias, out, epilogue, rows):
    kernel(x, weight, bias, out, "store" if epilogue == "add" else epilogue, rows)


def sees_no_parent(kernel, q, memory, gate, scale, spans, rows, out=None):
    return kernel(q, memory, gate, scale, spans.index_fill(1, torch.tensor([2]), NONE), rows, out)


def stores_keys_as_values(kernel, q, k, v, *rest):
    return kernel(q, k, k, *rest)


def stores_no_state(kernel, q, k, v, gates, states, *rest):
    return kernel(q, k, v, gates, states._replace(cached=states.cached.clone()), *rest)


def loses_the_history(kernel, x, tails, taps, unit_heads, micro_batch):
    return kernel(x, tails, taps, unit_heads, replace(micro_batch, history=torch.full_like(micro_batch.history, NONE)))


def only_saves(kernel, memory, pages, moves):
    kernel(memory, pages, moves[moves[:, 3] == 1])


def wrong_scales(kernel, *arguments):
    out = kernel(*arguments)
    return replace(out, scales=out.scales * 1.05)


FAULTS = {
    "linear": stores_in_place_of_adding,
    "layer_norm": one_wrong_row,
    "rms_norm": lambda kernel, *arguments: kernel(*arguments) * torch.nan,
    "quantise": wrong_scales,
    "rms_norm_int8": wrong_scales,
    "gated_norm_int8": wrong_scales,
    "rope": stores_keys_as_values,
    "move_pages": only_saves,
    "attention": sees_no_parent,
    "conv": loses_the_history,
    "delta_rule": stores_no_state,
    "readout": lambda kernel, *arguments: kernel(*arguments) / 10,
    "attention_step": one_wrong_row,
    "delta_step": stores_no_state,
    "sample": lambda kernel, logits, draws, *rest: kernel(logits, draws * 0, *rest),
}


@pytest.fixture(scope="module")
def thinker(tmp_path_factory):
    return write_divisible(tmp_path_factory.mktemp("checking") / "thinker")


@pytest.mark.slow
@pytest.mark.parametrize(("factor", "failed"), [(1, set()), (1.01, {("same bits", "every bf16 GEMM")})])
def test_the_side_gemm_must_give_the_bits_of_the_others(plant, tiny, factor, failed):
    def side_linear(x, weight, out, rows):
        torch_kernels().linear(x, weight, None, out, "store", rows)
        out *= factor

    plant(side_linear=side_linear)
    assert failures(tiny, *FLAGS) == failed


def test_a_ranks_own_ops_are_checked_too(plant, thinker):
    def one_wrong_sum(kernel, x, weight, bias, out, epilogue, rows):
        kernel(x, weight, bias, out, epilogue, rows)
        out[0, 0] += epilogue == "partial"

    plant(linear=one_wrong_sum, add_sums=lambda kernel, residual, sums, *rest: kernel(residual, sums + 1, *rest))
    platform = select_platform("cpu", "triton", "bfloat16", "int8")
    model = TruncatedModel.of(Model.open(Checkpoint.open(thinker, None), platform, "auto"))
    results = model.check_ops(replace(platform, group=TensorParallelGroup(0, 2)))
    assert [result.check for result in results if not result.passed] == ["add_sums", "linear, partial"]


@pytest.mark.extended
@pytest.mark.parametrize("op", FAULTS)
def test_the_start_up_check_names_the_faulty_op(plant, thinker, op):
    plant(**{op: FAULTS[op]})
    with (
        Engine(thinker, quantization="int8", max_thoughts=2, **SETTINGS) as engine,
        pytest.raises(StartupError) as refusal,
    ):
        check_at_startup(engine)
    assert re.search(rf"[:;] {op}(, int8)? \(triton\) is off by", str(refusal.value))


def test_the_start_up_check_names_each_faulty_op_of_the_experts(plant, tmp_path):
    def multiplies_by_no_weight(kernel, x, weight, routing, *rest):
        kernel(x, weight, routing._replace(weights=torch.ones_like(routing.weights)), *rest)

    plant(
        route=lambda kernel, logits, *rest: kernel(logits.roll(1, 1), *rest),
        expert_linear=multiplies_by_no_weight,
        add_experts=lambda kernel, residual, outputs, rows: kernel(residual, outputs[:, 1:], rows),
    )
    layers = {"num_hidden_layers": 2, "layer_types": ["full_attention"] * 2, "num_experts": 4}
    folder = experts.write_chat(tmp_path / "model", layers)
    with Engine(folder, **SETTINGS) as engine, pytest.raises(StartupError) as refusal:
        check_at_startup(engine)
    assert re.findall(r"(\w+) \(triton\) is off by", str(refusal.value)) == ["add_experts", "expert_linear", "route"]


@pytest.mark.parametrize("is_untested", [False, True])
def test_on_an_untested_gpu_an_engine_refuses_a_faulty_kernel(plant, tiny, monkeypatch, is_untested):
    plant(attention=FAULTS["attention"])
    find = platforms._find_device
    monkeypatch.setattr(platforms, "_find_device", lambda name: replace(find(name), is_untested=is_untested))
    with pytest.raises(StartupError, match=r"attention \(triton\) is off by") if is_untested else nullcontext():
        Engine(tiny, **SETTINGS).close()


@pytest.mark.parametrize("name", ["one.json", "many.jsonl"])
def test_ask_stores_no_answer_from_a_faulty_kernel(plant, tiny, tmp_path, name):
    plant(attention=FAULTS["attention"])
    (tmp_path / name).write_text(json.dumps(TICKET))
    command = ["ask", str(tiny), str(tmp_path / name), "--out", str(tmp_path / "out"), *FLAGS]
    with pytest.raises(StartupError, match=r"attention \(triton\) is off by"):
        CliRunner().invoke(app, command, catch_exceptions=False)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("architecture", ["d3", "llama"])
def test_the_start_up_check_passes_right_kernels_and_leaves_no_trace(plant, tiny, tmp_path, caplog, architecture):
    plant()
    caplog.set_level(logging.INFO, "oneread")
    folder = tiny if architecture == "d3" else write_chat(tmp_path / "chat", architecture)
    with Engine(folder, **SETTINGS) as engine:
        before = engine.system_one(**TICKET)
        counts = engine.core.status().cache_counts
        check_at_startup(engine)
        assert (engine.core.status().cache_counts, engine.system_one(**TICKET)) == (counts, before)
    assert re.search(r"\b(7|11) checks of the kernels passed", caplog.text)


def test_with_no_memory_to_spare_the_start_up_check_says_so(plant, tiny, caplog, monkeypatch):
    def exhausted(*_):
        raise torch.OutOfMemoryError

    plant()
    monkeypatch.setattr(TruncatedModel, "shaped_like", exhausted)
    with Engine(tiny, **SETTINGS) as engine:
        check_at_startup(engine)
    assert "Too little memory is left to check each kernel" in caplog.text


def test_the_server_refuses_to_serve_on_a_mismatch(plant, tiny, monkeypatch):
    plant(gated_norm=one_wrong_row)
    monkeypatch.setattr(serving.Service, "attach", lambda *_: pytest.fail("it became ready"))
    with pytest.raises(StartupError, match=r"gated_norm \(triton\) is off by 0.02"):
        CliRunner().invoke(app, ["serve", str(tiny), "--port=0", *FLAGS], catch_exceptions=False)


def test_a_gemm_that_only_large_batches_get_is_checked_too(plant):
    plant(native=stores_in_place_of_adding)
    assert failures("--quantization=int8", *FLAGS) == {("linear, int8", "hip"), ("same bits", "every int8 GEMM")}


def test_last_bits_that_depend_on_the_batch(plant, tiny):
    plant(readout=lambda kernel, x, *rest: kernel(x, *rest) * (1 + 1e-6 * len(x)))
    varied = ["each question alone", "in 64-row micro-batches", "cache miss and hit", "the whole model, in batches"]
    assert failures(tiny, *FLAGS) == {("same bits", subject) for subject in varied}


def test_last_bits_that_change_from_run_to_run(plant):
    calls = count()
    plant(readout=lambda kernel, *arguments: kernel(*arguments) * (1 + 1e-6 * next(calls)))
    assert ("same bits", "a second time") in failures("--quantization=int8", *FLAGS)


@pytest.mark.extended
def test_a_fault_that_only_the_whole_model_shows(plant, tiny):
    """The kernel check asks for 8 options at every readout and its warm-up asks for 1, so this fault spares both."""

    def flattens_short_lists(kernel, x, weight, options):
        return kernel(x, weight, options) * ((options[:, 1:] == 1) | (options[:, 1:] == 8))

    plant()
    assert not failures(tiny, *FLAGS)
    plant(readout=flattens_short_lists)
    assert failures(tiny, *FLAGS) == {("built-in requests", "mean gap from torch kernels")}


def test_built_in_requests_do_not_think(tmp_path):
    folder = startlux.write(tmp_path / "model", "autothink", auto_think={"think_mode": "always", "budget": 2})
    with Engine(folder, platform="cpu") as engine, mock.patch.object(DecodeRunner, "launch") as launch:
        assert all_answered(built_in_answers(engine)).passed
    launch.assert_not_called()


def test_requests_need_a_model(tmp_path):
    (tmp_path / "in.json").write_text("{}")
    run = CliRunner().invoke(app, ["check", "--requests", str(tmp_path / "in.json")])
    assert (run.exit_code, "it needs a MODEL" in run.stderr) == (2, True)
