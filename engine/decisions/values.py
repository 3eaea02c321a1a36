"""Strict JSON, in both directions: callers' bytes to values, and values to prompt text."""

import json
from collections import Counter
from typing import Any, NoReturn

from .errors import RequestError


def parse_json(data: bytes) -> Any:
    """UTF-8, UTF-16 or UTF-32, with or without a byte-order mark."""
    try:
        return json.loads(data, object_pairs_hook=_unique_keys, parse_constant=_refuse_constant)
    except UnicodeDecodeError as error:
        raise RequestError(f"the request is not Unicode text at byte {error.start}; save it as UTF-8") from error
    except ValueError as error:
        raise RequestError(f"the request is not valid JSON: {error}") from error
    except RecursionError as error:
        raise RequestError("the request is nested too deeply") from error


def as_text(value: Any) -> str:
    """A string as it is, and anything else as JSON. Raises ValueError for what JSON cannot hold."""
    try:
        text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, allow_nan=False)
        text.encode()
    except UnicodeEncodeError as error:
        raise ValueError(f"it holds the lone surrogate {error.object[error.start]!a}") from error
    except TypeError as error:
        raise ValueError(str(error)) from error
    except RecursionError as error:
        raise ValueError("it is nested too deeply") from error
    return text


def _unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Keeping only the last of two equal keys would drop a question or an option unseen."""
    unique = dict(pairs)
    if len(unique) < len(pairs):
        [(key, _)] = Counter(key for key, _ in pairs).most_common(1)
        raise ValueError(f"the key {key!r:.80} appears twice in one object")
    return unique


def _refuse_constant(name: str) -> NoReturn:
    raise ValueError(f"{name} is not a JSON number")
