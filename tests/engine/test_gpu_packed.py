"""Packed weights on a GPU, at the 27B's shape with random weights. Every comparison of answers is exact."""

import gc
import logging
from contextlib import contextmanager

import pytest
import torch

from oneread import Engine
from oneread.bench.workloads import WORKLOADS, Workload
from oneread.engine import check_at_startup
from oneread.platforms import memory
from support import checkpoints, startlux
from support.packed import declare, files_bytes
from support.requests import TICKET

pytestmark = pytest.mark.gpu

GIB = 2**30
SCHEMES = [
    ("fp8", None, True),
    ("fp8", 128, True),
    ("int4", 128, True),
    ("int4", 128, False),
    ("int4", 64, True),
    ("int4", 32, False),
    ("int4", None, True),
    ("nvfp4", 16, True),
]


def request(name):
    return next(next(workload for workload in WORKLOADS if workload.name == name).requests(seed=0))


@contextmanager
def started(folder, **settings):
    gc.collect()
    try:
        with Engine(folder, load_format="dummy", **settings) as engine:
            yield engine
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)


@pytest.mark.parametrize("scheme", SCHEMES, ids=str)
def test_packed_and_decoded_weights_give_the_same_bits(data, tmp_path, scheme):
    """The requests take the GEMMs that decode in registers and in scratch memory, in graphs and outside them."""
    folder = declare(checkpoints.write_released_shape(tmp_path / "model", data, "d3-turbo", layers=4), *scheme)
    requests = [TICKET, *map(request, ("text-1", "text-16", "text-64", "photo-1"))]
    answers = {}
    for weights in "packed", "decoded":
        with started(folder, weights=weights, max_num_batched_tokens=2048) as engine:
            check_at_startup(engine)
            answers[weights] = [engine.system_one(**one)["answers"] for one in requests]
    assert answers["packed"] == answers["decoded"]


@pytest.mark.parametrize("scheme", [SCHEMES[0], SCHEMES[3], SCHEMES[-1]], ids=str)
def test_a_thought_is_the_same_packed_and_with_the_embedding_on_the_host(data, tmp_path, monkeypatch, caplog, scheme):
    folder = declare(checkpoints.write_released_shape(tmp_path / "model", data, "d3-turbo", layers=4), *scheme)
    checkpoints.write_json(folder / "decision_config.json", {"temperature_by_type": {}})
    (folder / "chat_template.jinja").write_text(startlux.TEMPLATE)
    questions = {"team": {"instructions": "Who should act?", "criteria": ["site", "legal"]}}

    def think(weights):
        with started(folder, weights=weights, max_num_batched_tokens=256) as engine:
            controls = {"think_mode": "always", "think_budget": 80, "return_thought": True}
            answer = engine.system_one(state="The fan has stopped.", questions=questions, **controls)["answers"]["team"]
        return answer["details"]["thought"]["text"], answer["probabilities"]

    expected = think("decoded")
    monkeypatch.setattr("oneread.engine.runner.memory_plan.MemoryNeeds.tree_tokens", lambda *_: 0)
    caplog.set_level(logging.INFO, "oneread")
    assert think("packed") == expected
    assert "the embedding stays on the host" in caplog.text


def test_a_tensor_on_the_host_takes_no_gpu_memory_and_can_be_read():
    table = torch.randn(1000, 512, device="cuda").bfloat16()
    rows = torch.tensor([999, 0, 7], dtype=torch.int32, device="cuda")
    gc.collect()
    before = torch.cuda.memory_allocated()
    hosted = memory.on_host(table)
    gc.collect()
    assert torch.cuda.memory_allocated() == before
    assert torch.equal(hosted.index_select(0, rows), table.index_select(0, rows))


@pytest.mark.parametrize("scheme", [SCHEMES[0], SCHEMES[2], SCHEMES[5], SCHEMES[-1]], ids=str)
def test_the_27b_takes_at_most_5_percent_more_than_its_files(data, tmp_path, scheme):
    folder = declare(checkpoints.write_released_shape(tmp_path / "model", data, "d3-turbo"), *scheme)
    gc.collect()
    before = torch.cuda.memory_allocated()
    with started(folder, weights="packed", max_num_batched_tokens=64) as engine:
        assert engine.core.weight_bytes - before <= 1.05 * files_bytes(engine.core.model)


@pytest.mark.parametrize("scheme", [SCHEMES[2], SCHEMES[5], SCHEMES[-1]], ids=str)
def test_the_27b_in_four_bits_serves_long_requests_in_22_gib(data, tmp_path, caplog, scheme):
    """Past the cap torch raises an error, which would fail a request."""
    folder = declare(checkpoints.write_released_shape(tmp_path / "model", data, "d3-turbo"), *scheme)
    long_state = next(Workload("long", state="log", log_tokens=32_768 + 64).requests(seed=0))
    with started(folder, gpu_memory_utilization=min(1, 22 * GIB / torch.cuda.mem_get_info()[1])) as engine:
        assert engine.core.model.keeps_packed
        check_at_startup(engine)
        assert "Too little memory" not in caplog.text
        for one in request("text-255"), request("photo-255"), long_state:
            response = engine.system_one(**one)
            assert len(response["answers"]) == len(one["questions"])
            assert not [answer for answer in response["answers"].values() if "error" in answer]
        assert response["usage"]["input_tokens"] >= 32_768
