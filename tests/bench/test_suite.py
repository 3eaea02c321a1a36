"""The benchmark suite: its workloads, its timing, its GEMM ceiling, and what a run records."""

import json
import subprocess
from itertools import islice, repeat

import pytest
import torch

from oneread import Engine, RequestError, StartupError
from oneread.bench import load_clients, throughput, timing
from oneread.bench.baseline import Baseline
from oneread.bench.client import Server
from oneread.bench.device_time import Launch, attribute_time
from oneread.bench.projections import time_projections
from oneread.bench.results import Results
from oneread.bench.run_info import RunInfo, commit_of
from oneread.bench.suite import run_suite
from oneread.bench.workloads import THROUGHPUT_TOKENS, THROUGHPUT_WORKLOAD, WORKLOADS, Workload, as_body
from oneread.engine.baselines import BaselineModel
from oneread.engine.families.registry import open_family
from oneread.engine.model.checkpoint import Checkpoint
from oneread.engine.model.config import DecoderConfig
from oneread.server.serving import serving_in_background
from support.checkpoints import write_released_shape
from support.requests import prepare

TEXT = Workload("text", 2)
CACHED = Workload("cached", state="cached", log_tokens=200)


@pytest.fixture
def start(tiny, monkeypatch):
    monkeypatch.setattr(timing, "CALLS", 3)
    monkeypatch.setattr(throughput, "LEVELS", (1, 2))
    monkeypatch.setattr(throughput, "SECONDS", 0)
    return lambda **more: Engine(tiny, platform="cpu", max_num_batched_tokens=256, **more)


def test_every_call_has_a_new_state_and_distinct_questions():
    requests = [request for _run in range(2) for request in islice(Workload("text", 255).requests(), 5)]
    assert len({request["state"] for request in requests}) == 10
    assert len({json.dumps(question) for question in requests[0]["questions"].values()}) == 255


def test_the_cached_workload_keeps_its_state_and_changes_its_question():
    requests = list(islice(CACHED.requests(), 25))
    assert len({request["state"] for request in requests}) == 1
    assert len({json.dumps(*request["questions"].values()) for request in requests}) == 25


def test_plain_workloads_have_the_tokens_that_their_names_give(data, tmp_path):
    checkpoint = Checkpoint.open(write_released_shape(tmp_path / "model", data, "d3-turbo"), None)
    family = open_family(checkpoint, checkpoint.parse(DecoderConfig, "config.json"))
    named = {workload.name: workload for workload in WORKLOADS}

    def trees(workload):
        requests = list(islice(workload.requests(), 22))
        assert all(set(as_body(request)) == {"state", "questions"} for request in requests)
        return [tree for request in requests for tree in prepare(family, request).trees]

    for workload, tokens in [
        (THROUGHPUT_WORKLOAD, THROUGHPUT_TOKENS),
        (named["six-480"], 480),
        *((named[f"tokens-{n}"], n) for n in (256, 1024, 8192)),
    ]:
        assert {tree.size.rows for tree in trees(workload)} == {tokens}
    sizes = [(len(tree.tokens), len(tree.children[0].tokens)) for tree in trees(named["cached-4096"])]
    assert {state for state, _ in sizes} == {4096}
    assert round(sum(question for _, question in sizes[2:]) / 20) == 48


def test_timing_skips_warm_up_and_needs_fewer_slow_calls(monkeypatch):
    clock = [0.0]
    monkeypatch.setattr(timing.time, "perf_counter", lambda: clock[0])

    def take(seconds):
        clock[0] += seconds

    quick = timing.time_calls(take, iter([1, 1, *(n / 1000 for n in range(1, 21))]))
    assert vars(quick) == {"calls": 20, "p50_ms": 10.5, "p90_ms": 18.1, "max_ms": 20}
    assert [timing.time_calls(take, repeat(seconds)).calls for seconds in (1.9, 2.1)] == [20, 3]


def test_the_ceiling_multiplies_every_weight_once(engine):
    config = engine.core.model.config
    for kind, fused in zip(config.layer_types, BaselineModel(engine).projection_shapes(), strict=True):
        matrices = [shape for shape in config.layer_shapes(kind).values() if len(shape) == 2]
        assert sum(n * k for n, k in fused) == sum(n * k for n, k in matrices)


def test_calls_that_take_turns_alternate_and_only_those_after_the_warm_up_are_timed(monkeypatch):
    monkeypatch.setattr(timing, "CALLS", 3)
    seen = []
    seconds = timing.time_by_turns([seen.append, lambda number: seen.append(-number)], iter(range(1, 9)))
    assert seen == [1, -1, 2, -2, 3, -3, 4, -4, 5, -5]
    assert list(map(len, seconds)) == [3, 3]


def test_the_int8_ceiling_uses_the_vendors_int8_gemm(engine, monkeypatch):
    results = []
    multiply = torch._int_mm
    monkeypatch.setattr(torch, "_int_mm", lambda x, weight: results.append(multiply(x, weight)))
    calls = time_projections(BaselineModel(engine), 17, int8=True).calls
    assert len(results) == (2 + calls) * 4 * len(engine.core.model.config.layer_types)
    assert all(result.dtype == torch.int32 and result.any() for result in results)


def test_a_kernel_that_starts_early_is_charged_from_the_end_of_the_one_before():
    launches = [("_norm", 0, 1000), ("int8_GEMM", 100, 5000), ("_norm", 200, 5500), ("_attention", 6000, 8000)]
    profile = attribute_time([Launch(*launch) for launch in reversed(launches)], computed_tokens=100)
    assert (profile.gemm_ms, profile.attention_ms, profile.other_ms, profile.idle_ms) == (4, 2, 1.5, 0.5)
    assert profile.other_us_per_token == 15
    assert vars(profile.kernels["_norm"]) == {"launches": 2, "us": 1500}


@pytest.mark.gpu
def test_the_profile_sees_the_kernels_inside_a_graph(tiny):
    host, row = run_suite(lambda: Engine(tiny), [TEXT], ["profile", "host"], 0, RunInfo()).workloads
    assert host.timings["outside_device"].calls == timing.CALLS
    assert min(row.profile.gemm_ms, row.profile.attention_ms, row.profile.other_ms) > 0


def test_a_run_records_its_commit_and_has_every_part(start, tmp_path):
    workloads = [TEXT, Workload("log", state="log", log_tokens=300, is_long=True), CACHED]
    results = run_suite(start, workloads, (), 0, RunInfo(commit="abc", out=tmp_path / "out.json"))
    assert Results.read(tmp_path / "out.json").workloads == results.workloads
    assert (results.commit, results.conditions.platform) == ("abc", "cpu")
    assert [set(row.timings) for row in results.workloads] == [
        {"engine", "http", "http_outside_engine", "projections", "transformers"},
        {"engine", "short_beside", "projections", "transformers"},
        {"engine"},
        {"http_repeated"},
    ]
    text, _, cached, _ = results.workloads
    assert [row.warm for row in results.workloads[:3]] == [False, False, True]
    assert text.computed_tokens == text.tokens
    assert text.projections_ratio > 0
    assert cached.computed_tokens < cached.tokens - 200
    levels = [(level.via, level.clients, level.requests) for level in results.throughput]
    assert levels == [("engine", 1, 1), ("engine", 2, 2), ("http", 2, 2)]


def test_with_no_cache_nothing_is_called_warm(start):
    [row] = run_suite(lambda: start(state_cache_gib=0), [CACHED], ["engine"], 0, RunInfo()).workloads
    assert (row.warm, row.computed_tokens) == (False, row.tokens)


def test_only_the_chosen_parts_run_and_a_late_failure_loses_nothing(start, tmp_path, monkeypatch):
    monkeypatch.setattr(Baseline, "respond", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        run_suite(start, [TEXT], ["engine", "transformers"], 0, RunInfo(out=tmp_path / "out.json"))
    results = Results.read(tmp_path / "out.json")
    assert ([list(row.timings) for row in results.workloads], results.throughput) == ([["engine"]], [])


def test_what_cannot_be_measured_is_an_error(start):
    with pytest.raises(RequestError, match="over the maximum context"):
        run_suite(start, [Workload("huge", state="cached", log_tokens=300_000)], ["engine"], 0, RunInfo())
    for part in ("profile", "host"):
        with pytest.raises(StartupError, match="runs on a CPU"):
            run_suite(start, [TEXT], [part], 0, RunInfo())
    with pytest.raises(StartupError, match="reads the weights from disk"):
        run_suite(lambda: start(load_format="dummy"), [TEXT], ["startup"], 0, RunInfo())


def test_only_a_checkout_has_a_commit(tmp_path):
    def git(*words):
        command = ["git", "-c", "user.name=a", "-c", "user.email=a@localhost", *words]
        return subprocess.run(command, cwd=tmp_path, check=True, capture_output=True, text=True).stdout

    assert commit_of(tmp_path) is None
    git("init")
    git("commit", "--allow-empty", "--message", "first")
    assert commit_of(tmp_path) == git("rev-parse", "HEAD")[:12]
    (tmp_path / "installed").mkdir()
    assert commit_of(tmp_path / "installed") is None


def test_the_soak_tells_right_answers_from_wrong_ones(engine, monkeypatch):
    monkeypatch.setattr(load_clients, "CLIENTS", 8)
    request = next(Workload("text").requests(seed=0))
    right = load_clients.Case(json.dumps(request).encode(), engine.system_one(**request))
    wrong = right._replace(response=right.response | {"answers": {}})
    with serving_in_background(engine.core) as port:
        server = Server(f"http://127.0.0.1:{port}")
        with load_clients.probing_health(server) as health:
            assert set(load_clients.run_load_clients(server, [wrong], 0.2, 0)) == {"WRONG"}
            assert set(load_clients.run_load_clients(server, [right], 0.2, 0)) == {"same bits"}
            assert set(load_clients.run_load_clients(server, [wrong], 0.2, 0.5)) <= {"refused", "abandoned"}
    assert health
