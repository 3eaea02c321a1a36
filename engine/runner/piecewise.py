"""Piecewise graphs. Each stage is some of a network's layers, and other prefills can run between two stages.

Only the hidden state passes from one stage to the next. All of a network's graphs keep it in one buffer, so a paused
prefill's is copied out when another prefill needs that buffer, and copied back when it resumes.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import TypeVar

import torch
from torch import Tensor

from oneread.engine.batching.planner import Plan
from oneread.engine.resumable import Resumable

from .capture import Capturable

Layer = TypeVar("Layer")


@dataclass(eq=False)
class _Replay:
    """A prefill in progress."""

    rows: int
    spilled: Tensor | None = None  # its hidden state, while another prefill has the buffer


class SharedHidden:
    """The buffer of fp32 [rows, hidden], and the prefill whose hidden state it holds."""

    def __init__(self, rows: int, width: int, device: torch.device) -> None:
        self.buffer = torch.zeros(rows, width, dtype=torch.float32, device=device)
        self.owner: _Replay | None = None

    def give_to(self, replay: _Replay) -> None:
        if self.owner:
            self.owner.spilled = self.buffer[: self.owner.rows].clone()
        self.owner = replay
        if replay.spilled is not None:
            self.buffer[: replay.rows] = replay.spilled
            replay.spilled = None


class PiecewiseGraph:
    """The stages of one bucket, with the tables and the hidden state that they read."""

    def __init__(self, plan: Plan, shared: SharedHidden, stages: Sequence[Capturable]) -> None:
        """The `stages` are not yet captured."""
        self.stages = stages
        self._layout = plan.layout
        self._shared = shared
        self._hidden = shared.buffer[: plan.layout.computed_rows]
        self._tables = torch.from_numpy(plan.tables).to(self._hidden.device)
        self._batch = plan.layout.view(self._tables)

    def _launch(self, host_tables: Tensor, fill_hidden: Callable[[], None]) -> Resumable[None]:
        """Launch a stage at each step. Before the first, `fill_hidden` writes its input."""
        replay = _Replay(self._layout.computed_rows)
        self._shared.give_to(replay)
        self._tables.copy_(host_tables, non_blocking=True)
        fill_hidden()
        self.stages[0].launch()
        for stage in self.stages[1:]:
            yield
            if self._shared.owner is not replay:
                self._shared.give_to(replay)
                self._tables.copy_(host_tables, non_blocking=True)
            stage.launch()
        self._shared.owner = None


def in_stages(run: Callable[[Sequence[Layer]], None], layers: Sequence[Layer], count: int) -> list[Capturable]:
    """Share out the layers among `count` stages, or as many as there are layers."""
    count = min(len(layers), count)
    cuts = [len(layers) * index // count for index in range(count + 1)]
    return [Capturable(partial(run, layers[begin:end])) for begin, end in pairwise(cuts)]
