"""Decider, Kev and Clef at their released widths on a GPU, where the decision heads run behind captured graphs."""

import json
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
from typer.testing import CliRunner

from oneread import Engine
from oneread.launcher.cli import app
from support import clef, decider, kev
from support.requests import REPORT, TICKET, workload

pytestmark = pytest.mark.gpu

WRITERS = {"decider": decider.write_released_shape, "kev": kev.write_released_shape, "clef": clef.write_released_shape}


def run(*words):
    outcome = CliRunner().invoke(app, [*map(str, words), "--load-format=dummy"], catch_exceptions=False)
    print(outcome.stdout)
    assert outcome.exit_code == 0
    return outcome.stdout


@pytest.fixture(params=WRITERS)
def folder(request, data, tmp_path):
    return WRITERS[request.param](tmp_path / "model", data, layers=8)


@pytest.mark.parametrize("quantization", [None, "int8"])
def test_same_bits_under_load_and_without_graphs_and_nothing_compiles(folder, quantization, monkeypatch):
    import triton

    wide = {"type": "choice", "instructions": "Which?", "criteria": list(map(str, range(255)))}
    requests = [TICKET, *(workload(count, seed) for count in (1, 6, 16) for seed in range(4))]
    requests += [TICKET | {"state": REPORT * 12}, {"state": "fan", "questions": {"wide": wide}}]
    start = partial(Engine, folder, load_format="dummy", quantization=quantization)
    with start(enforce_eager=True, state_cache_gib=0, max_num_batched_tokens=256) as eager:
        alone = [eager.system_one(**request) for request in requests]
    assert not any("error" in answer for response in alone for answer in response["answers"].values())
    with start(max_num_batched_tokens=4096) as engine, ThreadPoolExecutor(16) as callers:
        compiled = []
        monkeypatch.setattr(triton.knobs.runtime, "jit_cache_hook", lambda **call: compiled.append(call["repr"]))
        assert list(callers.map(lambda request: engine.system_one(**request), requests * 3)) == alone * 3
        assert not compiled


@pytest.mark.parametrize("flags", [[], ["--quantization=int8"]], ids=["bf16", "int8"])
def test_check_passes(folder, flags):
    assert "mean gap from torch kernels" in run("check", folder, "--max-num-batched-tokens=1024", *flags)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "flags", "timings"),
    [
        ("kev", ["--workload=six-480", "--part=engine"], {"engine"}),
        ("clef", ["--workload=text-1,text-64", "--part=head", "--quantization=int8"], {"with_head", "without_head"}),
    ],
)
def test_the_whole_shapes_are_benchmarked(data, tmp_path, family, flags, timings):
    """With -s, this prints the figures."""
    run("bench", WRITERS[family](tmp_path / family, data), *flags, "--out", tmp_path / "results.json")
    rows = json.loads((tmp_path / "results.json").read_text())["workloads"]
    assert rows
    assert all(set(row["timings"]) == timings for row in rows)
