"""How a batch's tables share one int32 array, so that they reach the device in one copy."""

import math
from collections.abc import Iterable, Mapping
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from oneread.ops.tables import HISTORY, PAGE, Batch, Chunk, ConvInput, MicroBatch, PageCopy, Rows, Scan, Span

from .segments import BatchSize, Ints

ALIGNMENT = 4  # in ints; Triton would compile another kernel for a pointer that is not 16-byte aligned
INT_BYTES = 4

Places = list[tuple[str, slice, tuple[int, ...]]]  # each table's name, part of the array and shape


class Layout(NamedTuple):
    """A batch of one micro-batch has one layout for each bucket, which is what lets a captured graph run it."""

    buckets: tuple[BatchSize, ...]  # each micro-batch's capacity
    first_rows: tuple[int, ...]  # where each micro-batch starts in the batch
    levels: int  # how many DeltaNet scans run one after another in each micro-batch
    spans: int
    slots: int
    pages: int  # the most that the prefill can copy to or from the prefix cache

    @property
    def computed_rows(self) -> int:
        """The rows that the prefill computes. Those that come from the prefix cache follow them."""
        return self.first_rows[-1] + self.buckets[-1].rows

    def zeros(self) -> Ints:
        """The array, before any table is written."""
        return np.zeros(_places(self)[1], np.int32)

    def write(self, flat: Ints, group: int, tables: Mapping[str, bytes]) -> None:
        """Write each table's first entries. Group 0 is the whole batch's tables, and the micro-batches' follow it."""
        memory = flat.data.cast("B")
        for name, at, _ in _places(self)[0][group]:
            memory[INT_BYTES * at.start : INT_BYTES * at.stop][: len(tables[name])] = tables[name]

    def view(self, flat: Any) -> Batch[Any]:
        """The tables, as views of a numpy array or of a tensor."""
        whole, *parts = (views(flat, group) for group in _places(self)[0])
        micro_batches = []
        for tables, first_row in zip(parts, self.first_rows, strict=True):
            rows = Rows(tables.pop("row_count"), tables.pop("chunks"))
            reads = Rows(tables.pop("read_count"), tables.pop("read_chunks"))
            micro_batches.append(MicroBatch(first_row=first_row, rows=rows, reads=reads, **tables))
        return Batch(
            micro_batches, **whole, row_capacity=self.computed_rows + self.pages * PAGE, slot_capacity=self.slots
        )


def lay_out(groups: Iterable[Mapping[str, tuple[int, ...]]]) -> tuple[list[Places], int]:
    """From each group's table shapes to where those tables lie, and the length of the whole array."""
    places: list[Places] = []
    end = 0
    for shapes in groups:
        places.append([])
        for name, shape in shapes.items():
            size = math.prod(shape)
            places[-1].append((name, slice(end, end + size), shape))
            end += size + -size % ALIGNMENT
    return places, end


def views(flat: Any, places: Places) -> dict[str, Any]:
    return {name: flat[at].reshape(shape) for name, at, shape in places}


def token_shapes(rows: int, chunks: int) -> dict[str, tuple[int, ...]]:
    return {
        "row_count": (1,),
        "chunks": (chunks, len(Chunk._fields)),
        "positions": (rows, 3),
        "key_rows": (rows,),
        "history": (chunks, HISTORY, len(ConvInput._fields)),
        "tail_slots": (chunks,),
    }


def scans_per_level(bucket: BatchSize) -> int:
    """There is room for a scan of each chunk, and for enough more to keep the levels aligned."""
    return -(-bucket.chunks // ALIGNMENT) * ALIGNMENT


@lru_cache(maxsize=256)
def _places(layout: Layout) -> tuple[list[Places], int]:
    """The tables of the whole batch come first, and then those of each micro-batch."""
    whole = {"spans": (layout.spans, len(Span._fields)), "page_copies": (layout.pages, len(PageCopy._fields))}
    return lay_out([whole, *(_micro_batch_shapes(bucket, layout.levels) for bucket in layout.buckets)])


def _micro_batch_shapes(bucket: BatchSize, levels: int) -> dict[str, tuple[int, ...]]:
    return token_shapes(bucket.rows, bucket.chunks) | {
        "tokens": (bucket.rows,),
        "scans": (levels, scans_per_level(bucket), len(Scan._fields)),
        "short_leaves": (bucket.chunks, len(Scan._fields)),
        "read_rows": (bucket.reads,),
        "chunks_with_reads": (bucket.chunks, len(Chunk._fields)),
        "read_count": (1,),
        "read_chunks": (bucket.reads, len(Chunk._fields)),
        "options": (bucket.reads, 2),
    }
