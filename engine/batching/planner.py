"""Turns segment trees into the tables of one prefill. There is no GPU code here.

Segments are packed with no padding, parents first, and are cut into micro-batches only between chunks. So a chunk holds
the same rows however the batch is cut, and whatever else is in it.
"""

import struct
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, chain, pairwise
from typing import NamedTuple

import numpy as np

from oneread.engine.media.picture import Picture
from oneread.engine.resumable import Resumable, finish
from oneread.ops.tables import CACHED_SLOT, CHUNK, HISTORY, NONE, PAGE, Chunk, ConvInput, PageCopy, Scan, Span

from .layout import INT_BYTES, Layout, scans_per_level
from .prefix_cache import PINNED_SLOTS, CachePlan, Entry, pages_for
from .segments import BatchSize, Ints, Logits, ReadoutRequest, Segment, walk

# A DeltaNet scan starts from its parent's final state, so a micro-batch's scans run one level of the trees at a time:
# first the states, then their questions. A causal model gets one more level, for a state's cached prefix.
LEVELS = 2
SCAN_BYTES = len(Scan._fields) * INT_BYTES


class EmbeddingSlice(NamedTuple):
    """Rows of a micro-batch that take their embeddings from some of a picture's tokens."""

    rows: slice
    picture: Picture
    tokens: slice


class PlacedSegment(NamedTuple):
    segment: Segment
    first_row: int  # This is counted within the whole prefill.


class Plan(NamedTuple):
    layout: Layout
    tables: Ints  # see Layout.view
    options: list[list[int]]  # for each micro-batch, the number of options of each readout
    embedding_slices: list[list[EmbeddingSlice]]  # for each micro-batch
    pieces: list["_Piece"]  # in the order of their rows

    def logits(self, outputs: Sequence[np.ndarray]) -> Logits:
        """Pick the logits that were asked for out of each micro-batch's [reads, options] output."""
        return [
            output[read, :count].tolist()
            for output, counts in zip(outputs, self.options, strict=True)
            for read, count in enumerate(counts)
        ]

    def live_rows(self) -> list[int]:
        """How many rows of each micro-batch hold a token."""
        total = sum(piece.end - piece.begin for piece in self.pieces)
        return [end - start for start, end in pairwise([*self.layout.first_rows, total])]

    def read_segments(self) -> list[PlacedSegment]:
        """The segments that have reads. The prefix cache never holds one, so each has a row for every token."""
        first_rows = accumulate((piece.end - piece.begin for piece in self.pieces), initial=0)
        return [
            PlacedSegment(piece.segment, first_row)
            for piece, first_row in zip(self.pieces, first_rows, strict=False)
            if piece.segment.reads and not piece.begin
        ]


@dataclass(slots=True)
class _Piece:
    """The tokens [begin, end) of a segment, which lie in one micro-batch."""

    segment: Segment
    parent: Segment | None
    begin: int
    end: int
    level: int  # how many pieces of the same micro-batch must be scanned before it
    reads: list[ReadoutRequest]
    needs_slot: bool  # A later piece or a thought goes on from its end.


class _MicroBatchDraft:
    """The pieces that a micro-batch has taken so far."""

    def __init__(self, capacity: BatchSize, max_levels: int) -> None:
        self.pieces: list[_Piece] = []
        self._capacity = capacity
        self._max_levels = max_levels
        self._levels: dict[Segment | None, int] = {}  # the level of each segment's last piece
        self._rows = 0
        self._chunks = 0
        self._reads = 0

    @property
    def size(self) -> BatchSize:
        return BatchSize(self._rows, self._chunks, self._reads)

    def take(self, segment: Segment, parent: Segment | None, begin: int, end: int) -> int:
        """Take as many chunks of the tokens [begin, end) as there is room for, and return where they end."""
        level = self._levels.get(segment, self._levels.get(parent, -1)) + 1
        if level == self._max_levels and not _is_short_leaf(segment):
            return begin
        free_rows = self._capacity.rows - self._rows
        free_chunks = self._capacity.chunks - self._chunks
        free_reads = self._capacity.reads - self._reads
        if end - begin > free_rows or end - begin > free_chunks * CHUNK:
            end = begin + min(free_rows // CHUNK, free_chunks) * CHUNK
        reads = [read for read in segment.reads if begin <= read.offset < end]
        if len(reads) > free_reads:
            return self.take(segment, parent, begin, reads[free_reads].offset // CHUNK * CHUNK)
        if end > begin:
            needs_slot = end < len(segment.tokens) or _is_continued(segment)
            self.pieces.append(_Piece(segment, parent, begin, end, level, reads, needs_slot))
            self._levels[segment] = level
            self._rows += end - begin
            self._chunks += -((begin - end) // CHUNK)
            self._reads += len(reads)
        return end


def plan(trees: Sequence[Segment], buckets: Sequence[BatchSize], cache_plan: CachePlan | None = None) -> Plan:
    """Plan with no pause."""
    return finish(plan_in_steps(trees, buckets, cache_plan))


def plan_in_steps(
    trees: Sequence[Segment],
    buckets: Sequence[BatchSize],
    cache_plan: CachePlan | None = None,
    graph_pages: int = 0,
    levels: int = LEVELS,
) -> Resumable[Plan]:
    """The layout gets room to copy at least `graph_pages` pages, so that it matches the captured graphs' layouts.

    If there are several micro-batches, it pauses after each. The longest states take tens of milliseconds to plan.
    """
    cache_plan = cache_plan or CachePlan()
    drafts = _cut(trees, cache_plan, buckets[-1], levels)
    sizes = [draft.size for draft in drafts]
    chosen = tuple(next(filter(size.fits, buckets)) for size in sizes)
    if len(drafts) > 1:  # No graph will run this batch, so the kernels' grids need no room for further chunks.
        chosen = tuple(bucket._replace(chunks=size.chunks) for bucket, size in zip(chosen, sizes, strict=True))
    first_rows = tuple(accumulate((size.rows for size in sizes[:-1]), initial=0))
    pieces = [piece for draft in drafts for piece in draft.pieces]
    slots = sum(not _cache_entry_of(piece, cache_plan) for piece in pieces if piece.needs_slot)
    pages = sum(pages_for(len(segment.tokens)) for segment in cache_plan.loaded | cache_plan.saved)
    # A lone micro-batch always gets two spans for each chunk, and a slot for every two chunks. That is enough for any
    # trees that fit, so its layout depends on the bucket alone.
    spans = len(pieces) + len(cache_plan.loaded)
    chunks = chosen[0].chunks
    room = max(spans, 2 * chunks + PINNED_SLOTS), max(slots, chunks // 2, 1), max(pages, graph_pages)
    layout = Layout(chosen, first_rows, levels, *room)
    tables = yield from _Writer(cache_plan, layout).write(trees, drafts)
    options = [[read.options for piece in draft.pieces for read in piece.reads] for draft in drafts]
    return Plan(layout, tables, options, [list(_embedding_slices(draft.pieces)) for draft in drafts], pieces)


def _cut(
    trees: Sequence[Segment], cache_plan: CachePlan, capacity: BatchSize, max_levels: int
) -> list[_MicroBatchDraft]:
    """Fill each micro-batch with whole chunks. A new one starts when it is full, or has used all its scan levels."""
    drafts = [_MicroBatchDraft(capacity, max_levels)]
    for segment, parent in walk(trees):
        parent = parent and cache_plan.duplicates.get(parent, parent)
        begin = cache_plan.cached_tokens(segment)
        prefix = cache_plan.prefixes.get(segment)
        # A prefix that is saved ends a piece, because DeltaNet stores its state only at the end of a scan.
        for end in (prefix.tokens, len(segment.tokens)) if prefix else (len(segment.tokens),):
            while begin < end and (begin := drafts[-1].take(segment, parent, begin, end)) < end:
                assert drafts[-1].pieces, "any one chunk fits in a micro-batch"
                drafts.append(_MicroBatchDraft(capacity, max_levels))
    return drafts


def _is_continued(segment: Segment) -> bool:
    return bool(segment.children or segment.thought)


def _is_short_leaf(segment: Segment) -> bool:
    """This looks at the whole segment, so that no cut can change which kernel a row gets."""
    return len(segment.tokens) <= CHUNK and not _is_continued(segment)


def _cache_entry_of(piece: _Piece, cache_plan: CachePlan) -> Entry | None:
    """The prefix cache's entry that ends where the piece does, if there is one."""
    if piece.end == len(piece.segment.tokens):
        return cache_plan.saved.get(piece.segment)
    prefix = cache_plan.prefixes.get(piece.segment)
    return prefix if prefix and prefix.tokens == piece.end else None


def _embedding_slices(pieces: Sequence[_Piece]) -> Iterator[EmbeddingSlice]:
    row = 0
    for piece in pieces:
        shift = row - piece.begin  # from an offset in the segment to a row in the micro-batch
        for offset, picture in piece.segment.pictures:
            begin = max(offset, piece.begin)
            end = min(offset + len(picture), piece.end)
            if begin < end:
                yield EmbeddingSlice(slice(begin + shift, end + shift), picture, slice(begin - offset, end - offset))
        row += piece.end - piece.begin


class _Carry(NamedTuple):
    """What a segment passes on so far, to its own next piece and to its children."""

    span: int = NONE
    start: int = 0  # the span's first row
    slot: int = NONE
    history: Sequence[tuple[int, int]] = (ConvInput(),) * HISTORY
    micro_batch: int = NONE  # the first row of the micro-batch that `history` points into

    def history_in(self, first_row: int) -> Sequence[tuple[int, int]]:
        """Where the micro-batch that starts at this row finds the convolution's earlier inputs.

        It cannot read the slots that it is writing, so it takes its own rows where it has them, and the slot otherwise.
        """
        if self.micro_batch == first_row or self.slot == NONE:
            return self.history
        return [ConvInput(self.slot, row) for row in range(HISTORY)]


class _Writer:
    """Makes one batch's tables. It collects each table's records in a list, since every call of numpy is slow."""

    def __init__(self, cache_plan: CachePlan, layout: Layout) -> None:
        self.cache_plan = cache_plan
        self.layout = layout
        self.carries: dict[Segment | None, _Carry] = {None: _Carry()}
        self.spans: list[Span] = []
        self.page_copies: list[PageCopy] = []
        self.slots = 0  # how many have been handed out

    def write(self, trees: Sequence[Segment], drafts: Sequence[_MicroBatchDraft]) -> Resumable[Ints]:
        layout = self.layout
        flat = layout.zeros()
        if self.cache_plan.loaded:
            self._load(trees, layout.computed_rows)
        for index, draft in enumerate(drafts):
            chunk_tables = self._chunk_tables(draft, layout.buckets[index], layout.first_rows[index])
            layout.write(flat, 1 + index, chunk_tables | _row_tables(draft.pieces))
            if len(drafts) > 1:
                yield
        layout.write(flat, 0, {"spans": _records(self.spans), "page_copies": _records(self.page_copies)})
        return flat

    def _load(self, trees: Sequence[Segment], start: int) -> None:
        """Give each cached state its rows, from `start` on. One that is cached in part gets room for the rest too."""
        for state, parent in walk(trees):
            if entry := self.cache_plan.loaded.get(state):
                above = self.carries[parent and self.cache_plan.duplicates.get(parent, parent)]
                self.carries[state] = _Carry(self._add_span(state, start, above.span), start, CACHED_SLOT + entry.slot)
                start += pages_for(len(state.tokens)) * PAGE

    def _chunk_tables(self, draft: _MicroBatchDraft, bucket: BatchSize, first_row: int) -> dict[str, bytes]:
        """The tables that link a micro-batch's rows to what comes before them."""
        chunks: list[Chunk] = []
        with_reads: list[Chunk] = []
        history: list[tuple[int, int]] = []  # These are `ConvInput`s, but plain tuples are quicker to make.
        scans: list[list[Scan]] = [[] for _ in range(self.layout.levels + 1)]  # The short leaves go last.
        tail_slots = [NONE] * bucket.chunks
        # A row's keys go to its own row of the prefill, unless its segment resumes from the prefix cache.
        key_rows = np.arange(first_row, first_row + draft.size.rows, dtype=np.int32)
        row = 0
        for piece in draft.pieces:
            segment = piece.segment
            size = piece.end - piece.begin
            before = self.carries[segment if piece.begin else piece.parent]
            start = before.start if piece.begin else first_row + row
            span = before.span if piece.begin else self._add_span(segment, start, before.span)
            if segment in self.cache_plan.loaded:
                key_rows[row : row + size] = np.arange(start + piece.begin, start + piece.end)

            slot = self._slot(piece)
            level = -1 if _is_short_leaf(segment) else piece.level
            scans[level].append(Scan(row, size, len(chunks), before.slot, slot))
            end = row + size
            starts = range(row, end, CHUNK)
            own = [Chunk(at, min(CHUNK, end - at), span, piece.begin + at - row) for at in starts]
            chunks += own
            with_reads += dict.fromkeys(own[(read.offset - piece.begin) // CHUNK] for read in piece.reads)
            history += before.history_in(first_row)
            if size > CHUNK:
                history += [(NONE, earlier) for at in starts[1:] for earlier in range(at - HISTORY, at)]
            if piece.needs_slot:
                tail_slots[len(chunks) - 1] = slot
                inputs = history[-HISTORY:] + [(NONE, last) for last in range(starts[-1], end)[-HISTORY:]]
                self.carries[segment] = _Carry(span, start, slot, inputs[-HISTORY:], first_row)
            row = end

        level_bytes = scans_per_level(bucket) * SCAN_BYTES
        return {
            "chunks": _records(chunks),
            "chunks_with_reads": _records(with_reads),
            "history": _records(history),
            "scans": b"".join([_records(level).ljust(level_bytes, b"\0") for level in scans[:-1]]),
            "short_leaves": _records(scans[-1]),
            "tail_slots": _ints(*tail_slots),
            "key_rows": key_rows.tobytes(),
        }

    def _add_span(self, segment: Segment, start: int, parent: int) -> int:
        """Add the segment's span, and its page copies if the prefix cache gives or takes its keys and values."""
        size = len(segment.tokens)
        if entry := self.cache_plan.saved.get(segment) or self.cache_plan.loaded.get(segment):
            cached_tokens = self.cache_plan.cached_tokens(segment)
            self.page_copies += [
                PageCopy(page, start + at, min(PAGE, size - at), at >= cached_tokens)
                for page, at in zip(entry.pages, range(0, size, PAGE), strict=False)
            ]
        self.spans.append(Span(start, size, parent, segment.causal))
        return len(self.spans) - 1

    def _slot(self, piece: _Piece) -> int:
        if not piece.needs_slot:
            return NONE
        if entry := _cache_entry_of(piece, self.cache_plan):
            return CACHED_SLOT + entry.slot
        self.slots += 1
        return self.slots - 1


def _row_tables(pieces: Sequence[_Piece]) -> dict[str, bytes]:
    """The tables of a micro-batch's tokens, and of those that are read out."""
    tokens = []
    positions = []
    read_rows = []
    options = []
    rows = 0
    for piece in pieces:
        assert piece.segment.tokens.dtype == piece.segment.positions.dtype == np.int32, "their bytes are copied"
        tokens.append(piece.segment.tokens[piece.begin : piece.end].tobytes())
        positions.append(piece.segment.positions[piece.begin : piece.end].tobytes())
        for read in piece.reads:
            read_rows.append(rows + read.offset - piece.begin)
            options.append((read.first_option, read.options))
        rows += piece.end - piece.begin
    return {
        "tokens": b"".join(tokens),
        "positions": b"".join(positions),
        "row_count": _ints(rows),
        "read_count": _ints(len(read_rows)),
        "read_rows": _ints(*read_rows),
        "read_chunks": _records([Chunk(index, 1) for index in range(len(read_rows))]),
        "options": _records(options),
    }


def _ints(*values: int) -> bytes:
    """`struct` converts Python's integers quicker than numpy does."""
    return struct.pack(f"{len(values)}i", *values)


def _records(records: Sequence[tuple[int, ...]]) -> bytes:
    return _ints(*chain.from_iterable(records))
