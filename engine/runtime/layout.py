"""How a pass's tables share one int32 array, so that they reach the device in one copy."""

import math
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from ...kernels_torch.tables import HISTORY, LEVELS, PAGE, Batch, Chunk, Earlier, Move, Rows, Run, Slab, Span
from .forest import Size

ALIGNMENT = 4  # ints. Triton would compile a kernel anew for a pointer that is not 16-byte aligned.

Shape = tuple[int, ...]


@dataclass(frozen=True)
class Layout:
    """A pass of one slab has one layout per bucket, which is what lets a captured graph serve it."""

    buckets: tuple[Size, ...]  # each slab's capacity
    first_rows: tuple[int, ...]
    slots: int
    pages: int  # that the pass can move to or from the state cache

    @property
    def own_rows(self) -> int:
        """Rows from the state cache follow these."""
        return self.first_rows[-1] + self.buckets[-1].rows

    @property
    def length(self) -> int:
        return _places(self)[1]

    def view(self, flat: Any) -> Batch[Any]:
        """The tables, as views of a numpy array or of a tensor."""
        whole, *parts = ({name: flat[at].reshape(shape) for name, at, shape in group} for group in _places(self)[0])
        slabs = []
        for tables, first_row in zip(parts, self.first_rows, strict=True):
            rows = Rows(tables.pop("row_count"), tables.pop("chunks"))
            reads = Rows(tables.pop("read_count"), tables.pop("read_chunks"))
            slabs.append(Slab(first_row=first_row, rows=rows, reads=reads, **tables))
        return Batch(slabs, **whole, row_capacity=self.own_rows + self.pages * PAGE, slot_capacity=self.slots)


@lru_cache(maxsize=256)
def _places(layout: Layout) -> tuple[list[list[tuple[str, slice, Shape]]], int]:
    """Where the tables of the whole pass lie, and then those of each slab; and where they end."""
    segments = 2 * sum(bucket.chunks for bucket in layout.buckets)  # each chunk may have a cached parent
    whole: dict[str, Shape] = {"spans": (segments, len(Span._fields)), "moves": (layout.pages, len(Move._fields))}
    groups: list[list[tuple[str, slice, Shape]]] = []
    end = 0
    for shapes in (whole, *map(_slab_shapes, layout.buckets)):
        groups.append([])
        for name, shape in shapes.items():
            size = math.prod(shape)
            groups[-1].append((name, slice(end, end + size), shape))
            end += size + -size % ALIGNMENT
    return groups, end


def _slab_shapes(bucket: Size) -> dict[str, Shape]:
    return {
        "tokens": (bucket.rows,),
        "positions": (bucket.rows, 3),
        "row_count": (1,),
        "chunks": (bucket.chunks, len(Chunk._fields)),
        "history": (bucket.chunks, HISTORY, len(Earlier._fields)),
        "tail_slots": (bucket.chunks,),
        "runs": (LEVELS, -(-bucket.chunks // ALIGNMENT) * ALIGNMENT, len(Run._fields)),  # each level stays aligned
        "twigs": (bucket.chunks, len(Run._fields)),
        "read_rows": (bucket.reads,),
        "read_count": (1,),
        "read_chunks": (bucket.reads, len(Chunk._fields)),
        "options": (bucket.reads, 2),
    }
