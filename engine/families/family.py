"""What a model family provides: a forest for each request, and answers from that forest's logits."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Literal, Protocol

import numpy as np
from torch import Tensor

from ..decisions.errors import QuestionError, RequestError
from ..decisions.questions import Answer, Question, softmax
from ..decisions.request import Request
from ..model.config import Shape
from ..model.weights import Weights
from ..runtime.forest import Logits, Read, Segment, text_positions
from .prompt import Blocks

AttentionMode = Literal["causal", "prefix_causal", "prefix_bidir", "noncausal_full_attention"]

MAX_TREE_TOKENS = 262_144  # a tree's activations are all on the device at once


@dataclass(frozen=True)
class Prepared:
    forest: list[Segment]
    questions: Mapping[str, Question]  # in the order of the forest's reads
    failures: Mapping[str, QuestionError]
    temperature: float

    @property
    def tokens(self) -> int:
        return sum(tree.size.rows for tree in self.forest)

    def answers(self, logits: Logits) -> Iterator[tuple[str, Answer | QuestionError]]:
        for (name, question), scores in zip(self.questions.items(), logits, strict=True):
            try:
                yield name, question.answer(softmax(scores, self.temperature))
            except QuestionError as error:
                yield name, error


class Family(Protocol):
    name: str
    attention_mode: AttentionMode
    calibrated: bool  # trained so that its probabilities mean what they say

    def token_limit(self, long_context: bool) -> int:
        """The longest prompt of one question."""

    def readout_shapes(self) -> dict[str, Shape]:
        """The tensors that `readout` needs, beyond the decoder's."""

    def readout(self, weights: Weights) -> Tensor:
        """The [codes, hidden] matrix whose rows a `Read` names."""

    def prepare(self, request: Request) -> Prepared: ...


def shares_state(mode: AttentionMode) -> bool:
    """Only where the state's tokens cannot see the question."""
    return mode != "noncausal_full_attention"


def grow_forest(blocks: Blocks, reads: Mapping[str, tuple[int, int]], mode: AttentionMode) -> list[Segment]:
    """`reads` gives each question's first readout row and option count. They are read at its last token."""

    def question_segment(name: str, ids: list[int], first_position: int) -> Segment:
        read = Read(len(ids) - 1, *reads[name])
        return Segment(np.array(ids, np.int32), text_positions(first_position, len(ids)), mode == "causal", (read,))

    state = blocks.state
    if not shares_state(mode):
        return [question_segment(name, state + ids, 0) for name, ids in blocks.questions.items()]
    children = tuple(question_segment(name, ids, len(state)) for name, ids in blocks.questions.items())
    tree = Segment(np.array(state, np.int32), text_positions(0, len(state)), mode != "prefix_bidir", children=children)
    if tree.size.rows > MAX_TREE_TOKENS:
        raise RequestError(
            f"the state and its questions have {tree.size.rows} tokens together, over the limit of {MAX_TREE_TOKENS} "
            "for one request; nothing was truncated",
            code="max_length_exceeded",
            reason="request_tokens",
            limit=MAX_TREE_TOKENS,
        )
    return [tree] if children else []
