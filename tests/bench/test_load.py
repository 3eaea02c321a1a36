"""The benchmark's rows for a busy server, a repeated request, the host's share and start-up."""

import json
import os
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from unittest import mock

import pytest

from oneread import Engine
from oneread.bench import request_rate, startup, suite, timing, under_load
from oneread.bench.client import Server, ServerError
from oneread.bench.device_time import Launch, busy_seconds
from oneread.bench.parts import serving
from oneread.bench.report import markdown
from oneread.bench.results import Results
from oneread.bench.run_info import RunInfo
from oneread.bench.under_load import BULK_KEY, OTHER_KEY, Load, run_clients
from oneread.bench.workloads import Workload
from oneread.engine import EngineConfig, start_together

SMALL = Workload("small", state="log")
FLOOD = Load("load-flood", SMALL, clients=2, short_key=OTHER_KEY)


@pytest.fixture(autouse=True)
def brief(monkeypatch):
    monkeypatch.setattr(timing, "CALLS", 2)
    monkeypatch.setattr(request_rate, "CLIENTS", 2)
    monkeypatch.setattr(request_rate, "SECONDS", 0)
    monkeypatch.setattr(under_load, "ARRIVALS_PER_SECOND", 20)
    monkeypatch.setattr(under_load, "RAMP_SECONDS", 0)
    monkeypatch.setattr(under_load, "RETRY_SECONDS", 0)


@contextmanager
def scripted_server(status_of):
    """Yields a server and each key's states so far. `status_of` takes a key and the number of its request."""
    states = {BULK_KEY: [], OTHER_KEY: []}
    lock = threading.Lock()

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["content-length"])))
            key = self.headers["authorization"].removeprefix("Bearer ")
            with lock:
                states[key].append(body["state"]["id"])
                self.send_response(status_of(key, len(states[key])))
            self.end_headers()
            self.wfile.write(json.dumps({"answers": {"q0": {"noul": 0.5}}}).encode())

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            yield Server(f"http://127.0.0.1:{server.server_port}"), states
        finally:
            server.shutdown()


def test_each_keys_529s_are_counted_and_not_timed():
    refused = {(BULK_KEY, 1), (OTHER_KEY, 2), (OTHER_KEY, 3)}
    with scripted_server(lambda *request: 529 if request in refused else 200) as (server, states):
        figures = run_clients(server, Load("one", SMALL, clients=1, short_key=OTHER_KEY), SMALL, arrivals=5)
    assert (figures.bulk_refused, figures.short_refused) == (1, 2)
    # The first short request is a warm-up, and the refused bulk request is sent again.
    assert figures.short.calls + 2 == len(set(states[OTHER_KEY])) - 1 >= 5
    assert len(set(states[BULK_KEY])) == len(states[BULK_KEY]) - 1


def test_a_failure_of_the_bulk_ends_the_run():
    failing = scripted_server(lambda key, _: 500 if key == BULK_KEY else 200)
    with failing as (server, _), pytest.raises(ServerError, match="500"):
        run_clients(server, FLOOD, SMALL, arrivals=5)


def test_the_device_is_busy_once_while_kernels_overlap_and_not_between_them():
    assert busy_seconds([Launch("gemm", 0, 2000), Launch("norm", 1000, 3000), Launch("copy", 9000, 10_000)]) == 0.004


def test_a_run_stores_and_reports_each_row_and_only_repeats_hit_the_answer_cache(tiny, tmp_path, monkeypatch):
    for name in ("SHORT", "THROUGHPUT_WORKLOAD"):
        monkeypatch.setattr(suite, name, SMALL)
    for name in ("THROUGHPUT_WORKLOAD", "TOKENS_256"):
        monkeypatch.setattr(serving, name, SMALL)
    monkeypatch.setattr(suite, "LOADS", [FLOOD])
    monkeypatch.setattr(under_load, "ARRIVALS_PER_SECOND", 5)
    # Threads stand in for the other processes, each of which would take seconds to import torch.
    for module in (suite, startup):
        monkeypatch.setattr(module, "ProcessPoolExecutor", lambda *_: ThreadPoolExecutor(1))
    monkeypatch.setattr(os, "environ", os.environ | {"XDG_CACHE_HOME": str(tmp_path)})
    engines = []
    were_caches_empty = []

    def start():
        were_caches_empty.append(not any(Path(os.environ["XDG_CACHE_HOME"]).iterdir()))
        engines.append(Engine(tiny, platform="cpu"))
        return engines[-1]

    parts = ["repeated", "timeline", "requests", FLOOD.name, "startup"]
    suite.run_suite(start, [SMALL], parts, 0, RunInfo(out=tmp_path / "out.json"), arrivals=1, starts=1)
    results = Results.read(tmp_path / "out.json")
    [row] = results.workloads
    assert engines[0].core.status().answer_counts == (4, 4)  # Two calls warm up, and two are timed.
    assert were_caches_empty[1:] == [True, False]
    assert {"oneread-server", "oneread-scheduler", "client"} <= {step.thread for step in row.timeline}
    assert [(rate.via, rate.latency.calls) for rate in row.request_rates] == [("engine", 2), ("http", 2)]
    assert results.under_load[0].longest_step_ms is not None
    text = markdown([results])
    for label in ("when repeated", "requests/s over HTTP", "the bulk's share", "s to read the files", "Begins at"):
        assert label in text


def test_an_interrupted_run_keeps_the_starts_that_it_has_timed(tiny, tmp_path, monkeypatch):
    monkeypatch.setattr(startup, "_time_start", mock.Mock(side_effect=[5.0, 2.0, 7.0, KeyboardInterrupt]))
    with pytest.raises(KeyboardInterrupt):
        suite.run_suite(partial(Engine, tiny, platform="cpu"), [SMALL], ["startup"], 0, RunInfo(out=tmp_path / "out"))
    kept = Results.read(tmp_path / "out").startup_from_disk
    assert (kept.first.calls, kept.first.p50_ms, kept.second.p50_ms) == (1, 5000, 2000)


def test_the_short_requests_go_to_the_small_model_and_the_bulk_to_the_large(tiny, monkeypatch):
    monkeypatch.setattr(serving, "TOKENS_256", SMALL)
    monkeypatch.setattr(serving, "TWO_MODELS", Load("load-two-models", Workload("bulk", state="text"), clients=2))
    for module in (suite, serving):
        monkeypatch.setattr(module, "ProcessPoolExecutor", lambda *_: ThreadPoolExecutor(1))
    config = EngineConfig.parse(model=tiny, platform="cpu")
    large, small = start_together(config, [str(tiny)])
    tokens = {large: [], small: []}
    for engine, seen in tokens.items():

        def submit(request, submit=engine.core.submit, seen=seen):
            seen.append(request.prefill_tokens)
            return submit(request)

        monkeypatch.setattr(engine.core, "submit", submit)
    start = partial(Engine, tiny, platform="cpu")
    results = suite.run_suite(start, [SMALL], ["load-two-models"], 0, RunInfo(), 1, start_pair=lambda: (large, small))
    [figures] = results.under_load
    assert len(tokens[small]) == figures.short.calls + 1  # One more warms up.
    assert min(tokens[large]) > max(tokens[small])
    assert "load-two-models: ms of tokens-256 on tiny under load" in markdown([results])


def test_with_no_answer_cache_a_repeat_gets_no_figure(tiny, monkeypatch):
    monkeypatch.setattr(serving, "THROUGHPUT_WORKLOAD", SMALL)
    monkeypatch.setattr(suite, "ProcessPoolExecutor", lambda *_: ThreadPoolExecutor(1))
    results = suite.run_suite(
        lambda: Engine(tiny, platform="cpu", answer_cache_mib=0), [SMALL], ["repeated"], 0, RunInfo()
    )
    assert results.workloads == []
