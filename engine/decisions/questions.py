"""The question types: how each is parsed, and how its probabilities `p` become an answer."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from oneread.ops.tables import MAX_OPTIONS

from .boxes import Calibration, Coverage, locate
from .errors import QuestionError, malformed
from .values import OBJECT, as_text

MAX_LEVELS = 10
TRACK_RATES = (1, 2)
DEFAULT_INSTRUCTIONS = "Choose the best matching option."

SelectionType = Literal["choice", "noul", "score"]
Answer = dict[str, Any]
ToText = Callable[[Any], str]  # It turns a caller's value into the prompt's text.


@dataclass(frozen=True)
class Choice:
    """Asks for one of several named options."""

    instructions: str
    options: tuple[str, ...]  # the options' lines in the prompt
    keys: tuple[str, ...]

    @classmethod
    def parse(cls, instructions: str, criteria: Any, to_text: ToText) -> "Choice":
        if isinstance(criteria, list | tuple):
            if not all(isinstance(key, str) for key in criteria) or len(set(criteria)) < len(criteria):
                raise malformed("a list of choice criteria must hold option keys, which are distinct strings")
            criteria = dict.fromkeys(criteria)
        if not isinstance(criteria, OBJECT) or not 1 <= len(criteria) <= MAX_OPTIONS:
            found = f"; this one has {len(criteria)}" if isinstance(criteria, OBJECT) else ""
            raise malformed(f"choice criteria must map 1 to {MAX_OPTIONS} option keys to descriptions{found}")
        if not all(isinstance(key, str) and key for key in criteria):
            raise malformed("choice option keys must be nonempty strings")
        options = (
            as_text(key) if text is None else f"{as_text(key)}: {to_text(text)}" for key, text in criteria.items()
        )
        return cls(instructions, tuple(options), tuple(criteria))

    def answer(self, p: Sequence[float]) -> Answer:
        best = p.index(max(p))
        chance = 1 / len(p)
        return {
            "type": "choice",
            "choice": self.keys[best],
            "probabilities": dict(zip(self.keys, p, strict=True)),
            "confidence": _clamp((p[best] - chance) / (1 - chance)) if len(p) > 1 else 1.0,
        }


@dataclass(frozen=True)
class Noul:
    """Asks whether something is true. The answer is one probability."""

    instructions: str
    options: tuple[str, ...]  # the descriptions of false and of true, in that order

    @classmethod
    def parse(cls, instructions: str, criteria: Any, to_text: ToText) -> "Noul":
        criteria = {} if criteria is None else criteria
        if not isinstance(criteria, OBJECT) or not set(criteria) <= {"false", "true"}:
            raise malformed('noul criteria may only describe "false" and "true"')
        no = to_text(criteria["false"]) if criteria.get("false") else None
        yes = to_text(criteria["true"]) if criteria.get("true") else None
        return cls(instructions, (no or "No / false", yes or "Yes / true"))

    def answer(self, p: Sequence[float]) -> Answer:
        return {"type": "noul", "noul": p[1]}


@dataclass(frozen=True)
class Score:
    """Asks for a level on an ordered scale. The answer is the expected level."""

    instructions: str
    options: tuple[str, ...]
    levels: tuple[Any, ...]  # the levels as the caller sent them, for the answer's legend

    @classmethod
    def parse(cls, instructions: str, criteria: Any, to_text: ToText, max_levels: int = MAX_LEVELS) -> "Score":
        if not isinstance(criteria, list | tuple) or not 1 <= len(criteria) <= max_levels:
            found = f"; this one has {len(criteria)}" if isinstance(criteria, list | tuple) else ""
            raise malformed(f"score criteria must be an ordered list of 1 to {max_levels} levels{found}")
        options = tuple("" if level is None else to_text(level) for level in criteria)
        if "" in options or len(set(options)) < len(options):
            raise malformed("score levels must be distinct and nonempty")
        return cls(instructions, options, tuple(criteria))

    def answer(self, p: Sequence[float]) -> Answer:
        levels = range(len(p))
        mode = p.index(max(p))
        spread = math.fsum(p[level] * abs(level - mode) for level in levels)
        uniform_spread = sum(abs(level - (len(p) - 1) / 2) for level in levels) / len(p)
        return {
            "type": "score",
            "score": math.fsum(level * p[level] for level in levels),
            "probabilities": {str(level): p[level] for level in levels},
            "confidence": _clamp(1 - spread / uniform_spread) if len(p) > 1 else 1.0,
            "legend": {str(level): self.levels[level] for level in levels},
        }


@dataclass(frozen=True)
class Box:
    """Asks where something is in an image, or at one moment of a video."""

    instructions: str
    at: float | None  # seconds into the video; None for an image

    @classmethod
    def parse(cls, instructions: str, at: Any, _: ToText) -> "Box":
        if at is not None and (not _is_number(at) or not 0 <= at < math.inf):
            raise malformed(f"at must be a time in seconds from 0 up, not {at!r:.80}", "at_out_of_range")
        return cls(instructions, at)

    def answer(
        self, edges: Sequence[Sequence[float]], calibration: Calibration, coverage: Coverage, time: float | None
    ) -> Answer:
        moment = {} if time is None else {"time": round(time, 3)}
        return {"type": "box", **locate(edges, calibration, coverage), **moment}


@dataclass(frozen=True)
class Track:
    """Asks for a box at regular moments throughout a video."""

    instructions: str
    rate: int  # boxes per second

    @classmethod
    def parse(cls, instructions: str, rate: Any, _: ToText) -> "Track":
        if rate is not None and (not _is_number(rate) or rate not in TRACK_RATES):
            raise malformed("rate must be 1 or 2 updates per second")
        return cls(instructions, int(rate or 1))

    def answer(self, reads: Sequence[Sequence[float]], calibration: Calibration, times: Sequence[float]) -> Answer:
        """Make the answer. Each moment has five readouts: whether the target is visible, and then the four edges."""
        moments = [reads[first : first + 5] for first in range(0, len(reads), 5)]
        track = [
            {"time": round(time, 3), **locate(edges, calibration), "visible": visible[1]}
            for time, (visible, *edges) in zip(times, moments, strict=True)
        ]
        return {"type": "track", "track": track}


Selection = Choice | Noul | Score  # the questions that list options
Question = Selection | Box | Track


def parse_question(fields: Any, to_text: ToText, max_levels: int = MAX_LEVELS) -> Question:
    if not isinstance(fields, OBJECT) or fields.get("type") is None:
        raise malformed("a question is an object with a type")
    kind: type[Question]
    match fields["type"]:
        case "choice":
            kind = Choice
            own_field = "criteria"
        case "noul":
            kind = Noul
            own_field = "criteria"
        case "score":
            kind = Score
            own_field = "criteria"
        case "box":
            kind = Box
            own_field = "at"
        case "track":
            kind = Track
            own_field = "rate"
        case other:
            raise malformed(f"unsupported question type {other!r:.80} (choice, noul, score, box or track)")
    if unknown := [name for name in fields if name not in ("type", "instructions", own_field)]:
        raise malformed(
            f"unknown field {unknown[0]!r:.80}: a {fields['type']} question takes type, instructions and {own_field}"
        )
    instructions = to_text(fields["instructions"]) if fields.get("instructions") else DEFAULT_INSTRUCTIONS
    if kind is Score:
        return Score.parse(instructions, fields.get(own_field), to_text, max_levels)
    question = kind.parse(instructions, fields.get(own_field), to_text)
    if kind is Noul and _is_blank(fields.get("instructions")) and _is_blank([*(fields.get(own_field) or {}).values()]):
        raise malformed('a noul needs instructions, or a description of "true" or "false": the model never sees its id')
    return question


def softmax(logits: Sequence[float], temperature: float) -> list[float]:
    """Compute in double precision, so that the result sums to 1 as closely as any client demands."""
    if not all(map(math.isfinite, logits)):
        raise QuestionError("the model gave a non-finite score", code="invalid_model_output", reason="model_output")
    peak = max(logits)
    weights = [math.exp((logit - peak) / temperature) for logit in logits]
    total = math.fsum(weights)
    return [weight / total for weight in weights]


def _is_blank(value: Any) -> bool:
    if isinstance(value, str):
        return not value.strip()
    return all(map(_is_blank, value)) if isinstance(value, list | tuple) else not value


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool)


def _clamp(value: float) -> float:
    return min(1.0, max(0.0, value))
