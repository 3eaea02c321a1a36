"""The int32 tables with which a decision head calls the ops. It builds them for each prefill.

A head packs the rows of all leaves into each activation, with one group of rows for each leaf. Chunks restart at each
group, as they do at each segment, so a row's bits do not depend on the other groups.
"""

from collections.abc import Mapping, Sequence
from itertools import accumulate
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from oneread.engine.batching.layout import Places, lay_out, views
from oneread.engine.batching.segments import Ints
from oneread.ops.tables import CHUNK, NONE, Chunk, Rows, Span

from .transfers import staged


def capacity_for(rows: int) -> int:
    """An activation's capacity is a power of two, so that start-up can compile the kernels for each."""
    return max(CHUNK, 1 << (rows - 1).bit_length())


def padded(entries: ArrayLike, capacity: int | None = None, filler: int = 0) -> Ints:
    """Pad a table to this many entries. The default suits one that has an entry for each row of an activation."""
    table = np.asarray(entries, np.int32)
    capacity = capacity or capacity_for(len(table))
    return np.concatenate([table, np.full((capacity - len(table), *table.shape[1:]), filler, np.int32)])


def starts_of(sizes: Sequence[int]) -> list[int]:
    return list(accumulate(sizes[:-1], initial=0))


def ranges_table(sizes: Sequence[int], capacity: int | None = None) -> Ints:
    """Return each group's first row and size, which is how the `readout` op takes a question's options."""
    return padded(list(zip(starts_of(sizes), sizes, strict=True)), capacity)


def spans_table(sizes: Sequence[int]) -> Ints:
    """Return a bidirectional `Span` for each group. In attention, a group of queries sees the span of its number."""
    spans = [Span(start, size, NONE, causal=0) for start, size in zip(starts_of(sizes), sizes, strict=True)]
    return np.array(spans, np.int32)


def rows_table(sizes: Sequence[int]) -> Ints:
    """Return the groups' chunks, after an entry that holds the count of rows. `rows_in` takes the two apart."""
    chunks = [
        Chunk(start + offset, min(CHUNK, size - offset), group, offset)
        for group, (start, size) in enumerate(zip(starts_of(sizes), sizes, strict=True))
        for offset in range(0, size, CHUNK)
    ]
    return np.array([(sum(sizes), 0, 0, 0), *chunks], np.int32)


def rows_in(table: Tensor) -> Rows[Tensor]:
    return Rows(count=table[0, :1], chunks=table[1:])


class Uploaded(NamedTuple):
    """Tables on the device, in one array."""

    flat: Tensor
    places: Places

    @property
    def shapes(self) -> tuple[tuple[int, ...], ...]:
        return tuple(shape for _, _, shape in self.places)

    def tables(self) -> dict[str, Tensor]:
        return views(self.flat, self.places)


def upload(device: torch.device, *groups: Mapping[str, Ints]) -> list[Uploaded]:
    """Queue one copy of all these groups of tables. The first group's array holds nothing of the others."""
    layouts, length = lay_out({name: table.shape for name, table in group.items()} for group in groups)
    on_host = np.zeros(length, np.int32)
    for group, places in zip(groups, layouts, strict=True):
        for name, view in views(on_host, places).items():
            view[...] = group[name]
    flat = staged(on_host, device).to(device, non_blocking=True)
    return [Uploaded(flat[: max(part.stop for _, part, _ in places)], places) for places in layouts]
