"""The device's spare memory: how much the state cache takes, and whether a forest will fit in the rest."""

from collections.abc import Sequence
from dataclasses import dataclass

from ...errors import StartupError
from ...platforms import Platform
from ..decisions.errors import RequestError
from .forest import Segment, pictures_in
from .runner import Runner

MAX_TREE_TOKENS = 262_144  # a tree's activations are all on the device at once
ALLOWANCE = 1.25  # for tables, DeltaNet's slots, and gaps between allocations
WORKING_SLABS = 3  # the intermediate values of the slab in hand, and of a short pass that cuts in
CACHE_SHARE, LARGEST_DEFAULT_CACHE = 1 / 8, 8 * 2**30  # of the memory that the weights leave free; bytes


def cache_size(asked: int | None, platform: Platform) -> int:
    free = platform.free_memory()
    if asked is None:
        return min(int(free * CACHE_SHARE), LARGEST_DEFAULT_CACHE)
    if asked > free:
        raise StartupError(
            f"a state cache of {asked / 2**30:.1f} GiB does not fit in the {free / 2**30:.1f} GiB left free"
        )
    return asked


@dataclass(frozen=True)
class Room:
    """Measured once, at start-up, so that a request's fate does not depend on what else is running."""

    spare_bytes: int
    bytes_per_row: int
    bytes_per_picture_token: int
    slab_rows: int

    @classmethod
    def measure(cls, runner: Runner) -> "Room":
        row, slab_rows = int(ALLOWANCE * runner.decoder.bytes_per_row), runner.buckets[-1].rows
        cache, token = (runner.encoder.cache_bytes, runner.encoder.bytes_per_token) if runner.encoder else (0, 0)
        return cls(runner.platform.free_memory() - WORKING_SLABS * slab_rows * row - cache, row, token, slab_rows)

    def tree_tokens(self, picture_tokens: int = 0) -> int:
        """The most tokens of one state and its questions. One slab's worth is always let in."""
        fitting = (self.spare_bytes - picture_tokens * self.bytes_per_picture_token) // self.bytes_per_row
        return min(MAX_TREE_TOKENS, max(self.slab_rows, fitting))

    def check(self, forest: Sequence[Segment]) -> None:
        tokens = max((tree.size.rows for tree in forest), default=0)
        limit = self.tree_tokens(sum(map(len, pictures_in(forest))))
        if tokens > limit:
            bound = "the limit" if limit == MAX_TREE_TOKENS else "what fits in this device's memory"
            raise RequestError(
                f"the state and its questions have {tokens} tokens together, and {bound} is {limit}; nothing was "
                "truncated",
                code="max_length_exceeded",
                reason="request_tokens",
                limit=limit,
            )
