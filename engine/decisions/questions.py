"""The question types: how each is read from a request, and how its probabilities become an answer."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from .errors import QuestionError, malformed
from .values import as_text

MAX_OPTIONS = 255
MAX_LEVELS = 10
FIELDS = frozenset({"type", "instructions", "criteria"})
DEFAULT_INSTRUCTIONS = "Choose the best matching option."

Answer = dict[str, Any]


@dataclass(frozen=True)
class Choice:
    instructions: str
    options: tuple[str, ...]  # as the prompt shows them
    keys: tuple[str, ...]

    @classmethod
    def parse(cls, instructions: str, criteria: Any) -> "Choice":
        if not isinstance(criteria, Mapping) or not 1 <= len(criteria) <= MAX_OPTIONS:
            found = f"; this one has {len(criteria)}" if isinstance(criteria, Mapping) else ""
            raise malformed(f"choice criteria must map 1 to {MAX_OPTIONS} option keys to descriptions{found}")
        if not all(isinstance(key, str) and key for key in criteria):
            raise malformed("choice option keys must be nonempty strings")
        options = (_text(key) if text is None else f"{_text(key)}: {_text(text)}" for key, text in criteria.items())
        return cls(instructions, tuple(options), tuple(criteria))

    def answer(self, p: Sequence[float]) -> Answer:
        best, chance = p.index(max(p)), 1 / len(p)
        return {
            "type": "choice",
            "choice": self.keys[best],
            "probabilities": dict(zip(self.keys, p, strict=True)),
            "confidence": _clamp((p[best] - chance) / (1 - chance)) if len(p) > 1 else 1.0,
        }


@dataclass(frozen=True)
class Noul:
    instructions: str
    options: tuple[str, ...]  # false, then true

    @classmethod
    def parse(cls, instructions: str, criteria: Any) -> "Noul":
        criteria = {} if criteria is None else criteria
        if not isinstance(criteria, Mapping) or not set(criteria) <= {"false", "true"}:
            raise malformed('noul criteria may only describe "false" and "true"')
        sides = criteria.get("false") or "No / false", criteria.get("true") or "Yes / true"
        return cls(instructions, tuple(map(_text, sides)))

    def answer(self, p: Sequence[float]) -> Answer:
        return {"type": "noul", "noul": p[1]}


@dataclass(frozen=True)
class Score:
    instructions: str
    options: tuple[str, ...]
    levels: tuple[Any, ...]  # as the caller sent them

    @classmethod
    def parse(cls, instructions: str, criteria: Any) -> "Score":
        if not isinstance(criteria, list | tuple) or not 1 <= len(criteria) <= MAX_LEVELS:
            found = f"; this one has {len(criteria)}" if isinstance(criteria, list | tuple) else ""
            raise malformed(f"score criteria must be an ordered list of 1 to {MAX_LEVELS} levels{found}")
        options = tuple("" if level is None else _text(level) for level in criteria)
        if "" in options or len(set(options)) < len(options):
            raise malformed("score levels must be distinct and nonempty")
        return cls(instructions, options, tuple(criteria))

    def answer(self, p: Sequence[float]) -> Answer:
        levels, mode = range(len(p)), p.index(max(p))
        spread = math.fsum(p[level] * abs(level - mode) for level in levels)
        uniform_spread = sum(abs(level - (len(p) - 1) / 2) for level in levels) / len(p)
        return {
            "type": "score",
            "score": math.fsum(level * p[level] for level in levels),
            "probabilities": {str(level): p[level] for level in levels},
            "confidence": _clamp(1 - spread / uniform_spread) if len(p) > 1 else 1.0,
            "legend": {str(level): self.levels[level] for level in levels},
        }


Question = Choice | Noul | Score


def parse_question(fields: Any) -> Question:
    if not isinstance(fields, Mapping) or fields.get("type") is None:
        raise malformed("a question is an object with a type")
    kind: type[Question]
    match fields["type"]:
        case "choice":
            kind = Choice
        case "noul":
            kind = Noul
        case "score":
            kind = Score
        case other:
            raise malformed(f"unsupported question type {other!r:.80} (choice, noul or score)")
    if unknown := [name for name in fields if name not in FIELDS]:
        raise malformed(f"unknown field {unknown[0]!r:.80}: a question takes type, instructions and criteria")
    return kind.parse(_text(fields.get("instructions") or DEFAULT_INSTRUCTIONS), fields.get("criteria"))


def softmax(logits: Sequence[float], temperature: float) -> list[float]:
    """In double precision, so that the result sums to 1 as closely as any client asks."""
    if not all(map(math.isfinite, logits)):
        raise QuestionError("the model gave a non-finite score", code="invalid_model_output", reason="model_output")
    peak = max(logits)
    weights = [math.exp((logit - peak) / temperature) for logit in logits]
    total = math.fsum(weights)
    return [weight / total for weight in weights]


def _text(value: Any) -> str:
    try:
        return as_text(value)
    except ValueError as error:
        raise malformed(f"the question is not text or strict JSON: {error}") from error


def _clamp(value: float) -> float:
    return min(1.0, max(0.0, value))
