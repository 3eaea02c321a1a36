"""Prefills that pause for one another keep their bits: piecewise graphs, and attention in slices."""

import random
from functools import partial
from unittest import mock

import numpy as np
import pytest
import torch

from oneread.engine.batching import planner
from oneread.engine.batching.prefix_cache import CachePlan
from oneread.engine.loading import Model
from oneread.engine.media.picture import Picture
from oneread.engine.model import mixers
from oneread.engine.model.checkpoint import Checkpoint
from oneread.engine.model.vision import VisionTower
from oneread.engine.model.vision_config import PREFIX
from oneread.engine.model.weights import within
from oneread.engine.resumable import finish
from oneread.engine.runner import pacing
from oneread.engine.runner.capture import GraphCapturer
from oneread.engine.runner.executor import Executor, RunnerConfig
from oneread.engine.runner.head_runner import HeadRunner
from oneread.engine.runner.model_runner import ModelRunner
from oneread.engine.runner.vision_runner import VisionRunner
from oneread.platforms import select_platform
from support import clef, kev
from support.media import photo
from support.requests import TICKET, prepare
from support.trees import segment

PLATFORMS = ["cpu", pytest.param("auto", marks=pytest.mark.gpu)]


def decoder_of(folder, platform):
    platform = select_platform(platform, "auto", "auto")
    model = Model.open(Checkpoint.open(folder, None), platform, "auto")
    return model.decoder(model.weights, platform, 0)


def with_graphs(decoder, rows=256):
    """A CPU captures nothing, so there each stage runs eagerly, in the graphs' buffers."""
    executor = Executor(decoder, RunnerConfig(rows, graphs=True))
    if not decoder.platform.is_gpu:
        executor.capturer = mock.Mock()
        executor._warm_up()
    return executor


def interleaved(works, seed):
    """Advances the works in a random order, and returns each one's result by its index."""
    rng = random.Random(seed)
    running = dict(enumerate(works))
    results = {}
    while running:
        index = rng.choice(list(running))
        try:
            next(running[index])
        except StopIteration as end:
            results[index] = end.value
            del running[index]
    return results


@pytest.mark.parametrize("platform", PLATFORMS)
def test_graphs_that_interleave_keep_their_bits(tiny, platform, monkeypatch):
    decoder = decoder_of(tiny, platform)
    monkeypatch.setattr(pacing, "STEP_WORK", 64 * decoder.layer_bytes)
    eager = Executor(decoder, RunnerConfig(256))
    graphs = with_graphs(decoder)
    assert [len(graph.stages) for graph in graphs.graphs.values()] == [4, 3, 2, 1]

    # Some of these share a bucket, and so its tables too.
    plans = [finish(eager.plan([segment(state, segment(9), segment(20))])) for state in (10, 70, 150, 151, 200, 210)]
    picture = decoder.embedding[:5] * 2
    calls = [(plan.layout, plan.tables, [[(slice(2, 7), picture)] * (i % 2)]) for i, plan in enumerate(plans)]
    expected = [plan.logits(finish(eager.run(*call)).wait()) for plan, call in zip(plans, calls, strict=True)]
    for seed in range(3):
        next(graphs.run(*calls[-1]))  # This one is cancelled.
        downloads = interleaved([graphs.run(*call) for call in calls], seed)
        assert [plan.logits(downloads[index].wait()) for index, plan in enumerate(plans)] == expected
    assert len(np.unique(expected)) == np.size(expected)


@pytest.mark.parametrize("platform", PLATFORMS)
def test_the_vision_towers_graphs_interleave_and_keep_the_eager_bits(tiny, platform, monkeypatch):
    platform = select_platform(platform, "auto", "auto")
    model = Model.open(Checkpoint.open(tiny, None), platform, "auto")
    tower = VisionTower(within(model.weights, PREFIX), model.vision, platform)
    monkeypatch.setattr(pacing, "STEP_WORK", tower.work(512))
    eager = VisionRunner(tower, cache_bytes=0)
    graphs = VisionRunner(tower, cache_bytes=0)
    graphs.warm_up(GraphCapturer(platform) if platform.is_gpu else mock.Mock())
    assert [len(graph.stages) for graph in graphs.graphs.values()] == [2, 2, 2, 2, 1]

    # The first two requests share a bucket, and so its tables too.
    sizes = [[(384, 384)], [(320, 320), (96, 512)], [(64, 32)], [(512, 544)]]
    requests = [[Picture(size) for size in request] for request in sizes]
    pictures = [picture for request in requests for picture in request]
    for seed, picture in enumerate(pictures):
        picture.fill([np.array(photo(*picture.size[::-1], seed))])
    finish(eager.encode(pictures))
    for seed in range(2):
        graphs.features.clear()
        next(graphs.encode(requests[-1]))  # This one is cancelled.
        interleaved(map(graphs.encode, requests), seed)
        assert all(torch.equal(graphs.features[picture], eager.features[picture]) for picture in pictures)


@pytest.mark.parametrize("platform", PLATFORMS)
def test_attention_in_slices_pauses_more_and_keeps_its_bits(tiny, platform, monkeypatch):
    decoder = decoder_of(tiny, platform)
    monkeypatch.setitem(vars(decoder.platform.device), "processors", 1)
    runner = ModelRunner(Executor(decoder, RunnerConfig(256)))
    trees = [segment(600, segment(9), segment(70))]

    def pauses_and_logits():
        return len(list(runner.prefill(trees, CachePlan()))), finish(runner.prefill(trees, CachePlan())).wait()

    whole_pauses, whole = pauses_and_logits()
    monkeypatch.setattr(mixers, "KEYS_PER_SLICE", 1)
    sliced_pauses, sliced = pauses_and_logits()
    assert sliced == whole
    assert sliced_pauses > whole_pauses


def test_no_step_of_a_long_prefill_plans_or_embeds_more_than_one_micro_batch(tiny, monkeypatch):
    decoder = decoder_of(tiny, "cpu")
    runner = ModelRunner(Executor(decoder, RunnerConfig(256)))
    calls = mock.Mock()
    for owner, name in ((planner, "_row_tables"), (decoder, "embed")):
        getattr(calls, name).side_effect = getattr(owner, name)
        monkeypatch.setattr(owner, name, getattr(calls, name))
    steps = []
    for _ in runner.prefill([segment(600, segment(9))], CachePlan()):
        steps.append([name for name, *_ in calls.mock_calls])
        calls.reset_mock()
    assert [step for step in steps if step] == [["_row_tables"]] * 3 + [["embed"]] * 3


def test_a_short_prefill_is_planned_and_launched_in_one_step(tiny):
    runner = ModelRunner(with_graphs(decoder_of(tiny, "cpu")))
    assert list(runner.prefill([segment(200, segment(9))], CachePlan())) == []


@pytest.mark.parametrize("platform", PLATFORMS)
@pytest.mark.parametrize("write", [kev.write_whole, clef.write], ids=["kev", "clef"])
def test_a_decision_head_reads_its_own_prefill_when_graphs_take_turns(write, platform, tmp_path, monkeypatch):
    platform = select_platform(platform, "auto", "auto")
    model = Model.open(Checkpoint.open(write(tmp_path / "model"), None), platform, "auto")
    decoder = model.decoder(model.weights, platform, 0)
    monkeypatch.setattr(pacing, "STEP_WORK", 32 * decoder.layer_bytes)
    head_runner = HeadRunner(model.head_factory(platform), decoder)
    head_runner.warm_up(max_rows=128)
    eager = Executor(decoder, RunnerConfig(512))
    graphs = with_graphs(decoder, rows=512)
    questions = {"team": TICKET["questions"]["team"]}
    requests = [prepare(model.family, {"state": state, "questions": questions}) for state in "ab"]
    plans = [finish(eager.plan(request.trees)) for request in requests]
    assert plans[0].layout in graphs.graphs
    calls = [(plan.layout, plan.tables, [[]], partial(head_runner.run, plan)) for plan in plans]
    expected = [plan.logits(finish(eager.run(*call)).wait()) for plan, call in zip(plans, calls, strict=True)]
    head_runner.capture(graphs.capturer, max_rows=512)
    if write is clef.write:
        assert len(head_runner.graphs.by_layout) == 4
        replays = [mock.Mock(wraps=graph) for graph in head_runner.graphs.by_layout.values()]
        head_runner.graphs.by_layout = dict(zip(head_runner.graphs.by_layout, replays, strict=True))
    paused = graphs.run(*calls[0])
    next(paused)
    downloads = [finish(graphs.run(*calls[1])), finish(paused)][::-1]
    assert [plan.logits(download.wait()) for plan, download in zip(plans, downloads, strict=True)] == expected
    assert expected[0] != expected[1]
    if write is clef.write:
        assert sum(graph.replay.call_count for graph in replays) == len(plans)
