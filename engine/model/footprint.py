"""Estimates how much memory a model's weights take once they are loaded, from its config alone."""

import math
from collections.abc import Sequence
from dataclasses import replace
from itertools import starmap
from typing import Literal

import torch

from oneread.errors import StartupError
from oneread.ops.types import CODE_BITS, PANEL
from oneread.platforms import Platform
from oneread.platforms.gemms import Gemms

from .config import DecoderConfig, Shape
from .experts_config import ROUTER, is_stacked
from .gemm_shapes import gemm_shapes
from .schemes import packed_schemes
from .shard import rank_config
from .vision import GEMM_DEPTH
from .vision_config import VisionConfig
from .weight_formats import Scheme

WeightsName = Literal["auto", "packed", "decoded"]

GATE_PROJECTIONS = ("in_proj_a.weight", "in_proj_b.weight")  # These are never quantised.
DECODED_SHARE = 0.6  # By default, weights stay packed if they would take more than this share of the free memory.


def keeps_packed(
    choice: WeightsName, config: DecoderConfig, vision: VisionConfig | None, platform: Platform, ranks: int = 1
) -> bool:
    """Resolve --weights for one model."""
    if not config.quantization_config or platform.quantization:
        return False
    if choice != "auto":
        return choice == "packed"
    if _is_no_slower_packed(config, platform, ranks):
        return True
    decoded = loaded_bytes(rank_config(config, ranks), vision, replace(platform, keeps_packed=False), dummy=False)
    return decoded > DECODED_SHARE * _free_for_rank(platform, ranks)


def check_memory(
    name: str, config: DecoderConfig, vision: VisionConfig | None, platform: Platform, dummy: bool, ranks: int = 1
) -> None:
    """Refuse a model whose weights alone cannot fit, and name the flags with which they would."""
    config = rank_config(config, ranks)
    free = _free_for_rank(platform, ranks)
    room = free + (embedding_bytes(config, dummy) if platform.is_gpu else 0)  # The embedding can stay on the host.
    needed = loaded_bytes(config, vision, platform, dummy)
    if needed <= room:
        return
    where = f" on each of {ranks} ranks" if ranks > 1 else ""
    form = "packed" if platform.keeps_packed else f"in {platform.precision}"
    message = f"the weights of {name} take {in_units(needed)} {form}{where}, and {platform.device.name} has "
    message += f"{in_units(free)} free."
    packed_flag = "--weights packed" + (" in place of --quantization" if platform.quantization else "")
    for flag, smaller in (
        ("--dtype bfloat16", replace(platform, dtype=torch.bfloat16)),
        ("--quantization int8", replace(platform, quantization="int8", keeps_packed=False)),
        (packed_flag, replace(platform, quantization=None, keeps_packed=True)),
    ):
        size = loaded_bytes(config, vision, smaller, dummy)
        if size <= room:
            message += f" With {flag} they take {in_units(size)}."
    raise StartupError(message)


def check_memory_together(names: Sequence[str], sizes: Sequence[int], platform: Platform) -> None:
    """Refuse models whose weights fit one by one, but not on one device."""
    free = platform.free_memory()
    if sum(sizes) > free:
        each = " and ".join(f"{in_units(size)} for {name}" for name, size in zip(names, sizes, strict=True))
        advice = "" if platform.quantization else " With --quantization int8 they take less."
        raise StartupError(
            f"the models' weights take {in_units(sum(sizes))} together in {platform.precision} ({each}), and "
            f"{platform.device.name} has {in_units(free)} free.{advice}"
        )


def loaded_bytes(config: DecoderConfig, vision: VisionConfig | None, platform: Platform, dummy: bool) -> int:
    """Return the weights' size. It omits the readout, RoPE's tables and AMD's row padding: 1% of a large model."""
    itemsize = platform.held_dtype(torch.bfloat16 if dummy or config.dtype == "bfloat16" else torch.float32).itemsize
    packed = packed_schemes(config) if platform.keeps_packed else {}

    def size(name: str, shape: Shape) -> int:
        if name == "embed_tokens.weight":
            return embedding_bytes(config, dummy)
        if name in packed:
            return _packed_bytes(shape, packed[name], _stored_itemsize(config, dummy))
        if is_stacked(name):
            shape = (shape[0] * shape[1], shape[2])
        if len(shape) != 2:
            return math.prod(shape) * 4
        if platform.quantization and not name.endswith(GATE_PROJECTIONS + ROUTER):
            return shape[0] * (shape[1] + -shape[1] % PANEL + 4)  # A row takes whole panels and an fp32 scale.
        return math.prod(shape) * itemsize

    decoder = sum(starmap(size, config.tensor_shapes().items()))
    return decoder + (_tower_weights(vision) * itemsize if vision else 0)


def embedding_bytes(config: DecoderConfig, dummy: bool) -> int:
    """The embeddings keep the dtype in which they are stored."""
    return config.vocab_size * config.hidden_size * _stored_itemsize(config, dummy)


def head_bytes(config: DecoderConfig, platform: Platform) -> int:
    """Return the size of the LM head, which only an engine that thinks loads."""
    return config.vocab_size * config.hidden_size * (1 if platform.quantization else platform.dtype.itemsize)


def bytes_per_row(config: DecoderConfig, platform: Platform) -> int:
    """Return what `Decoder.bytes_per_row` will be: the fp32 hidden state, and the widest mixer's projections."""
    attention_heads = (2 + config.attention_gate) * config.num_attention_heads + 4 * config.num_key_value_heads
    delta_net_heads = 2 * (config.linear_num_key_heads + config.linear_num_value_heads)
    widths = {
        "full_attention": attention_heads * config.head_dim,
        "linear_attention": delta_net_heads * config.linear_value_head_dim + 2 * config.linear_num_value_heads,
    }
    return 4 * config.hidden_size + max(widths[kind] for kind in config.layer_types) * platform.dtype.itemsize


def _is_no_slower_packed(config: DecoderConfig, platform: Platform, ranks: int) -> bool:
    """This was measured only for INT4 in its usual scheme, on a tuned hand-written GEMM. See docs/benchmarks.md."""
    gemms = platform.kernels.linear
    schemes = {(scheme.format, scheme.group_size, scheme.symmetric) for scheme in packed_schemes(config).values()}
    if not isinstance(gemms, Gemms) or schemes != {("int4", 128, True)}:
        return False
    shapes = gemm_shapes(config, None, ranks, packed=True)
    return all(gemms.is_hand_written(shape) for shape in shapes if shape.precision == "int4")


def _packed_bytes(shape: Shape, scheme: Scheme, scale_bytes: int) -> int:
    """A row of a `PackedWeight` takes whole panels of codes, and whole words of scales and of zero points."""
    outputs, channels = shape
    groups = -(-channels // scheme.channels_per_scale(channels))
    is_nvfp4 = scheme.format == "nvfp4"
    words = -(-groups * (1 if is_nvfp4 else scale_bytes) // 4) + is_nvfp4 + (0 if scheme.symmetric else -(-groups // 8))
    return outputs * ((channels + -channels % PANEL) * CODE_BITS[scheme.format] // 8 + 4 * words)


def _stored_itemsize(config: DecoderConfig, dummy: bool) -> int:
    return 4 if config.dtype == "float32" and not dummy else 2


def _free_for_rank(platform: Platform, ranks: int) -> int:
    return platform.free_memory() // (1 if platform.is_gpu else ranks)


def _tower_weights(config: VisionConfig) -> int:
    """Count the vision tower's weights, including the zeros that pad each block's heads and MLP."""
    zeros = 4 * config.num_heads * (config.padded_head_dim - config.head_dim)
    zeros += 2 * (-config.intermediate_size % GEMM_DEPTH)
    return sum(map(math.prod, config.tensor_shapes().values())) + config.depth * zeros * config.hidden_size


def in_units(count: int) -> str:
    return f"{count / 2**30:.1f} GiB" if count >= 2**30 else f"{count / 2**20:.1f} MiB"
