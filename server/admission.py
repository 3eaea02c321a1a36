"""The bounds on waiting work. Past them, a caller hears at once that it should come back."""

from collections.abc import Iterator
from contextlib import contextmanager

from ..engine.decisions.errors import RequestError


class Quota:
    """Used from the event loop alone, so it needs no lock."""

    def __init__(self, unit: str, limit: int) -> None:
        self.unit, self.limit, self.held = unit, limit, 0

    @contextmanager
    def hold(self, amount: int) -> Iterator[None]:
        """An idle server takes anything, or a request larger than the limit could never run."""
        if self.held and self.held + amount > self.limit:
            problem = f"the server is at its limit of {self.limit} queued {self.unit}; try again shortly"
            raise RequestError(problem, code="overloaded", limit=self.limit)
        self.held += amount
        try:
            yield
        finally:
            self.held -= amount
