"""Decode steps on the device.

Each sequence's last token stays on the device, so a step can be launched before the one before it has ended.
"""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from oneread.engine.batching.decode_row import MAX_PROMPT_SEGMENTS, DecodeRow
from oneread.engine.batching.layout import lay_out, token_shapes, views
from oneread.engine.batching.prefix_cache import pages_for
from oneread.engine.model.decoder import Decoder
from oneread.ops.tables import CACHED_SLOT, HISTORY, DecodeStep, Page, Rows

from .capture import Capturable, GraphCapturer
from .transfers import download, staged


class DecodeRunner:
    def __init__(self, decoder: Decoder, max_sequences: int, pages: int, capturer: GraphCapturer | None) -> None:
        """Batch sizes are powers of two. Given a `capturer`, each of them is captured as a graph."""
        self._device = decoder.platform.device.torch_device
        max_pages = min(pages, pages_for(decoder.config.max_position_embeddings) + MAX_PROMPT_SEGMENTS)
        self._tokens = torch.zeros(max_sequences + 1, dtype=torch.int32, device=self._device)
        self._pages = self._tokens.new_zeros(max_sequences + 1, max_pages, len(Page._fields))
        sizes = sorted({min(max_sequences, 1 << bits) for bits in range(max_sequences.bit_length() + 1)})
        self._batches = [_DecodeBatch(decoder, size, self._tokens, self._pages) for size in sizes]
        # No row is live yet, so running a step only compiles its kernels.
        if capturer:
            capturer.capture([batch.step for batch in self._batches])
        elif decoder.platform.compiled:
            for batch in self._batches:
                batch.step.launch()

    def start_sequence(self, sequence_id: int, token: int, pages: Sequence[Page]) -> None:
        """Store a sequence's first input token, and all the KV cache pages that it will ever attend to."""
        self._tokens[sequence_id] = token
        self._pages[sequence_id, : len(pages)] = torch.tensor(pages, dtype=torch.int32)

    def launch(self, rows: Sequence[DecodeRow]) -> Callable[[], list[int]]:
        """Calling the result waits for the step, and gives the new token of each sequence id."""
        batch = next(batch for batch in self._batches if batch.size >= len(rows))
        batch.tables.copy_(staged(batch.tables_of(rows), self._device), non_blocking=True)
        batch.step.launch()
        tokens = download([self._tokens])
        return lambda: list(tokens.wait()[0].tolist())


class _DecodeBatch:
    """The tables, and perhaps the graph, of a decode step with up to `size` sequences."""

    def __init__(self, decoder: Decoder, size: int, tokens: Tensor, pages: Tensor) -> None:
        own = dict.fromkeys(("sequence_ids", "steps", "draws", "page_counts"), (size,))
        [self._places], length = lay_out([token_shapes(size, size) | own])
        self.size = size
        self.tables = tokens.new_zeros(length)
        tables = views(self.tables, self._places)
        rows = Rows(tables.pop("row_count"), tables.pop("chunks"), planes=2 if decoder.platform.quantization else 1)
        step = DecodeStep(rows=rows, pages=pages, **tables)

        def run() -> None:
            tokens[step.sequence_ids] = decoder.decode(tokens[step.sequence_ids], step)

        self.step = Capturable(run)

    def tables_of(self, rows: Sequence[DecodeRow]) -> np.ndarray:
        flat = np.zeros(len(self.tables), np.int32)
        count = len(rows)
        live = {name: table[:count] for name, table in views(flat, self._places).items()}
        sequence_ids, steps, slots, positions, key_rows, pages, draws = np.array(rows).T
        live["row_count"][0] = count
        live["chunks"][:, 0] = range(count)
        live["chunks"][:, 1] = 1
        live["positions"][:] = positions[:, None]
        live["key_rows"][:] = key_rows
        live["history"][..., 0] = CACHED_SLOT + slots[:, None]
        live["history"][..., 1] = range(HISTORY)
        live["tail_slots"][:] = CACHED_SLOT + slots
        live["sequence_ids"][:] = sequence_ids
        live["steps"][:] = steps
        live["draws"][:] = draws
        live["page_counts"][:] = pages
        return flat
