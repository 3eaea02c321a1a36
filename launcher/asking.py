"""`oneread ask`, for one request and for a file of many. Each returns whether every question was answered."""

import json
import sys
from collections import deque
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing, nullcontext
from itertools import islice
from pathlib import Path
from typing import Any

from rich.console import Console
from tqdm import tqdm

from ..engine.decisions.errors import RequestError
from ..engine.decisions.request import Request
from ..engine.decisions.values import parse_json
from ..engine.engine import Engine
from ..engine.media.drawing import Drawing
from ..errors import StartupError
from ..server.dialects.system_one import plain
from .answer_files import Progress, failure, progress_in, record
from .display import answers_table
from .flags import EngineFlags
from .request_files import Line, request_lines

IN_FLIGHT = 32  # requests; enough to fill each pass

Extend = Callable[[dict[str, Any]], dict[str, Any]]
Outcome = tuple[Line, dict[str, Any]]


def extension(images: Sequence[Path], videos: Sequence[Path], long_context: bool) -> Extend:
    """What the flags add to each request. A field of the wrong type is left for the engine to name."""

    def extend(body: dict[str, Any]) -> dict[str, Any]:
        body = plain(body)
        for field, paths in (("images", images), ("videos", videos)):
            if paths and isinstance(sent := body.get(field) or [], list):
                body = {"state": None} | body | {field: sent + [path.absolute() for path in paths]}
        if long_context and isinstance(options := body.get("options") or {}, dict):
            body = body | {"options": options | {"long_context": True}}
        return body

    return extend


def ask_one(flags: EngineFlags, file: Path, extend: Extend, out: Path | None, draw: Path | None) -> bool:
    body = extend(parse_json(sys.stdin.buffer.read() if str(file) == "-" else file.read_bytes()))
    request = Request.parse(body, flags.max_questions, file.parent)  # refuse a bad file before the model loads
    drawing = Drawing(request, draw) if draw else None
    with flags.start() as engine:
        response = engine.respond(body, folder=file.parent)
    if out:
        out.write_text(json.dumps(response, indent=2) + "\n")
    elif sys.stdout.isatty():
        Console().print(answers_table(response))
    else:
        print(json.dumps(response, indent=2))
    if drawing:
        drawing.write(response["answers"])
    return failure(response) is None


def ask_many(flags: EngineFlags, file: Path, extend: Extend, out: Path | None) -> bool:
    total = sum(1 for _ in request_lines(file))
    if not total:
        raise RequestError(f"{file} holds no requests")
    done = progress_in(out, request_lines(file)) if out else Progress()
    failures = done.failures
    with flags.start() as engine, out.open("a", newline="\n") if out else nullcontext(sys.stdout) as sink:
        fingerprint = engine.card.conditions.fingerprint
        if done.fingerprint not in (None, fingerprint):
            raise StartupError(f"{out} is from another model, device or version. Delete it, or pass another --out.")
        if out and out.is_file():
            sink.truncate(done.size)
        if done.records:
            print(f"{out} already answers {done.records} of {total} requests.", file=sys.stderr)
        outcomes = in_order(engine, islice(request_lines(file), done.records, None), extend, file.parent)
        with closing(outcomes), tqdm(total=total, initial=done.records, unit=" requests", disable=None) as bar:
            for index, (line, outcome) in enumerate(outcomes, done.records):
                print(record(line, index, fingerprint, outcome), end="", file=sink, flush=True)
                if problem := failure(outcome):
                    bar.write(f"{file}, line {line.number}: {problem}", sys.stderr)
                    failures += 1
                bar.update()
    return not failures


def in_order(engine: Engine, lines: Iterator[Line], extend: Extend, folder: Path) -> Generator[Outcome, None, None]:
    def outcome(line: Line) -> Outcome:
        label = {}
        try:
            body = parse_json(line.content)
            label = {"id": body["id"]} if isinstance(body.get("id"), str | int) else {}
            return line, label | engine.respond(extend(body), folder=folder)
        except RequestError as error:
            return line, label | {"error": {"code": error.code, "message": str(error)}}

    pending: deque[Future[Outcome]] = deque()
    callers = ThreadPoolExecutor(IN_FLIGHT)
    try:
        for line in lines:
            pending.append(callers.submit(outcome, line))
            while pending and (len(pending) > 2 * IN_FLIGHT or pending[0].done()):
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        callers.shutdown(cancel_futures=True)
