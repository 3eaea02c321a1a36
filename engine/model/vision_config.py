"""Reads the vision tower's dimensions from config.json."""

import math
from typing import Any, Literal, Self

from pydantic import BaseModel, PositiveFloat, PositiveInt, model_validator

from .config import Shape
from .config_keys import refuse_unread_keys

PREFIX = "visual."


class VisionConfig(BaseModel, frozen=True):
    depth: PositiveInt
    hidden_size: PositiveInt
    intermediate_size: PositiveInt
    num_heads: PositiveInt
    out_hidden_size: PositiveInt
    num_position_embeddings: PositiveInt = 2304
    rope_theta: PositiveFloat = 10_000.0
    rope_type: Literal["axial", "default"] = "axial"  # In a vision tower, the two mean the same.
    hidden_act: Literal["gelu_pytorch_tanh"] = "gelu_pytorch_tanh"
    deepstack_visual_indexes: tuple[()] = ()
    in_channels: Literal[3] = 3
    patch_size: Literal[16] = 16
    temporal_patch_size: Literal[2] = 2
    spatial_merge_size: Literal[2] = 2

    @model_validator(mode="before")
    @classmethod
    def _lift(cls, file: dict[str, Any]) -> Any:
        config = file["vision_config"]
        rope = (config.get("rope_parameters") or {}) if isinstance(config, dict) else None
        if not isinstance(rope, dict):
            raise ValueError("vision_config and its rope_parameters must be objects")
        lifted = config | {"rope_type" if key == "type" else key: value for key, value in rope.items()}
        refuse_unread_keys(lifted, (*cls.model_fields, "rope_parameters"))
        return lifted

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.hidden_size % (4 * self.num_heads):
            raise ValueError("the vision tower's head size must be a multiple of 4")
        if self.table_side**2 != self.num_position_embeddings:
            raise ValueError("the vision tower's num_position_embeddings must be a square")
        return self

    @property
    def head_dim(self) -> int:
        return self.hidden_size // self.num_heads

    @property
    def padded_head_dim(self) -> int:
        """The head size after padding, since the attention kernels take only powers of two, and 96."""
        return 96 if 64 < self.head_dim <= 96 else max(32, 1 << (self.head_dim - 1).bit_length())

    @property
    def table_side(self) -> int:
        return math.isqrt(self.num_position_embeddings)

    def tensor_shapes(self) -> dict[str, Shape]:
        hidden = self.hidden_size
        inner = self.intermediate_size
        merged = 4 * self.hidden_size
        block: dict[str, Shape] = {
            "norm1": (hidden,),
            "attn.qkv": (3 * hidden, hidden),
            "attn.proj": (hidden, hidden),
            "norm2": (hidden,),
            "mlp.linear_fc1": (inner, hidden),
            "mlp.linear_fc2": (hidden, inner),
        }
        layers = {
            "patch_embed.proj": (hidden, 3, 2, self.patch_size, self.patch_size),
            **{f"blocks.{index}.{name}": shape for index in range(self.depth) for name, shape in block.items()},
            "merger.norm": (hidden,),
            "merger.linear_fc1": (merged, merged),
            "merger.linear_fc2": (self.out_hidden_size, merged),
        }
        shapes: dict[str, Shape] = {f"{PREFIX}pos_embed.weight": (self.num_position_embeddings, hidden)}
        for name, shape in layers.items():
            shapes |= {f"{PREFIX}{name}.weight": shape, f"{PREFIX}{name}.bias": shape[:1]}
        return shapes
