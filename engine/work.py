"""One request on its way through the engine."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from .decisions.errors import QuestionError
from .decisions.questions import Answer
from .decisions.request import Request
from .families.prepared import AnotherRound, Prepared
from .runtime.forest import Logits

Response = dict[str, Any]


@dataclass(frozen=True)
class Work:
    model: str
    request: Request
    prepared: Prepared
    strict: bool  # a failed question raises, and does not come back in place
    settled: Mapping[str, Answer | QuestionError] = field(default_factory=dict)  # in earlier rounds
    input_tokens: int = 0  # of earlier rounds

    @property
    def failures(self) -> dict[str, QuestionError]:
        return {**self.request.failures, **self.prepared.failures}

    def advance(self, logits: Logits) -> "Work | Response":
        """The response, or the next round if any question asks for one."""
        outcomes, asked = {**self.settled, **self.failures}, {}
        for name, result in self.prepared.answers(logits):
            if isinstance(result, AnotherRound):
                asked[name] = result
            else:
                outcomes[name] = result
        if self.strict:
            raise_first(outcomes)
        input_tokens = self.input_tokens + self.prepared.input_tokens
        if asked:
            return replace(self, prepared=self.prepared.following(asked), settled=outcomes, input_tokens=input_tokens)
        answers = {}
        for name, sent_type in self.request.types.items():
            outcome = outcomes[name]
            answers[name] = outcome.in_place(sent_type) if isinstance(outcome, QuestionError) else outcome
        usage = {"input_tokens": input_tokens, "output_tokens": 0}
        return {"model": self.model, "answers": answers, "usage": usage}


def raise_first(outcomes: Mapping[str, object]) -> None:
    for name, outcome in outcomes.items():
        if isinstance(outcome, QuestionError):
            outcome.location = ("questions", name)
            raise outcome
