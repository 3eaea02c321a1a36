"""The forms of `oneread bench`: on a model, on a server's URL, on a table, and as a report of stored results."""

import json
import re
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
from PIL import Image
from typer.testing import CliRunner

from oneread.bench import tables, throughput, timing
from oneread.bench.client import ServerError
from oneread.launcher import starting
from oneread.launcher.cli import app
from oneread.server.serving import serving_in_background
from oneread.server.settings import Settings

FIRST_FILE = Path(__file__).with_name("first-format.json")


@pytest.fixture(autouse=True)
def few_calls(monkeypatch):
    monkeypatch.setattr(timing, "CALLS", 3)
    monkeypatch.setattr(throughput, "LEVELS", (2,))
    monkeypatch.setattr(throughput, "SECONDS", 0)


def bench(*words, status=0):
    run = CliRunner().invoke(app, ["bench", *map(str, words)], catch_exceptions=False, env={"COLUMNS": "500"})
    assert run.exit_code == status, run.output
    return run.output


def table(text):
    """Returns the cells of the report's first table, by figure and column."""
    head, _, *rows = (line[2:-2].split(" | ") for line in text.split("\n\n")[1].splitlines())
    return {row[1]: {name: cell for name, cell in zip(head[2:], row[2:], strict=True) if cell} for row in rows}


@contextmanager
def other_server(answer, refused_field=None):
    """Runs a foreign server, and yields its URL and the list of requests that it receives.

    The server speaks HTTP/1.0, sends no content length, and accepts up to 16 questions.
    """
    seen = []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["content-length"])))
            seen.append((self.path, body))
            self.send_response(200 if len(body["questions"]) <= 16 and refused_field not in body else 422)
            self.end_headers()
            reply = {"model": "<b>|\x1b", "answers": dict.fromkeys(body["questions"], answer)}
            self.wfile.write(json.dumps(reply).encode())

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}", seen
        finally:
            server.shutdown()


def test_a_model_is_benchmarked_without_a_subcommand(tiny, monkeypatch):
    monkeypatch.setattr(starting, "settle_interpreter", lambda: None)
    figures = table(bench("--platform", "cpu", tiny, "--workload", "tokens-256,text-1", "--part", "engine"))
    assert list(figures) == ["text-1", "tokens-256"]
    assert "'text-2' is not one of" in bench(tiny, "--workload", "text-2", status=2)
    assert "--soak SECONDS" in bench(tiny, "--part", "soak", status=2)


def test_the_log_has_the_figures_and_no_line_for_each_request(tiny, monkeypatch, caplog):
    monkeypatch.setattr(starting, "settle_interpreter", lambda: None)
    caplog.set_level("INFO", "oneread")
    bench("--platform", "cpu", tiny, "--workload", "text-1", "--part", "http")
    assert "text-1, http:" in caplog.text
    assert "POST" not in caplog.text


def test_a_table_is_timed_against_the_engine_and_measured_without_one(tiny, tmp_path, monkeypatch):
    monkeypatch.setattr(starting, "settle_interpreter", lambda: None)
    bench("--platform", "cpu", tiny, "--workload", "text-1", "--part", "table", "--rows", 2, "--out", tmp_path / "a")
    rates = table(bench("report", tmp_path / "a"))
    [cell] = rates["a table of 2 rows against the engine's throughput: rows/s"].values()
    assert re.fullmatch(r"[\d.,]+ against [\d.,]+ \(\d+%\)", cell)

    monkeypatch.setattr(tables, "ProcessPoolExecutor", lambda *_: ThreadPoolExecutor(1))  # A new process imports torch.
    figures = json.loads(re.search("{.*}", bench("table", "--rows", 30))[0])
    assert list(figures) == ["rows", "peak_mib", "mib_above_start", "rows_per_cpu_second"]
    assert figures["rows"] == 30


def test_a_url_needs_no_model_and_its_key_is_not_recorded(engine, tmp_path):
    with serving_in_background(engine.core, Settings(api_keys=["sesame"])) as port:
        flags = f"--url=http://127.0.0.1:{port}/v1", "--workload", "text-1", "--out", tmp_path / "out.json"
        with pytest.raises(ServerError, match="401"):
            bench(*flags)
        assert list(table(bench(*flags, "--api-key", "sesame"))) == ["text-1", "tokens/s, 2 clients"]
    assert "sesame" not in (tmp_path / "out.json").read_text()


def test_another_server_gets_new_states_and_may_refuse_a_workload():
    flags = "--workload", "text-1,text-64,cached-4096", "--name", "theirs", "--device", "a GPU"
    with other_server({"noul": 0.5}) as (url, seen):
        text = bench("--url", f"{url}/api/v1/systemone", *flags)
    cells = {name: row["theirs over HTTP, a GPU"] for name, row in table(text).items()}
    assert cells["text-64"] == "refused"
    assert [name for name, cell in cells.items() if "warm" in cell] == ["cached-4096"]
    assert {path for path, _ in seen} == {"/api/v1/systemone"}
    states = [body["state"] for _, body in seen if body["state"].startswith("Incident") and len(body["state"]) < 4096]
    assert len(set(states)) == len(states) == 9
    assert r"\<b\>\|\\x1b" in text


def test_another_server_is_told_not_to_think_unless_it_refuses_that():
    for refused_field, modes in ((None, ["never"] * 6), ("think_mode", ["never", *[None] * 6])):
        with other_server({"noul": 0.5}, refused_field) as (url, seen):
            assert list(table(bench("--url", url, "--workload", "ticket-http", "--part", "http"))) == ["ticket-http"]
        assert [body.get("think_mode") for _, body in seen] == modes
    assert "token by token" in bench("--url", url, "--workload", "thoughts-1", status=2)


def test_failed_questions_are_not_timed():
    with other_server({"error": "no"}) as (url, _), pytest.raises(ServerError, match="answered 0 of 1"):
        bench("--url", url)


@pytest.mark.parametrize("url", ["127.0.0.1:1", "http://127.0.0.1:x", "http://a:b@127.0.0.1:1"])
def test_a_bad_url_is_a_usage_error(url):
    assert "Invalid value" in bench("--url", url, status=2)


def test_a_report_joins_vendors_and_labels_what_is_published_or_warm(tmp_path):
    other = json.loads(FIRST_FILE.read_text())
    other["conditions"] |= {"model": "vllm-sr/d3-turbo", "device": "MI300X", "quantization": "int8"}
    timings = {"engine": {"calls": 20, "p50_ms": 1, "p90_ms": 2, "max_ms": 3}}
    other["workloads"] += [{"name": "cached-4096", "computed_tokens": 48, "warm": True, "timings": timings}]
    (tmp_path / "other.json").write_text(json.dumps(other), "utf-16")

    figures = table(bench("report", FIRST_FILE, tmp_path / "other.json", "--charts", tmp_path))
    assert figures["text-1"] == {
        "oneread, bf16, NVIDIA H200": "36.4 / 37.5",
        "oneread, int8, MI300X": "36.4 / 37.5",
        "projections alone, bf16, NVIDIA H200": "27.9 / 28.3",
        "projections alone, int8, MI300X": "27.9 / 28.3",
        "transformers, bf16, NVIDIA H200": "183 / 209",
        "transformers, bf16, MI300X": "183 / 209",
        "vllm-sr, bf16, AMD MI325X, published": "59",
    }
    assert figures["cached-4096"] == {"oneread, int8, MI300X": "1.00 / 2.00 (warm, 48 tokens computed)"}
    assert len(Image.open(tmp_path / "speed-d3-turbo.png").getcolors(2**16)) > 7


def test_a_report_labels_each_figure_of_decoding(tmp_path):
    def timing(ms):
        return {"calls": 20, "p50_ms": ms, "p90_ms": ms + 1, "max_ms": ms + 2}

    run = json.loads(FIRST_FILE.read_text())
    model = "StartLux-Decision-v1.1-27B-AutoThink"
    run["conditions"]["model"] = model
    whole = {"context_tokens": 512, "generated_tokens": 256, "whole_tokens_per_s": 80}
    run["workloads"] = [
        {"name": "thoughts-64", "decoding": whole | {"thoughts": 64}},
        {"name": "thoughts-1", "decoding": whole | {"thoughts": 1, "step": timing(10), "step_tokens_per_s": 99}},
        {"name": "ticket-http", "timings": {"engine": timing(12), "http": timing(14)}},
    ]
    (tmp_path / "run.json").write_text(json.dumps(run))
    text = bench("report", tmp_path / "run.json", "--charts", tmp_path)
    assert [(label, *cells.values()) for label, cells in table(text).items()] == [
        ("ticket-http", "14.0 / 15.0", "17.4"),
        ("thoughts-1: ms a step, all decoding", "10.0 / 11.0", "10.47"),
        ("thoughts-1: tokens/s, all decoding", "99.0", "95"),
        ("thoughts-64: ms a step, all decoding", "never all at once", "16.7"),
        ("thoughts-64: tokens/s, all decoding", "never all at once", "3,832"),
    ]
    assert "| thoughts-1: tokens/s over the whole calls | 80.0 |" in text
    assert "| ticket-http: ms in process | 12.0 / 13.0 |" in text
    assert (tmp_path / f"speed-{model}.png").exists()


def test_the_stored_results_open():
    assert "text-255" in table(bench("report", *Path(__file__).parents[2].glob("bench/results/*.json")))


@pytest.mark.parametrize(
    ("content", "cause"),
    [("{", "not JSON"), ("[]", "the whole"), ('{"format": "oneread-bench", "format_version": 2}', "format_version")],
)
def test_a_file_of_another_kind_is_named(tmp_path, content, cause):
    (tmp_path / "odd.json").write_text(content)
    message = bench("report", tmp_path / "odd.json", status=2)
    assert "odd.json" in message
    assert cause in message
