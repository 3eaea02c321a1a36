"""Who a request comes from, and how urgent it is. Every queue that a request waits in orders it by these."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from .errors import Location, RequestError
from .values import OBJECT

DEFAULT_PRIORITY = 0
BATCH_PRIORITY = 1  # Unless it says otherwise, a batch yields to single requests.
PRIORITY_LIMIT = 2**63


class Caller(NamedTuple):
    key: bytes = b""  # The cache salt, which is the same for all the requests of one API key.
    priority: int = DEFAULT_PRIORITY  # Lower goes first, among the requests of one key.


ANYONE = Caller()


def parse_priority(fields: Mapping[str, Any], default: int = DEFAULT_PRIORITY) -> int:
    """Return the priority that a System One body gives, either at its top level or in its `options`."""
    options = fields.get("options")
    at_top = _priority(fields, ())
    in_options = _priority(options, ("options",)) if isinstance(options, OBJECT) else None
    if at_top is None:
        return default if in_options is None else in_options
    if in_options not in (None, at_top):
        raise RequestError(f"priority is {at_top}, but options.priority is {in_options}", ("priority",))
    return at_top


def _priority(fields: Mapping[str, Any], location: Location) -> int | None:
    sent = fields.get("priority")
    if sent is not None and (type(sent) is not int or not -PRIORITY_LIMIT <= sent < PRIORITY_LIMIT):
        raise RequestError("priority must be a 64-bit integer; a lower one goes first", (*location, "priority"))
    return sent
