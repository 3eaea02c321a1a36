"""A mixture of experts gives transformers' answers, keeps its bits in any batch, and refuses what it lacks."""

import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
import transformers

from oneread import Engine, StartupError
from oneread.bench.baseline import Baseline
from oneread.engine import experts_used
from oneread.engine.checks.truncated_model import TruncatedModel
from oneread.engine.loading import Model
from oneread.engine.model.checkpoint import Checkpoint
from oneread.engine.model.config import DecoderConfig
from oneread.engine.model.footprint import loaded_bytes
from oneread.engine.model.gemm_shapes import gemm_shapes
from oneread.kernels_torch import experts as torch_experts
from oneread.ops.interface import EXPERT_OPS
from oneread.platforms import select_platform
from support import checkpoints, experts, startlux
from support.backbone import TOLERANCE, gap
from support.media import photo
from support.media_reference import IMAGE
from support.reference import chat_expected
from support.requests import TICKET, probabilities
from support.thoughts import GREEDY, decoding, think, tokens

STATE = "The fan of the compressor stopped, and the cold room is warm."
QUESTION = {"type": "choice", "instructions": "Who should act?", "criteria": {"site": "Repairs", "legal": "Claims"}}
REQUEST = {"state": STATE, "questions": {"team": QUESTION}}
WITH_A_PHOTO = {"state": f"<image> {STATE}", "images": [photo(300, 230)], "questions": {"team": QUESTION}}
NARROW = {"moe_intermediate_size": 128, "shared_expert_intermediate_size": 128}
route = torch_experts.route


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return experts.write_startlux(tmp_path_factory.mktemp("experts") / "startlux")


@pytest.fixture(scope="module")
def chat(tmp_path_factory):
    return experts.write_chat(tmp_path_factory.mktemp("experts") / "chat", by_expert=True)


@pytest.fixture(scope="module")
def expected(folder):
    """Returns transformers' probabilities for WITH_A_PHOTO. StartLux adds an option, which an answer leaves out."""
    reference = startlux.Reference(folder, "v1", transformers.Qwen3_5MoeForConditionalGeneration)
    lines = ["site: Repairs", "legal: Claims", "None of the above"]
    images = [(photo(300, 230), (320, 256))]
    *listed, none = reference.read(f"{IMAGE} {STATE}", QUESTION["instructions"], lines, images=images)
    return np.divide(listed, 1 - none)


def opened(folder, platform):
    return Model.open(Checkpoint.open(folder, None), platform, "auto")


@pytest.mark.parametrize("kernels", ["auto", "torch"])
def test_startlux_matches_transformers(folder, expected, kernels):
    with Engine(folder, platform="cpu", kernels=kernels, max_num_batched_tokens=64) as engine:
        assert gap(engine, WITH_A_PHOTO, expected) < TOLERANCE
        assert set(EXPERT_OPS) <= set(engine.core.info.conditions.kernels)


def with_weights(change):
    def faulty(*arguments):
        routing = route(*arguments)
        return routing._replace(weights=change(routing.weights))

    return faulty


@pytest.mark.parametrize(
    "fault",
    [
        pytest.param(lambda logits, *rest: route(-logits, *rest), id="the lowest logits win"),
        pytest.param(lambda logits, count, top_k, rows: route(logits, count, top_k - 1, rows), id="one expert less"),
        pytest.param(with_weights(lambda weights: weights[:, [1, 0, 2, 3]]), id="two weights swapped"),
        pytest.param(with_weights(lambda weights: weights.index_fill(1, torch.tensor(3), 1)), id="no shared gate"),
    ],
)
def test_a_fault_in_routing_is_caught(folder, expected, monkeypatch, fault):
    monkeypatch.setattr(torch_experts, "route", fault)
    with Engine(folder, platform="cpu") as engine:
        assert gap(engine, WITH_A_PHOTO, expected) > 20 * TOLERANCE


def test_a_chat_model_stored_by_expert_matches_transformers_unless_two_experts_are_swapped(chat, tmp_path):
    def swap(tensors):
        first, second = (f"model.layers.0.mlp.experts.{expert}.down_proj.weight" for expert in (1, 10))
        tensors[first], tensors[second] = tensors[second], tensors[first]

    expected = chat_expected(chat, TICKET)
    with Engine(chat, platform="cpu") as engine:
        assert gap(engine, TICKET, expected) < TOLERANCE
        answers = engine.system_one(**TICKET)["answers"]
    with Engine(experts.write_chat(tmp_path / "stacked"), platform="cpu") as engine:
        assert engine.system_one(**TICKET)["answers"] == answers
    with Engine(experts.edit_tensors(shutil.copytree(chat, tmp_path / "swapped"), swap), platform="cpu") as engine:
        assert gap(engine, TICKET, expected) > 20 * TOLERANCE


def test_a_greedy_thought_has_transformers_tokens(chat):
    model = transformers.AutoModelForCausalLM.from_pretrained(chat, dtype=torch.float32)
    ids = tokens(70) + tokens(9)
    for _ in range(5):
        ids.append(int(model(torch.tensor([ids]), use_cache=False).logits[0, -1].argmax()))
    with decoding(chat, GREEDY) as scheduler:
        assert think(scheduler, tokens(70), tokens(9), budget=5) == ids[-5:]


@pytest.mark.parametrize(
    ("kernels", "dtype", "quantization"),
    [
        ("auto", "float32", None),
        ("auto", "bfloat16", "int8"),
        pytest.param("torch", "float32", None, marks=pytest.mark.slow),
    ],
)
def test_same_bits_in_any_batch_with_tied_router_scores(folder, tmp_path, kernels, dtype, quantization):
    """Experts 2i and 2i + 1 have the same logit, so every token's third and last choice is a tie."""

    def tie(tensors):
        for name in [name for name in tensors if name.endswith("mlp.gate.weight")]:
            tensors[name] = tensors[name][::2].repeat_interleave(2, 0)

    tied = experts.edit_tensors(shutil.copytree(folder, tmp_path / "tied"), tie)
    platform = select_platform("cpu", kernels, dtype, quantization)
    results = list(TruncatedModel.of(opened(tied, platform)).check_bits(platform, graphs=False))
    assert len(results) == 5
    assert [result for result in results if not result.passed] == []


@pytest.mark.parametrize(("dtype", "quantization"), [("float32", None), ("bfloat16", "int8")])
def test_the_cpu_kernels_pass_the_check_of_each_op(folder, dtype, quantization):
    platform = select_platform("cpu", "auto", dtype, quantization)
    results = replace(TruncatedModel.of(opened(folder, platform)), vision=None).check_ops(platform)
    assert any(result.check.startswith("expert_linear") for result in results)
    assert [result for result in results if not result.passed] == []


def test_the_baseline_agrees_and_has_the_experts_that_the_benchmark_counts(tmp_path):
    folder = experts.write_chat(tmp_path / "model", {"num_experts": 250, "num_experts_per_tok": 2} | NARROW)
    with Engine(folder, platform="cpu") as engine:
        baseline = Baseline(engine)
        chosen = []
        for layer in baseline.model.layers:
            layer.mlp.gate.register_forward_hook(lambda _, __, output: chosen.append(output[2]))
        assert gap(engine, REQUEST, probabilities(baseline.respond(REQUEST))) < TOLERANCE
        [tree] = engine.core.prepare(REQUEST).trees
        pinned = len(tree.tokens) * tree.pinned
        counted = [*(ids[pinned:] for ids in chosen[:-1]), chosen[-1][-1]]
        assert experts_used(engine, [tree]) == [len(ids.unique()) / 250 for ids in counted]


def test_a_dense_model_names_no_op_of_the_experts(engine):
    assert not set(EXPERT_OPS) & set(engine.core.info.conditions.kernels)
    assert experts_used(engine, engine.core.prepare(TICKET).trees) == []


@pytest.mark.parametrize("quantization", [None, "int8"])
def test_the_estimate_of_memory_counts_every_expert(chat, quantization):
    platform = select_platform("cpu", "torch", "bfloat16", quantization)
    model = opened(chat, platform)
    layer = model.decoder(model.stored, platform, 0).layers[0].mlp
    weights = [linear.weight for linear in (layer.gate_up, layer.down)]
    held = sum(weight.panels.nbytes + weight.scales.nbytes if quantization else weight.nbytes for weight in weights)
    fewer = model.config.experts.model_copy(update={"num_experts": 11})
    sizes = [
        loaded_bytes(config, None, platform, False)
        for config in (model.config, model.config.model_copy(update={"experts": fewer}))
    ]
    router_row = layer.router.weight[0].nbytes
    assert sizes[0] - sizes[1] == len(model.config.layer_types) * (held // 13 + router_row)


def test_tuning_times_the_router_and_no_dense_mlp():
    config = DecoderConfig.model_validate(experts.TINY | experts.A3B)
    shapes = list(map(str, gemm_shapes(config, "int8")))
    assert "bf16 store 272x2048" in shapes
    assert not [shape for shape in shapes if "swiglu" in shape]


def test_the_35b_a3b_has_35_billion_weights_of_which_3_are_active(data, tmp_path):
    config = Checkpoint.open(experts.write_a3b_shape(tmp_path / "model", data), None).parse(
        DecoderConfig, "config.json"
    )
    counts = [sum(map(np.prod, each.tensor_shapes().values())) for each in (config, config.active)]
    head = config.vocab_size * config.hidden_size
    assert [round((count + head) / 1e9) for count in counts] == [35, 3]


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"quantization_config": {"quant_method": "fp8"}}, "compressed experts are not implemented"),
        ({"shared_expert_intermediate_size": 512}, "shared_expert_intermediate_size and moe_intermediate_size"),
        ({"moe_intermediate_size": 96}, "moe_intermediate_size is 96"),
        ({"num_experts_per_tok": 13}, "num_experts_per_tok is larger"),
        ({"num_experts": None}, "num_experts"),
        ({"norm_topk_prob": False}, "norm_topk_prob is False"),
        ({"mlp_only_layers": [0]}, "mlp_only_layers"),
        ({"experts": 4}, "experts"),
        ({"model_type": "qwen3_moe"}, "model_type is 'qwen3_moe'"),
    ],
)
def test_what_is_not_implemented_is_refused_by_name(chat, tmp_path, changes, cause):
    checkpoints.write_json(tmp_path / "config.json", json.loads((chat / "config.json").read_text()) | changes)
    with pytest.raises(StartupError, match=cause):
        Engine(tmp_path, platform="cpu")


def test_several_ranks_are_refused(chat):
    with pytest.raises(StartupError, match="does not split a mixture of experts"):
        Model.open(Checkpoint.open(chat, None), select_platform("cpu", "auto", "auto"), "auto", ranks=2)


def test_a_missing_expert_is_named(chat, tmp_path):
    missing = "layers.2.mlp.experts.0.up_proj.weight"
    folder = experts.edit_tensors(shutil.copytree(chat, tmp_path / "model"), lambda held: held.pop(f"model.{missing}"))
    with pytest.raises(StartupError, match=f"lacks 1 tensor.*{missing}"):
        Engine(folder, platform="cpu")
