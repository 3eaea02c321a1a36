"""Reading a file of requests, one to a line, however it was saved."""

import hashlib
import json
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

SUFFIXES = (".jsonl", ".ndjson")


class Line(NamedTuple):
    number: int  # in the file, from 1
    content: bytes  # UTF-8, with no surrounding space

    @property
    def digest(self) -> str:
        return hashlib.sha256(self.content).hexdigest()[:16]


def request_lines(path: Path) -> Iterator[Line]:
    """Bytes that are not text spoil only their own line."""
    with path.open("rb") as file:
        encoding = json.detect_encoding(file.read(4))
    spoiled = "surrogateescape" if encoding.startswith("utf-8") else "backslashreplace"
    with path.open(encoding=encoding, errors=spoiled) as text:
        for number, line in enumerate(text, 1):
            # Joining files leaves byte-order marks between them, and DOS ends a file with Ctrl-Z.
            if content := line.strip(" \t\r\n\ufeff\x1a"):
                yield Line(number, content.encode(errors="surrogateescape"))
