"""The tables of the joint head. Its activations have a row for each token, for each question or for each option.

The head first pools the prompt's tokens into vectors, and then runs its layers. The layers' tables are padded so that
their shapes nearly always follow from the capacity for tokens. One graph for each capacity then serves most prefills.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from oneread.engine.batching.planner import PlacedSegment
from oneread.engine.batching.segments import Ints
from oneread.engine.runner.head_tables import (
    Uploaded,
    capacity_for,
    padded,
    ranges_table,
    rows_in,
    rows_table,
    spans_table,
    starts_of,
    upload,
)
from oneread.ops.tables import CHUNK, MAX_OPTIONS, Rows

# The layers' tables have room for at least this many requests, and for a question and an option in so many tokens.
REQUESTS = 8
TOKENS_PER_QUESTION = 64
TOKENS_PER_OPTION = 16


class Bags(NamedTuple):
    """Lists of rows to add up, as `embedding_bag` takes them."""

    rows: Tensor  # all the lists, one after another
    starts: Tensor  # where each list starts in `rows`


@dataclass(frozen=True)
class PoolingTables:
    tokens: Rows[Tensor]
    prefill_rows: Tensor  # [tokens]

    # [questions]
    question_tokens: Bags
    last_tokens: Tensor  # the last token of the question's whole prompt

    # [options]
    option_tokens: Bags
    option_token_ids: Tensor  # the id of each of `option_tokens.rows`

    @classmethod
    def of(cls, uploaded: Uploaded) -> "PoolingTables":
        on_device = uploaded.tables()
        take = on_device.pop
        return cls(
            tokens=rows_in(take("tokens")),
            question_tokens=Bags(take("question_rows"), take("question_starts")),
            option_tokens=Bags(take("option_rows"), take("option_starts")),
            **on_device,
        )


@dataclass(frozen=True)
class LayerTables:
    # Each of these has a group of rows, or a span, for each request.
    tokens: Rows[Tensor]
    questions: Rows[Tensor]
    options: Rows[Tensor]
    token_spans: Tensor
    question_spans: Tensor

    # [questions]
    kinds: Tensor
    option_ranges: Tensor  # [questions, 2]: the first option, and their number
    first_options: Tensor

    # [options]
    owners: Tensor  # the option's question
    logit_places: Tensor  # the option's place in flattened [questions, MAX_OPTIONS] logits

    @classmethod
    def of(cls, uploaded: Uploaded) -> "LayerTables":
        tables = uploaded.tables()
        tokens, questions, options = (rows_in(tables.pop(name)) for name in ("tokens", "questions", "options"))
        return cls(tokens, questions, options, **tables)


def upload_tables(leaves: Sequence[PlacedSegment], device: torch.device) -> list[Uploaded]:
    """Return what `LayerTables.of` and `PoolingTables.of` take. They share a copy, since each one stalls the device."""
    sizes = _Sizes(leaves)
    return upload(device, _layer_tables(leaves, sizes), _pooling_tables(leaves, sizes))


class _Sizes:
    """Each request's tokens, questions and options, and the capacities of the activations that hold them all."""

    def __init__(self, leaves: Sequence[PlacedSegment]) -> None:
        self.tokens = [len(segment.tokens) for segment, _ in leaves]
        self.questions = [len(segment.reads) for segment, _ in leaves]
        self.options = [sum(read.options for read in segment.reads) for segment, _ in leaves]
        self.token_capacity = capacity_for(sum(self.tokens))
        # Every option is in some question's bag, so the options' padding needs a question that is padding too.
        self.question_capacity = capacity_for(max(sum(self.questions) + 1, self.token_capacity // TOKENS_PER_QUESTION))
        self.option_capacity = capacity_for(max(sum(self.options), self.token_capacity // TOKENS_PER_OPTION))


def _pooling_tables(leaves: Sequence[PlacedSegment], sizes: _Sizes) -> dict[str, Ints]:
    segments = [segment for segment, _ in leaves]
    # Each question comes with the first row of its prompt among the head's tokens.
    questions = [
        (first, ranges)
        for first, segment in zip(starts_of(sizes.tokens), segments, strict=True)
        for ranges in segment.question_ranges
    ]
    options = [(first, span) for first, ranges in questions for span in ranges.options]
    question_rows, question_starts = _bags([(first, ranges.question) for first, ranges in questions])
    option_rows, option_starts = _bags(options)
    return {
        "tokens": rows_table(sizes.tokens),
        "prefill_rows": padded(np.concatenate([row + np.arange(len(segment.tokens)) for segment, row in leaves])),
        "question_rows": question_rows,
        "question_starts": padded(question_starts, sizes.question_capacity, filler=len(question_rows)),
        "last_tokens": padded(np.repeat(np.cumsum(sizes.tokens) - 1, sizes.questions), sizes.question_capacity),
        "option_rows": option_rows,
        "option_starts": padded(option_starts, sizes.option_capacity, filler=len(option_rows)),
        "option_token_ids": np.concatenate([segment.tokens for segment in segments])[option_rows],
    }


def _layer_tables(leaves: Sequence[PlacedSegment], sizes: _Sizes) -> dict[str, Ints]:
    questions = [ranges for segment, _ in leaves for ranges in segment.question_ranges]
    option_counts = [len(ranges.options) for ranges in questions]
    places = [row * MAX_OPTIONS + column for row, count in enumerate(option_counts) for column in range(count)]
    requests = max(REQUESTS, len(leaves))
    # A bag is summed a row at a time, so the questions that are padding share out the options' padding.
    spare_questions = sizes.question_capacity - len(questions)
    spare_starts = np.linspace(len(places), sizes.option_capacity, spare_questions, endpoint=False)

    def rows(counts: Sequence[int], capacity: int) -> Ints:
        return padded(rows_table(counts), 1 + capacity // CHUNK + requests)

    return {
        "tokens": rows(sizes.tokens, sizes.token_capacity),
        "questions": rows(sizes.questions, sizes.question_capacity),
        "options": rows(sizes.options, sizes.option_capacity),
        "token_spans": padded(spans_table(sizes.tokens), requests),
        "question_spans": padded(spans_table(sizes.questions), requests),
        "kinds": padded([ranges.kind for ranges in questions], sizes.question_capacity),
        "option_ranges": ranges_table(option_counts, sizes.question_capacity),
        "first_options": np.concatenate([starts_of(option_counts), spare_starts]).astype(np.int32),
        "owners": padded(np.repeat(np.arange(len(questions)), option_counts), sizes.option_capacity),
        "logit_places": padded(places, sizes.option_capacity),
    }


def _bags(ranges: Sequence[tuple[int, range]]) -> tuple[Ints, list[int]]:
    """Return the two tables of `Bags`, given ranges and what to add to each."""
    rows = np.concatenate([np.arange(shift + span.start, shift + span.stop, dtype=np.int32) for shift, span in ranges])
    return rows, starts_of([len(span) for _, span in ranges])
