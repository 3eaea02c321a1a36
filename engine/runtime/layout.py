"""How a pass's tables share one int32 array, so that they reach the device in one copy."""

import math
from dataclasses import dataclass
from typing import Any

from ...kernels_torch.tables import HISTORY, LEVELS, PAGE, Batch, Chunk, Earlier, Move, Rows, Run, Slab, Span
from .forest import Size

ALIGNMENT = 4  # ints. Triton would compile a kernel anew for a pointer that is not 16-byte aligned.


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
        shapes = [*self._pass_shapes, *(shape for bucket in self.buckets for shape in _slab_shapes(bucket).values())]
        return sum(map(_padded, shapes))

    def view(self, flat: Any) -> Batch[Any]:
        """The tables, as views of a numpy array or of a tensor."""
        cursor = 0

        def take(shape: tuple[int, ...]) -> Any:
            nonlocal cursor
            start, cursor = cursor, cursor + _padded(shape)
            return flat[start : start + math.prod(shape)].reshape(shape)

        (spans, moves), slabs = map(take, self._pass_shapes), []
        for bucket, first_row in zip(self.buckets, self.first_rows, strict=True):
            tables = {name: take(shape) for name, shape in _slab_shapes(bucket).items()}
            rows = Rows(tables.pop("row_count"), tables.pop("chunks"))
            reads = Rows(tables.pop("read_count"), tables.pop("read_chunks"))
            slabs.append(Slab(first_row=first_row, rows=rows, reads=reads, **tables))
        return Batch(slabs, spans, moves, self.own_rows + self.pages * PAGE, self.slots)

    @property
    def _pass_shapes(self) -> list[tuple[int, ...]]:
        segments = 2 * sum(bucket.chunks for bucket in self.buckets)  # each chunk may have a cached parent
        return [(segments, len(Span._fields)), (self.pages, len(Move._fields))]


def _slab_shapes(bucket: Size) -> dict[str, tuple[int, ...]]:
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


def _padded(shape: tuple[int, ...]) -> int:
    return -(-math.prod(shape) // ALIGNMENT) * ALIGNMENT
