"""The error that any layer may raise while an engine starts."""

from typing import get_args


class StartupError(Exception):
    """The engine cannot start. The message names the cause, and is fit to show with no traceback."""


def check_choice(setting: str, value: object, choices: object) -> None:
    """Refuse a value that the `Literal` type `choices` does not list."""
    if value not in get_args(choices):
        raise StartupError(f"{setting} must be one of {', '.join(get_args(choices))}, not {value!r}")
