"""Continuous batching of thoughts: which sequences are running, and how far each has come.

A thought is admitted only when the KV cache has room for its whole budget, so no sequence is ever preempted. Its prompt
then goes through an ordinary prefill, and from there on it is one row in each decode step. Only the scheduler's thread
calls this module.
"""

from collections import deque
from collections.abc import Sequence
from dataclasses import replace
from itertools import groupby
from typing import NamedTuple

import numpy as np

from oneread.engine.batching.decode_row import DecodeRow
from oneread.engine.batching.prefix_cache import Entry, PrefixCache
from oneread.engine.batching.runner_interface import PendingDecode, Runner
from oneread.engine.batching.segments import Segment, Thought, paths
from oneread.engine.decisions.caller import Caller
from oneread.engine.fair_share import FairShare
from oneread.ops.tables import DRAWS, PAGE, Page

from .job import Job

Path = tuple[Segment, ...]  # from a root to a thought's leaf


class _Sequence:
    """An admitted thought."""

    def __init__(self, job: Job, leaf: Segment, thought: Thought, sequence_id: int, entries: list[Entry]) -> None:
        self.job = job
        self.leaf = leaf
        self.thought = thought
        self.id = sequence_id
        self.entries = entries  # one for each state above the leaf, and last the sequence's own
        self.pages = [
            Page(page, min(PAGE, entry.tokens - index * PAGE))
            for entry in entries
            for index, page in enumerate(entry.pages)
        ]
        self.is_prefilled = False
        self.steps_launched = 0
        self.tokens_received = 0
        # Philox is counter-based, so a token's draw depends only on the seed and on the token's place.
        self._draws = np.random.Generator(np.random.Philox(thought.seed)).integers(DRAWS, size=thought.budget)

    def next_row(self) -> DecodeRow:
        own_entry = self.entries[-1]
        step = self.steps_launched
        page, offset = divmod(len(self.leaf.tokens) + step, PAGE)
        self.steps_launched += 1
        return DecodeRow(
            self.id,
            step,
            own_entry.slot,
            position=int(self.leaf.positions[-1, 0]) + 1 + step,
            key_row=own_entry.pages[page] * PAGE + offset,
            pages=len(self.pages) - len(own_entry.pages) + page + 1,
            draw=int(self._draws[step]),
        )


class _WaitingThoughts(NamedTuple):
    job: Job
    paths: deque[Path]
    caller: Caller
    size_class: int = 0  # A thought's length is not known beforehand.


class _LaunchedStep(NamedTuple):
    sequences: list[_Sequence]
    wait: PendingDecode


class DecodeScheduler:
    def __init__(self, runner: Runner, cache: PrefixCache) -> None:
        self._runner = runner
        self._cache = cache
        self._free_ids = list(range(runner.limits.max_sequences, 0, -1))
        self._waiting: list[_WaitingThoughts] = []
        self._share = FairShare(head_start=0, patience=runner.limits.max_sequences)  # It counts thoughts.
        self._running: dict[Thought, _Sequence] = {}
        self._pending_decode: _LaunchedStep | None = None

    @property
    def has_work(self) -> bool:
        return bool(self._waiting or self._running)

    def add(self, job: Job) -> None:
        self._waiting.append(_WaitingThoughts(job, deque(job.thought_paths), job.caller))

    def admit(self, may_free_pages: bool) -> list[tuple[Job, list[Segment]]]:
        """Admit waiting thoughts, by key and priority. Returns their prompts, for a prefill and then `start`.

        `may_free_pages` says whether a paused prefill holds cache pages that it will give back.
        """
        for sequence in [sequence for sequence in self._running.values() if sequence.job.future.done()]:
            self._release(sequence)
        self._waiting = [waiting for waiting in self._waiting if not waiting.job.future.done()]
        admitted: dict[Job, list[Path]] = {}
        while self._waiting and self._free_ids:
            waiting = self._share.choose(self._waiting)
            job = waiting.job
            leaf = waiting.paths[0][-1]
            assert leaf.thought, "a tree's leaves all have thoughts, or none has"
            entries = self._cache.reserve_for_thought(waiting.paths[0], leaf.thought)
            if not entries:
                if not may_free_pages and not self._running:
                    job.fail(MemoryError("the KV cache is too small for this thought"))
                break
            self._share.charge(1)
            self._running[leaf.thought] = _Sequence(job, leaf, leaf.thought, self._free_ids.pop(), entries)
            admitted.setdefault(job, []).append(waiting.paths.popleft())
            self._waiting.remove(waiting)
            if waiting.paths:  # Its job goes to the back, so that jobs of equal priority take turns.
                self._waiting.append(waiting)
        return [(job, _trees_of(job_paths)) for job, job_paths in admitted.items()]

    def start(self, tree: Segment) -> None:
        """The tree has been prefilled, so its thoughts join the next decode step."""
        for *_, leaf in paths(tree):
            if leaf.thought and (sequence := self._running.get(leaf.thought)):
                sequence.is_prefilled = True

    def step(self) -> bool:
        """Launch decode step N, then process step N-1, so that host and GPU overlap.

        A sequence that ended at step N-1 still runs in step N. Returns False if there was nothing to do.
        """
        previous = self._pending_decode
        self._pending_decode = self._launch()
        if previous:
            tokens = previous.wait()
            for sequence in previous.sequences:
                if sequence.thought in self._running:
                    self._on_token(sequence, tokens[sequence.id])
        return bool(previous or self._pending_decode)

    def fail(self, error: Exception) -> None:
        """A decode step failed, so no running sequence can be trusted."""
        self._pending_decode = None
        for sequence in self._running.values():
            sequence.job.fail(error)

    def _launch(self) -> _LaunchedStep | None:
        batch = [
            sequence
            for sequence in self._running.values()
            if sequence.is_prefilled and sequence.steps_launched < sequence.thought.budget
        ]
        if not batch:
            return None
        for sequence in batch:
            if not sequence.steps_launched:
                self._runner.start_sequence(sequence.id, sequence.thought.last_token, sequence.pages)
        return _LaunchedStep(batch, self._runner.decode([sequence.next_row() for sequence in batch]))

    def _on_token(self, sequence: _Sequence, token: int) -> None:
        sequence.tokens_received += 1
        try:
            goes_on = sequence.thought.on_token(token) and sequence.tokens_received < sequence.thought.budget
        except Exception as error:
            sequence.job.fail(error)
            return
        if not goes_on:
            self._release(sequence)
            sequence.job.end_thought()

    def _release(self, sequence: _Sequence) -> None:
        del self._running[sequence.thought]
        self._free_ids.append(sequence.id)
        self._cache.release(sequence.entries)


def _trees_of(chosen: Sequence[Path]) -> list[Segment]:
    """The trees that hold these paths, with every other leaf pruned."""
    return [
        replace(top, children=tuple(_trees_of([path[1:] for path in below]))) if top.children else top
        for top, below in groupby(chosen, key=lambda path: path[0])
    ]
