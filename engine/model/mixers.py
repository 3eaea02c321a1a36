"""The layers that let rows see each other: attention and Gated DeltaNet.

A mixer works in two phases. `project` runs on every slab first, and leaves in `memory` what other slabs need of it.
`mix` then runs on each slab in order.
"""

from typing import NamedTuple, Protocol, TypeVar

import torch
from torch import Tensor

from ...kernels_torch.delta_rule import Gates
from ...kernels_torch.rope import HeadNorm, KeyValues, Rotary
from ...kernels_torch.tables import Batch, Slab
from ...platforms import Platform
from .config import DecoderConfig
from .layers import Linear, norm_gain
from .weights import Weights

Memory = TypeVar("Memory")
Projected = TypeVar("Projected")


class Mixer(Protocol[Memory, Projected]):
    out: Linear
    bytes_per_row: int  # held from `project` until `mix`

    def allocate(self, batch: Batch[Tensor]) -> Memory: ...
    def project(self, x: Tensor, memory: Memory, slab: Slab[Tensor]) -> Projected: ...
    def mix(self, projected: Projected, memory: Memory, slab: Slab[Tensor]) -> Tensor: ...


class AttentionMemory(NamedTuple):
    key_values: KeyValues
    spans: Tensor


class Attention:
    def __init__(self, weights: Weights, rotary: Rotary, config: DecoderConfig, platform: Platform) -> None:
        self.heads, self.kv_heads, self.dim = config.num_attention_heads, config.num_key_value_heads, config.head_dim
        self.rotary, self.kernels = rotary, platform.kernels
        # Qwen stores each head's query rows, then its gate rows. Llama has no gate.
        query, *gate = weights("q_proj.weight").view(self.heads, -1, self.dim, config.hidden_size).unbind(1)
        parts = [query, weights("k_proj.weight"), weights("v_proj.weight"), *gate]
        self.qkv_gate = Linear(torch.cat([part.flatten(0, -2) for part in parts]), platform)
        self.out = Linear(weights("o_proj.weight"), platform)
        width = len(self.qkv_gate.weight) + (self.heads + 2 * self.kv_heads) * self.dim
        self.bytes_per_row = width * platform.dtype.itemsize
        self.head_norm = None
        if config.is_qwen:
            query_gain, key_gain = (norm_gain(weights(f"{name}_norm.weight"), config) for name in "qk")
            self.head_norm = HeadNorm(query_gain, key_gain, config.rms_norm_eps)

    def allocate(self, batch: Batch[Tensor]) -> AttentionMemory:
        keys = self.out.weight.new_empty(self.kv_heads, batch.row_capacity, self.dim)
        return AttentionMemory(KeyValues(keys, torch.empty_like(keys)), batch.spans)

    def project(self, x: Tensor, memory: AttentionMemory, slab: Slab[Tensor]) -> tuple[Tensor, Tensor | None]:
        heads = self.qkv_gate(x, slab.rows).unflatten(1, (-1, self.dim))
        q, k, v, gate = heads.tensor_split([self.heads + i * self.kv_heads for i in range(3)], 1)
        q = self.kernels.rope(q, k, v, self.head_norm, self.rotary, memory.key_values, slab)
        return q, gate if gate.numel() else None

    def mix(self, projected: tuple[Tensor, Tensor | None], memory: AttentionMemory, slab: Slab[Tensor]) -> Tensor:
        q, gate = projected
        return self.kernels.attention(q, memory.key_values, gate, self.dim**-0.5, memory.spans, slab.rows).flatten(1)


class DeltaNetMemory(NamedTuple):
    edges: Tensor  # [edges, heads, dim]: the convolution's inputs at the end of each chunk
    states: Tensor  # [slots, value heads, dim, dim], fp32


class DeltaNet:
    def __init__(self, weights: Weights, config: DecoderConfig, platform: Platform) -> None:
        self.key_heads, self.heads = config.linear_num_key_heads, config.linear_num_value_heads
        self.dim, self.eps, self.kernels = config.linear_value_head_dim, config.rms_norm_eps, platform.kernels
        parts = [weights(f"in_proj_{name}.weight") for name in ("qkv", "z", "a", "b")]
        self.widths = [len(part) for part in parts]
        self.qkv_z_a_b = Linear(torch.cat(parts), platform)
        self.out = Linear(weights("out_proj.weight"), platform)
        self.bytes_per_row = sum(self.widths) * platform.dtype.itemsize
        self.taps = weights("conv1d.weight")[:, 0].T.float().contiguous().unflatten(1, (-1, self.dim))
        self.decay_rate, self.decay_bias = -weights("A_log").float().exp(), weights("dt_bias").float()
        self.gain = weights("norm.weight").float()  # this norm alone stores its gain whole

    def allocate(self, batch: Batch[Tensor]) -> DeltaNetMemory:
        return DeltaNetMemory(
            edges=self.out.weight.new_empty(batch.edge_capacity, *self.taps.shape[1:]),
            states=self.gain.new_empty(batch.slot_capacity, self.heads, self.dim, self.dim),
        )

    def project(self, x: Tensor, memory: DeltaNetMemory, slab: Slab[Tensor]) -> tuple[Tensor, Tensor, Gates]:
        qkv, z, a, b = self.qkv_z_a_b(x, slab.rows).split_with_sizes(self.widths, 1)
        edges = memory.edges.narrow(0, slab.first_edge, len(slab.edge_rows))
        torch.index_select(qkv, 0, slab.edge_rows, out=edges.flatten(1))
        qkv, z = qkv.unflatten(1, (-1, self.dim)), z.unflatten(1, (-1, self.dim))
        return qkv, z, Gates(a, b, self.decay_rate, self.decay_bias)

    def mix(self, projected: tuple[Tensor, Tensor, Gates], memory: DeltaNetMemory, slab: Slab[Tensor]) -> Tensor:
        qkv, z, gates = projected
        qkv = self.kernels.conv(qkv, memory.edges, self.taps, 2 * self.key_heads, slab)
        q, k, v = qkv.split_with_sizes([self.key_heads, self.key_heads, self.heads], 1)
        mixed = self.kernels.delta_rule(q, k, v, gates, memory.states, slab)
        return self.kernels.gated_norm(mixed, z, self.gain, self.eps, slab.rows).flatten(1)
