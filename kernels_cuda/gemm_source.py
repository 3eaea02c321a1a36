"""The variants of the GEMM in gemm.cu, and the source of each: its tile, its weights' format and its epilogue."""

from dataclasses import dataclass
from math import ceil

import torch

from oneread.kernels_torch.int8 import FINE
from oneread.kernels_torch.packed import SYMMETRIC_ZERO
from oneread.ops.types import CODE_BITS, PANEL

from .compiler import hopper_cubin
from .wgmma import Operand, wgmma

EPILOGUES = ("store", "add", "swiglu", "gelu_tanh")
MAX_SHARED_BYTES = 232_448
# A block of one warpgroup leaves registers free. With some shared memory too, small kernels can run beside it.
SHARED_BYTES_WITH_ROOM = 208_000
MAX_STAGES = 16
ALIGNMENT = 1024  # The pattern of a swizzle repeats after this many bytes.
ONE_GROUP = 2**24  # This is the group size of a weight that has one scale for each output.
SPARED_ROWS = 64  # A swapped tile has a wgmma for each number of live rows, down to this many fewer than its own.


@dataclass(frozen=True)
class Tile:
    """The output tile of one thread block, and how two blocks may pair up in a cluster."""

    rows: int
    columns: int
    sharers: int = 1  # With 2, the blocks take neighbouring columns, and share their loads of x.
    split: int = 1  # With 2, the blocks take the same tile, and half of K each. Only int8's sums allow that.
    swapped: bool = False  # The weights are wgmma's first operand. Packed ones must be.
    by_warp: bool = False  # A swapped tile of packed weights multiplies with mma, and not with wgmma.

    @classmethod
    def named(cls, name: str) -> "Tile":
        size, *words = name.split()
        rows, columns = map(int, size.split("x"))
        sharers, split = (1 + (word in words) for word in ("shared", "split"))
        return cls(rows, columns, sharers, split, swapped="swapped" in words or "mma" in words, by_warp="mma" in words)

    @property
    def name(self) -> str:
        """The tile's name in tuning tables."""
        order = " mma" if self.by_warp else " swapped" * self.swapped
        return f"{self.rows}x{self.columns}{order}" + " shared" * (self.sharers > 1) + " split" * (self.split > 1)

    @property
    def width(self) -> int:
        """The rows of wgmma's second operand."""
        return self.rows if self.swapped else self.columns

    @property
    def all_blocks(self) -> int:
        """The number of 64-row blocks in wgmma's first operand."""
        return ceil((self.columns if self.swapped else self.rows) / 64)

    @property
    def blocks(self) -> int:
        """The number of blocks that each warpgroup multiplies."""
        return 2 if self.all_blocks > 3 else 1

    @property
    def groups(self) -> int:
        """The number of warpgroups that multiply."""
        return self.all_blocks // self.blocks


@dataclass(frozen=True)
class Grouping:
    """How the codes of a packed weight share scales and zero points."""

    size: int
    scale_dtype: torch.dtype
    has_zero_points: bool = False

    def words(self, channels: int) -> tuple[int, int]:
        """Return the most words of scales, and of zero points, that a stage of this many channels needs."""
        scales, zero_points = (
            ceil(channels / span) + bool(span % channels and channels % span)
            for span in (self.size * 4 // self.scale_dtype.itemsize, self.size * 8)  # A word covers this many channels.
        )
        return scales, zero_points


@dataclass(frozen=True)
class Variant:
    """All that one compiled kernel is specialised for."""

    tile: Tile
    precision: str  # bf16, int8, or the format of a packed weight
    epilogue: str
    planes: int = 1
    grouping: Grouping | None = None

    @property
    def panels(self) -> int:
        """The panels of x in a stage. A small tile takes several, or its barriers would cost more than its products."""
        size = self.tile.rows + self.tile.columns
        if self.grouping:  # A panel of codes has the channels of two of x.
            return 4 if size <= 128 or self.tile.by_warp else 2
        return 4 if size <= 64 else 2 if size <= 128 else 1

    @property
    def channels(self) -> int:
        """The input channels in a stage."""
        return self.panels * (PANEL if self.precision == "int8" else PANEL // 2)

    @property
    def stages(self) -> int:
        limit = MAX_SHARED_BYTES if self.tile.groups > 1 else SHARED_BYTES_WITH_ROOM
        return max(count for count in range(MAX_STAGES + 1) if self.shared_bytes(count) <= limit)

    def shared_bytes(self, stages: int) -> int:
        """Return the shared memory for the stages, each with its two barriers, and for each warpgroup's scales."""
        tile = self.tile
        column_bytes = self.panels * PANEL
        if self.grouping:
            column_bytes = self.channels * CODE_BITS[self.precision] // 8 + 4 * sum(self.grouping.words(self.channels))
        stage = _aligned(tile.rows * self.panels * PANEL + tile.columns * column_bytes)
        return _aligned(stages * (stage + 16) + tile.groups * (64 * tile.blocks + tile.width) * 4)

    def cubin(self) -> bytes:
        return hopper_cubin("gemm.cu", {"tile.cuh": self._header()})

    def _header(self) -> str:
        tile = self.tile
        # An int8 wgmma comes only in steps of 16. A packed one's loop is too long to compile eight times.
        step = 8 if self.precision == "bf16" or tile.by_warp else 16
        widths = range(max(step, tile.width - SPARED_ROWS + step) if tile.swapped else tile.width, tile.width + 1, step)
        names = ("rows", "columns", "groups", "blocks", "sharers", "split", "swapped")
        numbers = {name: int(getattr(tile, name)) for name in names}
        numbers |= {"panels": self.panels, "stages": self.stages, "shared_bytes": self.shared_bytes(self.stages)}
        numbers |= {"narrowest": widths[0], "width_step": step, "planes": self.planes, "fine": FINE}
        lines = [
            f"#define PACKED {int(self.grouping is not None)}",
            f"#define BY_WARP {int(tile.by_warp)}",
            f"typedef {'int' if self.precision == 'int8' else 'float'} Sum;",
            f"typedef {'Fragment' if self.grouping else 'u64'} WeightOperand;",
            _choice("epilogue", self.epilogue, EPILOGUES),
            _choice("format", self.precision, ("int8", "bf16", *CODE_BITS)),
        ]
        if grouping := self.grouping:
            scale = str(grouping.scale_dtype).removeprefix("torch.")
            lines.append(_choice("scale", scale, ("bfloat16", "float16", "float32", "float8_e4m3fn")))
            numbers |= {"group_size": grouping.size, "symmetric_zero": SYMMETRIC_ZERO}
            numbers |= dict(zip(("scale_words", "zero_point_words"), grouping.words(self.channels), strict=True))
            numbers |= {"has_zero_points": int(grouping.has_zero_points)}
        lines += [f"constexpr int {name.upper()} = {value};" for name, value in numbers.items()]
        lines.append("template <int N> INLINE void multiply(Sum* sums, u64 x, WeightOperand weight);")
        return "\n".join([*lines, *map(self._multiply, widths)])

    def _multiply(self, width: int) -> str:
        """Return the function that runs one wgmma of this width."""
        weight = Operand("weight", in_registers=self.grouping is not None)
        first, second = (weight, "x") if self.tile.swapped else (Operand("x"), "weight")
        statement = wgmma(width, first, second, int8=self.precision == "int8")
        return f"template <> INLINE void multiply<{width}>(Sum* sums, u64 x, WeightOperand weight) {{ {statement} }}"


def _choice(name: str, value: str, choices: tuple[str, ...]) -> str:
    return f"enum {{ {', '.join(choices).upper()} }};\nconstexpr int {name.upper()} = {value.upper()};"


def _aligned(size: int) -> int:
    return size + -size % ALIGNMENT
