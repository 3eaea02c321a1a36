"""The decoder's dimensions, from the config.json of a Qwen3.5 or Llama checkpoint."""

from typing import Any, Literal, Self

from pydantic import AliasChoices, BaseModel, Field, PositiveFloat, PositiveInt, model_validator

from .compressed import Compression

LayerType = Literal["full_attention", "linear_attention"]
Shape = tuple[int, ...]


class RopeConfig(BaseModel, frozen=True):
    rope_type: Literal["default", "llama3"] = "default"
    rope_theta: PositiveFloat = 10_000.0
    partial_rotary_factor: float = Field(1.0, gt=0, le=1)
    mrope_section: tuple[int, int, int] = (0, 0, 0)  # pairs that follow the time, height and width positions
    mrope_interleaved: Literal[True] = True
    # Llama 3's stretching of long wavelengths
    factor: PositiveFloat = 1.0
    low_freq_factor: PositiveFloat = 1.0
    high_freq_factor: PositiveFloat = 4.0
    original_max_position_embeddings: PositiveInt = 8192


class DecoderConfig(BaseModel, frozen=True):
    model_type: Literal["qwen3_5", "qwen3_5_text", "llama"]
    quantization_config: Compression | None = None
    dtype: str = Field("bfloat16", validation_alias=AliasChoices("dtype", "torch_dtype"))  # as stored
    vocab_size: PositiveInt
    hidden_size: PositiveInt
    intermediate_size: PositiveInt
    num_hidden_layers: PositiveInt
    layer_types: tuple[LayerType, ...]
    max_position_embeddings: PositiveInt
    rms_norm_eps: PositiveFloat = 1e-6
    hidden_act: Literal["silu"] = "silu"
    attention_bias: Literal[False] = False
    mlp_bias: Literal[False] = False
    tie_word_embeddings: bool = False

    num_attention_heads: PositiveInt
    num_key_value_heads: PositiveInt
    head_dim: PositiveInt
    rope_parameters: RopeConfig

    linear_num_key_heads: PositiveInt = 16
    linear_num_value_heads: PositiveInt = 32
    linear_key_head_dim: PositiveInt = 128
    linear_value_head_dim: PositiveInt = 128
    linear_conv_kernel_dim: Literal[4] = 4

    @model_validator(mode="before")
    @classmethod
    def _one_spelling(cls, file: dict[str, Any]) -> dict[str, Any]:
        """Lift the text part of a multimodal config, and fill in what older configs leave implicit."""
        config = {key: value for key, value in (file | (file.get("text_config") or {})).items() if value is not None}
        layers, heads, hidden = (config.get(key) for key in ("num_hidden_layers", "num_attention_heads", "hidden_size"))
        if isinstance(layers, int) and config.get("model_type") == "llama":
            config["layer_types"] = ["full_attention"] * layers
        if isinstance(heads, int) and isinstance(hidden, int) and heads > 0:
            config = {"num_key_value_heads": heads, "head_dim": hidden // heads} | config
        rope = {key: config[key] for key in ("rope_theta", "partial_rotary_factor") if key in config}
        rope |= config.get("rope_scaling", {}) | config.get("rope_parameters", {})
        return config | {"rope_parameters": {"rope_type": rope.get("type", "default")} | rope}

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if len(self.layer_types) != self.num_hidden_layers:
            raise ValueError(f"layer_types lists {len(self.layer_types)} layers of {self.num_hidden_layers}")
        if (
            self.num_attention_heads % self.num_key_value_heads
            or self.linear_num_value_heads % self.linear_num_key_heads
        ):
            raise ValueError("the heads must divide evenly among the key heads")
        if self.linear_key_head_dim != self.linear_value_head_dim:
            raise ValueError("linear_key_head_dim and linear_value_head_dim must be equal")
        return self

    @property
    def is_qwen(self) -> bool:
        """Unlike Llama, Qwen3.5 normalises query and key heads, gates attention, and stores norm gains less one."""
        return self.model_type != "llama"

    @property
    def rotary_pairs(self) -> int:
        return int(self.head_dim * self.rope_parameters.partial_rotary_factor) // 2

    def tensor_shapes(self) -> dict[str, Shape]:
        """Every tensor of the decoder, named as in the checkpoint but for the prefix."""
        shapes = {"embed_tokens.weight": (self.vocab_size, self.hidden_size), "norm.weight": (self.hidden_size,)}
        for index, kind in enumerate(self.layer_types):
            shapes |= {f"layers.{index}.{name}": shape for name, shape in self.layer_shapes(kind).items()}
        return shapes

    def layer_shapes(self, kind: LayerType) -> dict[str, Shape]:
        hidden, inner = self.hidden_size, self.intermediate_size
        return (self._attention_shapes() if kind == "full_attention" else self._delta_net_shapes()) | {
            "input_layernorm.weight": (hidden,),
            "post_attention_layernorm.weight": (hidden,),
            "mlp.gate_proj.weight": (inner, hidden),
            "mlp.up_proj.weight": (inner, hidden),
            "mlp.down_proj.weight": (hidden, inner),
        }

    def _attention_shapes(self) -> dict[str, Shape]:
        hidden, dim = self.hidden_size, self.head_dim
        queries, keys = self.num_attention_heads * dim, self.num_key_value_heads * dim
        shapes: dict[str, Shape] = {
            "self_attn.q_proj.weight": (2 * queries if self.is_qwen else queries, hidden),
            "self_attn.k_proj.weight": (keys, hidden),
            "self_attn.v_proj.weight": (keys, hidden),
            "self_attn.o_proj.weight": (hidden, queries),
        }
        if self.is_qwen:
            shapes |= {"self_attn.q_norm.weight": (dim,), "self_attn.k_norm.weight": (dim,)}
        return shapes

    def _delta_net_shapes(self) -> dict[str, Shape]:
        hidden, heads, dim = self.hidden_size, self.linear_num_value_heads, self.linear_value_head_dim
        channels = (2 * self.linear_num_key_heads + heads) * dim
        return {
            "linear_attn.in_proj_qkv.weight": (channels, hidden),
            "linear_attn.in_proj_z.weight": (heads * dim, hidden),
            "linear_attn.in_proj_a.weight": (heads, hidden),
            "linear_attn.in_proj_b.weight": (heads, hidden),
            "linear_attn.conv1d.weight": (channels, 1, self.linear_conv_kernel_dim),
            "linear_attn.A_log": (heads,),
            "linear_attn.dt_bias": (heads,),
            "linear_attn.norm.weight": (dim,),
            "linear_attn.out_proj.weight": (hidden, heads * dim),
        }
