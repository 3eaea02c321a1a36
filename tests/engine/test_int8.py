"""How int8 quantisation changes a whole model's answers."""

import json

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from oneread import Engine, StartupError
from oneread.engine.checks.agreement import difference
from oneread.engine.checks.truncated_model import TruncatedModel
from oneread.engine.model.linear_methods import Int8Method, UnquantisedMethod
from oneread.kernels_torch import int8
from support import checkpoints
from support.requests import probabilities, workload

WIDER = {
    "hidden_size": 512,
    "intermediate_size": 1024,
    "head_dim": 128,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
}


@pytest.fixture(scope="module")
def with_outliers(tmp_path_factory):
    """Returns a hybrid model in which two channels of every norm's output are 100 times larger than the rest.

    The next projection divides those channels by 100 again, so the model computes the same function.
    """
    folder = checkpoints.write_d3(tmp_path_factory.mktemp("with_outliers") / "model", WIDER)
    for shard in folder.glob("model-*.safetensors"):
        tensors = {name: tensor.float() for name, tensor in load_file(shard).items()}
        for name, tensor in tensors.items():
            if name.endswith("layernorm.weight"):
                tensor[[7, 300]] = 100 * (1 + tensor[[7, 300]]) - 1
            elif any(part in name for part in ("in_proj", "q_proj", "k_proj", "v_proj", "gate_proj", "up_proj")):
                tensor[:, [7, 300]] /= 100
        save_file(tensors, shard)
    return folder


def answers_of(engine):
    return np.array(probabilities(engine.system_one(**workload(24))["answers"]))


def answered(folder, **settings):
    with Engine(folder, **settings) as engine:
        return answers_of(engine)


def rms(first, second):
    return np.sqrt(np.mean((first - second) ** 2))


@pytest.fixture(scope="module")
def on_cpu(with_outliers):
    return answered(with_outliers, platform="cpu"), answered(with_outliers, platform="cpu", quantization="int8")


def test_the_rotation_saves_a_model_with_outlier_channels(with_outliers, on_cpu, monkeypatch):
    exact, rotated = on_cpu
    monkeypatch.setattr(int8, "rotate", lambda x: x.float())
    # The CPU's own kernels would go on rotating the activations, and any model would then be far off.
    unrotated = answered(with_outliers, platform="cpu", kernels="torch", quantization="int8")
    assert 0 < rms(rotated, exact) < rms(unrotated, exact) / 3


@pytest.mark.gpu
def test_a_gpu_matches_the_cpu(with_outliers, on_cpu):
    """Each kernel is compared with its torch reference on the model's own activations, and then the answers are.

    Two correct int8 paths round a few values differently, and each layer adds more such differences, until the errors
    of the two paths are independent.
    """
    with Engine(with_outliers, quantization="int8") as engine:
        results = TruncatedModel.of(engine.core.model).check_ops(engine.core.platform)
        exact, cpu = on_cpu
        gpu = answers_of(engine)
    assert {"quantise", "rms_norm_int8", "gated_norm_int8", "linear, int8"} < {result.check for result in results}
    assert [result for result in results if not result.passed] == []
    print(f"\nRMS from fp32: CPU {rms(cpu, exact):.4f}, GPU {rms(gpu, exact):.4f}; between them {rms(gpu, cpu):.4f}")
    assert rms(gpu, exact) < 1.5 * rms(cpu, exact)
    assert rms(gpu, cpu) < 1.5 * rms(cpu, exact)


def test_the_gates_and_the_vision_tower_stay_in_full_precision(tiny):
    with Engine(tiny, platform="cpu", quantization="int8") as engine:
        runner = engine.core.model.load(engine.core.platform, 64, False, 0)
        assert engine.core.info.conditions.quantization == "int8"
    delta_net = runner.executor.decoder.layers[0].mixer
    block = runner.vision_runner.tower.blocks[0]
    methods = [type(layer.method) for layer in (delta_net.qkv_z, delta_net.a_b, block.qkv)]
    assert methods == [Int8Method, UnquantisedMethod, UnquantisedMethod]
    assert delta_net.qkv_z.weight.strips.dtype == torch.int8


def test_another_quantization_is_refused(tiny):
    with pytest.raises(StartupError, match=r"quantization.*int8"):
        Engine(tiny, quantization="fp8")


@pytest.mark.hub
@pytest.mark.slow
def test_trained_weights_keep_their_answers(data):
    lines = list(map(json.loads, (data / "tickets/requests.jsonl").read_text().splitlines()[::10]))
    answers = []
    for quantization in (None, "int8"):
        with Engine("HuggingFaceTB/SmolLM2-360M-Instruct", platform="cpu", quantization=quantization) as engine:
            responses = [engine.system_one(state=line["state"], questions=line["questions"]) for line in lines]
        answers.append([answer for response in responses for answer in response["answers"].values()])
    changes, gaps, _ = zip(*map(difference, *answers), strict=True)
    print(f"\n{sum(map(bool, changes))} of {len(gaps)} changed; mean gap {np.mean(gaps):.4f}, largest {max(gaps):.4f}")
    assert np.mean(gaps) <= 0.025
    assert max(gaps) <= 0.10
