"""A question's probabilities depend on its own prompt alone. Every comparison here is exact."""

import asyncio
import functools
import random
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch

from oneread import Engine
from support import checkpoints
from support.media import clip, photo
from support.requests import TICKET, sized, workload

TARGETS = [
    "cpu",
    pytest.param("cpu-int8", marks=pytest.mark.extended),
    pytest.param("cpu-unshared", marks=pytest.mark.extended),
    pytest.param("cpu-chat-bfloat16", marks=pytest.mark.extended),
    pytest.param("d3-turbo", marks=pytest.mark.gpu),
    pytest.param("d3-turbo-int8", marks=pytest.mark.gpu),
    pytest.param("d3-edge", marks=pytest.mark.gpu),
    pytest.param("gpu-chat", marks=pytest.mark.gpu),
]


@pytest.fixture(scope="module", params=TARGETS)
def target(request):
    return request.param


@pytest.fixture(scope="module", autouse=True)
def several_threads():
    """`./run test` gives torch one thread, but the bits must also hold when threads divide a sum between them."""
    before = torch.get_num_threads()
    torch.set_num_threads(max(2, before))
    yield
    torch.set_num_threads(before)


def only_if(applies):
    """Skips the test unless it applies to the target.

    Decide this from the target's name. If the engine were asked, losing an ability would skip the test of that ability.
    """
    if not applies:
        pytest.skip("does not apply to this model")


@pytest.fixture(scope="module")
def start(request, target, tmp_path_factory):
    """Returns a function that starts an engine for the target, with any further settings."""
    folder = tmp_path_factory.mktemp("bits") / "model"
    quantization = "int8" if target.endswith("-int8") else None
    target = target.removesuffix("-int8")
    if target.startswith("d3"):
        checkpoints.write_released_shape(folder, request.getfixturevalue("data"), target, layers=8)
        return functools.partial(Engine, folder, load_format="dummy", quantization=quantization, state_cache_gib=2)
    if target == "gpu-chat":
        return functools.partial(Engine, checkpoints.write_chat(folder, "llama"), kernels="triton")
    if target == "cpu-chat-bfloat16":
        return functools.partial(Engine, checkpoints.write_chat(folder, "llama"), platform="cpu", dtype="bfloat16")
    mode = "prefix_bidir" if target == "cpu" else "noncausal_full_attention"
    checkpoints.write_d3(folder, attention_mode=mode)
    return functools.partial(Engine, folder, platform="cpu", quantization=quantization)


@pytest.fixture(scope="module")
def engine(start):
    with start() as engine:
        yield engine


def answers(engine, request):
    given = engine.system_one(**request)["answers"]
    assert not any("error" in answer for answer in given.values())
    return given


def media_requests(engine, seed=0):
    images = [photo(200 + 53 * index, 330 - 31 * index, seed + index) for index in range(5)]
    box, track = ({"type": kind, "instructions": "The fan"} for kind in ("box", "track"))
    requests = [TICKET | {"images": chosen} for chosen in (images[:3], images[1:2], images[:2:-1], images[4:], [])]
    requests.append(TICKET | {"videos": [clip(50 + seed)]})
    if "track" in engine.core.info.question_types:
        questions = TICKET["questions"] | {"box": box, "at": box | {"at": 2}, "track": track | {"rate": 2}}
        requests.append({"state": "", "images": images[:1], "videos": [clip(70 + seed, 8)], "questions": questions})
    return requests


def test_alone_among_254_siblings_and_in_any_order(engine):
    request = workload(255) | {"state": TICKET["state"]}
    together = answers(engine, request)
    items = list(request["questions"].items())
    assert len({str(answer) for answer in together.values()}) == 255
    for name, question in items[::16]:
        assert answers(engine, request | {"questions": {"renamed": question}})["renamed"] == together[name]
    random.Random(0).shuffle(items)
    assert answers(engine, request | {"questions": dict(items)}) == together


def test_under_32_concurrent_callers(engine):
    requests = [workload(1 + seed % 5, seed) | {"state": f"{seed} " * (1 + 3 * seed)} for seed in range(31)]
    requests.append(workload(100) | {"state": "larger than a micro-batch"})
    alone = [answers(engine, request) for request in requests]
    with ThreadPoolExecutor(32) as pool:
        assert list(pool.map(lambda request: answers(engine, request), requests)) == alone

    async def gather():
        return await asyncio.gather(*(engine.system_one_async(**request) for request in requests))

    assert [response["answers"] for response in asyncio.run(gather())] == alone


def assert_same_answers_with(start, engine, **settings):
    requests = [TICKET, workload(16), sized(engine.core.model.family, 257, [63, 64, 65, 129, 300])]
    with start(**settings) as other:
        assert [answers(other, request) for request in requests] == [answers(engine, request) for request in requests]
        assert other.core.info.conditions.fingerprint == engine.core.info.conditions.fingerprint


@pytest.mark.parametrize("rows", [64, 192, 1024, 8192])
def test_at_any_micro_batch_size(start, engine, rows):
    assert_same_answers_with(start, engine, max_num_batched_tokens=rows)


@pytest.mark.gpu
def test_without_graphs(target, start, engine, monkeypatch):
    only_if(not target.startswith("cpu"))
    stages = [stage for graph in engine.core.executor.graphs.values() for stage in graph.stages]
    assert all(isinstance(stage.launch.__self__, torch.cuda.CUDAGraph) for stage in stages)
    for stage in stages:
        monkeypatch.setattr(stage, "launch", mock.Mock(wraps=stage.launch))
    assert_same_answers_with(start, engine, enforce_eager=True)
    assert any(stage.launch.called for stage in stages)


def test_with_the_prefix_cache_and_without(target, start):
    only_if(target in ("cpu", "cpu-int8") or "chat" in target or "turbo" in target)
    states = [{"state": f"{size} " + "fan " * size} for size in (70, 300, 700)]
    requests = [workload(1 + seed % 3, seed) | state for seed, state in enumerate(states * 2)]
    with start(state_cache_gib=0) as uncached:
        expected = [answers(uncached, request) for request in requests]
        assert uncached.core.status().cache_counts.hits == 0
    # At this size, the short state is saved from one micro-batch and the long ones from several.
    with start(max_num_batched_tokens=256) as cached:
        assert [answers(cached, request) for request in requests] == expected
        assert cached.core.status().cache_counts[:2] == (3, 3)
    with start() as batched, ThreadPoolExecutor(12) as pool:
        assert list(pool.map(functools.partial(answers, batched), requests * 2)) == expected * 2
        assert batched.core.status().cache_counts[:2] == (9, 3)


@pytest.mark.gpu
def test_with_triton_alone(target, start, engine):
    only_if(target.startswith("d3"))  # The other targets have only one set of kernels.
    requests = [TICKET, workload(16), workload(100)]
    with start(kernels="triton") as other:
        assert [answers(other, request) for request in requests] == [answers(engine, request) for request in requests]


def test_with_media_in_the_batch(target, start, engine):
    only_if("chat" not in target)
    requests = media_requests(engine)
    alone = [answers(engine, request) for request in requests]
    assert len({str(answer) for answer in alone}) == len(requests)
    for request, together in zip(requests, alone, strict=True):
        for name, question in request["questions"].items():
            assert answers(engine, request | {"questions": {name: question}})[name] == together[name]
    # A new engine has encoded nothing yet, so its vision batches hold other mixtures of pictures.
    for settings in ({}, {"max_num_batched_tokens": 192, "enforce_eager": True}):
        with start(**settings) as other, ThreadPoolExecutor(32) as pool:
            assert list(pool.map(functools.partial(answers, other), requests[::-1])) == alone[::-1]


@pytest.mark.gpu
def test_nothing_compiles_once_the_engine_is_ready(target, engine, monkeypatch):
    only_if(not target.startswith("cpu"))
    import triton

    compiled = []
    monkeypatch.setattr(triton.knobs.runtime, "jit_cache_hook", lambda **event: compiled.append(event["repr"]))
    for questions in (1, 2, 3, 5, 17, 40, 90):
        answers(engine, workload(questions) | {"state": "fan " * questions})
    for request in media_requests(engine, seed=9) if "chat" not in target else []:
        answers(engine, request)
    assert compiled == []
