"""Segment trees: the one form in which every request reaches the scheduler.

A segment is a run of tokens. It attends to all of its ancestors, and never to its siblings. A state with its questions
is a root with one child for each, so the state is prefilled once, however many questions there are.
"""

import hashlib
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from oneread.engine.media.picture import Picture
from oneread.ops.tables import CHUNK

Ints = NDArray[np.int32]
Logits = list[list[float]]  # one list for each readout request, in the order of `walk`

# Most segments lie within these positions, and a slice is ten times quicker to make than a new array.
_EARLY_POSITIONS = np.arange(1 << 14, dtype=np.int32)[:, None].repeat(3, 1)
_EARLY_POSITIONS.flags.writeable = False


class QuestionRanges(NamedTuple):
    """Where a question and its options lie among the tokens of a segment. Only a decision head reads these."""

    question: range
    options: tuple[range, ...]
    kind: int = 0  # the question's type, as the family numbers them


class ReadoutRequest(NamedTuple):
    """Asks for the logits of readout rows first_option, first_option + 1, ... at one token.

    A model with a decision head has no such rows. It gives a logit for each option in the `ranges`.
    """

    offset: int  # in the segment
    first_option: int
    options: int
    ranges: QuestionRanges | None = None


class BatchSize(NamedTuple):
    """The room that some trees need in a batch's tables, or the room that those tables have."""

    rows: int = 0
    chunks: int = 0
    reads: int = 0

    @classmethod
    def of(cls, rows: int, reads: int = 0) -> "BatchSize":
        """The size of one segment."""
        return cls(rows, -(-rows // CHUNK), reads)

    def plus(self, other: "BatchSize") -> "BatchSize":
        return BatchSize(self.rows + other.rows, self.chunks + other.chunks, self.reads + other.reads)

    def fits(self, capacity: "BatchSize") -> bool:
        return self.rows <= capacity.rows and self.chunks <= capacity.chunks and self.reads <= capacity.reads


@dataclass(frozen=True, eq=False)
class Thought:
    """Asks for tokens to be generated after a segment."""

    last_token: int  # The prompt's last token follows the segment, and is the first decode step's input.
    seed: int
    budget: int  # tokens
    on_token: Callable[[int], bool]  # It gets each token on the scheduler's thread, and says whether to go on.


# Called on the scheduler's thread for each generated token, with its thought and the length of that thought's prompt.
TokenHook = Callable[[Thought, int], None]


@dataclass
class CacheUsage:
    """How many of one request's tokens came from the prefix cache, and how many went into it."""

    cached_tokens: int = 0
    written_tokens: int = 0


class CacheScope(NamedTuple):
    """Ties a state to its request."""

    salt: bytes  # A state is found in the cache only under the salt that it was stored with.
    usage: CacheUsage


@dataclass(eq=False)
class Segment:
    """One node of a tree. It must not be changed. It is not frozen only because that would be slow to make."""

    tokens: Ints
    positions: Ints  # [tokens, 3]: time, height, width
    causal: bool  # whether attention is causal within the segment
    reads: tuple[ReadoutRequest, ...] = ()  # in order of offset
    children: tuple["Segment", ...] = ()
    pictures: tuple[tuple[int, Picture], ...] = ()  # each picture, after the offset of its first token
    thought: Thought | None = None  # only in a leaf, of a causal tree that has no reads
    pinned: bool = False  # This root opens every prompt, so the prefix cache never evicts it.
    scope: CacheScope | None = None
    size: BatchSize = field(init=False)  # of the whole tree from this segment down
    thinks: bool = field(init=False)  # The tree asks for thoughts. Its leaves all have one, or none has.

    def __post_init__(self) -> None:
        self.size = BatchSize.of(len(self.tokens), len(self.reads))
        self.thinks = self.thought is not None
        if self.children:
            self.size = BatchSize(*map(sum, zip(self.size, *[child.size for child in self.children], strict=True)))
            self.thinks = self.children[0].thinks

    def in_scope(self, scope: CacheScope) -> "Segment":
        """A copy in which every segment that has children carries the scope. The leaves stay the same objects.

        It computes the digests, which takes milliseconds for a long state, so that the scheduler's thread need not.
        """
        if not self.children:
            return self
        has_grandchildren = bool(self.children[0].children)
        children = tuple(child.in_scope(scope) for child in self.children) if has_grandchildren else self.children
        scoped = replace(self, children=children, scope=scope)
        _ = scoped.digests
        return scoped

    def with_children(self, children: Iterable["Segment"]) -> "Segment":
        """A copy with other children. It keeps the digests, which do not depend on them."""
        copy = replace(self, children=tuple(children))
        vars(copy)["digests"] = self.digests
        return copy

    def with_token_hook(self, hook: TokenHook, tokens_above: int = 0) -> "Segment":
        """A copy whose thoughts also report each token to the hook."""
        if not self.thinks:
            return self
        prompt_tokens = tokens_above + len(self.tokens)
        if (thought := self.thought) is None:
            return self.with_children(child.with_token_hook(hook, prompt_tokens) for child in self.children)

        def on_token(token: int) -> bool:
            hook(thought, prompt_tokens + 1)  # The prompt's last token is the thought's first input.
            return thought.on_token(token)

        return replace(self, thought=replace(thought, on_token=on_token))

    @property
    def question_ranges(self) -> Iterator[QuestionRanges]:
        for read in self.reads:
            assert read.ranges, "a family with a decision head gives each read its ranges"
            yield read.ranges

    @cached_property
    def digests(self) -> dict[int, bytes]:
        """The prefix cache's hashes of this segment, by length in tokens.

        A causal segment has one for each prefix of whole chunks. The last is always of the whole segment. The pictures
        must have been decoded first, because their contents go into the hashes.
        """
        # A pinned root holds no caller's text, so all callers share it.
        salt = self.scope.salt if self.scope and not self.pinned else b""
        content = hashlib.sha256(repr((self.causal, salt)).encode())
        length = len(self.tokens)
        step = CHUNK if self.causal else length
        pictures: dict[int, bytes] = defaultdict(bytes)  # by the first token of the step in which they begin
        for offset, picture in self.pictures:
            pictures[offset // step * step] += b"%d:%b" % (offset, picture.digest)
        digests = {}
        for begin, end in pairwise([*range(0, length, step), length]):
            shown = pictures.get(begin, b"")
            content.update(b"%d,%d:%b" % (end, len(shown), shown))
            content.update(self.tokens[begin:end].tobytes())
            content.update(self.positions[begin:end].tobytes())
            digests[end] = content.digest()
        return digests


def text_positions(first: int, count: int) -> Ints:
    """The [count, 3] positions of text, which are the same on all three axes. They must not be changed."""
    if first + count <= len(_EARLY_POSITIONS):
        return _EARLY_POSITIONS[first : first + count]
    return np.arange(first, first + count, dtype=np.int32)[:, None].repeat(3, 1)


def one_token() -> Segment:
    """The smallest possible tree, for warming up and for testing the device."""
    read = ReadoutRequest(0, 0, 1, QuestionRanges(range(1), (range(1),)))
    return Segment(np.zeros(1, np.int32), text_positions(0, 1), causal=True, reads=(read,))


def walk(trees: Iterable[Segment], parent: Segment | None = None) -> Iterator[tuple[Segment, Segment | None]]:
    """Yields each segment with its parent, parents first."""
    for segment in trees:
        yield segment, parent
        if segment.children:
            yield from walk(segment.children, segment)


def paths(tree: Segment) -> Iterator[tuple[Segment, ...]]:
    """Yields the path from the root to each leaf."""
    if not tree.children:
        yield (tree,)
    for child in tree.children:
        yield from ((tree, *path) for path in paths(child))


def pictures_in(trees: Iterable[Segment]) -> list[Picture]:
    """The pictures that the trees show, in order and without repeats."""
    return list(dict.fromkeys(picture for segment, _ in walk(trees) for _, picture in segment.pictures))
