"""The files that oneread keeps between runs: compiled kernels and tuning tables."""

import hashlib
import logging
import uuid
from collections.abc import Callable
from pathlib import Path

from platformdirs import user_cache_path

log = logging.getLogger(__name__)


def cache_folder() -> Path:
    return user_cache_path("oneread")


def compiled_once(kind: str, inputs: object, build: Callable[[], bytes]) -> bytes:
    """`inputs` is all that decides the code: the source, the options and the compiler's version."""
    path = cache_folder() / kind / hashlib.sha256(repr(inputs).encode()).hexdigest()
    if path.is_file():
        return path.read_bytes()
    code = build()
    try:
        write_whole(path, code)
    except OSError as error:
        log.warning("A compiled kernel cannot be kept, so every start will compile it again: %s", error)
    return code


def write_whole(path: Path, content: bytes) -> None:
    """Another process sees the old file or the new one, and never a part."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_suffix(f".{uuid.uuid4().hex}")
    try:
        draft.write_bytes(content)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
