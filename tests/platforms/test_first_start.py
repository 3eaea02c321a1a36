"""An engine's first start tunes once, under a lock and within a deadline, and serves whatever becomes of that."""

import json
import logging
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import psutil
import pytest
from typer.testing import CliRunner

from oneread import Engine
from oneread.engine.batching.buckets import make_buckets
from oneread.engine.loading import Model
from oneread.engine.model.gemm_shapes import gemm_shapes
from oneread.engine.parallel.worker_group import WorkerGroup
from oneread.launcher.cli import app
from oneread.platforms import first_start
from oneread.platforms.first_start import plan_steps, tune_once
from oneread.platforms.gemms import GemmShape
from oneread.platforms.tuning import Dropped
from oneread.platforms.tuning_table import TuningTable, own_path
from support import fake_gpu
from support.fake_gpu import DEVICE, HARDWARE
from support.requests import TICKET

SHAPES = [GemmShape("int8", "swiglu", 128, 64), GemmShape("int8", "add", 64, 64)]
TIMES = {64: {"cuda quick": 5.0}}
CHILD = """
import os, pickle, sys
from multiprocessing.connection import Connection
connection = Connection(int(sys.argv[1]))
with open({runs!r}, "a") as runs:
    print(os.getpid(), file=runs)
connection.recv_bytes()
for reply in {replies!r}:
    connection.send_bytes(reply)
{ending}
"""


@pytest.fixture(autouse=True)
def tuning_is_on(tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr("oneread.engine.tuning.tune_once", tune_once)
    caplog.set_level("INFO", "oneread")


@pytest.fixture
def child(tmp_path, monkeypatch):
    """Returns a function that scripts the tuning process. That returns a function which lists the ids of its runs."""
    runs = tmp_path / "runs"
    runs.touch()
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(first_start, "PROGRAM", "scripted_child")

    def script(*replies, ending="connection.poll(None)"):
        source = CHILD.format(runs=str(runs), replies=list(map(pickle.dumps, replies)), ending=ending)
        (tmp_path / "scripted_child.py").write_text(source)
        return lambda: list(map(int, runs.read_text().split()))

    return script


def untuned_gemms():
    return fake_gpu.kernels(None, (), TuningTable.for_device(*DEVICE.table_names)).linear


def start(gemms=None, row_counts=(64,)):
    """Does what a start does. Returns the GEMM that each shape then gets."""
    gemms = gemms or untuned_gemms()
    tune_once(gemms, DEVICE, (), SHAPES, row_counts)
    return [gemms.choose(shape, 64).name for shape in SHAPES]


def warnings(caplog):
    return [record.message for record in caplog.records if record.levelno >= logging.WARNING]


def test_the_first_start_tunes_and_keeps_the_bits_and_the_fingerprint(tiny, monkeypatch, caplog):
    fake_gpu.install(monkeypatch)
    monkeypatch.setattr(first_start, "PROGRAM", "support.fake_gpu")
    monkeypatch.setattr("oneread.engine.tuning._row_counts", lambda max_rows: [64, 192, 256])

    def serve(**settings):
        caplog.clear()
        with Engine(tiny, quantization="int8", **settings) as engine:
            core = engine.core
            shapes = gemm_shapes(core.model.config, "int8")
            chosen = {core.platform.kernels.linear.choose(shape, 192).name for shape in shapes}
            return chosen, engine.system_one(**TICKET)["answers"], core.info.conditions.fingerprint

    chosen, *untuned = serve(tune=False)
    assert chosen == {"triton default"}
    assert not own_path(HARDWARE).exists()

    assert serve() == ({"cuda quick"}, *untuned)
    assert sum(warning.startswith("cuda wrong lacks the bits") for warning in warnings(caplog)) == 7
    assert "14 of 14 steps" in caplog.text
    at_each_row_count = {rows: {"triton default": 9, "cuda quick": 5} for rows in (64, 192, 256)}
    assert list(TuningTable.for_device(HARDWARE).shapes.values()) == [at_each_row_count] * 7

    assert serve() == ({"cuda quick"}, *untuned)
    assert "Tuning" not in caplog.text


@pytest.mark.parametrize(("ranks", "first_to_take_memory"), [(1, (Model, "load")), (2, (WorkerGroup, "starting"))])
def test_a_ranks_shapes_are_tuned_before_any_rank_loads(tiny, engine, monkeypatch, ranks, first_to_take_memory):
    fake_gpu.install(monkeypatch)
    tuned = mock.Mock()
    monkeypatch.setattr("oneread.engine.tuning.tune_once", tuned)
    monkeypatch.setattr("oneread.engine.loading.check_split", mock.Mock())
    monkeypatch.setattr(*first_to_take_memory, mock.Mock(side_effect=KeyboardInterrupt))
    monkeypatch.setattr("tempfile.tempdir", str(tiny.parent))
    with pytest.raises(KeyboardInterrupt):
        Engine(tiny, quantization="int8", tensor_parallel_size=ranks, max_num_batched_tokens=64)
    *_, shapes, row_counts = tuned.call_args.args
    assert shapes == gemm_shapes(engine.core.model.config, "int8", ranks)
    assert max(row_counts) == 4096


@pytest.mark.parametrize(
    ("words", "tunes"),
    [
        (["ask", "{model}", "{request}"], True),
        (["ask", "{model}", "{request}", "--no-tune"], False),
        (["check", "{model}", "--quantization=int8", "--requests", "{request}"], False),
    ],
)
def test_which_commands_tune(tiny, tmp_path, monkeypatch, words, tunes):
    configs = []

    def stop(config, *_):
        configs.append(config)
        raise KeyboardInterrupt

    monkeypatch.setattr("oneread.engine.starting.tune_at_first_start", stop)
    request = tmp_path / "request.json"
    request.write_text(json.dumps(TICKET))
    CliRunner().invoke(app, [word.format(model=tiny, request=request) for word in words])
    assert [config.tune for config in configs] == [tunes]


def test_every_shape_gets_the_whole_range_of_rows_before_any_gets_more():
    row_counts = [bucket.rows for bucket in make_buckets(5000)]
    steps = plan_steps(SHAPES, row_counts)
    assert [step.shape for step in steps] == SHAPES * 3
    coarse, small, large = (step.row_counts for step in steps[::2])
    assert coarse == [64, 128, 256, 512, 1024, 2048, 4096, 5000]
    assert max(small) < 1024 < min(large)
    assert sorted(coarse + small + large) == row_counts


def test_only_the_shapes_that_no_table_has_are_tuned(child):
    TuningTable(device=HARDWARE, shapes={str(SHAPES[0]): {64: {"cuda wrong": 1}}}).store()
    child(TIMES)
    assert start() == ["cuda wrong", "cuda quick"]


def time_runs_out_after(replies, monkeypatch):
    """Moves the deadline into the past once that many replies have come."""
    receive = first_start._receive
    remaining = iter(range(replies))
    monkeypatch.setattr(
        first_start,
        "_receive",
        lambda connection, deadline: receive(connection, deadline * (next(remaining, None) is not None)),
    )


@pytest.mark.parametrize(
    ("replies", "ending", "warning"),
    [
        ([TIMES], "connection.poll(None)", "ran out of time after 1 of 2 steps"),
        ([TIMES], "os.kill(os.getpid(), 9)", "Tuning failed (its process ended)"),
        ([TIMES, "OutOfMemoryError: no room"], "", "Tuning failed (OutOfMemoryError: no room)"),
    ],
)
def test_what_was_done_is_kept_and_nothing_is_tried_again(child, monkeypatch, caplog, replies, ending, warning):
    runs = child(*replies, ending=ending)
    if "time" in warning:
        time_runs_out_after(1, monkeypatch)
    assert [start(), start()] == [["cuda quick", "triton default"]] * 2
    [logged] = warnings(caplog)
    assert warning in logged
    [pid] = runs()
    assert not psutil.pid_exists(pid)


def test_a_candidate_that_is_dropped_in_an_unfinished_step_leaves_the_table(child):
    child(TIMES, TIMES, Dropped("cuda quick", "lacks the bits"), ending="")
    assert start(row_counts=(64, 192, 256)) == ["triton default", "cuda quick"]


def test_an_interrupted_start_ends_the_child_and_the_next_start_tunes(child, monkeypatch):
    runs = child(TIMES, TIMES)
    with monkeypatch.context() as patch:
        patch.setattr(first_start, "_receive", lambda connection, deadline: (connection.recv(), interrupt()))
        with pytest.raises(KeyboardInterrupt):
            start()
    assert not psutil.pid_exists(runs()[0])
    assert start() == ["cuda quick"] * 2


def interrupt():
    raise KeyboardInterrupt


@pytest.mark.parametrize("unwritable", ["folder", "table"])
def test_no_time_is_spent_on_a_table_that_cannot_be_stored(child, tmp_path, monkeypatch, caplog, unwritable):
    runs = child(TIMES, TIMES)
    if unwritable == "folder":
        (tmp_path / "cache").write_text("a file where the folder should be")
    else:
        monkeypatch.setattr("oneread.platforms.tuning_table.write_whole", mock.Mock(side_effect=PermissionError))
    assert start() == ["triton default"] * 2
    [warning] = warnings(caplog)
    assert "chosen by estimate" in warning
    assert runs() == []


def test_a_second_start_waits_for_the_lock_and_then_reads_the_table(child, monkeypatch):
    runs = child()
    is_waiting = threading.Event()
    monkeypatch.setattr(first_start.log, "info", lambda *_: is_waiting.set())
    with ThreadPoolExecutor() as pool, first_start._locked(HARDWARE):
        second = pool.submit(start)
        assert is_waiting.wait(60)
        TuningTable(device=HARDWARE, shapes=dict.fromkeys(map(str, SHAPES), TIMES)).store()
    assert second.result() == ["cuda quick"] * 2
    assert runs() == []


def test_a_lock_that_is_never_freed_does_not_stop_a_start(child, monkeypatch, caplog):
    runs = child(TIMES, TIMES)
    monkeypatch.setattr(first_start, "LOCK_SECONDS", 0)
    with ThreadPoolExecutor() as pool, first_start._locked(HARDWARE):
        assert pool.submit(start).result() == ["triton default"] * 2
    assert len(warnings(caplog)) == 1
    assert runs() == []
    assert start() == ["cuda quick"] * 2


def test_an_empty_entry_hides_no_shipped_one():
    shipped = TuningTable.for_device("NVIDIA H200").shapes
    TuningTable(device="NVIDIA H200", shapes={shape: {} for shape in shipped}).store()
    assert TuningTable.for_device("NVIDIA H200").shapes == shipped


@pytest.mark.gpu
def test_a_real_first_start(tiny, caplog):
    def serve(**settings):
        caplog.clear()
        with Engine(tiny, quantization="int8", max_num_batched_tokens=256, **settings) as engine:
            is_tuned = engine.core.platform.kernels.linear.is_tuned("int8")
            return is_tuned, engine.system_one(**TICKET)["answers"], engine.core.info.conditions.fingerprint

    is_tuned, *untuned = serve(tune=False)
    assert not is_tuned
    with mock.patch("oneread.engine.tuning._row_counts", return_value=[64, 192, 256]):
        assert serve() == (True, *untuned)
    assert [warning for warning in warnings(caplog) if "Tuning failed" in warning or "left out" in warning] == []
    [stored] = own_path("").parent.glob("*.json")
    assert "triton" in stored.read_text()
    assert "vendor" not in stored.read_text()
    assert serve() == (True, *untuned)
    assert "Tuning" not in caplog.text
