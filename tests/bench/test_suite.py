import json
from itertools import islice, repeat

from oneread import Engine
from oneread.bench import crowd, timing
from oneread.bench.ceiling import _fused_shapes
from oneread.bench.suite import run_suite
from oneread.bench.workloads import Workload
from oneread.server.serving import serving_in_background


def test_every_call_has_a_new_state_and_distinct_questions():
    requests = list(islice(Workload("text", 255).requests(seed=0), 25))
    assert len({request["state"] for request in requests}) == 25
    assert len({json.dumps(question) for question in requests[0]["questions"].values()}) == 255


def test_timing_skips_warm_up_and_needs_fewer_slow_calls(monkeypatch):
    clock = [0.0]
    monkeypatch.setattr(timing.time, "perf_counter", lambda: clock[0])

    def take(seconds):
        clock[0] += seconds

    assert timing.time_calls(take, iter([1, 1, *(n / 1000 for n in range(1, 21))])) == {
        "calls": 20,
        "p50_ms": 10.5,
        "p90_ms": 18.1,
        "max_ms": 20,
    }
    assert timing.time_calls(take, repeat(3.0)) == {"calls": 3, "p50_ms": 3000, "p90_ms": 3000, "max_ms": 3000}


def test_the_ceiling_multiplies_every_weight_once(engine):
    for kind in set(engine.model.config.layer_types):
        matrices = [shape for shape in engine.model.config.layer_shapes(kind).values() if len(shape) == 2]
        assert sum(n * k for n, k in _fused_shapes(engine.model.config, kind)) == sum(n * k for n, k in matrices)


def test_results_are_versioned_and_name_their_conditions(tiny):
    workloads = [Workload("text", 2), Workload("log", state="log", log_tokens=300, is_long=True)]
    results = run_suite(lambda: Engine(tiny, platform="cpu", max_num_batched_tokens=256), workloads, baselines=True)
    results = json.loads(json.dumps(results))
    assert (results["format"], results["format_version"]) == ("oneread-bench", 1)
    assert results["conditions"]["platform"] == "cpu"
    row, long_row = results["workloads"]
    assert list(long_row["timings"]) == ["engine", "short_beside"]
    assert set(row["timings"]) == {"engine", "http", "http_outside_engine", "projections", "transformers"}
    assert {timing["calls"] for timing in row["timings"].values()} == {20}


def test_the_soak_tells_right_answers_from_wrong_ones(engine, monkeypatch):
    monkeypatch.setattr(crowd, "CLIENTS", 8)
    request = next(Workload("text").requests(seed=0))
    right = crowd.Case(json.dumps(request).encode(), engine.system_one(**request))
    wrong = right._replace(response=right.response | {"answers": {}})
    with serving_in_background(engine) as port:
        assert set(crowd.drive_http(port, [wrong], 0.1, 0)["outcomes"]) == {"WRONG"}
        assert set(crowd.drive_http(port, [right], 0.1, 0)["outcomes"]) == {"same bits"}
        assert set(crowd.drive_http(port, [wrong], 0.1, 0.5)["outcomes"]) <= {"refused", "abandoned"}
