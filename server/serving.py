"""Running the app under uvicorn: binding the socket, waiting for a stop signal, and draining."""

import ipaddress
import logging
import signal
import socket
import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager

import uvicorn

from oneread.engine import EngineCore
from oneread.errors import StartupError

from .access import Access
from .app import App
from .backend import Backend
from .connection import Connection
from .local import LocalBackend
from .routes import all_routes
from .service import Service
from .settings import Settings

KEEP_ALIVE_SECONDS = 75  # This is longer than the 30 s for which the SDKs keep an idle connection.
# uvloop accepts one connection from each listener in an iteration of its loop. In a burst the iterations are long, and
# a health check would wait behind every other new connection. So uvloop gets this many copies of the listener.
ACCEPTS_PER_ITERATION = 32
OPEN_FILES = 10_240  # macOS allows no more.
STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)

log = logging.getLogger(__name__)


def serve(starting: AbstractContextManager[Backend], host: str, port: int, settings: Settings) -> None:
    """Serve until SIGINT or SIGTERM. Entering `starting` loads the model, and the health routes answer meanwhile."""
    _allow_many_connections()
    service = Service(settings)
    # The engines close last, after the listener has finished the requests in flight.
    with ExitStack() as engines, listening(service, host, port) as (address, port):
        if not ipaddress.ip_address(address).is_loopback and not settings.api_keys:
            log.warning("Anyone who can reach %s can use this server. Pass --api-key to require a key.", host)
        if "*" in settings.allowed_origins and not settings.api_keys:
            log.warning("Any web page can use this server. Name the allowed origins, or pass --api-key.")
        backend = engines.enter_context(starting)
        with _stop_signal() as stop:
            service.attach(backend)
            log.info("Serving on http://%s:%d", f"[{address}]" if ":" in address else address, port)
            while not stop.wait(0.2):  # A signal delivered to another thread would not wake a wait with no timeout.
                pass
        log.info("Finishing %d request(s), for up to %d s.", service.requests.held, settings.shutdown_grace_seconds)


@contextmanager
def serving_in_background(
    engine: EngineCore, settings: Settings | None = None, others: Sequence[EngineCore] = ()
) -> Iterator[int]:
    """Serve the engine, and any `others` beside it, on a free loopback port. Yield the port's number."""
    service = Service(settings or Settings())
    service.attach(LocalBackend([engine, *others], service.settings))
    with listening(service, "127.0.0.1", 0) as (_, port):
        yield port


@contextmanager
def listening(service: Service, host: str, port: int) -> Iterator[tuple[str, int]]:
    """Run uvicorn in a thread and yield its address. On exit, stop accepting and finish the requests in flight."""
    with _bound(host, port) as listener, ExitStack() as copies:
        address = listener.getsockname()[:2]
        access = Access(service.settings, is_loopback=ipaddress.ip_address(address[0]).is_loopback)
        app = App(all_routes(service), access, service.metrics)
        server = uvicorn.Server(_config(app, service.settings))
        listeners = [listener, *(copies.enter_context(listener.dup()) for _ in range(ACCEPTS_PER_ITERATION - 1))]
        thread = threading.Thread(target=server.run, args=(listeners,), name="oneread-server", daemon=True)
        thread.start()
        try:
            yield address
        finally:
            service.draining = True
            server.should_exit = True
            thread.join()
            app.access_log.flush()


def _config(app: App, settings: Settings) -> uvicorn.Config:
    return uvicorn.Config(
        app,
        http=Connection,
        log_config=None,
        access_log=False,
        lifespan="off",
        ws="none",
        proxy_headers=False,
        server_header=False,
        timeout_keep_alive=KEEP_ALIVE_SECONDS,
        timeout_graceful_shutdown=settings.shutdown_grace_seconds,
    )


def _allow_many_connections() -> None:
    """A shell's usual limit is 1,024 open files, which that many slow clients would use up."""
    if sys.platform != "win32":
        import resource

        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, OPEN_FILES)), hard))


def _bound(host: str, port: int) -> socket.socket:
    try:
        family, *_, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        listener = socket.create_server(address, family=family)
    except OSError as error:
        raise StartupError(f"cannot listen on {host} port {port}: {error.strerror}") from error
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # Accepted connections inherit the option.
    return listener


@contextmanager
def _stop_signal() -> Iterator[threading.Event]:
    """Only the first signal is caught, so a second one ends a slow drain."""
    stop = threading.Event()
    before = {number: signal.signal(number, lambda *_: stop.set()) for number in STOP_SIGNALS}
    try:
        yield stop
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
