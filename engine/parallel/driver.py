"""Keeps all ranks in step. The driver, which is rank 0, broadcasts each call that reaches the decoder.

There are three such calls: `Executor.run`, `DecodeRunner.start_sequence` and `DecodeRunner.launch`. Every worker
repeats them in the same order, so their all-reduces match.
"""

import itertools
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

from torch import Tensor

from oneread.engine.batching.decode_row import DecodeRow
from oneread.engine.batching.layout import Layout
from oneread.engine.batching.segments import Ints
from oneread.engine.model.decoder import Decoder
from oneread.engine.resumable import Resumable, each_step_in
from oneread.engine.runner.capture import GraphCapturer
from oneread.engine.runner.decode_runner import DecodeRunner
from oneread.engine.runner.executor import Executor, RunnerConfig, ToLogits, no_logits
from oneread.engine.runner.graph import PictureEmbeddings
from oneread.engine.runner.transfers import Download
from oneread.ops.tables import Page

from .messages import AdvancePrefill, BeginPrefill, DropPrefill, GetFreeMemory, LaunchDecode, StartSequence
from .worker_group import WorkerGroup


class DriverExecutor(Executor):
    """An `Executor` that has the workers run each stretch of a prefill with it."""

    def __init__(self, decoder: Decoder, config: RunnerConfig, workers: WorkerGroup) -> None:
        self._workers = workers
        self._prefill_ids = itertools.count()
        with workers.on_all_ranks(config):
            super().__init__(decoder, config)

    def free_memory(self) -> int:
        return self._workers.free_memory()

    def run(
        self, layout: Layout, tables: Ints, pictures: Sequence[PictureEmbeddings], head: ToLogits = no_logits
    ) -> Resumable[Download]:
        workers = self._workers
        prefill_id = next(self._prefill_ids)
        with workers.on_all_ranks(
            BeginPrefill(prefill_id, layout, tables, [[rows for rows, _ in parts] for parts in pictures])
        ):
            for _, embeddings in itertools.chain.from_iterable(pictures):
                workers.group.broadcast(embeddings)
        try:
            steps = super().run(layout, tables, pictures, head)
            logits = yield from each_step_in(partial(workers.on_all_ranks, AdvancePrefill(prefill_id)), steps)
        finally:
            workers.drop(prefill_id)
        return logits._replace(wait=workers.on_all_ranks()(logits.wait))

    def _make_decode_runner(self) -> DecodeRunner:
        return DriverDecodeRunner(self._workers, self.decoder, self.config.thoughts, self.config.pages, self.capturer)


class DriverDecodeRunner(DecodeRunner):
    """Every rank holds the whole LM head and gets the same draws, so all sample the same tokens."""

    def __init__(
        self, workers: WorkerGroup, decoder: Decoder, max_sequences: int, pages: int, capturer: GraphCapturer | None
    ) -> None:
        super().__init__(decoder, max_sequences, pages, capturer)
        self._workers = workers

    def start_sequence(self, sequence_id: int, token: int, pages: Sequence[Page]) -> None:
        with self._workers.on_all_ranks(StartSequence(sequence_id, token, pages)):
            super().start_sequence(sequence_id, token, pages)

    def launch(self, rows: Sequence[DecodeRow]) -> Callable[[], list[int]]:
        with self._workers.on_all_ranks(LaunchDecode(rows)):
            wait = super().launch(rows)
        return self._workers.on_all_ranks()(wait)


def worker_loop(decoder: Decoder, messages: Iterable[object], answer: Callable[[object], None]) -> None:
    """A worker's side: repeat the driver's calls until the messages end."""
    platform = decoder.platform
    prefills = dict[int, Resumable[Any]]()

    def receive_embeddings(rows: slice) -> tuple[slice, Tensor]:
        assert platform.group
        embeddings = platform.empty(rows.stop - rows.start, decoder.config.hidden_size)
        platform.group.broadcast(embeddings)
        return rows, embeddings

    for message in messages:
        match message:
            case GetFreeMemory():
                answer(platform.free_memory())
            case RunnerConfig():
                executor = Executor(decoder, message)
            case BeginPrefill(prefill_id, layout, tables, picture_rows):
                prefills[prefill_id] = executor.run(
                    layout, tables, [list(map(receive_embeddings, rows)) for rows in picture_rows]
                )
            case AdvancePrefill(prefill_id):
                next(prefills[prefill_id], None)
            case DropPrefill(prefill_id):
                del prefills[prefill_id]
            case StartSequence() if executor.decode_runner:
                executor.decode_runner.start_sequence(*message)
            case LaunchDecode(rows) if executor.decode_runner:
                executor.decode_runner.launch(rows)
            case _:
                raise ValueError(f"a worker cannot handle {type(message).__name__}")
