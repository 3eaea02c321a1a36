"""Runs a decision head: a family's own network from hidden states to logits, in place of a readout matrix.

The decoder then stops after its last layer, and the head is launched right behind it. The host does that while the
device is still busy with the decoder.
"""

from collections.abc import Callable, Sequence
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from oneread.engine.batching.planner import PlacedSegment, Plan
from oneread.engine.batching.segments import QuestionRanges, ReadoutRequest, Segment, text_positions
from oneread.engine.model.decoder import Decoder
from oneread.ops.tables import CHUNK, Rows
from oneread.platforms import Platform

from .capture import GraphCapturer
from .executor import no_logits
from .head_graphs import HeadGraphs

# Given the numbers of some of a prefill's rows, it returns their hidden states after the final norm, in the model's
# dtype. The `Rows` describe the result.
HiddenStates = Callable[[Tensor, Rows[Tensor]], Tensor]


class DecisionHead(Protocol):
    def __call__(self, hidden: HiddenStates, leaves: Sequence[PlacedSegment], graphs: HeadGraphs) -> Tensor:
        """Return fp32 logits [at least reads, MAX_OPTIONS], with a row for each read of each leaf, in order.

        A head sees only the leaves' own rows, because those of a state may come from the prefix cache. A leaf's logits
        must not depend on the other leaves, and the head must never wait for the device. If it has many kernels, it
        should launch them through `graphs`.
        """


HeadFactory = Callable[[Platform], DecisionHead]


class HeadRunner:
    def __init__(self, head: DecisionHead, decoder: Decoder) -> None:
        self.graphs = HeadGraphs()
        self._head = head
        self._norm = decoder.norm
        self._hidden_size = decoder.config.hidden_size
        self._device = decoder.platform.device.torch_device

    def run(self, plan: Plan, outputs: list[Tensor]) -> list[Tensor]:
        """From the last layer's output in each micro-batch to that micro-batch's [reads, MAX_OPTIONS] logits."""
        leaves = plan.read_segments()
        if not leaves:
            return no_logits(outputs)
        live = [output[:rows] for output, rows in zip(outputs, plan.live_rows(), strict=True)]
        logits = self._logits(live[0] if len(live) == 1 else torch.cat(live), leaves)
        reads = [len(options) for options in plan.options]
        return list(logits[: sum(reads)].split_with_sizes(reads))

    def warm_up(self, max_rows: int) -> None:
        """Compile the head's kernels for each capacity up to `max_rows`. Larger ones mostly take the same tiles."""
        for rows in _capacities(max_rows):
            self._run_blank(rows, questions=rows - 1)

    def capture(self, capturer: GraphCapturer, max_rows: int) -> None:
        """Capture the head's graphs for prompts of each capacity up to `max_rows`, the largest first."""
        with self.graphs.capturing(capturer):
            for rows in reversed(_capacities(max_rows)):
                self._run_blank(rows, questions=1)

    def _run_blank(self, rows: int, questions: int) -> None:
        tokens = [range(row, row + 1) for row in range(questions)]
        reads = tuple(ReadoutRequest(token.start, 0, 1, QuestionRanges(token, (token,))) for token in tokens)
        leaf = Segment(np.zeros(rows, np.int32), text_positions(0, rows), causal=True, reads=reads)
        self._logits(torch.ones(rows, self._hidden_size, device=self._device), [PlacedSegment(leaf, 0)])

    def _logits(self, output: Tensor, leaves: Sequence[PlacedSegment]) -> Tensor:
        return self._head(lambda numbers, rows: self._norm(output.index_select(0, numbers), rows), leaves, self.graphs)


def _capacities(max_rows: int) -> list[int]:
    return [CHUNK << doublings for doublings in range((max_rows // CHUNK).bit_length())]
