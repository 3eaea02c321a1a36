"""The server in operation: API keys, overload, deadlines, health checks, faults and shutdown."""

import asyncio
import json
import logging
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, nullcontext

import pytest
import torch
from safetensors.torch import save_file

from oneread import Engine, StartupError
from oneread.engine.model.decoder import Decoder
from oneread.server import routes
from oneread.server.access import Access
from oneread.server.app import STARTS_PER_ITERATION, App
from oneread.server.local import LocalBackend, local_engines
from oneread.server.metrics import Metrics
from oneread.server.replies import json_reply
from oneread.server.service import Service
from oneread.server.serving import listening, serve
from oneread.server.settings import Settings
from support import checkpoints
from support.requests import TICKET
from support.serving import TIMEOUT, client_of, held_device, metric, served, until

ROUTE = "/v1/systemone"
QUEUED = 'oneread_queued{unit="tokens"}'


@pytest.fixture
def pool():
    with ThreadPoolExecutor(4) as pool:
        yield pool


def test_a_key_guards_all_but_health(engine):
    with served(engine, api_keys=["first", "sécond"]) as client:
        guarded = ["/", "/metrics", "/openapi.json", "/v1/models", "/nowhere"]
        assert {client.get(path).status_code for path in guarded} == {401}
        assert {client.get(path).status_code for path in ("/health", "/health/live", "/ready", "/dom.js")} == {200}
        offers = ["Bearer first", "bearer sécond", "Bearer firs", "Bearer first2", "first", "Basic @", "Bearer"]
        replies = [client.post(ROUTE, json=TICKET, headers={"Authorization": offer.encode()}) for offer in offers]
        assert [reply.status_code for reply in replies] == [200, 200] + [401] * 5
        assert client.get("/", auth=("anyone", "first")).status_code == 200


@pytest.mark.parametrize("bound", [{"max_queue": 1}, {"max_queued_tokens": 10}], ids=str)
def test_overload_is_answered_at_once_with_a_retry_hint(engine, pool, bound):
    with served(engine, **bound) as client:
        with held_device() as prefills:
            first = pool.submit(client.post, ROUTE, json=TICKET)
            until(lambda: prefills)
            reply = client.post(ROUTE, json=TICKET)
            assert (reply.status_code, reply.headers["Retry-After"], reply.headers["retry-after-ms"]) == (
                529,
                "1",
                "1000",
            )
            assert client.get("/health").json() == {"status": "ready"}
        assert first.result().json() == client.post(ROUTE, json=TICKET).json() == engine.system_one(**TICKET)
        assert metric(client, 'oneread_requests_total{route="/v1/systemone",status="529"}') == 1
        assert metric(client, "oneread_questions_total") == 6


def test_metrics_count_what_the_prefix_cache_saves(client):
    def counts():
        return [metric(client, f"oneread_state_cache_{name}_total") for name in ("hits", "misses", "tokens_saved")]

    before = counts()
    request = TICKET | {"state": "metrics" + " fan" * 100}
    for _ in range(3):
        client.post(ROUTE, json=request)
    hits, misses, tokens = (now - then for now, then in zip(counts(), before, strict=True))
    assert (hits, misses) == (2, 1)
    assert tokens > 2 * 100


def test_a_health_check_and_another_key_do_not_wait_behind_a_burst():
    started = []

    async def answer(request):
        started.append(request.headers["authorization"])
        return json_reply({})

    async def send(_):
        pass

    def call(app, path, key):
        state = {"is_uploaded": True, "disconnected": None}
        headers = [(b"authorization", f"Bearer {key}".encode())]
        return app({"method": "GET", "path": path, "headers": headers, "state": state}, None, send)

    async def burst():
        table = dict.fromkeys([ROUTE, "/health"], routes.Route("GET", answer))
        app = App(table, Access(Settings(["flood", "other"]), is_loopback=True), Metrics())
        calls = [(ROUTE, "flood")] * 64 + [(ROUTE, "other"), ("/health", "health")]
        await asyncio.gather(*(call(app, *each) for each in calls))

    asyncio.run(burst())
    assert (started.index("Bearer health"), len(started)) == (STARTS_PER_ITERATION, 66)
    assert started.index("Bearer other") == STARTS_PER_ITERATION + 2


def test_work_is_dropped_when_its_deadline_passes_or_its_client_leaves(engine, pool):
    body = json.dumps(TICKET).encode()
    with served(engine) as client:
        with held_device() as prefills:
            first = pool.submit(client.post, ROUTE, json=TICKET)
            until(lambda: prefills)
            tokens = metric(client, QUEUED)
            assert client.post(ROUTE, json=TICKET | {"options": {"deadline_ms": 50}}).status_code == 504
            with socket.create_connection((client.base_url.host, client.base_url.port)) as leaver:
                leaver.sendall(
                    b"POST /v1/systemone HTTP/1.1\r\nHost: x\r\nContent-Length: %d\r\n\r\n%s" % (len(body), body)
                )
                until(lambda: metric(client, QUEUED) == 2 * tokens)
            until(lambda: metric(client, QUEUED) == tokens)
            waiting = list(engine.core.scheduler._arrivals)
            assert waiting
            until(lambda: all(job.future.cancelled() for job in waiting))
        assert first.result().json() == client.post(ROUTE, json=TICKET).json()


def test_health_while_loading_and_while_a_prefill_hangs(engine, pool):
    service = Service(Settings(forward_timeout_seconds=0.05))
    with listening(service, "127.0.0.1", 0) as (_, port), client_of(port) as client:

        def health():
            return tuple(
                (reply.status_code, reply.json()["status"]) for reply in map(client.get, ("/health", "/health/live"))
            )

        assert health() == ((503, "loading"), (200, "alive"))
        assert client.post(ROUTE, json=TICKET).headers["Retry-After"] == "5"
        service.attach(LocalBackend([engine.core], service.settings))
        with held_device():
            hung = pool.submit(client.post, ROUTE, json=TICKET)
            until(lambda: health() == ((503, "stalled"), (503, "stalled")))
            assert client.post(ROUTE, json=TICKET).status_code == 503
        assert hung.result().status_code == 200
        assert health() == ((200, "ready"), (200, "alive"))


def test_a_lost_device_fails_liveness_and_the_log_holds_no_state(tiny, monkeypatch, caplog):
    def lost(*_):
        raise RuntimeError(TICKET["state"]["note"])

    caplog.set_level(logging.DEBUG, "oneread")
    with Engine(tiny, platform="cpu") as engine, served(engine) as client:
        client.post(ROUTE, json=TICKET)
        client.post(ROUTE, json=TICKET | {"model": TICKET["state"]["note"]})
        monkeypatch.setattr(Decoder, "forward", lost)
        reply = client.post(ROUTE, json=TICKET)
        assert (reply.status_code, client.get("/health/live").json()) == (500, {"status": "failed"})
    assert f"{reply.headers['x-request-id']} failed with RuntimeError" in caplog.text
    assert "compressor" not in caplog.text + reply.text


def test_out_of_memory_fails_only_the_request_that_caused_it(engine, pool, monkeypatch):
    large = TICKET | {"state": " fan" * 800}
    forward = Decoder.forward

    def short_of_memory(decoder, hidden, batch):
        if sum(map(len, hidden)) > 800:
            raise torch.OutOfMemoryError
        return forward(decoder, hidden, batch)

    expected = engine.system_one(**TICKET)
    monkeypatch.setattr(Decoder, "forward", short_of_memory)
    with served(engine) as client:
        with held_device() as prefills:
            replies = [pool.submit(client.post, ROUTE, json=TICKET)]
            until(lambda: prefills)
            replies += [pool.submit(client.post, ROUTE, json=body) for body in (TICKET, large)]
            until(lambda: len(engine.core.scheduler._arrivals) == 2)
        *others, failed = (reply.result() for reply in replies)
        assert (failed.status_code, failed.json()["code"]) == (413, "out_of_memory")
        assert [reply.json() for reply in others] == [expected] * 2
        assert client.get("/health").status_code == 200


def test_stopping_finishes_the_requests_in_flight(engine, pool):
    service = Service(Settings())
    service.attach(LocalBackend([engine.core], service.settings))
    server = listening(service, "127.0.0.1", 0)
    with client_of(server.__enter__()[1]) as client:
        with held_device() as prefills:
            reply = pool.submit(client.post, ROUTE, json=TICKET)
            until(lambda: prefills)
            stopped = pool.submit(server.__exit__, None, None, None)
            until(lambda: service.status == "draining")
        assert reply.result().json() == engine.system_one(**TICKET)
        stopped.result()


def test_weights_that_give_no_finite_score_never_become_ready(tmp_path, caplog, monkeypatch):
    folder = checkpoints.write_d3(tmp_path / "model")
    save_file({"weight": torch.full((255, 128), torch.nan)}, folder / "readout.safetensors")
    with pytest.raises(StartupError, match="non-finite"):
        serve(local_engines(lambda: [Engine(folder, platform="cpu")], Settings()), "127.0.0.1", 0, Settings())
    assert "Anyone" not in caplog.text


@pytest.mark.parametrize("keys", [[], ["secret"]])
def test_a_public_address_with_no_key_is_warned_of(keys, caplog, monkeypatch):
    monkeypatch.setattr("oneread.server.serving.listening", lambda _, host, port: nullcontext((host, port)))
    with pytest.raises(StartupError):
        serve(local_engines(lambda: [Engine("./nowhere")], Settings()), "0.0.0.0", 0, Settings(keys))
    assert ("Anyone who can reach 0.0.0.0" in caplog.text) == (not keys)


def test_a_health_check_does_not_wait_behind_a_burst_of_new_connections(engine, monkeypatch, caplog):
    caplog.set_level("DEBUG", "oneread.server.access_log")
    holding = threading.Event()
    release = threading.Event()
    listing = routes.listing
    monkeypatch.setattr(routes, "listing", lambda *given: (holding.set(), release.wait(TIMEOUT), listing(*given))[-1])
    with served(engine) as client, ExitStack() as stack:

        def send(path):
            connection = stack.enter_context(socket.create_connection(("127.0.0.1", client.base_url.port), TIMEOUT))
            connection.sendall(f"GET {path} HTTP/1.1\r\nHost: test\r\n\r\n".encode())
            return connection

        connections = [send("/v1/models")]
        holding.wait(TIMEOUT)  # The event loop is blocked while the burst arrives.
        connections += [*(send("/v1/models") for _ in range(64)), send("/health")]
        release.set()
        assert all(connection.recv(12) == b"HTTP/1.1 200" for connection in connections)
    assert ["/health" in message for message in caplog.messages].index(True) < 24
