"""What the parts of a benchmark run share: the engine, the workloads, the results, and the counting of tokens."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from oneread.engine import Engine, RequestError, RequestState

from . import decoding
from .results import Recorder, Row
from .run_info import peak_resident_bytes
from .workloads import NO_THOUGHT, Workload, as_body


class Count(NamedTuple):
    request: dict[str, Any]
    cached_tokens: int  # the tokens that came from the prefix cache


@dataclass(frozen=True)
class Run:
    engine: Engine
    workloads: Sequence[Workload]
    recorder: Recorder

    def describe(self, startup_seconds: float) -> None:
        results = self.recorder.results
        results.startup_s = round(startup_seconds, 1)
        core = self.engine.core
        results.weights_gib = _gib(core.weight_bytes or core.model.loaded_bytes(core.platform))
        if self.engine.core.platform.is_gpu:
            gpu = torch.cuda.get_device_properties(self.engine.core.platform.device.torch_device)
            results.host |= {"gpu_memory_gib": _gib(gpu.total_memory), "gpu_processors": gpu.multi_processor_count}
        self.recorder.save(f"start-up: seconds={results.startup_s} weights_gib={results.weights_gib}")

    def ask(self, request: dict[str, Any]) -> object:
        response = self.engine.system_one(**NO_THOUGHT | request)
        for answer in response["answers"].values():
            if "error" in answer:  # A quick failure must not be timed as a quick answer.
                raise RequestError(answer["message"])
        return response

    def count(self, counts: list[Count], request: dict[str, Any]) -> None:
        """Answer the request, and add to `counts` how many of its tokens came from the prefix cache."""
        cached_tokens = self.cached_tokens()
        self.ask(request)
        counts.append(Count(request, self.cached_tokens() - cached_tokens))

    def counted(self, count: Count) -> tuple[int, int]:
        """A request's tokens, and how many of them were computed. Its `usage` may count a shared state many times."""
        tokens = prepared(self.engine, count.request).prefill_tokens
        return tokens, tokens - count.cached_tokens

    def cached_tokens(self) -> int:
        return self.engine.core.status().cache_counts.tokens_saved

    def tokens(self, workload: Workload) -> int:
        return self.counted(Count(next(workload.requests()), cached_tokens=0))[0]

    def computed_lengths(self, workload: Workload) -> list[int]:
        """Each tree's tokens. A pinned system prefix is always in oneread's cache, so a baseline is spared it too."""
        trees = prepared(self.engine, next(workload.requests())).trees
        return [tree.size.rows - (len(tree.tokens) if tree.pinned else 0) for tree in trees]

    def with_baselines(self) -> list[Workload]:
        return [workload for workload in self.workloads if workload.is_plain and not workload.repeats_state]

    def note_memory(self, row: Row) -> None:
        """This is the peak of the whole run so far, not of this workload alone."""
        is_gpu = self.engine.core.platform.is_gpu
        row.peak_memory_gib = _gib(torch.cuda.max_memory_reserved() if is_gpu else peak_resident_bytes())


def fitted(engine: Engine, workload: Workload) -> Workload:
    """The workload, resized so that it has the number of tokens that its name gives in this model's prompt."""
    if workload.thoughts:
        return decoding.fitted(engine, workload)
    if workload.state == "log":
        return workload.fitted(lambda request: prepared(engine, request).prefill_tokens)
    return workload


def prepared(engine: Engine, request: dict[str, Any]) -> RequestState:
    return engine.core.prepare(as_body(NO_THOUGHT | request), strict=True)


def _gib(size: int | None) -> float | None:
    return size and round(size / 2**30, 2)
