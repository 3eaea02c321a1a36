"""The GEMM implementations that a GPU can run, and the choice among them by shape and number of rows."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from oneread.ops.interface import Gemm
from oneread.ops.tables import Rows
from oneread.ops.types import Activation, Epilogue, Int8Rows, PackedWeight, Weight

from .tuning_table import TuningTable, warn_of_stale_entry

SOURCES = ("triton", "cuda", "hip", "vendor")  # One of these is the first word of each candidate's name.
IN_SCRATCH = "in scratch"  # This is the `tile` of the packed GEMM that decodes into memory.


class GemmShape(NamedTuple):
    """A GEMM apart from its number of rows: `columns` is N, and `depth` is K."""

    precision: str  # bf16, int8, or the format of a packed weight
    epilogue: Epilogue
    columns: int
    depth: int

    @classmethod
    def of(cls, x: Activation, weight: Weight, epilogue: Epilogue) -> "GemmShape":
        if isinstance(x, Int8Rows):
            return cls("int8", epilogue, len(weight), x.values.shape[1])
        return cls(weight.format if isinstance(weight, PackedWeight) else "bf16", epilogue, len(weight), x.shape[1])

    def __str__(self) -> str:
        """Return the shape's key in tuning tables."""
        return f"{self.precision} {self.epilogue} {self.columns}x{self.depth}"


@dataclass(frozen=True)
class Candidate:
    """One implementation of the `linear` op. All but the vendor's give the same bits, so any of them may serve."""

    source: str  # one of SOURCES
    tile: str
    precision: str
    run: Gemm
    suits: Callable[[Epilogue, int, int], bool] = lambda epilogue, columns, depth: True
    precompile: Callable[[Epilogue, int], object] = lambda epilogue, planes: None  # Any thread may call this.
    max_rows: float = math.inf  # Tuning tries it on batches of up to this many rows.
    # This takes the rows, columns and depth. Of the candidates that have an estimate, tuning tries only the lowest few.
    estimate: Callable[[int, int, int], float] | None = None

    @property
    def name(self) -> str:
        """The candidate's name in tuning tables."""
        return f"{self.source} {self.tile}"


def precompile(uses: Iterable[tuple[Candidate, Epilogue, int]]) -> None:
    """Compile each candidate for an epilogue and a number of planes, side by side.

    A failure here is met again, and reported, when that candidate runs.
    """
    with ThreadPoolExecutor() as compilers:
        for build, epilogue, planes in {(gemm.precompile, epilogue, planes) for gemm, epilogue, planes in uses}:
            compilers.submit(build, epilogue, planes)


class Gemms:
    """Serves the `linear` op with the tuning table's fastest candidate, or else the first that suits the shape."""

    def __init__(self, candidates: Sequence[Candidate], table: TuningTable) -> None:
        self.candidates = candidates
        self.table = table
        self.source = "+".join(sorted({candidate.source for candidate in candidates}))
        self._chosen: dict[tuple[GemmShape, int], Candidate] = {}
        self._stale_shapes: set[GemmShape] = set()

    def __call__(
        self, x: Activation, weight: Weight, bias: Tensor | None, out: Tensor, epilogue: Epilogue, rows: Rows[Tensor]
    ) -> None:
        gemm = self.choose(GemmShape.of(x, weight, epilogue), len(x) * rows.planes)
        gemm.run(x, weight, bias, out, epilogue, rows)

    def use_table(self, table: TuningTable) -> None:
        """Choose by this table from now on."""
        self.table = table
        self._chosen.clear()
        self._stale_shapes.clear()

    def candidates_for(self, shape: GemmShape) -> list[Candidate]:
        return [gemm for gemm in self.candidates if gemm.precision == shape.precision and gemm.suits(*shape[1:])]

    def choose(self, shape: GemmShape, rows: int) -> Candidate:
        if (shape, rows) not in self._chosen:
            named = {candidate.name: candidate for candidate in self.candidates_for(shape)}
            self._note_if_stale(shape, rows, named)
            self._chosen[shape, rows] = named[self.table.fastest(str(shape), rows, named) or next(iter(named))]
        return self._chosen[shape, rows]

    def precompile(self, shapes: Iterable[GemmShape], row_counts: Sequence[int]) -> None:
        """Compile the choices for these shapes side by side. Otherwise each is compiled at its first use."""
        chosen = ((shape, self.table.times(str(shape), rows)) for shape in shapes for rows in row_counts)
        precompile(
            (candidate, shape.epilogue, 1)
            for shape, times in chosen
            for candidate in self.candidates
            if candidate.name in times and candidate.precision == shape.precision
        )

    def is_hand_written(self, shape: GemmShape) -> bool:
        """Whether the table gives this shape's smallest batches to a hand-written kernel."""
        named = {candidate.name: candidate for candidate in self.candidates_for(shape)}
        fastest = self.table.fastest(str(shape), 1, named)
        return fastest is not None and named[fastest].source in ("cuda", "hip")

    def is_tuned(self, precision: str) -> bool:
        """Whether the table knows any shape of that precision that has run so far, and none of them is stale."""
        shapes = {shape for shape, _ in self._chosen if shape.precision == precision}
        return any(self.table.shapes.get(str(shape)) for shape in shapes) and not shapes & self._stale_shapes

    def _note_if_stale(self, shape: GemmShape, rows: int, named: Mapping[str, Candidate]) -> None:
        """Warn once if the table names a candidate that no longer exists.

        A table also times sources that a flag or a missing compiler has left out here. Those entries are not stale.
        """
        left_out = set(SOURCES) - {candidate.source for candidate in named.values()}
        timed = self.table.times(str(shape), rows)
        unknown = [name for name in timed if name not in named and name.partition(" ")[0] not in left_out]
        if unknown:
            if not self._stale_shapes:
                warn_of_stale_entry(self.table, str(shape), unknown)
            self._stale_shapes.add(shape)
