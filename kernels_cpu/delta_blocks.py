"""The gated delta rule in blocks of 32 tokens, so that AMX does most of it.

Let S be a head's state before a block, g[i] the decay from then to token i, and d[i, j] that from token j to token i.
Each token adds an outer product of its key and its update u to the state, and so:

    u[i]   = beta[i] * (v[i] - g[i] * k[i] S - sum of d[i, j] * (k[i] . k[j]) * u[j] over j < i)
    out[i] = scale * (g[i] * q[i] S + sum of d[i, j] * (q[i] . k[j]) * u[j] over j <= i)
    next S = g[last] * S + sum of d[last, j] * outer(k[j], u[j]) over all j

AMX computes the products with S, the dot products and the outer products, for which S and u are rounded to bf16. S
itself and the two triangular sums stay in fp32. Blocks divide chunks, so a scan may be cut after any chunk.
"""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from oneread.ops.tables import NONE, Scan
from oneread.ops.types import STRIP

from .arrays import Array, slot_of
from .instruction_sets import InstructionSet
from .ir import LANES, Value, Variable, fma
from .launch import Task, launch
from .maths import rsqrt, transposed
from .multiply import Multiplier, as_words

BLOCK = STRIP  # That is also a line of bf16, and the rows that AMX multiplies at a time.
WIDTH = 2 * STRIP  # The triangular sums take this many columns at a time, which is enough to keep the CPU busy.
SMALLEST_DECAY = 2.0**-40  # Anything smaller counts as zero, because products of subnormals are slow.


def scan_in_blocks(isa: InstructionSet, scans: Tensor, out: Tensor, *operands: Tensor) -> None:
    _, heads, dim = out.shape
    launch(_scan, isa, len(scans) * heads, *operands, out, scans, padded=dim + -dim % WIDTH)


class _Operands(NamedTuple):
    q: Array
    k: Array
    v: Array
    decays: Array
    betas: Array
    scratch_states: Array
    cached_states: Array
    out: Array


def _scan(task: Task, *arguments: Array, padded: int) -> None:
    """A task takes one head of one scan."""
    code = task.code
    *operands, scans = arguments
    head = _Head(task, _Operands._make(operands), padded)
    start, size, _, load_slot, store_slot = scans.record(task.number // head.heads, len(Scan._fields))
    end = start + size
    head.multiplier.begin(code)
    head.load_state(load_slot)
    for first in code.loop(end, start=start, step=BLOCK):
        count = (end - first).at_most(BLOCK)
        head.load_block(first, count)
        head.weigh_dot_products(first, count)
        for column in code.loop(padded, step=WIDTH):
            head.solve(first, count, column)
            with code.when((first + BLOCK < end) | store_slot.differs(NONE)):
                head.update_state(count, column)
    head.multiplier.end(code)
    with code.when(store_slot.differs(NONE)):
        head.store_state(store_slot)


class _Head:
    """One head's state, and the matrices of its current block. Zeros pad the head and the block."""

    def __init__(self, task: Task, operands: _Operands, padded: int) -> None:
        self.code = code = task.code
        self.operands = operands
        self.multiplier = Multiplier.of(task.isa, torch.bfloat16)
        self.padded = padded
        self.heads = operands.v.size(1)
        self.dim = operands.v.size(2)
        self.head = task.number % self.heads
        self.key_head = self.head // (self.heads // operands.k.size(1))
        strips = padded // STRIP

        def floats(*shape: int) -> Array:
            return Array.on_stack(code, torch.float32, *shape)

        def halves(*shape: int) -> Array:
            return Array.on_stack(code, torch.bfloat16, *shape)

        self.state = floats(strips, padded, STRIP)
        # These are A, in `multiply`'s terms. The first holds the keys, and then the queries.
        self.rows = halves(2, BLOCK, strips, STRIP)
        self.transposed_keys = halves(padded, 1, BLOCK)
        # These are B.
        self.state_words = halves(strips, padded // 2, 2 * STRIP)
        self.key_words = halves(padded // 2, 2 * BLOCK)
        self.update_words = halves(BLOCK // 2, 2 * STRIP)
        # These are sums. The first two hold those of the keys, and then those of the queries.
        self.dot_products = floats(2, BLOCK, BLOCK)
        self.recalled = floats(2, BLOCK, WIDTH)
        self.outer_products = floats(padded, STRIP)
        self.updates = floats(BLOCK, WIDTH)
        self.since_start = floats(BLOCK)  # g
        self.until_end = floats(BLOCK)  # d[last]

    def load_state(self, slot: Value) -> None:
        for strip, index, half in self._state_vectors():
            rows = [self._state_row(slot, index + part).load(strip * STRIP + half) for part in range(2)]
            self._put_state(strip, index, half, rows)

    def store_state(self, slot: Value) -> None:
        for strip, index, half in self._state_vectors():
            for part in range(2):
                values = self.state[strip, index + part].get(half)
                self._state_row(slot, index + part).store(strip * STRIP + half, values)

    def load_block(self, first: Value, count: Value) -> None:
        code = self.code
        for row in code.loop(BLOCK):
            for rows, source in zip((self.rows[0], self.rows[1]), (self.operands.k, self.operands.q), strict=True):
                own = source[first + row, self.key_head].empty_unless(row < count)
                for step in code.loop(rows.size(1)):
                    rows[row, step].put(0, own.load_bits(step * STRIP, STRIP))
        for step in code.loop(self.rows.size(2)):
            for row in code.loop(BLOCK, step=LANES):
                lines = [self.rows[0, row + lane, step].get(0, LANES, "i32") for lane in range(LANES)]
                for word, vector in enumerate(transposed(lines)):
                    self.key_words[step * LANES + word].put(2 * row, vector)
        for index in code.loop(self.padded, step=2):
            pairs = self.key_words[index // 2].get(0, 2 * BLOCK)
            for part in range(2):
                self.transposed_keys[index + part, 0].put(0, pairs.shuffle(range(part, 2 * BLOCK, 2)))

    def weigh_dot_products(self, first: Value, count: Value) -> None:
        """Multiply each of the block's keys and queries by each of its keys, and by the decay between the two."""
        code = self.code
        for side in code.loop(2):
            self._multiply(self.rows[side], self.key_words, self.dot_products[side])
        tokens = code.vector("i32", range(BLOCK))
        between = Variable(code.floats(0, BLOCK))
        since_start = Variable(code.constant("float", 1))
        for row in code.loop(count):
            decay = _flushed(self.operands.decays[first + row].item(self.head))
            between.value = tokens.differs(row.cast("trunc", "i32")).select(_flushed(between.value * decay), 1)
            since_start.value = _flushed(since_start.value * decay)
            self.since_start.put(row, since_start.value)
            for products in (self.dot_products[0, row], self.dot_products[1, row]):
                products.put(0, products.get(0, BLOCK) * between.value)
        self.until_end.put(0, between.value)

    def solve(self, first: Value, count: Value, column: Value) -> None:
        """Compute some columns of the block's updates, one token after another, and write those of its outputs."""
        code = self.code
        q, k, v, _, betas, _, _, out = self.operands
        scale = rsqrt(self.dim.cast("sitofp", "float"))
        for half in code.loop(WIDTH, step=STRIP):
            for side in code.loop(2):
                sums = self.recalled[side].swapped().after(half).swapped()
                self._multiply(self.rows[side], self.state_words[(column + half) // STRIP], sums)
        for row in code.loop(count):
            # A head's rows lie too far apart for the CPU to prefetch them.
            for array, head in ((q, self.key_head), (k, self.key_head), (v, self.head), (out, self.head)):
                array[first + row + BLOCK, head].prefetch(column, WIDTH)
            since_start = self.since_start.item(row)
            by_key, by_query = (Variable(self.recalled[side, row].get(0, WIDTH) * since_start) for side in range(2))
            for earlier in code.loop(row):
                update = self.updates[earlier].get(0, WIDTH)
                by_key.value = fma(update, self.dot_products[0, row].item(earlier), by_key.value)
                by_query.value = fma(update, self.dot_products[1, row].item(earlier), by_query.value)
            update = (v[first + row, self.head].load(column, WIDTH) - by_key.value) * betas[first + row].item(self.head)
            self.updates[row].put(0, update)
            result = fma(update, self.dot_products[1, row].item(row), by_query.value)
            out[first + row, self.head].store(column, result * scale)

    def update_state(self, count: Value, column: Value) -> None:
        code = self.code
        decay = self.since_start.item(count - 1)

        def decayed_update(row: Value, column: Value) -> Value:
            return (row < count).select(self.updates[row].get(column) * self.until_end.item(row), 0)

        for offset in code.loop(WIDTH, step=STRIP):
            strip = (column + offset) // STRIP
            for row in code.loop(BLOCK, step=2):
                for half in range(0, STRIP, LANES):
                    pair = [decayed_update(row + part, offset + half) for part in range(2)]
                    self.update_words[row // 2].put(2 * half, as_words(pair))
            for index in code.loop(self.padded, step=self.multiplier.rows):
                self._multiply(self.transposed_keys.after(index), self.update_words, self.outer_products.after(index))
            for index in code.loop(self.padded, step=2):
                for half in range(0, STRIP, LANES):
                    rows = [
                        fma(self.state[strip, row].get(half), decay, self.outer_products[row].get(half))
                        for row in (index, index + 1)
                    ]
                    self._put_state(strip, index, half, rows)

    def _multiply(self, a: Array, b: Array, sums: Array) -> None:
        self.multiplier.multiply(a, b, sums, a.size(1), self.code.constant("i1", 0))

    def _state_vectors(self) -> Iterator[tuple[Value, Value, Value]]:
        """Loop over the state, two rows at a time. Yields a strip, the first row, and a column within the strip."""
        for index in self.code.loop(self.padded, step=2):
            for column in self.code.loop(self.padded, step=LANES):
                yield column // STRIP, index, column % STRIP

    def _state_row(self, slot: Value, index: Value) -> Array:
        row = slot_of(self.operands.scratch_states, self.operands.cached_states, slot)[self.head, index]
        return row.empty_unless(slot.differs(NONE) & (index < self.dim))

    def _put_state(self, strip: Value, index: Value, half: Value | int, rows: list[Value]) -> None:
        for part, row in enumerate(rows):
            self.state[strip, index + part].put(half, row)
        self.state_words[strip, index // 2].put(2 * half, as_words(rows))


def _flushed(decay: Value) -> Value:
    return (decay < SMALLEST_DECAY).select(decay.like(0), decay)
