"""The routes."""

import time
from datetime import date

from fastapi import FastAPI, Request, Response

from ..engine.decisions.errors import RequestError
from ..engine.decisions.values import parse_json
from ..engine.engine import Engine
from ..version import __version__
from .models import listing, served_names
from .replies import error_reply, json_reply, refusal

MAX_BODY_BYTES = 48 * 2**20


def create_app(engine: Engine) -> FastAPI:
    app = FastAPI(title="oneread", version=__version__, docs_url=None, redoc_url=None)
    names, models = served_names(engine.card), listing(engine.card, loaded=date.today())

    @app.post("/v1/systemone")
    async def system_one(request: Request) -> Response:
        data = await _read_body(request)
        if data is None:
            return error_reply(413, "request_too_large", f"the body is over the limit of {MAX_BODY_BYTES} bytes")
        try:
            body = parse_json(data)
            if isinstance(body, dict) and body.get("model") not in (None, *names):
                return error_reply(404, "model_not_found", f"this server has {names[0]}, not {body['model']!r:.80}")
            started = time.perf_counter()
            answers = await engine.respond_async(body, strict=True)
            engine_ms = 1e3 * (time.perf_counter() - started)
        except RequestError as error:
            return refusal(error)
        reply = json_reply(answers)
        reply.headers["Server-Timing"] = f"engine;dur={engine_ms:.3f}"
        return reply

    @app.get("/v1/models")
    async def list_models() -> Response:
        return json_reply(models)

    @app.get("/health")
    async def health() -> Response:
        return json_reply({"status": "ready", "model": names[0]})

    return app


async def _read_body(request: Request) -> bytes | None:
    """None as soon as the body is known to be too large."""
    if int(request.headers.get("content-length", 0)) > MAX_BODY_BYTES:
        return None
    data = bytearray()
    async for piece in request.stream():
        data += piece
        if len(data) > MAX_BODY_BYTES:
            return None
    return bytes(data)
