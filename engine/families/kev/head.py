"""Kev's pointer head. A logit is the dot product of the question's query with one option's key."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from oneread.engine.batching.planner import PlacedSegment
from oneread.engine.model.linear import Linear
from oneread.engine.runner.head_graphs import HeadGraphs
from oneread.engine.runner.head_runner import HiddenStates
from oneread.engine.runner.head_tables import padded, ranges_table, rows_in, rows_table, upload
from oneread.ops.tables import Rows
from oneread.platforms import Platform


class PointerHead:
    """It reads the last token of the question's range, and the last token of each option's."""

    def __init__(self, tensors: Mapping[str, Tensor], platform: Platform) -> None:
        self.device = platform.device.torch_device
        self.query, self.key = (
            Linear(tensors[f"{layer}.weight"], platform, tensors[f"{layer}.bias"].to(self.device)) for layer in "qk"
        )
        self.kernels = platform.kernels

    def __call__(self, hidden: HiddenStates, leaves: Sequence[PlacedSegment], graphs: HeadGraphs) -> Tensor:
        questions = [(first_row, ranges) for leaf, first_row in leaves for ranges in leaf.question_ranges]
        option_counts = [len(ranges.options) for _, ranges in questions]
        on_host = {
            "question_rows": padded([first_row + ranges.question[-1] for first_row, ranges in questions]),
            "option_rows": padded([row + option[-1] for row, ranges in questions for option in ranges.options]),
            "questions": rows_table([1] * len(questions)),
            "options": rows_table(option_counts),
            "options_by_question": ranges_table(option_counts),
        }
        [uploaded] = upload(self.device, on_host)
        tables = uploaded.tables()
        queries = self._project(self.query, hidden, tables["question_rows"], rows_in(tables["questions"]))
        keys = self._project(self.key, hidden, tables["option_rows"], rows_in(tables["options"]))
        return self.kernels.readout(queries * self.query.outputs**-0.5, keys, tables["options_by_question"])

    def _project(self, layer: Linear, hidden: HiddenStates, numbers: Tensor, rows: Rows[Tensor]) -> Tensor:
        """Return the layer's output for these rows of the prefill, in fp32."""
        out = torch.zeros(len(numbers), layer.outputs, dtype=torch.float32, device=self.device)
        layer.add_to(out, hidden(numbers, rows), rows)
        return out
