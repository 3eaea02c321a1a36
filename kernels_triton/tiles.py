"""Tile sizes and launch settings for the Triton kernels. Each platform fills in a `Tiles`.

This module imports no Triton, so that the platforms load where it is not installed.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from itertools import product
from math import ceil, floor, inf

from oneread.ops.types import PANEL

# Up to this many rows, the programs are too few to fill the GPU, so only the latency of one program matters.
SMALL_MICRO_BATCH = 512


@dataclass(frozen=True, kw_only=True)
class Launch:
    """The compile and launch options that every kernel has."""

    warps: int
    stages: int = 1
    backend: Mapping[str, int] = field(default_factory=dict)  # Only one Triton backend knows these options.
    registers: int | None = None  # This caps each thread's registers, so that more programs fit an SM.
    overlap: bool = False  # The kernel starts while the previous one is ending: see overlap.py.

    @property
    def options(self) -> dict[str, int]:
        early = {"launch_pdl": True} if self.overlap else {}
        capped = {"maxnreg": self.registers} if self.registers else {}
        shape = {"num_warps": self.warps, "num_stages": self.stages, "OVERLAP": self.overlap}
        fused = {"enable_fp_fusion": True}  # This affects the bits, and Triton's default changes in 3.10.
        return shape | early | capped | fused | dict(self.backend)


@dataclass(frozen=True, kw_only=True)
class GemmTile(Launch):
    """A GEMM's [rows, columns] output tile, which advances through K by `depth`."""

    rows: int
    columns: int
    depth: int = 64
    # One tile takes this many microseconds for each 1,024 of K. With no cost, it runs only where tuning chooses it.
    cost: float = inf
    adding: float = 1.0  # The cost is multiplied by this under the "add" epilogue.
    max_rows: float = inf  # `oneread tune` tries this tile alone on batches of up to this many rows.
    # A packed GEMM makes the weights the first operand. Hopper takes only that one from registers.
    weights_first: bool = False
    variant: str = ""  # This tells the tile from another of its size.

    @property
    def name(self) -> str:
        """The tile's name in tuning tables."""
        return f"{self.rows}x{self.columns} {self.variant}".strip()


def at_panel_depth(tiles: tuple[GemmTile, ...]) -> tuple[GemmTile, ...]:
    """Convert bf16 tiles of half a panel's depth to int8. They then hold the same bytes, and take half the time."""
    return tuple(replace(tile, depth=PANEL, cost=tile.cost / 2) for tile in tiles)


Stripes = tuple[tuple[GemmTile, int], ...]  # Each launch has a tile, and the output column at which it ends.


@dataclass(frozen=True, kw_only=True)
class GemmTiles:
    """GEMM tiles that all sum in the same order, so the choice among them may depend on the batch."""

    candidates: tuple[GemmTile, ...]
    processors: int  # SMs or CUs
    dies: int = 1  # A die is a group of processors with an L2 cache of its own.
    descriptors: bool = False  # Tiles are loaded through tensor descriptors (TMA).
    second_launch: float = inf  # A second launch costs this many microseconds.
    _chosen: dict[tuple[int, int, int, bool], Stripes] = field(default_factory=dict, init=False, compare=False)

    def choose(self, rows: int, columns: int, depth: int, adding: bool) -> Stripes:
        """Return the one or two launches that are quickest by estimate.

        Tiles run in waves, and a last wave of a few large tiles leaves most of the GPU idle. So a second launch with
        smaller tiles may take that wave's columns.
        """
        shape = (rows, columns, depth, adding)
        if shape in self._chosen:
            return self._chosen[shape]

        def waves(tile: GemmTile, width: int) -> float:
            return ceil(rows / tile.rows) * ceil(width / tile.columns) / self.processors

        def time(tile: GemmTile, width: int) -> float:
            return ceil(waves(tile, width)) * tile.cost * (tile.adding if adding else 1) * depth / 1024

        options: list[tuple[float, Stripes]] = [(time(tile, columns), ((tile, columns),)) for tile in self.candidates]
        for first, second in product(self.candidates, repeat=2):
            cut = floor(waves(first, columns)) * self.processors // ceil(rows / first.rows) * first.columns
            if 0 < cut < columns:
                both = time(first, cut) + self.second_launch + time(second, columns - cut)
                options.append((both, ((first, cut), (second, columns))))
        return self._chosen.setdefault(shape, min(options, key=lambda option: option[0])[1])


@dataclass(frozen=True, kw_only=True)
class AttentionTile(Launch):
    keys: int  # The keys in a tile set the order of sums, so this must never depend on the batch.
    heads: int = 1  # A program takes this many query heads of one KV head together.
    min_programs: int = 0  # A micro-batch with fewer programs takes the next tile, to spread over more of the GPU.
    descriptors: bool = False
    fixed_max: bool = False  # This selects the softmax of fixed_max.py, which has other bits than online softmax.
    depth: int | None = None  # This sums scores over slices of a head, to save registers. A prefill needs `fixed_max`.


@dataclass(frozen=True, kw_only=True)
class RowTile(Launch):
    programs: int  # At most this many programs stride over the rows or chunks. With two stages, each loads one ahead.
    butterfly: bool = False  # An int8 row is rotated by additions, and not by matrix instructions. The bits differ.


@dataclass(frozen=True, kw_only=True)
class ScanTile(RowTile):
    values: int  # One program holds this many columns of the DeltaNet state. On Hopper, 32 is miscompiled.
    parent_stages: int = 1  # The first level uses these stages, since its scans are long enough to gain from them.


# For each op, this names other keyword arguments for its launcher. They must give the default's bits.
Alternatives = Mapping[str, Mapping[str, Mapping[str, object]]]


@dataclass(frozen=True, kw_only=True)
class Tiles:
    """Everything that the Triton kernels need to know about one kind of GPU."""

    gemm: GemmTiles
    int8_gemm: GemmTiles  # Each tile's depth is PANEL.
    packed_gemm: GemmTiles  # Each tile's depth is PANEL, and it must compile to the matrix instruction of `gemm`.
    scratch_rows: int = 1024  # By estimate, a packed GEMM of more rows decodes its weight into scratch memory.
    attention: tuple[AttentionTile, ...]  # The first that fits the model and the batch runs. All give the same bits.
    attention_step: AttentionTile
    expert_gemm: tuple[GemmTile, ...]  # These are the grouped GEMM's in bf16, shortest first. Each is PANEL wide.
    solve: RowTile | None  # Without this and `short_leaf`, DeltaNet scans a token at a time: see delta_recurrent.py.
    scan: ScanTile
    short_leaf: ScanTile | None
    quantise: RowTile
    rms_norm_int8: RowTile
    gated_norm_int8: RowTile
    rowwise: Launch  # This serves the norms, RoPE, conv, move_pages, add_sums, delta_step, readout and sample.
    side_gemm: GemmTile | None = None  # This needs `overlap` and TMA, and the matrix instruction of `gemm`.
    alternatives: Alternatives = field(default_factory=dict)  # `oneread tune` chooses among these and the above.
    set_up_compiler: Callable[[], None] = lambda: None  # This is called before any of the kernels is compiled.
