"""Helpers for tensor parallelism: a checkpoint that can be sharded, and ranks run as threads to compare op by op."""

import ipaddress
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from functools import partial, reduce

import psutil
import torch

from oneread.engine.checks.truncated_model import PAGES, SLOTS, _think, segment
from oneread.engine.parallel.worker_group import PROGRAM
from oneread.engine.runner.executor import Executor, RunnerConfig
from oneread.engine.runner.model_runner import ModelRunner
from oneread.engine.scheduler.cached_runner import CachedRunner
from oneread.ops.interface import Kernels
from oneread.ops.tables import Rows, Tokens
from oneread.ops.types import Int8Rows
from oneread.platforms.group import TensorParallelGroup

from . import startlux
from .media import data_url, photo, saved
from .requests import TICKET

# Four ranks get 64 input channels of each row-parallel projection, and two ranks share each KV head.
DIVISIBLE = {"intermediate_size": 256, "linear_num_key_heads": 4, "linear_num_value_heads": 8}
REQUESTS = {
    "text": TICKET | {"think_mode": "never"},
    "a long text": TICKET | {"state": " fan" * 300, "think_mode": "never"},
    "an image": TICKET | {"images": [data_url(saved(photo(64, 96, 0)))], "think_mode": "never"},
    "a thought": TICKET | {"think_mode": "always", "think_budget": 6, "return_thought": True},
}


def write_divisible(folder):
    return startlux.write(folder, "autothink", DIVISIBLE)


def untimed(value):
    """Removes the timings from a response. A response with thoughts reports how long they took."""
    if not isinstance(value, dict):
        return value
    return {key: untimed(child) for key, child in value.items() if key != "ms" and not key.endswith("_ms")}


def alive(processes):
    found = []
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            if process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
                found.append(process)
    return found


def ranks_under(process):
    found = []
    for child in alive(process.children(recursive=True)):
        with suppress(psutil.NoSuchProcess):
            found += [child] * (PROGRAM in child.cmdline())
    return found


def assert_on_loopback(process=None):
    """Checks that a process and its descendants use only loopback addresses, and returns those addresses.

    For pytest's own process only listening sockets count, since other tests may have connected to the model hub.
    """
    top = process or psutil.Process()
    sockets = [
        connection for member in [top, *alive(top.children(recursive=True))] for connection in member.net_connections()
    ]
    sockets = [connection for connection in sockets if process or connection.status == psutil.CONN_LISTEN]
    hosts = {
        end.ip.removeprefix("::ffff:") for connection in sockets for end in (connection.laddr, connection.raddr) if end
    }
    assert [host for host in hosts if not ipaddress.ip_address(host).is_loopback] == []
    return hosts


def first_difference(model, platform, ranks, lengths=(70, 21), thoughts=True):
    """Describes the first op of a prefill or a decode step in which a rank's bits differ from one device's, if any."""
    whole = _trace(model, platform, lengths, thoughts)
    rendezvous = _Rendezvous(ranks)
    with ThreadPoolExecutor(ranks) as pool:
        platforms = [replace(platform, group=_ThreadGroup(rank, rendezvous)) for rank in range(ranks)]
        runs = [
            pool.submit(rendezvous.run, partial(_trace, model, rank_platform, lengths, thoughts))
            for rank_platform in platforms
        ]
    for error in (run.exception() for run in runs):
        if error and not isinstance(error, threading.BrokenBarrierError):
            raise error
    assert len(whole) > 10
    for index, ((op, expected), *parts) in enumerate(zip(whole, *(run.result() for run in runs), strict=True)):
        for rank, (_, actual) in enumerate(parts):
            if strays := len(actual - expected):
                return f"op {index}, {op}: {strays} of rank {rank}'s {len(actual)} columns are not one device's"
    return None


class _Rendezvous:
    """A barrier under which one thread runs at a time, since neither kernel interpreter is thread-safe."""

    def __init__(self, size):
        self.lock = threading.Lock()
        self.barrier = threading.Barrier(size)
        self.tensors = [None] * size

    def run(self, work):
        with self.lock:
            try:
                return work()
            except BaseException:
                self.barrier.abort()
                raise

    def wait(self):
        self.lock.release()
        try:
            self.barrier.wait()
        finally:
            self.lock.acquire()


class _ThreadGroup(TensorParallelGroup):
    def __init__(self, rank, rendezvous):
        super().__init__(rank, len(rendezvous.tensors))
        self.rendezvous = rendezvous
        self.all_reduce = partial(self._reduce, torch.add)
        self.all_reduce_max = partial(self._reduce, torch.maximum)

    def _reduce(self, combine, tensor):
        self.rendezvous.tensors[self.rank] = tensor.clone()
        self.rendezvous.wait()
        tensor.copy_(reduce(combine, self.rendezvous.tensors))
        self.rendezvous.wait()


def _trace(model, platform, lengths, thoughts):
    """Returns each op's name and the set of its output's columns. A rank's columns must all be among one device's."""
    trace = []

    def record(op, *arguments, **launch):
        result = getattr(platform.kernels, op)(*arguments, **launch)
        rows = next((argument for argument in arguments if isinstance(argument, Rows | Tokens)), None)
        rows = getattr(rows, "rows", rows)
        is_rank = platform.group is not None
        only_finds_scales = is_rank and op in ("quantise", "gated_norm_int8") and arguments[-1] is rows
        if rows and int(rows.count) and not only_finds_scales and not (op == "linear" and arguments[4] == "partial"):
            name = f"linear {arguments[4]} {tuple(arguments[3].shape)}" if op == "linear" else op
            output = arguments[3] if op == "linear" else result
            live = int(rows.count)
            if op == "attention":  # It writes only the chunks that it is given, and the last layer's leave some out.
                output = torch.cat([output[:0], *(output[chunk] for chunk in rows.slices())])
                live = len(output)
            trace.append((f"{name} of {live} rows", _columns(output, live) if live else set()))
        return result

    def watched(op, source):
        def kernel(*arguments, **launch):
            return record(op, *arguments, **launch)

        kernel.source = source
        return kernel

    kernels = Kernels(**{op: watched(op, source) for op, source in platform.kernels.sources().items()})
    decoder = model._decoder(replace(platform, kernels=kernels))
    runner = ModelRunner(
        _ExecutorWithoutWarmUp(decoder, RunnerConfig(128, slots=SLOTS, pages=PAGES, thoughts=2 * thoughts))
    )
    cached = CachedRunner(runner)
    state, question = lengths
    cached.logits([segment(state, children=(segment(question, state),))])
    if thoughts:
        _think(cached, [3, 9])
    return trace


class _ExecutorWithoutWarmUp(Executor):
    def _warm_up(self):
        pass


def _columns(output, live):
    if isinstance(output, Int8Rows):
        return _columns(output.values, live * output.planes) | _columns(output.scales, live)
    return {column.tobytes() for column in output[:live].reshape(live, -1).T.float().cpu().numpy()}
