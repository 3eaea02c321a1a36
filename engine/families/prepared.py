"""A request as a forest, and the way back from that forest's logits to answers."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Literal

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


@dataclass(frozen=True)
class Prepared:
    forest: list[Segment]
    queries: Mapping[str, Query]
    leaves: Mapping[str, Sequence[Segment]]  # where each question is read
    failures: Mapping[str, QuestionError]
    temperature: float
    decoding: Sequence[Callable[[], None]]  # jobs that must end before the forest runs

    @classmethod
    def grow(
        cls,
        queries: Mapping[str, Query],
        outcomes: Mapping[str, list[Row] | QuestionError],
        mode: AttentionMode,
        budget: int,
        temperature: float = 1.0,
        gallery: Gallery | None = None,
    ) -> "Prepared":
        rows = {name: outcome for name, outcome in outcomes.items() if isinstance(outcome, list)}
        failures = {name: outcome for name, outcome in outcomes.items() if isinstance(outcome, QuestionError)}
        if (tokens := _tokens([row for each in rows.values() for row in each], mode)) > budget:
            raise too_much_work(tokens, budget)

        leaves = {name: [_leaf(row, mode) for row in each] for name, each in rows.items()}
        forest = [leaf for each in leaves.values() for leaf in each]
        if shares_state(mode):
            children: dict[Passage, list[Segment]] = defaultdict(list)
            for row, leaf in zip((row for each in rows.values() for row in each), forest, strict=True):
                children[row.state].append(leaf)
            forest = [state.segment(0, mode != "prefix_bidir", children=each) for state, each in children.items()]
        decoding = gallery.decoding(set(pictures_in(forest))) if gallery else []
        return cls(forest, queries, leaves, failures, temperature, decoding)

    @property
    def tokens(self) -> int:
        return sum(tree.size.rows for tree in self.forest)

    @property
    def longest_prompt(self) -> int:
        """What the limit on one question's tokens is held against."""
        lengths = (len(each.tokens) + (len(parent.tokens) if parent else 0) for each, parent in walk(self.forest))
        return max(lengths, default=0)

    def answers(self, logits: Logits) -> Iterator[tuple[str, Answer | QuestionError]]:
        remaining = iter(logits)
        by_segment = {segment: list(islice(remaining, len(segment.reads))) for segment, _ in walk(self.forest)}
        for name, leaves in self.leaves.items():
            try:
                reads = [softmax(scores, self.temperature) for leaf in leaves for scores in by_segment[leaf]]
                yield name, self.queries[name].answer(reads)
            except QuestionError as error:
                yield name, error


def _tokens(rows: Sequence[Row], mode: AttentionMode) -> int:
    states = [row.state for row in rows]
    read = set(states) if shares_state(mode) else states
    return sum(state.tokens for state in read) + sum(row.question.tokens for row in rows)


def _leaf(row: Row, mode: AttentionMode) -> Segment:
    if shares_state(mode):
        return row.question.segment(row.state.extent, mode == "causal", row.reads)
    return Passage.join([row.state, row.question]).segment(0, False, row.reads)
