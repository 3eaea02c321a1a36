"""Launch shapes for the Triton kernels. Each platform has a table of them. This module imports no Triton."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from math import ceil


@dataclass(frozen=True, kw_only=True)
class Launch:
    warps: int
    stages: int = 1
    backend: Mapping[str, int] = field(default_factory=dict)  # options that only one Triton backend knows

    @property
    def options(self) -> dict[str, int]:
        return {"num_warps": self.warps, "num_stages": self.stages, **self.backend}


@dataclass(frozen=True, kw_only=True)
class GemmTile(Launch):
    rows: int
    columns: int
    depth: int = 64
    cost: float  # time for one tile, in any unit shared by the table


@dataclass(frozen=True, kw_only=True)
class GemmTiles:
    """Candidates that sum in the same order, so the choice among them may depend on the batch."""

    candidates: tuple[GemmTile, ...]
    processors: int  # SMs or CUs
    dies: int = 1  # groups of processors with an L2 cache of their own
    descriptors: bool = False  # load tiles through tensor descriptors (TMA)

    def choose(self, rows: int, columns: int) -> GemmTile:
        def time(tile: GemmTile) -> float:
            waves = ceil(ceil(rows / tile.rows) * ceil(columns / tile.columns) / self.processors)
            return waves * tile.cost

        return min(self.candidates, key=time)


@dataclass(frozen=True, kw_only=True)
class AttentionTile(Launch):
    keys: int  # sets the order of sums, so it never depends on the batch
    heads: int = 1  # query heads of one key head that a program takes together
    descriptors: bool = False


@dataclass(frozen=True, kw_only=True)
class ScanTile(Launch):
    values: int  # columns of the DeltaNet state that one program holds


@dataclass(frozen=True, kw_only=True)
class Tiles:
    gemm: GemmTiles
    attention: tuple[AttentionTile, ...]  # a model gets the first whose heads divide its group
    solve: Launch
    scan: ScanTile
    rowwise: Launch  # norms, RoPE, the convolution and the readout
