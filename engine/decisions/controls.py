"""The fields beside `state` and `questions` that steer StartLux's models: thinking, and "None of the above"."""

from collections.abc import Callable, Mapping
from types import MappingProxyType
from typing import Any, Literal, NamedTuple

from .errors import RequestError

ThinkMode = Literal["auto", "never", "always", "hybrid", "plain", "think"]  # three, and then their aliases
ThoughtGeneration = Literal["auto", "stream", "chunked"]
FirstRead = Literal["plain", "thinking"]


class _Control(NamedTuple):
    expected: str
    is_valid: Callable[[Any], bool]
    idle: tuple[Any, ...] = ()  # the values that ask for nothing


def _one_of(*values: str, idle: tuple[str, ...]) -> _Control:
    return _Control(f"one of {', '.join(values)}", lambda value: isinstance(value, str) and value in values, idle)


_FLAG = _Control("true or false", lambda value: isinstance(value, bool), idle=(False,))
_FRACTION = _Control("a number from 0 to 1", lambda value: type(value) in (int, float) and 0 <= value <= 1)

NONE_CONTROLS = ("none_check", "allow_none")
CONTROLS = MappingProxyType(
    {
        "think_mode": _one_of("auto", "never", "always", "hybrid", "plain", "think", idle=("never", "plain")),
        "gate": _FRACTION,
        "mix": _FRACTION,
        "think_budget": _Control("a whole number from 1 up", lambda value: type(value) is int and value >= 1),
        "return_details": _FLAG,
        "return_thought": _FLAG,
        "thought_generation": _one_of("auto", "stream", "chunked", idle=("auto",)),
        "first_read": _one_of("plain", "thinking", idle=("plain",)),
        **dict.fromkeys(NONE_CONTROLS, _FLAG),
    }
)


def sent_controls(fields: Mapping[str, Any]) -> dict[str, Any]:
    """Null stands for the default."""
    return {name: fields[name] for name in CONTROLS if fields.get(name) is not None}


def parse_controls(fields: Mapping[str, Any]) -> dict[str, Any]:
    controls = sent_controls(fields)
    for name, value in controls.items():
        if not CONTROLS[name].is_valid(value):
            raise RequestError(f"{name} must be {CONTROLS[name].expected}, not {value!r:.80}", (name,))
    return controls


def refuse_unsupported(controls: Mapping[str, Any], model: str, can_think: bool, has_none_option: bool) -> None:
    """A caller who asks for something is never answered as if it had been done."""
    for name, value in controls.items():
        if value in CONTROLS[name].idle:
            continue
        if name not in NONE_CONTROLS:
            cause = "this engine does not think yet" if can_think else f"{model} cannot think"
            problem = f"{name} is for thinking, and {cause}; leave it out for a direct answer"
            raise RequestError(problem, (name,), reason="thinking_unsupported")
        if not has_none_option:
            problem = f'{name} adds the option "None of the above", which only StartLux models take; leave it out'
            raise RequestError(problem, (name,), reason="none_unsupported")
