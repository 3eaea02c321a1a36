"""Running the app on a socket."""

import logging
import socket
import threading
from collections.abc import Iterator
from contextlib import contextmanager

import uvicorn

from ..engine.engine import Engine
from ..errors import StartupError
from .app import create_app

KEEP_ALIVE_SECONDS = 75  # longer than the 30 s for which the SDKs keep an idle connection

log = logging.getLogger(__name__)


def bind(host: str, port: int) -> socket.socket:
    """Claim the port before the model loads, so that a clash shows at once. It refuses connections until `serve`."""
    with _explained(host, port):
        family, kind, protocol, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        listener = socket.socket(family, kind, protocol)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(address)
    return listener


def serve(engine: Engine, listener: socket.socket) -> None:
    """Until SIGINT or SIGTERM."""
    host, port = listener.getsockname()[:2]
    with _explained(host, port):
        listener.listen()
    log.info("Serving on http://%s:%d", f"[{host}]" if ":" in host else host, port)
    _server(engine).run([listener])


@contextmanager
def serving_in_background(engine: Engine) -> Iterator[int]:
    """Serve on a free loopback port, and yield its number."""
    with bind("127.0.0.1", 0) as listener:
        listener.listen()
        server = _server(engine)
        thread = threading.Thread(target=server.run, args=([listener],), name="oneread-server")
        port = listener.getsockname()[1]
        thread.start()
        try:
            yield port
        finally:
            server.should_exit = True
            thread.join()


def _server(engine: Engine) -> uvicorn.Server:
    app = create_app(engine)
    return uvicorn.Server(uvicorn.Config(app, log_config=None, access_log=False, timeout_keep_alive=KEEP_ALIVE_SECONDS))


@contextmanager
def _explained(host: str, port: int) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise StartupError(f"cannot listen on {host} port {port}: {error.strerror}") from error
