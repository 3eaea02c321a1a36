"""The inner loop of the GEMM and of attention: some rows of A times a strip of 32 columns of B.

A is [rows, steps, line], where a line is 64 bytes of K. B is [words, 32 * values per word], where a word is the 4 bytes
of consecutive K that one lane multiplies at a time: one fp32, two bf16 or four int8. Sums are [rows, 32].

Every sum goes through K in order. In fp32 that is a chain of fused multiply-adds, which has the same bits on any CPU.
"""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import product
from typing import NamedTuple

import torch

from oneread.ops.types import STRIP

from .arrays import LINE_BYTES, Array
from .instruction_sets import InstructionSet
from .ir import LANES, Code, Value, Variable, fma

WORD_BYTES = 4
LINE_WORDS = LINE_BYTES // WORD_BYTES
AMX_TILE_ROWS = 16
VNNI_OFFSET = 128  # VNNI takes A as unsigned bytes, so this is added to them.

Work = Sequence[Callable[[], None]]  # These emit other code, which runs after each line of K.


class Multiplier(NamedTuple):
    """How an instruction set multiplies activations of one dtype."""

    isa: InstructionSet
    dtype: torch.dtype  # of A and of B
    rows: int

    @classmethod
    def of(cls, isa: InstructionSet, dtype: torch.dtype) -> "Multiplier":
        if isa.has_amx and dtype != torch.float32:
            return cls(isa, dtype, 2 * AMX_TILE_ROWS)
        return cls(isa, dtype, isa.int8_rows) if dtype == torch.int8 else cls(isa, torch.float32, isa.float_rows)

    @property
    def uses_amx(self) -> bool:
        return self.isa.has_amx and self.dtype != torch.float32

    @property
    def offsets_bytes(self) -> bool:
        """Whether A must hold each byte plus VNNI_OFFSET."""
        return self.dtype == torch.int8 and self.isa.int8_dot == "vnni" and not self.uses_amx

    @property
    def per_word(self) -> int:
        return WORD_BYTES // self.dtype.itemsize

    @property
    def line(self) -> int:
        """The values in a line of A."""
        return LINE_BYTES // self.dtype.itemsize

    def begin(self, code: Code) -> None:
        """A task must call this before it multiplies, and `end` afterwards."""
        if self.uses_amx:
            # This selects palette 1, with eight tiles of 16 rows of 64 bytes.
            layout = [1, *[0] * 15, *[LINE_BYTES, 0] * 8, *[0] * 16, *[AMX_TILE_ROWS] * 8, *[0] * 8]
            config = Array.on_stack(code, torch.int8, len(layout))
            config.put(0, code.vector("i8", layout))
            code.call_void("llvm.x86.ldtilecfg", config.address)

    def end(self, code: Code) -> None:
        if self.uses_amx:
            code.call_void("llvm.x86.tilerelease")

    def multiply(self, a: Array, b: Array, sums: Array, steps: Value, adds: Value, each_step: Work = ()) -> None:
        """Multiply over this many lines of K. The product is added to `sums` if `adds` holds, or else replaces them."""
        (_multiply_tiles if self.uses_amx else partial(_multiply_vectors, self))(a, b, sums, steps, adds, each_step)


def _multiply_tiles(a: Array, b: Array, sums: Array, steps: Value, adds: Value, each_step: Work) -> None:
    """AMX's tiles 0 to 3 hold the sums, tiles 4 and 5 hold A, and tiles 6 and 7 hold B."""
    code = a.code
    tiles = [code.constant("i8", number) for number in range(8)]
    per_word = WORD_BYTES // b.dtype.itemsize
    quarters = list(product(range(2), range(2)))

    def move(instruction: str, tile: int, corner: Array, matrix: Array) -> None:
        stride = code.index(matrix.strides[0]) * matrix.dtype.itemsize
        code.call_void(f"llvm.x86.{instruction}", tiles[tile], corner.address, stride)

    def move_sums(instruction: str) -> None:
        for tile, (row, column) in enumerate(quarters):
            move(instruction, tile, sums[row * AMX_TILE_ROWS, column * LANES], sums)

    with code.when(adds):
        move_sums("tileloadd64")
    with code.when(adds.equals(0)):
        for tile in range(len(quarters)):
            code.call_void("llvm.x86.tilezero", tiles[tile])
    for step in code.loop(steps):
        for tile, (row, column) in enumerate(quarters):
            if column == 0:  # A streams past the first-level cache, so that B stays in it.
                move("tileloaddt164", 4 + row, a[row * AMX_TILE_ROWS, step], a)
            if row == 0:
                move("tileloadd64", 6 + column, b[step * LINE_WORDS, column * LANES * per_word], b)
            instruction = "tdpbssd" if a.dtype == torch.int8 else "tdpbf16ps"
            code.call_void(f"llvm.x86.{instruction}", tiles[tile], tiles[4 + row], tiles[6 + column])
        for work in each_step:
            work()
    move_sums("tilestored64")


def _multiply_vectors(
    multiplier: Multiplier, a: Array, b: Array, sums: Array, steps: Value, adds: Value, each_step: Work
) -> None:
    code = a.code
    isa = multiplier.isa
    per_word = WORD_BYTES // b.dtype.itemsize
    multiply_add = partial(_add_byte_products, isa) if a.dtype == torch.int8 else fma
    width = STRIP if isa.register_bits == 512 and (a.dtype != torch.int8 or isa.int8_dot == "vnni") else LANES
    lanes = 8 if a.dtype == torch.int8 and isa.int8_dot == "pmaddubsw" else isa.register_bits // 32
    rows = range(multiplier.rows)
    for first in code.loop(STRIP, step=width):
        columns = [first + offset for offset in range(0, width, lanes)]
        totals = [[Variable(code.constant(sums.element, 0, lanes)) for _ in columns] for _ in rows]
        with code.when(adds):
            for row, (index, column) in product(rows, enumerate(columns)):
                totals[row][index].value = sums[row].get(column, lanes)
        for step in code.loop(steps):
            for word in code.loop(LINE_WORDS):
                loaded = [b[step * LINE_WORDS + word].get(column * per_word, lanes, sums.element) for column in columns]
                for row in rows:
                    repeated = a[row, step].get(word * per_word, 1, sums.element).splat(lanes)
                    for total, weights in zip(totals[row], loaded, strict=True):
                        total.value = multiply_add(repeated, weights, total.value)
            for work in each_step:
                work()
        for row, (index, column) in product(rows, enumerate(columns)):
            sums[row].put(column, totals[row][index].value)


def _add_byte_products(isa: InstructionSet, a: Value, b: Value, total: Value) -> Value:
    """Add the four products of each word's bytes to that lane's total, exactly."""
    call = total.code.call
    a = a.bits_as("i8")
    b = b.bits_as("i8")
    if isa.int8_dot == "sdot":
        return call("llvm.aarch64.neon.sdot.v4i32.v16i8", "i32", 4, total, a, b)
    if isa.int8_dot == "vnni":
        return call(f"llvm.x86.avx512.vpdpbusd.{isa.register_bits}", "i32", total.lanes, total, a, b)
    # pmaddubsw wants one operand unsigned, and saturates each pair's sum at 32,767. An offset of 128 would pass that.
    # So B gives its signs to A instead. No byte is -128, and so a pair's sum is at most 2 * 127 * 127.
    magnitudes = call("llvm.abs.v32i8", "i8", 32, b, total.code.constant("i1", 0))
    pairs = call("llvm.x86.avx2.pmadd.ub.sw", "i16", 16, magnitudes, call("llvm.x86.avx2.psign.b", "i8", 32, a, b))
    return total + call("llvm.x86.avx2.pmadd.wd", "i32", 8, pairs, pairs.like(1))


def as_words(parts: Sequence[Value]) -> Value:
    """Return one fp32 vector as it is. Two are rounded to bf16, and share each lane's word."""
    if len(parts) == 1:
        return parts[0]
    low, high = (part.bits_as("i32") + 0x8000 for part in parts)
    return (low >> 16) | (high & -0x10000)
