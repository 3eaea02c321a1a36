"""How a StartLux prompt words a question, and how the letters' probabilities become its answer."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from string import ascii_uppercase

from ..decisions.errors import malformed
from ..decisions.knockout import LETTERS, KnockOut, normalised
from ..decisions.lettered import LetteredChoice
from ..decisions.questions import Answer, Choice, Noul, Score

NONE_OPTION = "None of the above"
BARE_ID = re.compile(r"\(?([a-z]|\d{1,3})[).]?|opt(ion)?[_ ]?\d{1,3}", re.IGNORECASE)
SEPARATORS = re.compile(r"[\s_-]+")


def noul_text(question: Noul) -> str:
    return _text(question.instructions, map(_line, ("yes", "no"), reversed(question.options)))


def score_text(question: Score) -> str:
    return _text(question.instructions, (_line(str(level), text) for level, text in enumerate(question.options)))


@dataclass(frozen=True)
class Ballot:
    """A choice, as this request puts it. An option is its place in the question's list."""

    question: LetteredChoice
    offers_none: bool
    allows_none: bool  # as the answer
    knock_out: KnockOut

    def __post_init__(self) -> None:
        if self.offers_none and _plain(NONE_OPTION) in map(_plain, self.question.keys):
            raise malformed(
                f'the option "{NONE_OPTION}" is added to every choice: rename your own, or set none_check and '
                "allow_none to false"
            )

    @property
    def options(self) -> range:
        return range(len(self.question.keys))

    @property
    def places(self) -> int:
        """For the caller's options, in one prompt."""
        return LETTERS - self.offers_none

    def text(self, options: Sequence[int], with_none: bool) -> str:
        keys, descriptions = ([each[i] for i in options] for each in (self.question.keys, self.question.options))
        # "A) C: Paris" would leave in doubt which letter is meant.
        is_bare = all(descriptions) and all(map(BARE_ID.fullmatch, keys))
        lines = descriptions if is_bare else map(_line, keys, descriptions)
        return _text(self.question.instructions, [*lines, *[NONE_OPTION] * with_none])

    def longest_lines(self) -> list[str]:
        """Each option, with nothing of it hidden."""
        return [f"\nA) {key}: {text}" for key, text in zip(self.question.keys, self.question.options, strict=True)]

    def answer(self, options: Sequence[int], p: Sequence[float], in_groups: Sequence[float] = ()) -> Answer:
        """`p` is for `options`, and then for the none option. A final also has each option's chance `in_groups`."""
        listed = p[: len(options)]
        shares = dict(zip(options, normalised(listed) if self.offers_none else listed, strict=True))
        if in_groups:
            shares = self.knock_out.shares(shares, in_groups)
        answer = Choice("", (), tuple(self.question.keys[option] for option in shares)).answer([*shares.values()])
        if self.offers_none:
            answer["none_probability"] = p[-1]
            if self.allows_none and p[-1] > max(listed):
                answer["choice"] = None
        return answer


def _text(instructions: str, lines: Iterable[str]) -> str:
    options = "".join(f"\n{letter}) {line}" for letter, line in zip(ascii_uppercase, lines, strict=False))
    return f"Question: {instructions}\nOptions:{options}".rstrip()  # as the chat template trims it


def _line(name: str, description: str) -> str:
    return f"{name}: {description}" if description and _plain(description) != _plain(name) else name


def _plain(text: str) -> str:
    return SEPARATORS.sub(" ", text).strip().lower()
