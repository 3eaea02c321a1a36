"""A file of answers: one JSON record for each request, in order. An unfinished one can be carried on."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from ..errors import StartupError
from .request_files import Line

FORMAT, FORMAT_VERSION = "oneread-answers", 1
OPENING = f'{{"format": "{FORMAT}"'.encode()


class Progress(NamedTuple):
    """What a file already holds."""

    records: int = 0
    failures: int = 0
    size: int = 0  # in bytes, less a last record that was cut short
    fingerprint: str | None = None


def record(line: Line, index: int, fingerprint: str, outcome: dict[str, Any]) -> str:
    head = {"format": FORMAT, "format_version": FORMAT_VERSION, "index": index, "request": line.digest}
    return json.dumps(head | {"fingerprint": fingerprint} | outcome) + "\n"


def failure(outcome: dict[str, Any]) -> str | None:
    """The first thing that went wrong with a request or its questions."""
    if "error" in outcome:
        return str(outcome["error"]["message"])
    failed = (f"{name!r:.80}: {each['message']}" for name, each in outcome["answers"].items() if "error" in each)
    return next(failed, None)


def progress_in(path: Path, lines: Iterator[Line]) -> Progress:
    """Refuses any file that is not the start of the answers to these lines, so that nothing is ever overwritten."""
    done = Progress()
    if not path.is_file():
        return done
    with path.open("rb") as file:
        for text in file:
            if not text.endswith(b"\n") and OPENING.startswith(text[: len(OPENING)]):
                break
            try:
                stored, line = json.loads(text), next(lines, None)
                if (stored["format"], stored["format_version"]) != (FORMAT, FORMAT_VERSION):
                    raise ValueError(stored["format"])
                matches, failed = line is not None and stored["request"] == line.digest, failure(stored) is not None
                done = Progress(done.records + 1, done.failures + failed, done.size + len(text), stored["fingerprint"])
            except (ValueError, KeyError, TypeError) as error:
                raise StartupError(f"{path} is not a file of answers that this version can carry on") from error
            if not matches:
                raise StartupError(
                    f"record {done.records} of {path} answers a different request. Delete it, or pass another --out."
                )
    return done
