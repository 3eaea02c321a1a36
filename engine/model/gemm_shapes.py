"""The shapes of a decoder's GEMMs, from its config alone. Tuning tables are keyed by them."""

from collections import Counter

from oneread.ops.types import Epilogue
from oneread.platforms import Quantization
from oneread.platforms.gemms import GemmShape

from .config import DecoderConfig
from .schemes import packed_schemes
from .shard import rank_config


def gemm_shapes(
    config: DecoderConfig, quantization: Quantization | None, ranks: int = 1, packed: bool = False
) -> list[GemmShape]:
    """The shapes of the GEMMs in one rank's layers. Those that do the most of the model's work come first."""
    tensors = rank_config(config, ranks).tensor_shapes()
    schemes = packed_schemes(config) if packed else {}
    ending: Epilogue = "partial" if quantization and ranks > 1 else "add"
    # DeltaNet's gates are never quantised, and every rank computes them all.
    gates = GemmShape("bf16", "store", 2 * config.linear_num_value_heads, config.hidden_size)

    def fused(epilogue: Epilogue, module: str, *projections: str) -> GemmShape:
        weights = [tensors[f"{module}.{projection}.weight"] for projection in projections]
        scheme = schemes.get(f"{module}.{projections[0]}.weight")
        precision = scheme.format if scheme else quantization or "bf16"
        return GemmShape(precision, epilogue, sum(weight[0] for weight in weights), weights[0][1])

    uses = Counter[GemmShape]()
    for index, kind in enumerate(config.layer_types):
        if kind == "full_attention":
            mixer = f"layers.{index}.self_attn"
            uses.update([fused("store", mixer, "q_proj", "k_proj", "v_proj"), fused(ending, mixer, "o_proj")])
        else:
            mixer = f"layers.{index}.linear_attn"
            uses.update([fused("store", mixer, "in_proj_qkv", "in_proj_z"), gates, fused(ending, mixer, "out_proj")])
        mlp = f"layers.{index}.mlp"
        if config.experts:  # The grouped GEMM chooses its own tiles.
            uses.update([GemmShape("bf16", "store", config.experts.router_outputs, config.hidden_size)])
        else:
            uses.update([fused("swiglu", mlp, "gate_proj", "up_proj"), fused(ending, mlp, "down_proj")])
    return sorted(uses, key=lambda shape: -uses[shape] * shape.columns * shape.depth)
