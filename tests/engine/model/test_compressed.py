"""Checkpoints written by the compressed-tensors library give, packed or decoded, the weights that it decodes."""

import json
import logging
import shutil
import weakref
from dataclasses import replace

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from oneread import Engine, StartupError
from oneread.engine.loading import Model
from oneread.engine.model import matrices
from oneread.engine.model.checkpoint import Checkpoint
from oneread.engine.model.footprint import loaded_bytes
from oneread.engine.model.gemm_shapes import gemm_shapes
from oneread.engine.model.linear import Linear
from oneread.kernels_torch.packed import decode
from oneread.platforms import select_platform
from oneread.platforms.group import TensorParallelGroup
from support.checkpoints import edit_json, write_d3, write_json
from support.held import held_bytes
from support.requests import TICKET

library = pytest.importorskip("compressed_tensors")
quantization = library.quantization

IGNORED = ["re:visual.*", "re:.*in_proj_a$", "re:.*in_proj_b$"]
# Each variant has the library's preset, changes to that preset, and the layers that stay unquantised.
VARIANTS = {
    "FP8": ("FP8_DYNAMIC", {}, [*IGNORED, "re:.*in_proj_qkv$", "re:.*in_proj_z$"]),
    "FP8 by tensor": ("FP8", {}, IGNORED),
    "INT4": ("W4A16", {"group_size": 64, "actorder": "weight"}, IGNORED),
    "INT4 by channel": ("W4A16", {"strategy": "channel", "group_size": None}, IGNORED),
    # in_proj_a and in_proj_b have 4 rows, so their zero points fill only half of a packed word.
    "INT4 with zero points": ("W4A16_ASYM", {"group_size": 32}, IGNORED[:1]),
    "NVFP4": ("NVFP4", {}, IGNORED),
    "FP8 and NVFP4": ("NVFP4", {}, IGNORED),
}
# In the mixed variant these are FP8. So the gate and up of layer 0 differ, and must be decoded to be joined.
IN_FP8 = ["re:.*self_attn.*proj$", "language_model.layers.0.mlp.up_proj"]
DOWN = "language_model.layers.1.mlp.down_proj.weight"


@torch.no_grad()
def calibrate(layer):
    """Sets the layer's scales from the minimum and maximum weight of each group."""
    scheme = layer.quantization_scheme.weights
    weight = layer.weight
    for name, parameter in layer.named_parameters():
        if name.startswith("input_"):
            parameter.fill_("scale" in name)
    if hasattr(layer, "weight_global_scale"):
        layer.weight_global_scale.copy_(quantization.utils.generate_gparam(*weight.aminmax()))
    bounds = weight.view(*layer.weight_scale.shape, -1).aminmax(dim=-1)
    scale, zero_point = quantization.utils.calculate_qparams(
        *bounds, scheme, getattr(layer, "weight_global_scale", None)
    )
    layer.weight_scale.copy_(scale)
    if hasattr(layer, "weight_zero_point"):
        layer.weight_zero_point.copy_(zero_point)


def tensors_in(folder):
    return {name: tensor for shard in folder.glob("model*.safetensors") for name, tensor in load_file(shard).items()}


def write_shards(folder, tensors):
    """Assigns the tensors to two shards in turn, so that each weight's parts lie in different shards."""
    shards = {name: f"model-0000{1 + index % 2}-of-00002.safetensors" for index, name in enumerate(sorted(tensors))}
    for shard in set(shards.values()):
        save_file({name: tensors[name].contiguous() for name in tensors if shards[name] == shard}, folder / shard)
    write_json(folder / "model.safetensors.index.json", {"weight_map": shards})


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    """Returns each variant's compressed checkpoint folder.

    The sibling folder `decoded` holds the same weights as the library decodes them, in bf16.
    """
    source = write_d3(tmp_path_factory.mktemp("compressed") / "source")
    folders = {}
    for variant, (preset, changes, ignored) in VARIANTS.items():
        folder = shutil.copytree(source, source.parent / variant / "model")
        folders[variant] = folder
        model = transformers.Qwen3_5Model(transformers.Qwen3_5Config.from_pretrained(source)).bfloat16()
        original = tensors_in(source)
        model.load_state_dict(original)
        scheme = quantization.preset_name_to_scheme(preset, ["Linear"])
        scheme.weights = scheme.weights.model_copy(update=changes)
        groups = {"group_0": scheme}
        if " and " in variant:
            groups["group_1"] = quantization.preset_name_to_scheme("FP8_DYNAMIC", IN_FP8)
        config = quantization.QuantizationConfig(config_groups=groups, ignore=ignored)
        quantization.apply_quantization_config(model, config)
        for layer in model.modules():
            if hasattr(layer, "quantization_scheme"):
                calibrate(layer)
        compressor = library.ModelCompressor.from_pretrained_model(model)
        compressor.compress_model(model)
        write_shards(folder, model.state_dict())
        compressor.update_config(folder)
        compressor.decompress_model(model)
        decoded = {name: tensor for name, tensor in model.state_dict().items() if name in original}
        assert 0 < (decoded[DOWN] - original[DOWN]).norm() / original[DOWN].norm() < 0.2
        write_shards(shutil.copytree(source, folder.parent / "decoded"), decoded)
    return folders


@pytest.mark.parametrize("variant", VARIANTS)
def test_weights_and_answers_are_those_of_the_librarys_decoding(written, variant, caplog):
    decoded = written[variant].parent / "decoded"
    caplog.set_level(logging.INFO, "oneread")
    with Engine(decoded, platform="cpu") as plain:
        expected = plain.system_one(**TICKET)["answers"]
    assert "Packed" not in caplog.text
    fingerprints = set()
    for weights, message in ("auto", "are decoded to"), ("packed", "stay packed"):
        with Engine(written[variant], platform="cpu", weights=weights) as engine:
            assert engine.system_one(**TICKET)["answers"] == expected
        assert f"The {variant if ' and ' in variant else variant.split()[0]} weights {message}" in caplog.text
        fingerprints.add(engine.core.info.conditions.fingerprint)
    assert len(fingerprints) == 1
    for name, tensor in tensors_in(decoded).items():
        assert torch.equal(engine.core.model.weights(name.removeprefix("language_model.")), tensor)


@pytest.mark.parametrize(("kernels", "dtype"), [("cpu", "float32"), ("cpu", "bfloat16"), ("torch", "float32")])
def test_each_cpu_kernel_set_gives_the_same_bits_in_stripes(written, monkeypatch, kernels, dtype):
    monkeypatch.setattr("oneread.kernels_cpu.linear.DECODED_BYTES", 96 * 128 * 2)
    answers = []
    for weights in "packed", "decoded":
        with Engine(written["FP8 and NVFP4"], platform="cpu", kernels=kernels, dtype=dtype, weights=weights) as engine:
            answers.append(engine.system_one(**TICKET)["answers"])
    assert answers[0] == answers[1]


def opened(folder, weights):
    platform = select_platform("cpu", "torch", "bfloat16")
    return Model.open(Checkpoint.open(folder, None), platform, "auto", weights=weights), platform


def formats_of(layer):
    first = layer.mixer.qkv_gate if hasattr(layer.mixer, "qkv_gate") else layer.mixer.qkv_z
    linears = (first, layer.mixer.out, layer.mlp.gate_up, layer.mlp.down)
    return [getattr(linear.weight, "format", None) for linear in linears]


def test_each_layer_has_its_own_method(written):
    model, platform = opened(written["FP8 and NVFP4"], "packed")
    layers = model.decoder(model.stored, platform, 0).layers
    assert formats_of(layers[0]) == ["nvfp4", "nvfp4", None, "nvfp4"]
    assert formats_of(layers[model.config.layer_types.index("full_attention")]) == ["fp8", "fp8", "nvfp4", "nvfp4"]


@pytest.mark.parametrize("variant", VARIANTS)
def test_the_config_alone_gives_the_packed_size_and_the_gemms(written, variant):
    model, platform = opened(written[variant], "packed")
    decoder = model.decoder(model.stored, platform, 0)
    estimate = loaded_bytes(model.config, None, decoder.platform, False)
    assert estimate == pytest.approx(held_bytes(decoder) - decoder.readout.nbytes, rel=0.002)
    assert estimate < 0.8 * loaded_bytes(model.config, None, platform, False)
    formats = {format or "bf16" for layer in decoder.layers for format in formats_of(layer)}
    assert {shape.precision for shape in gemm_shapes(model.config, None, packed=True)} == formats | {"bf16"}


@pytest.mark.parametrize("weights", ["packed", "decoded"])
def test_loading_holds_at_most_one_decoded_tensor(written, monkeypatch, weights):
    """With decoded weights, each layer keeps a copy in the platform's layout."""
    alive = weakref.WeakValueDictionary()
    held = []

    def counting(weight):
        matrix = decode(weight)
        alive[len(held)] = matrix
        held.append(len(alive))
        return matrix

    monkeypatch.setattr(matrices, "decode", counting)
    model, platform = opened(written["INT4"], weights)
    model.decoder(model.stored, platform, 0)
    assert set(held) == ({1} if weights == "decoded" else set())


@pytest.mark.parametrize("ranks", [2, 4])
@pytest.mark.parametrize("variant", ["FP8 by tensor", "INT4", "INT4 with zero points", "NVFP4"])
def test_a_ranks_packed_shard_decodes_to_its_decoded_shard(written, variant, ranks):
    def last_ranks_matrices(weights):
        model, _ = opened(written[variant], weights)
        platform = replace(select_platform("cpu", "torch", "bfloat16"), group=TensorParallelGroup(ranks - 1, ranks))
        return [
            linear.weight
            for layer in model.decoder(model.stored, platform, 0).layers
            for part in (layer.mixer, layer.mlp)
            for name, linear in vars(part).items()
            if isinstance(linear, Linear) and name != "a_b"
        ]

    packed = last_ranks_matrices("packed")
    assert len(packed) == 16
    for weight, expected in zip(packed, last_ranks_matrices("decoded"), strict=True):
        assert torch.equal(decode(weight), expected)


@pytest.mark.gpu
@pytest.mark.parametrize("variant", VARIANTS)
def test_a_gpu_decodes_the_same_weights(written, variant):
    model = Model.open(Checkpoint.open(written[variant], None), select_platform("auto", "torch", "auto"), "auto")
    for name, expected in tensors_in(written[variant].parent / "decoded").items():
        assert torch.equal(model.weights(name.removeprefix("language_model.")), expected.cuda())


def test_int8_is_made_from_the_decoded_weights(written):
    answers = []
    for folder in written["NVFP4"], written["NVFP4"].parent / "decoded":
        with Engine(folder, platform="cpu", quantization="int8") as engine:
            answers.append(engine.system_one(**TICKET)["answers"])
    assert answers[0] == answers[1]


def group(**weights):
    return {"weights": {"type": "int", "num_bits": 4, "strategy": "group", "group_size": 64} | weights}


@pytest.mark.parametrize(
    ("variant", "changes", "cause"),
    [
        ("INT4", {"quant_method": "awq"}, "quant_method is 'awq': must be one of compressed-tensors"),
        ("INT4", {"format": "mxfp4-pack-quantized"}, "format is 'mxfp4-pack-quantized'"),
        ("INT4", {"transform_config": {"config_groups": {"R1": {"type": "hadamard"}}}}, "transforms"),
        ("INT4", {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparse storage"),
        ("INT4", {"config_groups": {"a": group(actorder="group")}}, "activation reordering"),
        ("INT4", {"config_groups": {"a": group(actorder=True)}}, "activation reordering"),
        ("INT4", {"config_groups": {"a": group(num_bits=8)}}, "only as int4, not as int8"),
        ("INT4", {"config_groups": {"a": group(group_size=None)}}, "needs a group_size"),
        ("INT4", {"config_groups": {"a": {}}}, "gives the weights no scheme"),
        ("INT4", {"format": "mixed-precision", "config_groups": {"a": group()}}, "'a' must name a format"),
        ("INT4", {"ignore": ["re:("]}, "not a regular expression"),
        (
            "INT4",
            {"config_groups": {"a": group() | {"targets": ["re:.*mlp"]}, "b": group(group_size=32) | {"targets": []}}},
            "does not say with which of its schemes",
        ),
        ("INT4", {"config_groups": {"a": group(group_size=32)}}, r"weight_scale in .* but config.json implies"),
        ("INT4", {"config_groups": {"a": group(symmetric=False)}}, "lacks .* the first being .*weight_zero_point"),
        ("INT4 with zero points", {"config_groups": {"a": group(group_size=32)}}, "zero_point in .* not describe"),
        ("FP8", {"config_groups": {"a": group(type="float", num_bits=8, strategy="block")}}, "not by block"),
        ("FP8", {"config_groups": {"a": group(type="float", num_bits=8, symmetric=False)}}, "with zero points"),
        ("FP8", None, "stored as F8_E4M3|config.json does not describe"),
    ],
)
def test_a_config_that_cannot_be_decoded(written, tmp_path, variant, changes, cause):
    folder = shutil.copytree(written[variant], tmp_path / "model")
    declared = json.loads((folder / "config.json").read_text())["quantization_config"]
    edit_json(folder / "config.json", quantization_config=changes and declared | changes)
    with pytest.raises(StartupError, match=cause):
        Engine(folder, platform="cpu")


@pytest.mark.parametrize(
    ("variant", "suffix", "tensor", "cause"),
    [
        ("FP8", "_scale", None, "stored as F8_E4M3, and must be BF16"),
        ("FP8", "", torch.zeros(128, 192), "stored as F32, and must be F8_E4M3"),
        ("FP8", "", torch.full((128, 192), torch.nan).to(torch.float8_e4m3fn), "down_proj.weight holds a NaN"),
        ("INT4", "_scale", None, "the first being layers.1.mlp.down_proj.weight_scale"),
        ("INT4", "_packed", torch.zeros(128, 48, dtype=torch.int32), r"\[128, 48\], but .* implies \[128, 24\]"),
        ("INT4", "_g_idx", torch.zeros(192, dtype=torch.int32), "weight_g_idx in .* does not describe"),
        ("NVFP4", "_global_scale", None, "the first being layers.1.mlp.down_proj.weight_global_scale"),
    ],
)
def test_a_part_that_is_missing_or_wrong(written, tmp_path, variant, suffix, tensor, cause):
    folder = shutil.copytree(written[variant], tmp_path / "model")
    tensors = tensors_in(written[variant]) | {DOWN + suffix: tensor}
    write_shards(folder, {name: part for name, part in tensors.items() if part is not None})
    with pytest.raises(StartupError, match=cause):
        Engine(folder, platform="cpu")
