"""What the scheduler asks of the model runner. It lives here so that neither of the two imports the other."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

from oneread.engine.resumable import Resumable
from oneread.ops.tables import CHUNK, Page

from .decode_row import DecodeRow
from .prefix_cache import NO_RESERVE, CachePlan, Reserve
from .segments import BatchSize, Logits, Segment

# A decode step that has been launched. Calling it waits for the step, and gives the new token of each sequence id.
PendingDecode = Callable[[], list[int]]


class PendingLogits(NamedTuple):
    """A prefill whose last kernel has been launched."""

    is_ready: Callable[[], bool]
    wait: Callable[[], Logits]


class RunnerLimits(NamedTuple):
    """What the runner allocated at start-up."""

    largest_batch: BatchSize  # A larger prefill runs in several micro-batches.
    cache_slots: int = 0
    cache_pages: int = 0
    prefix_caching: bool = False
    max_sequences: int = 0  # that can decode at once
    brief_rows: int = CHUNK  # A prefill of up to this many rows takes so little time that others may as well share it.
    cache_reserve: Reserve = NO_RESERVE


class Runner(Protocol):
    limits: RunnerLimits

    def select_device(self) -> None:
        """Make this runner's device the current one of the calling thread."""

    def synchronize(self) -> None:
        """Wait until the device has run all that was launched."""

    def prefill(self, trees: Sequence[Segment], cache_plan: CachePlan) -> Resumable[PendingLogits]:
        """Launch a prefill, step by step. At each pause, the device has only some milliseconds of work in its queue."""

    def start_sequence(self, sequence_id: int, token: int, pages: Sequence[Page]) -> None:
        """Give a sequence its first input token, and all the KV cache pages that it will ever attend to."""

    def decode(self, rows: Sequence[DecodeRow]) -> PendingDecode:
        """Launch one decode step, without waiting for it."""
