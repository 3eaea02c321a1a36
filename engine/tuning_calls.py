"""Typical calls, with random operands, of the costly ops that are not GEMMs. `oneread tune` times them."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from oneread.ops.tables import CACHED_SLOT, CHUNK, HISTORY, NONE, PAGE, Batch, Chunk, DecodeStep, Page, Rows, Span
from oneread.ops.types import DeferredSteps, Gates, KVCache, Slots
from oneread.platforms import Platform

from .batching.buckets import make_buckets
from .batching.planner import plan
from .batching.segments import Segment, text_positions
from .model.config import DecoderConfig
from .model.mixers import DEFERRED_STEPS
from .model.vision_config import VisionConfig

KEYS_PER_ROW = 4  # Larger micro-batches come from longer states.
QUESTION_ROWS = 32
THOUGHT_PAGES = 32
EPS = 1e-6

Arguments = tuple[Any, ...]


class TypicalCalls:
    """Each method is named for an op, and yields its arguments for each shape that one rank's layers give it."""

    def __init__(self, config: DecoderConfig, vision: VisionConfig | None, platform: Platform) -> None:
        self.config = config
        self.vision = vision
        self.platform = platform

    def ops(self, prefill_rows: Sequence[int], decode_rows: Sequence[int]) -> dict[str, Sequence[int]]:
        """Return the ops that the model runs, each with the row counts at which to time it."""
        ops: dict[str, Sequence[int]] = {}
        if "full_attention" in self.config.layer_types:
            ops |= {"attention": prefill_rows, "attention_step": decode_rows}
        if "linear_attention" in self.config.layer_types:
            ops |= {"delta_rule": prefill_rows, "conv": prefill_rows, "delta_step": decode_rows}
        if self.platform.quantization == "int8":
            ops |= {"quantise": prefill_rows, "rms_norm_int8": prefill_rows}
            ops |= {"gated_norm_int8": prefill_rows} if "delta_rule" in ops else {}
        return ops

    def attention(self, rows: int) -> Iterator[Arguments]:
        config = self.config
        shapes = [(config.num_attention_heads, config.num_key_value_heads, config.head_dim)]
        if self.vision:
            shapes.append((self.vision.num_heads, self.vision.num_heads, self.vision.padded_head_dim))
        spans = self._table([Span(0, KEYS_PER_ROW * rows, NONE, causal=False)])
        for heads, kv_heads, dim in shapes:
            kv = KVCache(*self._random(2, kv_heads, KEYS_PER_ROW * rows, dim))
            yield self._random(rows, heads, dim), kv, None, dim**-0.5, spans, self._rows(rows)

    def attention_step(self, rows: int) -> Iterator[Arguments]:
        dim = self.config.head_dim
        kv = KVCache(*self._random(2, self.config.num_key_value_heads, rows * THOUGHT_PAGES * PAGE, dim))
        yield self._random(rows, self.config.num_attention_heads, dim), kv, None, dim**-0.5, self._decode_step(rows)

    def conv(self, rows: int) -> Iterator[Arguments]:
        batch = self._state_and_questions(rows)
        unit_heads = 2 * self.config.linear_num_key_heads
        shape = (unit_heads + self.config.linear_num_value_heads, self.config.linear_value_head_dim)
        tails = Slots(*self._random(2, batch.slot_capacity, HISTORY, *shape))
        taps = self._random(HISTORY + 1, *shape).float()
        yield self._random(rows, *shape), tails, taps, unit_heads, batch.micro_batches[0]

    def delta_rule(self, rows: int) -> Iterator[Arguments]:
        batch = self._state_and_questions(rows)
        yield *self._delta_inputs(rows), Slots(self._states(batch.slot_capacity), self._states(1)), *batch.micro_batches

    def delta_step(self, rows: int) -> Iterator[Arguments]:
        q, k, v, gates = self._delta_inputs(rows)
        shape = (rows, DEFERRED_STEPS)
        updates = self._random(*shape, *v.shape[1:]).float()
        deferred = DeferredSteps(self._random(*shape, *k.shape[1:]), updates, updates[..., 0].sigmoid())
        yield q, k, v, gates, Slots(self._states(1), self._states(rows)), deferred, self._decode_step(rows)

    def quantise(self, rows: int) -> Iterator[Arguments]:
        for width in (self.config.intermediate_size, self.config.num_attention_heads * self.config.head_dim):
            yield self._random(rows, width), self._rows(rows)

    def rms_norm_int8(self, rows: int) -> Iterator[Arguments]:
        x = self._random(rows, self.config.hidden_size).float()
        yield x, x[0].clone(), EPS, self.platform.dtype, True, self._rows(rows)

    def gated_norm_int8(self, rows: int) -> Iterator[Arguments]:
        x, gate = self._random(2, rows, self.config.linear_num_value_heads, self.config.linear_value_head_dim)
        yield x, gate, x[0, 0].float(), EPS, self._rows(rows)

    def _delta_inputs(self, rows: int) -> tuple[Tensor, Tensor, Tensor, Gates]:
        key_heads = self.config.linear_num_key_heads
        heads = self.config.linear_num_value_heads
        qkv = F.normalize(self._random(rows, 2 * key_heads + heads, self.config.linear_value_head_dim), dim=-1)
        q, k, v = qkv.split_with_sizes([key_heads, key_heads, heads], 1)
        a, b = self._random(rows, 2, heads).unbind(1)
        return q, k, v, Gates(a, b, -self._random(heads).float().abs() / 16, self._random(heads).float())

    def _states(self, slots: int) -> Tensor:
        dim = self.config.linear_value_head_dim
        return self._random(slots, self.config.linear_num_value_heads, dim, dim).float()

    def _state_and_questions(self, rows: int) -> Batch[Tensor]:
        """Return the tables of one full micro-batch, in which half of the rows are short questions."""

        def segment(length: int, *children: Segment) -> Segment:
            return Segment(np.zeros(length, np.int32), text_positions(0, length), False, (), children)

        questions = [segment(QUESTION_ROWS) for _ in range(rows // 2 // QUESTION_ROWS)]
        planned = plan([segment(rows - QUESTION_ROWS * len(questions), *questions)], make_buckets(rows))
        return planned.layout.view(torch.from_numpy(planned.tables).to(self.platform.device.torch_device))

    def _decode_step(self, rows: int) -> DecodeStep[Tensor]:
        """Return a step whose rows each have a slot and full pages of their own."""
        ids = self._table(range(rows))
        pages = self._table([Page(page, PAGE) for page in range(rows * THOUGHT_PAGES)])
        unused = self._table([0] * rows)
        return DecodeStep(
            rows=Rows(self._table([rows]), self._table([Chunk(row, 1) for row in range(rows)])),
            positions=unused,
            key_rows=(ids + 1) * THOUGHT_PAGES * PAGE - 1,
            history=unused,
            tail_slots=ids + CACHED_SLOT,
            sequence_ids=ids,
            steps=ids,
            draws=unused,
            page_counts=self._table([THOUGHT_PAGES] * rows),
            pages=pages.unflatten(0, (rows, THOUGHT_PAGES)),
        )

    def _rows(self, count: int) -> Rows[Tensor]:
        chunks = [Chunk(start, min(CHUNK, count - start), span=0, offset=start) for start in range(0, count, CHUNK)]
        return Rows(self._table([count]), self._table(chunks))

    def _table(self, entries: Sequence[Any]) -> Tensor:
        return torch.tensor(entries, dtype=torch.int32, device=self.platform.device.torch_device)

    def _random(self, *shape: int) -> Tensor:
        return self.platform.empty(*shape).normal_()
