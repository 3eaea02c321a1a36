"""The files that oneread keeps between runs: compiled kernels and tuning tables."""

import uuid
from pathlib import Path

from platformdirs import user_cache_path


def cache_folder() -> Path:
    return user_cache_path("oneread")


def write_whole(path: Path, content: bytes) -> None:
    """Another process sees the old file or the new one, and never a part."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_suffix(f".{uuid.uuid4().hex}")
    try:
        draft.write_bytes(content)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
