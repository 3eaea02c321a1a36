"""A round: the prompts that a request runs together, merged into segment trees so that they share their state."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain, islice
from typing import Literal, NamedTuple

from oneread.engine.batching.segments import Logits, ReadoutRequest, Segment, walk
from oneread.engine.decisions.errors import QuestionError
from oneread.engine.media.jobs import DecodeJob

from .builder import Prompt
from .span import PromptSpan

AttentionMode = Literal["causal", "prefix_causal", "prefix_bidir", "noncausal_full_attention"]
PromptsByQuestion = Mapping[str, list[Prompt] | QuestionError]  # An error stands for a question that cannot run.


def shares_state(mode: AttentionMode) -> bool:
    """Return whether questions can share one prefill of the state. They can if its tokens do not attend to theirs."""
    return mode != "noncausal_full_attention"


class JointPrompt(NamedTuple):
    """One prompt that holds a state and several questions, so that each answer depends on all of them."""

    span: PromptSpan
    reads: Mapping[str, ReadoutRequest]  # one for each question, in order. Their offsets count back from the end.


@dataclass
class Round:
    """What a request submits to the scheduler at one time. Most requests have one round."""

    trees: list[Segment]
    leaves: Mapping[str, Sequence[Segment]]  # for each question, the last segment of each of its prompts
    failures: Mapping[str, QuestionError]  # the questions that were left out
    media_jobs: Sequence[DecodeJob] = ()  # These must finish before the trees run.
    counts_cached_tokens: bool = True  # The round's prefix cache hits and writes count in the response's usage.
    is_slow_to_accept: bool = False  # Its logits may lead to much tokenising, which must not block the scheduler.
    is_joint: bool = False  # Questions share their leaves, and each has one of its leaf's reads.

    @classmethod
    def build(cls, prompts: PromptsByQuestion, mode: AttentionMode, max_tree_tokens: float = math.inf) -> "Round":
        """Merge the prompts into trees. A state whose tree would pass `max_tree_tokens` is repeated in several."""
        failures = {}
        leaves: dict[str, list[Segment]] = {}
        leaves_by_state: dict[PromptSpan, list[Segment]] = defaultdict(list)
        for name, listed in prompts.items():
            if isinstance(listed, QuestionError):
                failures[name] = listed
                continue
            leaves[name] = []
            for prompt in listed:
                leaf = _leaf(prompt, mode)
                leaves[name].append(leaf)
                leaves_by_state[prompt.state].append(leaf)
        if not shares_state(mode):
            return cls(list(chain.from_iterable(leaves.values())), leaves, failures)
        trees = [
            state.tree(mode != "prefix_bidir", children)
            for state, state_leaves in leaves_by_state.items()
            for children in _split_by_tokens(state_leaves, max_tree_tokens - state.tokens)
        ]
        return cls(trees, leaves, failures)

    @classmethod
    def build_joint(
        cls, prompts: Sequence[JointPrompt], failures: Mapping[str, QuestionError], causal: bool
    ) -> "Round":
        """Make each prompt one segment. The answer cache's key is of a whole leaf, and so covers all its questions."""
        trees = [prompt.span.segment(0, causal, prompt.reads.values()) for prompt in prompts]
        leaves = {name: [tree] for prompt, tree in zip(prompts, trees, strict=True) for name in prompt.reads}
        return cls(trees, leaves, failures, is_joint=True)

    @property
    def tokens(self) -> int:
        """The tokens to prefill if nothing is cached. A shared state counts once."""
        return sum(tree.size.rows for tree in self.trees)

    def prompt_lengths(self) -> Iterator[int]:
        """Yield the whole length of each prompt that has a readout, including the state that it shares."""
        return _prompt_lengths(self.trees)

    def logits_by_question(self, logits: Logits) -> Iterator[tuple[str, Logits]]:
        """Regroup the logits, which come in the order of the trees. A question that only generates tokens gets none."""
        if self.is_joint:
            yield from ((name, [read]) for name, read in zip(self.leaves, logits, strict=True))
            return
        remaining = iter(logits)
        by_segment = {segment: list(islice(remaining, len(segment.reads))) for segment, _ in walk(self.trees)}
        for name, leaves in self.leaves.items():
            yield name, [read for leaf in leaves for read in by_segment[leaf]]


def count_tokens(prompts: PromptsByQuestion, mode: AttentionMode) -> int:
    """Count a round's tokens without building its arrays, so that an oversized request is refused cheaply."""
    runnable = [prompt for listed in prompts.values() if isinstance(listed, list) for prompt in listed]
    states = [prompt.state for prompt in runnable]
    prefilled = set(states) if shares_state(mode) else states
    return sum(state.tokens for state in prefilled) + sum(prompt.question.tokens for prompt in runnable)


def _prompt_lengths(trees: Sequence[Segment], tokens_above: int = 0) -> Iterator[int]:
    for segment in trees:
        if segment.reads:
            yield tokens_above + len(segment.tokens)
        if segment.children:
            yield from _prompt_lengths(segment.children, tokens_above + len(segment.tokens))


def _split_by_tokens(leaves: Sequence[Segment], max_tokens: float) -> list[list[Segment]]:
    """Cut the leaves into consecutive groups of at most `max_tokens`. A longer leaf gets a group to itself."""
    groups: list[list[Segment]] = [[]]
    tokens = 0
    for leaf in leaves:
        tokens += len(leaf.tokens)
        if tokens > max_tokens and groups[-1]:
            groups.append([])
            tokens = len(leaf.tokens)
        groups[-1].append(leaf)
    return groups


def _leaf(prompt: Prompt, mode: AttentionMode) -> Segment:
    if shares_state(mode):
        return prompt.question.segment(prompt.state.extent, mode == "causal", prompt.reads, thought=prompt.thought)
    return PromptSpan.join([prompt.state, prompt.question]).segment(0, False, prompt.reads)
