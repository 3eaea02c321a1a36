"""Strict JSON in both directions: from a caller's bytes to values, and from values to prompt text."""

import json
from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, Final, NoReturn

import jiter

from .errors import RequestError

MAX_DEPTH = 64  # levels of objects and arrays within one value
MAX_VALUES = 2**20  # More would be slow to parse, and no request may have that many tokens.
MAX_CHARACTERS = 2**22  # in all of a request's texts together
OBJECT: Final = (dict, Mapping)  # For `isinstance`, which is slow to find that a dict is a mapping.


class NotText(Exception):
    """A value is neither text nor strict JSON."""


def _refuse_type(value: Any) -> NoReturn:
    problem = f"JSON has no {type(value).__name__}"
    if hasattr(type(value), "__array_interface__") and getattr(value, "shape", None) != ():
        problem += " of this kind. Send a picture in images, as with WithMedia(images=[...]), and numbers as lists"
    raise TypeError(problem)


_ENCODER = json.JSONEncoder(ensure_ascii=False, allow_nan=False, default=_refuse_type)


def parse_json(data: bytes) -> dict[str, Any]:
    """Parse a request's fields from UTF-8, UTF-16 or UTF-32, with or without a byte-order mark."""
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
    """Return a string as it is, and any other value as JSON.

    Lone surrogates are refused unless the text is `marked`, where they stand for images.
    """
    try:
        text = value if isinstance(value, str) else _ENCODER.encode(value)
        if not marked:
            text.encode()
    except UnicodeEncodeError as error:
        raise NotText(f"it holds the lone surrogate {error.object[error.start]!a}") from error
    except (TypeError, ValueError) as error:
        raise NotText(str(error)) from error
    except RecursionError as error:
        raise NotText(f"it is nested more than {MAX_DEPTH} deep") from error
    if text is not value and text.count("[") + text.count("{") > MAX_DEPTH and _too_deep(value):
        raise NotText(f"it is nested more than {MAX_DEPTH} deep")
    return text


def check_characters(count: int) -> None:
    if count > MAX_CHARACTERS:
        problem = f"the request's text has at least {count} characters, over the limit of {MAX_CHARACTERS}"
        raise RequestError(problem, code="max_length_exceeded", reason="request_characters", limit=MAX_CHARACTERS)


def _loads(data: bytes) -> Any:
    """Try jiter, which is twice as quick as the standard library.

    The standard library then reads the other encodings and lone surrogates, and gives the messages for faults.
    """
    with suppress(ValueError):
        return jiter.from_json(data, allow_inf_nan=False, catch_duplicate_keys=True, cache_mode="keys")
    return json.loads(data, object_pairs_hook=_unique_keys, parse_constant=_refuse_constant)


def _too_deep(value: Any) -> bool:
    level = [value]
    for _ in range(MAX_DEPTH + 1):
        containers = [item for item in level if isinstance(item, (dict, list, tuple))]
        if not containers:
            return False
        level = [item for parent in containers for item in (parent.values() if isinstance(parent, dict) else parent)]
    return True


def _unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Refuse a repeated key. Keeping only its last value would silently drop a question or an option."""
    unique = dict(pairs)
    if len(unique) < len(pairs):
        [(key, _)] = Counter(key for key, _ in pairs).most_common(1)
        raise ValueError(f"the key {key!r:.80} appears twice in one object")
    return unique


def _refuse_constant(name: str) -> NoReturn:
    raise ValueError(f"{name} is not a JSON number")
