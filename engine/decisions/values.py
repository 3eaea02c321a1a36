"""Strict JSON, in both directions: callers' bytes to values, and values to prompt text."""

import json
from collections import Counter
from contextlib import suppress
from typing import Any, NoReturn

import jiter

from .errors import RequestError

MAX_DEPTH = 64  # of objects and arrays within one value
MAX_VALUES = 2**20  # more would be slow to parse, and is more than any request may have in tokens
MAX_CHARACTERS = 2**22  # in all of a request's texts together


class NotText(Exception):
    """A value is neither text nor strict JSON."""


def parse_json(data: bytes) -> dict[str, Any]:
    """A request's fields, from UTF-8, UTF-16 or UTF-32, with or without a byte-order mark."""
    if len(data) > MAX_VALUES and sum(map(data.count, b",[{")) > MAX_VALUES:
        raise RequestError(f"the request has over {MAX_VALUES} commas and brackets, the limit", limit=MAX_VALUES)
    try:
        fields = _loads(data)
    except UnicodeDecodeError as error:
        raise RequestError(f"the request is not Unicode text at byte {error.start}; save it as UTF-8") from error
    except ValueError as error:
        raise RequestError(f"the request is not valid JSON: {error}") from error
    except RecursionError as error:
        raise RequestError(f"the request is nested more than {MAX_DEPTH} deep", limit=MAX_DEPTH) from error
    if not isinstance(fields, dict):
        raise RequestError("a request is a JSON object with a state and questions")
    return fields


def as_text(value: Any, marked: bool = False) -> str:
    """A string as it is, and anything else as JSON. Only `marked` text may hold lone surrogates."""
    try:
        text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, allow_nan=False)
        if not marked:
            text.encode()
    except UnicodeEncodeError as error:
        raise NotText(f"it holds the lone surrogate {error.object[error.start]!a}") from error
    except (TypeError, ValueError) as error:
        raise NotText(str(error)) from error
    except RecursionError as error:
        raise NotText(f"it is nested more than {MAX_DEPTH} deep") from error
    if _too_deep(value):
        raise NotText(f"it is nested more than {MAX_DEPTH} deep")
    return text


def check_characters(count: int) -> None:
    if count > MAX_CHARACTERS:
        problem = f"the request's text has at least {count} characters, over the limit of {MAX_CHARACTERS}"
        raise RequestError(problem, code="max_length_exceeded", reason="request_characters", limit=MAX_CHARACTERS)


def _loads(data: bytes) -> Any:
    """jiter is twice as quick. The standard library reads the other encodings and lone surrogates, and names faults."""
    with suppress(ValueError):
        return jiter.from_json(data, allow_inf_nan=False, catch_duplicate_keys=True, cache_mode="keys")
    return json.loads(data, object_pairs_hook=_unique_keys, parse_constant=_refuse_constant)


def _too_deep(value: Any) -> bool:
    level = [value]
    for _ in range(MAX_DEPTH + 1):
        containers = [each for each in level if isinstance(each, (dict, list, tuple))]
        if not containers:
            return False
        level = [item for each in containers for item in (each.values() if isinstance(each, dict) else each)]
    return True


def _unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Keeping only the last of two equal keys would drop a question or an option unseen."""
    unique = dict(pairs)
    if len(unique) < len(pairs):
        [(key, _)] = Counter(key for key, _ in pairs).most_common(1)
        raise ValueError(f"the key {key!r:.80} appears twice in one object")
    return unique


def _refuse_constant(name: str) -> NoReturn:
    raise ValueError(f"{name} is not a JSON number")
