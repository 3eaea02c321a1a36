"""The decoder's prefill of one bucket, as piecewise graphs."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from oneread.engine.batching.planner import Plan
from oneread.engine.batching.segments import Ints
from oneread.engine.model.decoder import Decoder, Layer
from oneread.engine.resumable import Resumable, finish
from oneread.ops.tables import NONE

from .pacing import step_rows
from .piecewise import PiecewiseGraph, SharedHidden, in_stages
from .transfers import StagingBuffer

PictureEmbeddings = Sequence[tuple[slice, Tensor]]  # rows of a micro-batch, with the embeddings that go there


class PrefillGraph(PiecewiseGraph):
    def __init__(self, decoder: Decoder, plan: Plan, shared: SharedHidden) -> None:
        count = math.ceil(plan.layout.computed_rows / step_rows(decoder))
        super().__init__(plan, shared, in_stages(self._run_stage, decoder.layers, count))
        self._decoder = decoder
        self._logits: list[Tensor] = []  # The last stage's output lies in the graphs' pool.
        self._spare_tables: StagingBuffer | None = StagingBuffer(self._tables)

    def replay(self, tables: Ints, pictures: PictureEmbeddings) -> Resumable[list[Tensor]]:
        """Launch a stage at each step. The next graph that runs may overwrite the result."""
        host_tables = self._spare_tables or StagingBuffer(self._tables)
        self._spare_tables = None
        host_tables.array[:] = tables
        for rows, _ in pictures:
            self._layout.view(host_tables.array).micro_batches[0].tokens[rows] = NONE

        def place_pictures() -> None:
            for rows, embeddings in pictures:
                self._hidden[rows] = embeddings

        yield from self._launch(host_tables.tensor, place_pictures)
        self._spare_tables = StagingBuffer(self._tables)  # The device is busy now, so this costs no time.
        return self._logits

    def _run_stage(self, layers: Sequence[Layer]) -> None:
        decoder = self._decoder
        if layers[0] is decoder.layers[0]:
            tokens = self._batch.micro_batches[0].tokens
            # A token of NONE marks a row that already holds a picture's embedding.
            torch.where(tokens[:, None] == NONE, self._hidden, decoder.embed(tokens.clamp_min(0)), out=self._hidden)
        hidden = [self._hidden]
        finish(decoder.run_layers(layers, hidden, self._batch))
        if layers[-1] is decoder.layers[-1]:
            self._logits = decoder.read_out(hidden, self._batch)
