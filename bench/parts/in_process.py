"""The parts that call the engine in process, one request at a time or with all the thoughts at once."""

from collections.abc import Callable, Sequence
from concurrent.futures import Executor
from dataclasses import replace
from functools import partial
from operator import truediv
from statistics import fmean, median
from typing import Any

import torch

from oneread.bench import decoding
from oneread.bench.projections import Projections, project_once
from oneread.bench.results import Timing
from oneread.bench.run import Count, Run, prepared
from oneread.bench.timing import summarise, time_by_turns, time_calls
from oneread.bench.workloads import Workload
from oneread.bench.yardsticks import time_yardstick
from oneread.engine import BaselineModel, Segment, experts_used

SPINNING_SECONDS = 0.03  # After a call, OpenMP's idle threads keep their cores for less than this.


def time_latency(run: Run, workload: Workload, projections_process: Executor | None = None) -> None:
    row = run.recorder.row(workload.name)
    counts: list[Count] = []
    ask = partial(run.count, counts)
    if projections_process:
        timing = _time_beside_projections(run, workload, ask, projections_process)
    else:
        timing = time_calls(ask, workload.requests())
    counted = [run.counted(count) for count in counts[-timing.calls :]]
    row.tokens = round(fmean(tokens for tokens, _ in counted))
    row.computed_tokens = round(fmean(computed for _, computed in counted))
    last_trees = prepared(run.engine, counts[-1].request).trees
    # A pinned system prefix is always cached, so it does not make a workload warm.
    prefix = sum(len(tree.tokens) for tree in last_trees if tree.pinned)
    row.warm = row.computed_tokens < row.tokens - prefix
    run.note_memory(row)
    if workload.is_plain and not workload.repeats_state:
        shares = experts_used(run.engine, last_trees)
        row.experts_used = [round(share, 3) for share in shares] or None
    run.recorder.timed(workload.name, engine=timing)
    if workload.yardstick:
        timing = time_yardstick(workload, run.ask, lambda one: prepared(run.engine, one).longest_prompt_tokens)
        run.recorder.timed(workload.name, **{str(workload.yardstick): timing})


def _time_beside_projections(
    run: Run, workload: Workload, ask: Callable[[dict[str, Any]], None], other: Executor
) -> Timing:
    """A shared CPU's speed changes from one second to the next, so each request is compared with its neighbour.

    The projections run in the other process, so that they share no memory or threads with the engine.
    """
    int8 = run.recorder.results.conditions.quantization == "int8"
    projections = Projections.of(BaselineModel(run.engine), sum(run.computed_lengths(workload)), int8)
    threads = torch.get_num_threads()
    calls = [ask, lambda _: other.submit(project_once, projections, threads).result()]
    engine, alone = time_by_turns(calls, workload.requests(), SPINNING_SECONDS)
    run.recorder.row(workload.name).projections_ratio = round(median(map(truediv, engine, alone)), 3)
    run.recorder.timed(workload.name, projections=summarise(alone))
    return summarise(engine)


def time_head(run: Run, workload: Workload) -> None:
    """Time prefills as they are, and with nothing to read out, so that the runner leaves the head out.

    The two take turns, because the head costs less than a GPU's speed drifts as it warms up.
    """

    def prefill(trees: Sequence[Segment]) -> object:
        return run.engine.core.scheduler.submit(trees).result()

    rounds = (prepared(run.engine, request).trees for request in workload.requests())
    # Each half of a pair has a state of its own, so that the second is not served from the prefix cache.
    pairs = ((trees, [_without_reads(tree) for tree in next(rounds)]) for trees in rounds)
    with_head, without_head = time_by_turns([lambda pair: prefill(pair[0]), lambda pair: prefill(pair[1])], pairs)
    run.recorder.timed(workload.name, with_head=summarise(with_head), without_head=summarise(without_head))


def time_thoughts(run: Run, workload: Workload) -> None:
    row = run.recorder.row(workload.name)
    row.decoding = decoding.time_decoding(run.engine, workload)
    run.note_memory(row)
    run.recorder.save(f"{workload.name}: {row.decoding}")


def _without_reads(tree: Segment) -> Segment:
    return replace(tree, reads=(), children=tuple(map(_without_reads, tree.children)))
