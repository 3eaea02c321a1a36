"""The vision tower's pass over one bucket of patches, as piecewise graphs."""

import math
from collections.abc import Sequence
from functools import partial

from torch import Tensor

from oneread.engine.batching.planner import Plan
from oneread.engine.batching.segments import Ints
from oneread.engine.model.vision import Block, VisionTower
from oneread.engine.resumable import Resumable

from . import pacing
from .piecewise import PiecewiseGraph, SharedHidden, in_stages
from .transfers import staged


class VisionGraph(PiecewiseGraph):
    """The patches are embedded before the first stage, because that work follows the shape of each picture."""

    def __init__(self, tower: VisionTower, plan: Plan, shared: SharedHidden) -> None:
        count = math.ceil(tower.work(plan.layout.computed_rows) / pacing.STEP_WORK)
        super().__init__(plan, shared, in_stages(self._run_stage, tower.blocks, count))
        self._tower = tower
        self._tokens: Tensor  # The last stage's output lies in the graphs' pool.

    def replay(self, tables: Ints, pictures: Sequence[Tensor]) -> Resumable[Tensor]:
        """Launch a stage at each step. The next graph that runs may overwrite the result."""
        embed = partial(self._tower.embed, pictures, self._hidden, self._batch)
        yield from self._launch(staged(tables, self._tables.device), embed)
        return self._tokens

    def _run_stage(self, blocks: Sequence[Block]) -> None:
        for block in blocks:
            block.forward(self._hidden, self._batch)
        if blocks[-1] is self._tower.blocks[-1]:
            self._tokens = self._tower.tokens(self._hidden, self._batch)
