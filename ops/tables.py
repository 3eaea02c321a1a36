"""The int32 tables that tell a kernel what the rows of a batch mean.

The planner fills them as numpy arrays, and the kernels read them as tensors. A table has a fixed capacity, so that one
captured graph serves any batch, and its unused entries are zero. A shape such as [capacity, Chunk] means that each
entry holds that record's fields, in order.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple, Protocol, TypeVar

CHUNK = 64  # A chunk has at most this many rows. Chunks restart at each segment.
HISTORY = 3  # DeltaNet's convolution reads this many earlier rows.
CACHED_SLOT = 1 << 24  # Slot CACHED_SLOT + i is the prefix cache's slot i. Lower slots last for one prefill.
PAGE = 64  # A page of the KV cache holds the keys and values of this many tokens.
MAX_OPTIONS = 255  # A question has at most this many options, so this is the width of the readout's logits.
DRAWS = 1 << 24  # A random draw for sampling is an integer below this, which fp32 holds exactly.
NONE = -1


class Span(NamedTuple):
    """Where one segment's keys and values lie among all the rows of a prefill."""

    start: int
    size: int
    parent: int  # The index of the parent's span, or NONE for a root.
    causal: int


class Chunk(NamedTuple):
    """Up to CHUNK consecutive rows of one segment."""

    start: int  # The first row, counted within the micro-batch.
    size: int
    span: int = NONE  # The index of the segment's span.
    offset: int = 0  # The first row, counted within the segment.


class Scan(NamedTuple):
    """The rows of one segment that lie in one micro-batch. DeltaNet scans them in order.

    A slot holds what a later scan needs from this one: the recurrent state, and the convolution's last HISTORY inputs.
    """

    start: int
    size: int
    first_chunk: int
    load_slot: int  # The scan starts from this slot's state, or from zeros if it is NONE.
    store_slot: int  # The final state goes to this slot. It is NONE if nothing needs that state.


class ConvInput(NamedTuple):
    """Where the convolution finds an input from before its chunk."""

    slot: int = NONE
    row: int = NONE  # A row of the slot, or of the micro-batch if there is no slot. NONE stands for zeros.


class PageCopy(NamedTuple):
    """Keys and values that are copied between a prefill and a page of the prefix cache."""

    page: int
    start: int  # The first row, counted within the whole prefill.
    size: int
    saving: int  # 1 copies into the page, and 0 copies out of it.


class Page(NamedTuple):
    """An entry of a sequence's page table: a page of the KV cache, and how many of its rows the sequence sees."""

    page: int
    size: int


class Table(Protocol):
    """A numpy array or a tensor."""

    def tolist(self) -> Any: ...


Array = TypeVar("Array", bound=Table)


@dataclass(frozen=True)
class Rows(Generic[Array]):
    """The live rows of an activation. Ops leave the rest of their output undefined."""

    count: Array  # [1]
    chunks: Array  # [capacity, Chunk]
    planes: int = 1  # In int8, each value takes this many bytes: see `Int8Rows`.

    def live_chunks(self) -> list[Chunk]:
        return [chunk for chunk in map(Chunk._make, self.chunks.tolist()) if chunk.size]

    def slices(self) -> Iterator[slice]:
        return (slice(chunk.start, chunk.start + chunk.size) for chunk in self.live_chunks())


@dataclass(frozen=True)
class Tokens(Generic[Array]):
    """The tables that a micro-batch and a decode step have in common. Their rows go through each op together."""

    rows: Rows[Array]
    positions: Array  # [rows, 3]: time, height, width
    key_rows: Array  # [rows]: the row of the `KVCache` that receives each row's key and value
    history: Array  # [chunks, HISTORY, ConvInput], oldest first
    tail_slots: Array  # [chunks]: the slot that receives the convolution's last inputs at the chunk's end, or NONE


@dataclass(frozen=True)
class MicroBatch(Tokens[Array]):
    """Consecutive rows of a prefill.

    A short leaf is a scan of one chunk whose final state nothing needs, as most questions are. Short leaves are
    computed after all the other scans.
    """

    first_row: int  # This is counted within the whole prefill.
    tokens: Array  # [rows]: token ids
    scans: Array  # [levels, chunks, Scan]. Parents are scanned a level before their children.
    short_leaves: Array  # [chunks, Scan]
    read_rows: Array  # [reads]: the rows whose logits are wanted
    chunks_with_reads: Array  # [chunks, Chunk]: those of `rows.chunks` that hold such a row
    reads: Rows[Array]  # This describes those rows once they are gathered. Each is a chunk of its own.
    options: Array  # [reads, 2]: the first row of the readout's weight, and the number of options


@dataclass(frozen=True)
class Batch(Generic[Array]):
    """All the tables of one prefill."""

    micro_batches: list[MicroBatch[Array]]
    spans: Array  # [capacity, Span]
    page_copies: Array  # [capacity, PageCopy]
    row_capacity: int  # This includes the rows whose keys and values come from the prefix cache.
    slot_capacity: int


@dataclass(frozen=True)
class DecodeStep(Tokens[Array]):
    """The tables of a decode step, which has one row for each running sequence. Each row is a chunk of its own.

    A decode step works in the prefix cache. DeltaNet updates a row's tail slot in place, and attention reads and writes
    the pages directly.
    """

    sequence_ids: Array  # [rows]
    steps: Array  # [rows]: how many decode steps each row's sequence has already run
    draws: Array  # [rows]: each row's random draw for sampling
    page_counts: Array  # [rows]: how many of its pages each row sees. The last of them ends at the row's own key.
    pages: Array  # [sequence ids, capacity, Page]: the page tables

    @property
    def micro_batches(self) -> list["DecodeStep[Array]"]:
        """A decode step is its own only micro-batch, so that a layer can treat it like a `Batch`."""
        return [self]
