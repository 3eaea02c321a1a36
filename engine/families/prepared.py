"""A request as a forest, and the way back from that forest's logits to answers."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from typing import Literal, NamedTuple

from ..decisions.errors import QuestionError, too_much_work
from ..decisions.questions import Answer, softmax
from ..media.gallery import Gallery
from ..runtime.forest import Logits, Segment, pictures_in, walk
from .passage import Passage
from .prompt import Query, Row

AttentionMode = Literal["causal", "prefix_causal", "prefix_bidir", "noncausal_full_attention"]


def shares_state(mode: AttentionMode) -> bool:
    """Only where the state's tokens cannot see the question."""
    return mode != "noncausal_full_attention"


class Reading(NamedTuple):
    """In place of a `Query`, for a question that has its own calibration and may take several rounds."""

    answer: Callable[[list[list[float]]], "Answer | AnotherRound"]
    calibrate: Callable[[Sequence[float]], list[float]]  # from one read's logits to its probabilities


class AnotherRound(NamedTuple):
    """In place of an answer: further prompts, which depend on what the earlier ones gave."""

    reading: Reading
    rows: list[Row] | QuestionError


@dataclass(frozen=True)
class Prepared:
    """One round. Most requests have no other."""

    forest: list[Segment]
    queries: Mapping[str, Query | Reading]
    leaves: Mapping[str, Sequence[Segment]]  # where each question is read
    failures: Mapping[str, QuestionError]
    temperature: float  # for each `Query`
    decoding: Sequence[Callable[[], None]]  # jobs that must end before the forest runs
    mode: AttentionMode
    budget: int  # tokens, for all rounds together
    spent: int  # in earlier rounds
    reserved: int  # for later ones
    counts_whole_prompts: bool = False  # in its usage, so that a shared state counts for each

    @classmethod
    def grow(
        cls,
        queries: Mapping[str, Query | Reading],
        outcomes: Mapping[str, list[Row] | QuestionError],
        mode: AttentionMode,
        budget: int,
        temperature: float = 1.0,
        gallery: Gallery | None = None,
        spent: int = 0,
        reserved: int = 0,
    ) -> "Prepared":
        rows = {name: outcome for name, outcome in outcomes.items() if isinstance(outcome, list)}
        failures = {name: outcome for name, outcome in outcomes.items() if isinstance(outcome, QuestionError)}
        if (tokens := spent + _tokens([row for each in rows.values() for row in each], mode) + reserved) > budget:
            raise too_much_work(tokens, budget)

        leaves = {name: [_leaf(row, mode) for row in each] for name, each in rows.items()}
        forest = [leaf for each in leaves.values() for leaf in each]
        if shares_state(mode):
            children: dict[Passage, list[Segment]] = defaultdict(list)
            for row, leaf in zip((row for each in rows.values() for row in each), forest, strict=True):
                children[row.state].append(leaf)
            forest = [state.segment(0, mode != "prefix_bidir", children=each) for state, each in children.items()]
        decoding = gallery.decoding(set(pictures_in(forest))) if gallery else []
        return cls(forest, queries, leaves, failures, temperature, decoding, mode, budget, spent, reserved)

    def following(self, asked: Mapping[str, AnotherRound]) -> "Prepared":
        """The next round. It may show only pictures that this one has decoded."""
        readings = {name: each.reading for name, each in asked.items()}
        rows = {name: each.rows for name, each in asked.items()}
        grown = Prepared.grow(readings, rows, self.mode, self.budget, spent=self.tokens - self.reserved)
        return replace(grown, counts_whole_prompts=self.counts_whole_prompts)

    @property
    def tokens(self) -> int:
        """What the limits on work are held against: the tokens computed, in all rounds."""
        return self.spent + sum(tree.size.rows for tree in self.forest) + self.reserved

    @property
    def input_tokens(self) -> int:
        """What this round adds to the response's usage."""
        if self.counts_whole_prompts:
            return sum(_prompt_lengths(self.forest))
        return sum(tree.size.rows for tree in self.forest)

    @property
    def longest_prompt(self) -> int:
        """What the limit on one question's tokens is held against."""
        return max(_prompt_lengths(self.forest), default=0)

    def answers(self, logits: Logits) -> Iterator[tuple[str, Answer | QuestionError | AnotherRound]]:
        remaining, tempered = iter(logits), partial(softmax, temperature=self.temperature)
        by_segment = {segment: list(islice(remaining, len(segment.reads))) for segment, _ in walk(self.forest)}
        for name, leaves in self.leaves.items():
            query = self.queries[name]
            calibrate = query.calibrate if isinstance(query, Reading) else tempered
            try:
                yield name, query.answer([calibrate(scores) for leaf in leaves for scores in by_segment[leaf]])
            except QuestionError as error:
                yield name, error


def _prompt_lengths(forest: Sequence[Segment]) -> Iterator[int]:
    return (len(each.tokens) + (len(parent.tokens) if parent else 0) for each, parent in walk(forest) if each.reads)


def _tokens(rows: Sequence[Row], mode: AttentionMode) -> int:
    states = [row.state for row in rows]
    read = set(states) if shares_state(mode) else states
    return sum(state.tokens for state in read) + sum(row.question.tokens for row in rows)


def _leaf(row: Row, mode: AttentionMode) -> Segment:
    if shares_state(mode):
        return row.question.segment(row.state.extent, mode == "causal", row.reads)
    return Passage.join([row.state, row.question]).segment(0, False, row.reads)
