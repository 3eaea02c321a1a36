"""What stays packed, and what is given up on a small GPU. The sizes come from the memory model, and no GPU is used."""

import logging
from dataclasses import replace

import pytest
import torch

from oneread import Engine, StartupError
from oneread.engine import starting
from oneread.engine.config import EngineConfig
from oneread.engine.loading import Model
from oneread.engine.model.checkpoint import Checkpoint
from oneread.engine.model.footprint import bytes_per_row
from oneread.engine.runner.memory_plan import MemoryPlan
from oneread.platforms import Platform, cuda, memory, select_platform
from oneread.platforms.gemms import Candidate, Gemms
from oneread.platforms.tuning_table import TuningTable
from support.checkpoints import write_chat, write_d3, write_released_shape
from support.packed import declare, files_bytes
from support.requests import TICKET

GIB = 2**30
CAPPED = 22 * GIB - memory.RUNTIME_BYTES
FOUR_BITS = [("int4", 128, True), ("int4", 128, False), ("int4", 64, True), ("int4", 32, False), ("nvfp4", 16, True)]


@pytest.fixture
def gpu(monkeypatch):
    """Returns a function that makes a platform which counts as a GPU, and has this much memory free."""

    def with_free(count):
        monkeypatch.setattr(Platform, "is_gpu", True)
        monkeypatch.setattr(Platform, "free_memory", lambda _: count)
        return select_platform("cpu", "torch", "bfloat16")

    return with_free


def planned(folder, platform, **settings):
    config = EngineConfig(folder, **settings)
    model = Model.open(Checkpoint.open(folder, None), platform, "dummy", weights=config.weights)
    [plan] = starting._memory_plans(
        starting._memory_needs([model], platform, config), platform, config.max_num_batched_tokens
    )
    return model, plan, model.memory_needs(platform, True, None, 0).tree_tokens(platform.free_memory(), plan)


@pytest.mark.parametrize("scheme", FOUR_BITS, ids=str)
def test_the_27b_in_four_bits_fits_22_gib_with_a_long_state(data, tmp_path, gpu, scheme):
    folder = declare(write_released_shape(tmp_path / "d3", data, "d3-turbo"), *scheme)
    model, plan, tokens = planned(folder, gpu(CAPPED))
    assert model.keeps_packed
    assert plan.embedding_on_host
    assert tokens >= 32_768 + 4096
    roomy = MemoryPlan.roomy(4096, graphs=True)
    assert model.memory_needs(gpu(CAPPED), True, None, 0).tree_tokens(CAPPED, roomy) < 32_768


@pytest.mark.parametrize("scheme", [*FOUR_BITS, ("fp8", None, True)], ids=str)
def test_the_packed_27b_takes_at_most_5_percent_more_than_its_files(data, tmp_path, gpu, scheme):
    platform = gpu(CAPPED * 2)
    model, _, _ = planned(declare(write_released_shape(tmp_path / "d3", data, "d3-turbo"), *scheme), platform)
    files = files_bytes(model)
    assert files <= model.loaded_bytes(platform) <= 1.05 * files


@pytest.mark.parametrize(("gib", "packed"), [(139, False), (82, False), (79, True)])
def test_a_large_gpu_gives_up_nothing_and_packs_past_60_percent(data, tmp_path, gpu, gib, packed):
    folder = write_released_shape(tmp_path / "d3", data, "d3-turbo")
    assert planned(folder, gpu(gib * GIB))[1] == MemoryPlan(4096, 8192)
    model, plan, _ = planned(declare(folder, "int4", 128), gpu(gib * GIB))
    assert (model.keeps_packed, plan) == (packed, MemoryPlan(4096, 8192))


@pytest.mark.parametrize(
    ("shape", "scheme", "has_cuda_gemm", "packed"),
    [
        ("d3-turbo", ("int4", 128, True), True, True),
        ("d3-turbo", ("int4", 128, True), False, False),
        ("d3-turbo", ("int4", 32, False), True, False),
        ("d3-turbo", ("nvfp4", 16, True), True, False),
        ("d3-turbo", ("fp8", None, True), True, False),
        ("d3-lite", ("int4", 128, True), True, False),
    ],
    ids=str,
)
def test_an_h200_keeps_packed_only_what_is_no_slower_so(data, tmp_path, gpu, shape, scheme, has_cuda_gemm, packed):
    table = TuningTable.for_device(*cuda.TUNED_HOPPERS)
    names = {(key.split()[0], name) for key, by_rows in table.shapes.items() for name in by_rows[min(by_rows)]}
    candidates = [Candidate(*name.split(" ", 1), precision, run=None) for precision, name in names]
    gemms = Gemms([gemm for gemm in candidates if has_cuda_gemm or gemm.source != "cuda"], table)
    platform = gpu(139 * GIB)
    platform = replace(platform, kernels=replace(platform.kernels, linear=gemms))
    folder = declare(write_released_shape(tmp_path / "d3", data, shape), *scheme)
    assert planned(folder, platform)[0].keeps_packed == packed
    assert not planned(folder, platform, weights="decoded")[0].keeps_packed


def test_the_vision_towers_graphs_are_counted_unless_the_engine_is_eager(tiny, gpu):
    platform = gpu(GIB)
    model, plan, _ = planned(tiny, platform)

    def lost_tokens(graphs):
        needs = model.memory_needs(platform, graphs, None, 0)
        return replace(needs, tower_graph_bytes=0).tree_tokens(GIB, plan) - needs.tree_tokens(GIB, plan)

    assert lost_tokens(graphs=True) > 0
    assert lost_tokens(graphs=False) == 0


def test_a_refusal_names_packed_weights(data, tmp_path, gpu):
    folder = declare(write_released_shape(tmp_path / "d3", data, "d3-turbo"), "int4", 128)
    with pytest.raises(StartupError, match=r"48\.\d GiB in bfloat16.* With --weights packed they take 15\.\d GiB\.$"):
        planned(folder, gpu(CAPPED), weights="decoded")
    with pytest.raises(StartupError, match=r"15\.\d GiB packed, .* 11\.0 GiB free\.$"):
        planned(folder, gpu(11 * GIB))


@pytest.mark.parametrize("family", ["d3", "llama"])
def test_a_rows_size_is_that_of_the_loaded_decoder(tiny, tmp_path, family):
    platform = select_platform("cpu", "torch", "bfloat16")
    folder = tiny if family == "d3" else write_chat(tmp_path / "chat", "llama")
    model = Model.open(Checkpoint.open(folder, None), platform, "auto")
    assert bytes_per_row(model.config, platform) == model.decoder(model.stored, platform, 0).bytes_per_row


def test_the_tightest_plan_is_applied_and_changes_no_bit(tmp_path, monkeypatch, caplog):
    """Random weights are drawn packed, so they too are the same in both forms."""
    folder = declare(write_d3(tmp_path / "model"), "nvfp4", 16)
    with Engine(folder, platform="cpu", load_format="dummy", weights="decoded") as engine:
        expected = engine.system_one(**TICKET)["answers"]
    *_, tightest = MemoryPlan.roomy(4096, graphs=False).tighter()
    moved = []
    runners = []
    load = starting._load
    monkeypatch.setattr(starting, "_memory_plans", lambda *_: [tightest])
    monkeypatch.setattr(starting, "_load", lambda *arguments: runners.append(load(*arguments)) or runners[0])
    monkeypatch.setattr(Platform, "on_host", lambda _, tensor: moved.append(tensor) or tensor)
    caplog.set_level(logging.INFO, "oneread")
    with Engine(folder, platform="cpu", load_format="dummy", weights="packed") as engine:
        assert engine.system_one(**TICKET)["answers"] == expected
        decoder = runners[0].executor.decoder
        assert list(map(id, moved)) == [id(decoder.embedding)]
        assert decoder.layers[0].mlp.down.weight.scratch_bytes == 48 * 2**20
        assert runners[0].vision_runner.cache_bytes == 128 * 2**20
        assert engine.core.memory.micro_batch_rows == 1024
    assert "the embedding stays on the host" in caplog.text


def test_several_models_stay_packed_if_together_they_pass_60_percent(tmp_path, gpu):
    platform = gpu(GIB)
    model, _, _ = planned(declare(write_d3(tmp_path / "model"), "int4", 64), platform)
    size = model.loaded_bytes(platform)
    for free, packed in (4 * size, False), (3 * size, True):
        assert [each.keeps_packed for each in starting._packed_if_crowded([model] * 2, gpu(free))] == [packed] * 2


def test_the_cap_bounds_what_is_free(monkeypatch):
    fractions = [1.0]
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (70 * GIB, 80 * GIB))
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda _: 5 * GIB)
    monkeypatch.setattr(torch.cuda, "set_per_process_memory_fraction", lambda part, _: fractions.append(part))
    monkeypatch.setattr(torch.cuda, "get_per_process_memory_fraction", lambda _: fractions[-1])
    platform = select_platform("cpu", "torch", "auto")
    platform = replace(platform, device=replace(platform.device, torch_device=torch.device("cuda", 0)))
    assert platform.free_memory() == 70 * GIB
    platform.cap_memory(22 / 80)
    assert platform.free_memory() == pytest.approx(CAPPED - 5 * GIB)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"gpu_memory_utilization": 0}, "gpu_memory_utilization .* greater than 0"),
        ({"gpu_memory_utilization": 90}, "gpu_memory_utilization .* 1, not 90"),
        ({"gpu_memory_utilization": float("nan")}, "gpu_memory_utilization"),
        ({"gpu_memory_utilization": 0.9}, "this engine runs on a CPU"),
        ({"weights": "int4"}, "weights must be one of"),
        ({"weights": "packed", "quantization": "int8"}, "cannot stay packed"),
    ],
)
def test_bad_settings_are_refused(tiny, settings, cause):
    with pytest.raises(StartupError, match=cause):
        Engine(tiny, platform="cpu", **settings)
