"""One request on its way through the engine."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from .decisions.errors import QuestionError
from .decisions.request import Request
from .families.prepared import Prepared
from .runtime.forest import Logits

Response = dict[str, Any]


@dataclass(frozen=True)
class Work:
    model: str
    request: Request
    prepared: Prepared
    strict: bool  # a failed question raises, and does not come back in place

    @property
    def failures(self) -> dict[str, QuestionError]:
        return {**self.request.failures, **self.prepared.failures}

    def response(self, logits: Logits) -> Response:
        outcomes = {**self.failures, **dict(self.prepared.answers(logits))}
        if self.strict:
            raise_first(outcomes)
        answers = {}
        for name, sent_type in self.request.types.items():
            outcome = outcomes[name]
            answers[name] = outcome.in_place(sent_type) if isinstance(outcome, QuestionError) else outcome
        usage = {"input_tokens": self.prepared.tokens, "output_tokens": 0}
        return {"model": self.model, "answers": answers, "usage": usage}


def raise_first(outcomes: Mapping[str, object]) -> None:
    for name, outcome in outcomes.items():
        if isinstance(outcome, QuestionError):
            outcome.location = ("questions", name)
            raise outcome
