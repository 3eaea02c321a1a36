"""Timing short requests that arrive at random while bulk clients keep the server busy.

The bulk first runs alone, and then beside the short requests. Each of the two phases begins and ends with an answer
to the bulk, so that its throughput is not blurred by requests that are part done.
"""

import math
import random
import sys
import threading
import time
from collections.abc import Iterator
from concurrent.futures import Executor, Future, ThreadPoolExecutor, wait
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from itertools import chain, islice
from queue import SimpleQueue

from oneread.engine import EngineCore
from oneread.server.serving import serving_in_background
from oneread.server.settings import Settings

from .client import DEFAULT_MODEL, Connection, Server
from .results import UnderLoad
from .timing import summarise
from .workloads import LONGEST, TOKENS_4096, Workload

ARRIVALS = 200
ARRIVALS_PER_SECOND = 5.0
ALONE_SHARE = 1 / 4  # The bulk runs alone for this part of the time that the arrivals take.
MAX_IN_FLIGHT = 1024  # short requests
RAMP_SECONDS = 1.0  # Many clients get this long to fill the queue, before anything is measured.
RETRY_SECONDS = 1.0  # A bulk client waits this long after a 529, as the server's Retry-After asks.
POLL_SECONDS = 0.002
SWITCH_SECONDS = 0.0002  # With Python's default, a reply could wait 5 ms while another thread writes a bulk state.
OVERLOADED = 529
BULK_KEY = "bulk"
OTHER_KEY = "other"
SMALL = "small"  # The name under which a second model is served.


@dataclass(frozen=True)
class Load:
    name: str
    workload: Workload
    clients: int
    short_key: str = BULK_KEY  # the key of the short requests


LOADS = (
    Load("load-4096", TOKENS_4096, clients=64),
    Load("load-flood", TOKENS_4096, clients=Settings.max_queue + 64, short_key=OTHER_KEY),
    Load("load-128k", LONGEST, clients=1),
)
TWO_MODELS = Load("load-two-models", TOKENS_4096, clients=64)  # The short requests go to a second, smaller model.


def time_under_load(
    engine: EngineCore,
    other_process: Executor,
    load: Load,
    short: Workload,
    arrivals: int,
    small: EngineCore | None = None,
) -> UnderLoad:
    """The bulk goes to `engine`. So do the short requests, unless a `small` model shares its device."""
    others = [small] if small else []
    settings = Settings(api_keys=(BULK_KEY, OTHER_KEY), served_model_names=["large", SMALL] if small else [])
    longest_step = 0.0
    with serving_in_background(engine, settings, others) as port:
        server = Server(f"http://127.0.0.1:{port}")
        running = other_process.submit(run_clients, server, load, short, arrivals, SMALL if small else server.model)
        while wait([running], POLL_SECONDS).not_done:
            longest_step = max(longest_step, *(each.status().step_seconds for each in (engine, *others)))
    found = {"longest_step_ms": round(longest_step * 1e3, 1), "small_model": small.info.name if small else None}
    return running.result().model_copy(update=found)


def run_clients(
    server: Server, load: Load, short: Workload, arrivals: int, short_model: str = DEFAULT_MODEL
) -> UnderLoad:
    """Send at least this many short requests. They go on arriving until the bulk's next answer."""
    bulk = _Bulk(replace(server, api_key=BULK_KEY), load)
    short_requests = _Arrivals(replace(server, api_key=load.short_key, model=short_model), short)
    short_requests.warm_up()
    with _quick_thread_switches(), bulk.running():
        if load.clients > 1:
            bulk.throughput_until(time.perf_counter() + RAMP_SECONDS)
        alone = bulk.throughput_until(time.perf_counter() + arrivals / ARRIVALS_PER_SECOND * ALONE_SHARE)
        with short_requests.arriving(arrivals) as last_arrival:
            beside = bulk.throughput_until(last_arrival)
    return UnderLoad(
        name=load.name,
        clients=load.clients,
        short=summarise(short_requests.seconds) if short_requests.seconds else None,
        short_refused=short_requests.refused,
        bulk_refused=bulk.refused,
        bulk_alone_per_s=round(alone, 4),
        bulk_beside_per_s=round(beside, 4),
    )


class _Bulk:
    """Clients that each send one request after another, always with a new state."""

    def __init__(self, server: Server, load: Load) -> None:
        self.refused = 0
        self._load = load
        self._connections = [Connection(server) for _ in range(load.clients)]
        self._bodies = map(server.encode, load.workload.requests())
        self._lock = threading.Lock()  # It guards `_bodies` and `refused`.
        self._stop = threading.Event()
        self._answers = SimpleQueue[float | Exception]()  # the moment of each answer, or what ended a client
        self._last_answer = 0.0

    @contextmanager
    def running(self) -> Iterator[None]:
        """At the end the clients hang up, so the server drops its queue and need not work through it."""
        self._last_answer = time.perf_counter()
        with ThreadPoolExecutor(len(self._connections)) as threads:
            clients = [threads.submit(self._run_client, connection) for connection in self._connections]
            try:
                yield
            finally:
                self._stop.set()
                while wait(clients, 0.05).not_done:
                    for connection in self._connections:
                        connection.interrupt()

    def throughput_until(self, moment: float) -> float:
        """Wait for the first answer after `moment`. Returns the answers a second since the last wait ended."""
        began = self._last_answer
        answers = 0
        while not answers or self._last_answer < moment:
            answer = self._answers.get()
            if isinstance(answer, Exception):
                raise answer
            self._last_answer = answer
            answers += 1
        return answers / (self._last_answer - began)

    def _run_client(self, connection: Connection) -> None:
        with closing(connection):
            try:
                while not self._stop.is_set():
                    self._ask(connection)
            except Exception as error:
                self._answers.put(error)

    def _ask(self, connection: Connection) -> None:
        with self._lock:
            body = next(self._bodies)
        while (reply := connection.call(body)).status == OVERLOADED:
            with self._lock:
                self.refused += 1
            if self._stop.wait(RETRY_SECONDS):
                return
        reply.answered(self._load.workload.questions)
        self._answers.put(time.perf_counter())


class _Arrivals:
    """A Poisson stream of requests. Each has a connection of its own, and does not wait for the one before it."""

    def __init__(self, server: Server, workload: Workload) -> None:
        self.seconds: list[float] = []  # from when each answered request was due, to its answer
        self.refused = 0
        self._server = server
        self._workload = workload
        self._bodies = map(server.encode, workload.requests())

    def warm_up(self) -> None:
        with closing(Connection(self._server)) as connection:
            connection.call(next(self._bodies)).answered(self._workload.questions)

    @contextmanager
    def arriving(self, count: int) -> Iterator[float]:
        """Send requests for the whole block, and then await their replies. Yields when request `count` is due."""
        due_times = _poisson(time.perf_counter())
        planned = list(islice(due_times, count))
        stop = threading.Event()
        ended = math.inf

        def send_all() -> list[Future[tuple[int, float]]]:
            calls = []
            for due in chain(planned, due_times):
                body = next(self._bodies)
                if stop.wait(due - time.perf_counter()) and due > ended:
                    break
                calls.append(threads.submit(self._call, body, due))
            return calls

        with ThreadPoolExecutor(MAX_IN_FLIGHT) as threads:
            sender = threads.submit(send_all)
            try:
                yield planned[-1]
            finally:
                ended = time.perf_counter()
                stop.set()
            for status, seconds in (call.result() for call in sender.result()):
                if status == OVERLOADED:
                    self.refused += 1
                else:
                    self.seconds.append(seconds)

    def _call(self, body: bytes, due: float) -> tuple[int, float]:
        with closing(Connection(self._server)) as connection:
            reply = connection.call(body)
            seconds = time.perf_counter() - due
        if reply.status != OVERLOADED:
            reply.answered(self._workload.questions)
        return reply.status, seconds


def _poisson(start: float) -> Iterator[float]:
    """The moments of the arrivals. The seed is fixed, so that every run has the same bursts."""
    generator = random.Random(0)
    moment = start
    while True:
        moment += generator.expovariate(ARRIVALS_PER_SECOND)
        yield moment


@contextmanager
def _quick_thread_switches() -> Iterator[None]:
    before = sys.getswitchinterval()
    sys.setswitchinterval(SWITCH_SECONDS)
    try:
        yield
    finally:
        sys.setswitchinterval(before)
