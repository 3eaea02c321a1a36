"""Turns a forest into the tables of one pass. No GPU code.

Segments are packed with no padding, parents first, and cut into slabs only between chunks. So a chunk holds the same
rows however the pass is cut, and whatever else is in it.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from ...kernels_torch.tables import CHUNK, HISTORY, LEVELS, NONE, Batch, Chunk, Run, Slab, Span
from ..media.picture import Picture
from .forest import Ints, Logits, Read, Segment, Size, walk
from .layout import Layout


class Inset(NamedTuple):
    """Rows of a slab that take their embeddings from some of a picture's tokens."""

    rows: slice
    picture: Picture
    tokens: slice


@dataclass(frozen=True)
class Plan:
    layout: Layout
    tables: Ints  # see Layout.view
    options: list[list[int]]  # per slab, each read's option count
    insets: list[list[Inset]]  # per slab

    def logits(self, outputs: Sequence[np.ndarray]) -> Logits:
        """The asked-for part of each slab's [reads, options] output."""
        return [
            output[read, :count].tolist()
            for output, counts in zip(outputs, self.options, strict=True)
            for read, count in enumerate(counts)
        ]


@dataclass
class _Piece:
    """The tokens [begin, end) of a segment, which lie in one slab."""

    segment: Segment
    parent: Segment | None
    begin: int
    end: int
    level: int  # how many pieces of the same slab must be scanned before it

    @property
    def passes_state_on(self) -> bool:
        return self.end < len(self.segment.tokens) or bool(self.segment.children)


@dataclass
class _Draft:
    pieces: list[_Piece] = field(default_factory=list)
    size: Size = field(default_factory=Size)


def plan(forest: Sequence[Segment], buckets: Sequence[Size]) -> Plan:
    drafts = _cut(forest, buckets[-1])
    chosen = tuple(next(bucket for bucket in buckets if draft.size.fits(bucket)) for draft in drafts)
    first_rows = tuple(accumulate((draft.size.rows for draft in drafts[:-1]), initial=0))
    slots = sum(piece.passes_state_on for draft in drafts for piece in draft.pieces)
    # In a lone slab at most half the chunks can be parents, so its layout depends on the bucket alone.
    layout = Layout(chosen, first_rows, max(slots, chosen[0].chunks // 2))
    tables = np.zeros(layout.length, np.int32)
    writer = _Writer(layout.view(tables))
    options = [writer.write(slab, draft.pieces) for slab, draft in zip(writer.batch.slabs, drafts, strict=True)]
    return Plan(layout, tables, options, [list(_insets(draft.pieces)) for draft in drafts])


def _cut(forest: Sequence[Segment], capacity: Size) -> list[_Draft]:
    """Fill each slab with whole chunks, until it is full or a child would need one scan too many."""
    drafts = [_Draft()]
    levels: dict[Segment | None, int] = {}  # of the segments in the open slab
    for segment, parent in walk(forest):
        for begin in range(0, len(segment.tokens), CHUNK):
            end = min(begin + CHUNK, len(segment.tokens))
            chunk = Size(end - begin, 1, len(_reads(segment, begin, end)))
            level = levels.get(parent, -1) + 1
            if level == LEVELS or not drafts[-1].size.plus(chunk).fits(capacity):
                drafts.append(_Draft())
                levels, level = {}, 0
            draft = drafts[-1]
            if segment not in levels:
                levels[segment] = level
                draft.pieces.append(_Piece(segment, parent, begin, end, level))
            draft.pieces[-1].end, draft.size = end, draft.size.plus(chunk)
    return drafts


def _reads(segment: Segment, begin: int, end: int) -> list[Read]:
    return [read for read in segment.reads if begin <= read.offset < end]


def _insets(pieces: Sequence[_Piece]) -> Iterator[Inset]:
    row = 0
    for piece in pieces:
        shift = row - piece.begin  # from an offset in the segment to a row in the slab
        for offset, picture in piece.segment.pictures:
            begin, end = max(offset, piece.begin), min(offset + len(picture), piece.end)
            if begin < end:
                yield Inset(slice(begin + shift, end + shift), picture, slice(begin - offset, end - offset))
        row += piece.end - piece.begin


@dataclass(frozen=True)
class _Trail:
    """What a segment has left so far, for its own next piece and for its children."""

    span: int = NONE
    slot: int = NONE
    edges: tuple[int, ...] = (NONE,) * HISTORY


class _Writer:
    def __init__(self, batch: Batch[Ints]) -> None:
        self.batch = batch
        self.trails: dict[Segment | None, _Trail] = {None: _Trail()}
        self.spans = self.slots = 0

    def write(self, slab: Slab[Ints], pieces: list[_Piece]) -> list[int]:
        """Fill one slab's tables, and return each read's option count."""
        row = chunks = 0
        runs = [0] * LEVELS
        reads: list[Read] = []
        for piece in pieces:
            segment, size = piece.segment, piece.end - piece.begin
            trail = self.trails[segment] if piece.begin else self._begin(piece, slab.first_row + row)
            slab.tokens[row : row + size] = segment.tokens[piece.begin : piece.end]
            slab.positions[row : row + size] = segment.positions[piece.begin : piece.end]
            for read in _reads(segment, piece.begin, piece.end):
                slab.read_rows[len(reads)] = row + read.offset - piece.begin
                slab.reads.chunks[len(reads)] = Chunk(start=len(reads), size=1)
                slab.options[len(reads)] = read.first_option, read.options
                reads.append(read)

            slot = self.slots if piece.passes_state_on else NONE
            slab.runs[piece.level, runs[piece.level]] = Run(row, size, chunks, trail.slot, slot)
            runs[piece.level] += 1
            self.slots += piece.passes_state_on

            edges = trail.edges
            for offset in range(piece.begin, piece.end, CHUNK):
                chunk = Chunk(row, min(CHUNK, piece.end - offset), trail.span, offset)
                edges = _write_chunk(slab, chunks, chunk, edges)
                row, chunks = row + chunk.size, chunks + 1
            self.trails[segment] = _Trail(trail.span, slot, edges)
        slab.rows.count[0], slab.reads.count[0] = row, len(reads)
        return [read.options for read in reads]

    def _begin(self, piece: _Piece, start: int) -> _Trail:
        parent, span = self.trails[piece.parent], self.spans
        self.batch.spans[span] = Span(start, len(piece.segment.tokens), parent.span, piece.segment.causal)
        self.spans += 1
        return _Trail(span, parent.slot, parent.edges)


def _write_chunk(slab: Slab[Ints], index: int, chunk: Chunk, history: tuple[int, ...]) -> tuple[int, ...]:
    """Returns the history of whatever follows the chunk."""
    slab.rows.chunks[index], slab.history[index] = chunk, history
    kept, first, end = min(HISTORY, chunk.size), index * HISTORY, chunk.start + chunk.size
    slab.edge_rows[first : first + kept] = range(end - kept, end)
    return history[kept:] + tuple(range(slab.first_edge + first, slab.first_edge + first + kept))
