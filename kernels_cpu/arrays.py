"""A kernel's view of a tensor: an address with a shape and strides, and loads and stores of 16 lanes."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch

from oneread.ops.tables import CACHED_SLOT

from .ir import BITS, LANES, Code, Index, Value, type_of

LINE_BYTES = 64  # of a cache, and of a row of an AMX tile
ELEMENTS = {torch.float32: "float", torch.bfloat16: "i16", torch.int32: "i32", torch.int8: "i8"}


@dataclass(frozen=True)
class Array:
    """Strides count elements, and the last one is 1. Only `load` and `store` check any bound."""

    address: Value
    dtype: torch.dtype
    shape: tuple[Index, ...]
    strides: tuple[Index, ...]

    @classmethod
    def on_stack(cls, code: Code, dtype: torch.dtype, *shape: int) -> "Array":
        return cls(code.stack(f"[{math.prod(shape)} x {ELEMENTS[dtype]}]"), dtype, (), ()).view(*shape)

    @property
    def code(self) -> Code:
        return self.address.code

    @property
    def element(self) -> str:
        return ELEMENTS[self.dtype]

    def size(self, dim: int = 0) -> Value:
        return self.code.index(self.shape[dim])

    def __getitem__(self, indices: Index | tuple[Index, ...]) -> "Array":
        """Index the leading dimensions."""
        array = self
        for index in indices if isinstance(indices, tuple) else (indices,):
            array = Array(array.after(index).address, self.dtype, array.shape[1:], array.strides[1:])
        return array

    def after(self, first: Index) -> "Array":
        """Return self[first:]."""
        offset = self.code.index(first) * self.strides[0]
        address = self.address.result(f"getelementptr {self.element}, {self.address}, {offset}")
        return replace(self, address=address, shape=(self.size() - first, *self.shape[1:]))

    def with_width(self, width: Index) -> "Array":
        """Return self[..., :width]."""
        return replace(self, shape=(*self.shape[:-1], width))

    def empty_unless(self, condition: Value) -> "Array":
        """Cut the rows to nothing unless the condition holds. They then load as zeros, whatever their address."""
        return self.with_width(condition.select(self.size(-1), 0))

    def view(self, *shape: Index) -> "Array":
        """Give contiguous memory a new shape. Sizes that are Python numbers become constants in the machine code."""
        strides: list[Index] = [1]
        for size in reversed(shape[1:]):
            strides.insert(0, strides[0] * size)
        return replace(self, shape=shape, strides=tuple(strides))

    def swapped(self) -> "Array":
        """Exchange the first two dimensions."""
        shape, strides = ((second, first, *rest) for first, second, *rest in (self.shape, self.strides))
        return replace(self, shape=shape, strides=strides)

    def unless(self, condition: Value, other: "Array") -> "Array":
        """Return `other` if the condition holds. It must have the same layout."""
        return replace(self, address=condition.select(other.address, self.address))

    def item(self, index: Index) -> Value:
        """Read one element. An entry of a table becomes an index."""
        value = self.get(index, 1)
        return value.cast("sext", "i64") if self.dtype == torch.int32 else value

    def record(self, index: Index, fields: int) -> Iterator[Value]:
        """Read the fields of one entry of a table."""
        return (self[index].item(field) for field in range(fields))

    def get(self, column: Index = 0, lanes: int = LANES, element: str | None = None) -> Value:
        """Read a vector as it is stored, or as lanes of `element`."""
        element = element or self.element
        return self.code.emit(f"load {type_of(element, lanes)}, {self[column].address}, align 1", element, lanes)

    def put(self, column: Index, value: Value) -> None:
        self.code.do(f"store {value}, {self[column].address}, align 1")

    def columns(self, lanes: int = LANES) -> Iterator[Value]:
        """Loop over a row's vectors, and yield the first column of each."""
        return self.code.loop(self.size(), step=lanes)

    def load_bits(self, column: Index, lanes: int = LANES) -> Value:
        """Like `get`, but any lanes past the end of the row are zero."""
        source = self.code.stack("ptr")
        self.code.do(f"store {self[column].address}, {source}")
        left = self.size() - column
        with self.code.when(left < lanes, is_rare=True):
            padded = Array.on_stack(self.code, self.dtype, lanes)
            padded.put(0, self.code.constant(self.element, 0, lanes))
            padded._copy(self.after(column), left)
            self.code.do(f"store {padded.address}, {source}")
        return replace(self, address=source.result(f"load ptr, {source}")).get(0, lanes)

    def store_bits(self, column: Index, value: Value) -> None:
        """Like `put`, but any lanes past the end of the row are dropped."""
        left = self.size() - column
        with self.code.when(left >= value.lanes):
            self.put(column, value)
        with self.code.when(left < value.lanes, is_rare=True):
            whole = Array.on_stack(self.code, self.dtype, value.lanes)
            whole.put(0, value)
            self.after(column)._copy(whole, left)

    def load(self, column: Index, lanes: int = LANES) -> Value:
        """Read values as fp32."""
        bits = self.load_bits(column, lanes)
        return widened(bits) if self.dtype == torch.bfloat16 else bits

    def store(self, column: Index, value: Value) -> None:
        """Round fp32 values to the array's dtype, and write them."""
        if self.dtype == torch.bfloat16:
            # The instruction rounds as `narrowed` does, except that it flushes subnormals to zero.
            value = value.cast("fptrunc", "bfloat").bits_as("i16") if self.code.converts_bf16 else narrowed(value)
        self.store_bits(column, value)

    def prefetch(self, first: Index = 0, count: Index | None = None) -> None:
        """Ask the outer caches for this row, or for a part of it. That never faults, whatever the address."""
        to_read, outer, data = (self.code.constant("i32", number) for number in (0, 1, 1))
        count = self.shape[0] if count is None else count
        line = LINE_BYTES // self.dtype.itemsize
        for offset in range(0, count, line) if isinstance(count, int) else self.code.loop(count, step=line):
            self.code.call_void("llvm.prefetch.p0", self[first + offset].address, to_read, outer, data)

    def copy_from(self, source: "Array") -> None:
        """Copy a row of the same dtype."""
        self._copy(source, source.size())

    def _copy(self, source: "Array", count: Value) -> None:
        size = count.at_least(0) * (BITS[self.element] // 8)
        self.code.call_void("llvm.memmove.p0.p0.i64", self.address, source.address, size, self.code.constant("i1", 0))


def slot_of(scratch: Array, cached: Array, slot: Value) -> Array:
    """Return a slot from the two pools of `Slots`."""
    return scratch[slot].unless(slot >= CACHED_SLOT, cached[slot - CACHED_SLOT])


def widened(bf16: Value) -> Value:
    return (bf16.cast("zext", "i32") << 16).bits_as("float")


def narrowed(x: Value) -> Value:
    """Round fp32 to the nearest bf16, with ties to even."""
    bits = x.bits_as("i32")
    rounded = bits + ((bits >> 16) & 1) + 0x7FFF
    return (x.equals(x).select(rounded, 0x7FC00000) >> 16).cast("trunc", "i16")
