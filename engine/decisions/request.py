"""A checked request, whichever way it arrived."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from .errors import QuestionError, RequestError
from .questions import Question, parse_question
from .values import as_text


@dataclass(frozen=True)
class Request:
    state: str  # as the prompt shows it; empty if there is none
    types: dict[str, Any]  # every question's id, in order, with its type as sent
    questions: dict[str, Question]  # the well-formed ones
    failures: dict[str, QuestionError]  # the rest
    long_context: bool = False

    @classmethod
    def parse(cls, fields: Any, max_questions: int) -> "Request":
        """From the fields of a System One body. Those that it does not know are ignored."""
        if not isinstance(fields, Mapping):
            raise RequestError("a request is a JSON object with a state and questions")
        for medium in ("images", "videos", "assets"):
            if fields.get(medium):
                raise RequestError(f"this engine reads text and JSON only, and the request has {medium}", (medium,))
        sent = _sent_questions(fields, max_questions)
        questions, failures = {}, {}
        for name, question in sent.items():
            try:
                questions[name] = parse_question(question)
            except QuestionError as error:
                failures[name] = error
        types = {name: each.get("type") if isinstance(each, Mapping) else None for name, each in sent.items()}
        return cls(_state(fields), types, questions, failures, _long_context(fields))


def _state(fields: Mapping[str, Any]) -> str:
    if "state" not in fields:
        raise RequestError("the request has no state", ("state",))
    try:
        return "" if fields["state"] is None else as_text(fields["state"])
    except ValueError as error:
        raise RequestError(f"the state is not text or strict JSON: {error}", ("state",)) from error


def _sent_questions(fields: Mapping[str, Any], limit: int) -> Mapping[str, Any]:
    sent = fields.get("questions")
    if not isinstance(sent, Mapping) or not sent:
        raise RequestError("questions must map at least one id to a question", ("questions",))
    if len(sent) > limit:
        raise RequestError(
            f"the request has {len(sent)} questions, over the limit of {limit}", ("questions",), limit=limit
        )
    if not all(isinstance(name, str) and name for name in sent):
        raise RequestError("question ids must be nonempty strings", ("questions",))
    return sent


def _long_context(fields: Mapping[str, Any]) -> bool:
    options = fields.get("options") or {}
    flag = options.get("long_context", False) if isinstance(options, Mapping) else None
    if not isinstance(flag, bool):
        raise RequestError("options must be an object, and its long_context true or false", ("options",))
    return flag
