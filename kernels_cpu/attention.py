"""Tree attention and paged attention, with an online softmax over tiles of keys.

Each lane of a vector is one query: a row of the chunk, and one of the heads that share a KV head. So the softmax needs
nothing from other lanes, and a query's bits do not depend on its neighbours. In `multiply`'s terms, the keys and the
transposed values are A, and strips of queries and of probabilities are B.
"""

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from oneread.ops.tables import CHUNK, NONE, PAGE, Chunk, DecodeStep, Page, Rows, Span
from oneread.ops.types import STRIP, KVCache

from .arrays import Array
from .instruction_sets import InstructionSet
from .ir import LANES, Value, Variable, fma
from .launch import Task, launch, live_entries, scratch
from .maths import LOG2_E, exp2, sigmoid, transposed
from .multiply import Multiplier, as_words

KEYS = 128  # A tile has at most this many keys. Tiles restart at each segment, and at each page.
MAX_STRIPS = 8  # A task takes up to this many strips of queries, which share the cost of copying each tile.


def attention(
    q: Tensor,
    kv: KVCache,
    gate: Tensor | None,
    scale: float,
    spans: Tensor,
    rows: Rows[Tensor],
    out: Tensor | None = None,
    *,
    isa: InstructionSet,
) -> Tensor:
    out = q.new_empty(q.shape) if out is None else out
    chunks = rows.chunks[: live_entries(rows.chunks)]
    _launch(_attention, isa, len(chunks), CHUNK, q, kv, gate, scale, out, chunks, spans)
    return out


def attention_step(
    q: Tensor, kv: KVCache, gate: Tensor | None, scale: float, batch: DecodeStep[Tensor], *, isa: InstructionSet
) -> Tensor:
    out = q.new_empty(q.shape)
    tables = batch.sequence_ids, batch.page_counts, batch.key_rows, batch.pages
    _launch(_attention_step, isa, int(batch.rows.count), 1, q, kv, gate, scale, out, *tables)
    return out


def _launch(
    kernel: Callable[..., None],
    isa: InstructionSet,
    chunks: int,
    chunk_rows: int,
    q: Tensor,
    kv: KVCache,
    gate: Tensor | None,
    scale: float,
    out: Tensor,
    *tables: Tensor,
) -> None:
    multiplier = Multiplier.of(isa, q.dtype)
    multiplier = multiplier._replace(rows=1 << multiplier.rows.bit_length() - 1)  # This must divide a strip.
    _, heads, dim = q.shape
    padded = dim + -dim % STRIP
    kv_heads = len(kv.keys)
    all_strips = -(-chunk_rows * heads // kv_heads // STRIP)
    for_threads = -(-2 * torch.get_num_threads() // max(1, chunks * kv_heads))
    parts = min(all_strips, max(-(-all_strips // MAX_STRIPS), for_threads))
    strips = -(-all_strips // parts)
    room = (
        scratch(strips, padded, STRIP, dtype=multiplier.dtype),
        scratch(2, KEYS, padded, dtype=multiplier.dtype),
        scratch(strips, padded, STRIP),
    )
    operands = q, *kv, gate, scale * LOG2_E, out, *room, parts
    launch(kernel, isa, chunks * kv_heads * parts, *operands, *tables, multiplier=multiplier)


class _Operands(NamedTuple):
    q: Array
    keys: Array
    values: Array
    gate: Array | None
    scale: Value  # This includes log2(e), since the softmax takes powers of two.
    out: Array
    query_room: Array
    tile_room: Array
    sum_room: Array
    parts: Value  # The queries of one chunk and KV head are cut into this many tasks.


def _attention(task: Task, *arguments: Array, multiplier: Multiplier) -> None:
    code = task.code
    *operands, chunks, spans = arguments
    softmax = _OnlineSoftmax(task, _Operands._make(operands), multiplier)
    # The last chunks of a causal segment take longest, so they go first.
    start, size, own_span, offset = chunks.record(chunks.size() - 1 - softmax.chunk, len(Chunk._fields))
    for _ in softmax.over_rows(start, size):
        current = Variable(own_span)
        for span in code.until(current, NONE):
            first_key, length, parent, causal = spans.record(span, len(Span._fields))
            seen_by_first_row = (span.equals(own_span) & causal.differs(0)).select(offset + 1, length)
            seen = (seen_by_first_row + size - 1).at_most(length)
            for key in code.loop(seen, step=KEYS):
                softmax.add_tile(first_key + key, (seen - key).at_most(KEYS), seen_by_first_row - key)
            current.value = parent


def _attention_step(task: Task, *arguments: Array, multiplier: Multiplier) -> None:
    *operands, sequence_ids, page_counts, key_rows, pages = arguments
    softmax = _OnlineSoftmax(task, _Operands._make(operands), multiplier)
    row = softmax.chunk
    count = page_counts.item(row)
    for _ in softmax.over_rows(row, task.code.index(1)):
        for index in task.code.loop(count):
            page, size = pages[sequence_ids.item(row)].record(index, len(Page._fields))
            size = (index < count - 1).select(size, key_rows.item(row) + 1 - page * PAGE)
            softmax.add_tile(page * PAGE, size, size)


class _OnlineSoftmax:
    """One task's queries, and their running maxima, totals and weighted sums of values."""

    def __init__(self, task: Task, operands: _Operands, multiplier: Multiplier) -> None:
        self.code = code = task.code
        self.operands = operands
        self.multiplier = multiplier
        kv_heads = operands.keys.size()
        self.part = task.number % operands.parts
        self.kv_head = task.number // operands.parts % kv_heads
        self.chunk = task.number // (operands.parts * kv_heads)
        self.group = operands.q.size(1) // kv_heads

        self.per_word = multiplier.per_word
        line = multiplier.line
        strips = operands.sum_room.size(1)
        self.dim = operands.sum_room.size(2)  # This is padded to whole strips.
        self.queries = operands.query_room[task.thread].view(strips, self.dim // self.per_word, STRIP * self.per_word)
        self.keys = operands.tile_room[task.thread, 0].view(KEYS, self.dim // line, line)
        self.values = operands.tile_room[task.thread, 1].view(self.dim, KEYS // line, line)
        self.sums = operands.sum_room[task.thread].view(strips, self.dim, STRIP)
        self.scores = Array.on_stack(code, torch.float32, KEYS, STRIP)
        self.probabilities = Array.on_stack(code, multiplier.dtype, KEYS // self.per_word, STRIP * self.per_word)
        self.maxima, self.totals = (Array.on_stack(code, torch.float32, MAX_STRIPS, STRIP) for _ in range(2))
        self.rows = Array.on_stack(code, torch.int32, MAX_STRIPS, STRIP)  # Each query's row within its chunk
        self.square = Array.on_stack(code, torch.float32, LANES, LANES)  # Transposes go through this.

    def over_rows(self, start: Value, size: Value) -> Iterator[None]:
        """Yield once, for `add_tile` to be called, if this task has any of these rows' queries. Then write them out."""
        code = self.code
        first = self.part * self.sums.size() * STRIP
        count = (size * self.group - first).at_most(self.sums.size() * STRIP)
        with code.when(count > 0):
            self.strips = (count + STRIP - 1) // STRIP

            def head_in(array: Array, query: Value) -> Array:
                """Return a query's head in [rows, heads, dim]. Past the last query, that is an empty row."""
                number = first + query
                head = array[start + number // self.group, self.kv_head * self.group + number % self.group]
                return head.empty_unless(query < count)

            for query in code.loop(self.strips * STRIP):
                self.rows[0].put(query, ((first + query) // self.group).cast("trunc", "i32"))
                for array in filter(None, (self.operands.q, self.operands.gate, self.operands.out)):
                    head_in(array, query).prefetch()
            self._load_queries(head_in)
            self.multiplier.begin(code)
            yield
            self.multiplier.end(code)
            self._store_results(head_in, count)

    def add_tile(self, first: Value, size: Value, seen_by_first_row: Value) -> None:
        """Take in the keys from `first` on. Each row of the chunk sees one more of them than the row before it."""
        code = self.code
        multiplier = self.multiplier
        padded = (size + STRIP - 1) // STRIP * STRIP
        self._load_tile(first, size, padded)
        never, always = (code.constant("i1", flag) for flag in (0, 1))
        for strip in code.loop(self.strips):
            for key in code.loop(padded, step=multiplier.rows):
                multiplier.multiply(
                    self.keys.after(key), self.queries[strip], self.scores.after(key), self.keys.size(1), never
                )
            for half in code.loop(STRIP, step=LANES):
                limits = self.rows[strip].get(half) + seen_by_first_row.cast("trunc", "i32")
                limits = limits.at_most(size.cast("trunc", "i32"))
                for key in code.loop(padded, start=seen_by_first_row.at_most(size).at_least(0)):
                    is_seen = limits > key.cast("trunc", "i32")
                    self.scores[key].put(half, is_seen.select(self.scores[key].get(half), -math.inf))
                self._exponentiate(strip, half, padded)
            steps = padded // multiplier.line
            for dim in code.loop(self.dim, step=multiplier.rows):
                multiplier.multiply(
                    self.values.after(dim), self.probabilities, self.sums[strip].after(dim), steps, always
                )

    def _exponentiate(self, strip: Value, half: Value, keys: Value) -> None:
        """Turn the scores of 16 queries into probabilities, and scale what they have so far to their new maxima."""
        code = self.code
        scale = self.operands.scale
        peaks = [Variable(code.floats(-math.inf)) for _ in range(4)]  # Four chains hide the latency of a maximum.
        for key in code.loop(keys, step=len(peaks)):
            for offset, peak in enumerate(peaks):
                peak.value = peak.value.at_least(self.scores[key + offset].get(half))
        old = self.maxima[strip].get(half)
        new = old
        for peak in peaks:
            new = new.at_least(peak.value * scale)
        self.maxima[strip].put(half, new)
        shrink = exp2(old - new)
        total = Variable(self.totals[strip].get(half) * shrink)
        for key in code.loop(keys, step=self.per_word):
            powers = [exp2(fma(self.scores[key + part].get(half), scale, -new)) for part in range(self.per_word)]
            self.probabilities[key // self.per_word].put(half * self.per_word, as_words(powers))
            total.value += sum(powers[1:], powers[0])
        self.totals[strip].put(half, total.value)
        for dim in code.loop(self.dim):
            self.sums[strip, dim].put(half, self.sums[strip, dim].get(half) * shrink)

    def _load_queries(self, head_in: Callable[[Array, Value], Array]) -> None:
        code = self.code
        for query in code.loop(self.strips * STRIP, step=LANES):
            strip = query // STRIP
            half = query % STRIP
            for column in code.loop(self.dim, step=self.multiplier.line):
                for lane in code.loop(LANES):
                    self.square[lane].put(0, self._line(head_in(self.operands.q, query + lane), column))
                for word, vector in enumerate(self._transposed_square()):
                    self.queries[strip, column // self.per_word + word].put(half * self.per_word, vector)
            self.maxima[strip].put(half, code.floats(-math.inf))
            self.totals[strip].put(half, code.floats(0))
            for dim in code.loop(self.dim):
                self.sums[strip, dim].put(half, code.floats(0))

    def _load_tile(self, first: Value, size: Value, padded: Value) -> None:
        """Copy the keys, and transpose the values. Zeros pad both."""
        code = self.code
        line = self.multiplier.line

        def row_in(array: Array, key: Value) -> Array:
            return array[self.kv_head, first + key].empty_unless(key < size)

        for key in code.loop(padded):
            for step in code.loop(self.keys.size(1)):
                self.keys[key, step].put(0, self._line(row_in(self.operands.keys, key), step * line))
        for key in code.loop(padded, step=line):
            for column in code.loop(self.dim, step=LANES):
                for word in code.loop(LANES):
                    keys = (key + word * self.per_word + part for part in range(self.per_word))
                    parts = [row_in(self.operands.values, each).load(column) for each in keys]
                    self.square[word].put(0, as_words(parts))
                for dim, vector in enumerate(self._transposed_square()):
                    self.values[column + dim, key // line].put(0, vector)

    def _store_results(self, head_in: Callable[[Array, Value], Array], count: Value) -> None:
        code = self.code
        operands = self.operands
        for query in code.loop(count, step=LANES):
            strip = query // STRIP
            half = query % STRIP
            inverse = 1 / self.totals[strip].get(half)
            for column in code.loop(operands.out.size(2), step=LANES):
                by_dim = [self.sums[strip, column + dim].get(half) * inverse for dim in range(LANES)]
                for lane, vector in enumerate(transposed(by_dim)):
                    self.square[lane].put(0, vector)
                for each in code.loop((count - query).at_most(LANES)):
                    result = self.square[each].get()
                    if operands.gate:
                        result *= sigmoid(head_in(operands.gate, query + each).load(column))
                    head_in(operands.out, query + each).store(column, result)

    def _line(self, row: Array, column: Value) -> Value:
        """Load 64 bytes of a row, in the dtype that is multiplied."""
        return row.load_bits(column, self.multiplier.line) if row.dtype == self.multiplier.dtype else row.load(column)

    def _transposed_square(self) -> list[Value]:
        return transposed([self.square[row].get() for row in range(LANES)])
