"""The mixers, which are the layers that let rows see each other: attention and Gated DeltaNet.

A mixer works in two phases. `project` first runs on every micro-batch, and leaves in a workspace whatever the other
micro-batches need. `mix` then runs on each micro-batch in order. A decode step takes the same path, with kernels of its
own for the mixing. Each mixer also holds its own layer's part of the prefix cache.
"""

from dataclasses import replace
from functools import partial
from typing import NamedTuple, Protocol, TypeVar

import torch
from torch import Tensor

from oneread.engine.resumable import Resumable
from oneread.ops.tables import HISTORY, PAGE, Batch, DecodeStep, MicroBatch, Rows
from oneread.ops.types import Activation, DeferredSteps, Gates, HeadNorm, KVCache, Rotary, Slots
from oneread.platforms import Platform

from .config import DecoderConfig
from .layers import norm_gain
from .linear import Linear, on_shared_scales, projection, row_parallel_linear
from .matrices import Matrix, concatenated
from .weights import StoredWeights, decoding

Workspace = TypeVar("Workspace")
Projected = TypeVar("Projected")
AnyBatch = Batch[Tensor] | DecodeStep[Tensor]
AnyMicroBatch = MicroBatch[Tensor] | DecodeStep[Tensor]

# A kernel cannot be interrupted, and attention's time grows with its keys. So a long prefill launches it in slices, in
# which each of the GPU's processors goes through about this many keys.
KEYS_PER_SLICE = 163_840
# With many sequences, a GPU spends much of a decode step on moving DeltaNet's states. So after each step that stores a
# state, this many only read it.
DEFERRED_STEPS = 3


class Mixer(Protocol[Workspace, Projected]):
    out: Linear
    needs_unquantised_input: bool
    bytes_per_row: int  # A prefill holds this much for each row from `project` until `mix`.
    bytes_per_slot: int  # This and the next are sizes in the prefix cache.
    bytes_per_page: int

    def reserve(self, slots: int, pages: int) -> None:
        """Allocate this layer's part of the prefix cache."""

    def allocate(self, batch: AnyBatch) -> Workspace:
        """Return the workspace that the batch's micro-batches share in this layer."""

    def project(self, x: Activation, workspace: Workspace, micro_batch: AnyMicroBatch) -> Projected:
        """Compute the input projections of x [rows, hidden]."""

    def copy_pages(self, workspace: Workspace, batch: AnyBatch) -> None:
        """Copy keys and values to and from the prefix cache. This runs between the two phases."""

    def mix(
        self, projected: Projected, workspace: Workspace, micro_batch: AnyMicroBatch, wanted: Rows[Tensor]
    ) -> Resumable[Activation]:
        """Return the input of `out`, as [rows, heads * dim]. It may leave out the rows that are in no wanted chunk."""


class AttentionWorkspace(NamedTuple):
    kv: KVCache
    spans: Tensor | None = None  # A prefill's segments. A decode step has page tables instead.
    slice_chunks: int | None = None  # the most chunks in one launch of the kernel, if there is a limit


class Attention:
    """Grouped-query attention with RoPE. The config decides whether it has a QK norm and an output gate."""

    needs_unquantised_input = False
    bytes_per_slot = 0

    def __init__(self, weights: StoredWeights, rotary: Rotary, config: DecoderConfig, platform: Platform) -> None:
        self.heads = config.num_attention_heads
        self.kv_heads = config.num_key_value_heads
        self.dim = config.head_dim
        self.rotary = rotary
        self.platform = platform
        self.kernels = platform.kernels
        self.qkv_gate = projection(self._fused(weights), platform)
        self.out = row_parallel_linear(weights("o_proj.weight"), platform)
        head_bytes = self.dim * platform.dtype.itemsize
        self.bytes_per_row = (self.qkv_gate.outputs // self.dim + self.heads + 2 * self.kv_heads) * head_bytes
        self.bytes_per_page = 2 * self.kv_heads * PAGE * head_bytes
        self.head_norm = None
        if config.qk_norm:
            plain = decoding(weights)
            query_gain = norm_gain(plain("q_norm.weight"), config)
            key_gain = norm_gain(plain("k_norm.weight"), config)
            self.head_norm = HeadNorm(query_gain, key_gain, config.rms_norm_eps)

    def reserve(self, slots: int, pages: int) -> None:
        self.pages = self._empty_kv(pages, PAGE)

    def allocate(self, batch: AnyBatch) -> AttentionWorkspace:
        if isinstance(batch, DecodeStep):
            return AttentionWorkspace(KVCache(*(part.flatten(1, 2) for part in self.pages)))
        return AttentionWorkspace(self._empty_kv(batch.row_capacity), batch.spans, self._slice_chunks(batch))

    def project(
        self, x: Activation, workspace: AttentionWorkspace, micro_batch: AnyMicroBatch
    ) -> tuple[Tensor, Tensor | None]:
        heads = self.qkv_gate(x, micro_batch.rows).unflatten(1, (-1, self.dim))
        q, k, v, gate = heads.tensor_split([self.heads + i * self.kv_heads for i in range(3)], 1)
        q = self.kernels.rope(q, k, v, self.head_norm, self.rotary, workspace.kv, micro_batch)
        return q, gate if gate.numel() else None

    def copy_pages(self, workspace: AttentionWorkspace, batch: AnyBatch) -> None:
        if isinstance(batch, Batch) and len(batch.page_copies):
            self.kernels.move_pages(workspace.kv, self.pages, batch.page_copies)

    def mix(
        self,
        projected: tuple[Tensor, Tensor | None],
        workspace: AttentionWorkspace,
        micro_batch: AnyMicroBatch,
        wanted: Rows[Tensor],
    ) -> Resumable[Tensor]:
        q, gate = projected
        scale = self.dim**-0.5
        if isinstance(micro_batch, DecodeStep):
            return self.kernels.attention_step(q, workspace.kv, gate, scale, micro_batch).flatten(1)
        assert workspace.spans is not None
        out = torch.empty_like(q)
        for chunks in wanted.chunks.split(workspace.slice_chunks or len(wanted.chunks)):
            self.kernels.attention(q, workspace.kv, gate, scale, workspace.spans, replace(wanted, chunks=chunks), out)
            yield
        return out.flatten(1)

    def _fused(self, weights: StoredWeights) -> Matrix:
        """Join the input projections. With a gate, q_proj holds each head's query rows and then its gate rows."""
        q_proj = weights("q_proj.weight")
        per_head = len(q_proj) // self.heads
        heads = [q_proj[start : start + per_head] for start in range(0, len(q_proj), per_head)]
        queries = [head[: self.dim] for head in heads]
        gates = [head[self.dim :] for head in heads]
        return concatenated([*queries, weights("k_proj.weight"), weights("v_proj.weight"), *gates])

    def _slice_chunks(self, batch: Batch[Tensor]) -> int | None:
        """A slice is whole waves of the kernel's programs, so that no processor idles at its end."""
        if len(batch.micro_batches) == 1:
            return None
        keys = sum(len(micro_batch.tokens) for micro_batch in batch.micro_batches)
        wave_chunks = 2 * self.platform.device.processors // self.heads  # A program takes a chunk of up to two heads.
        return max(1, wave_chunks) * max(1, KEYS_PER_SLICE // keys)

    def _empty_kv(self, *rows: int) -> KVCache:
        return KVCache(*(self.platform.empty(self.kv_heads, *rows, self.dim) for _ in KVCache._fields))


class DeltaNetWorkspace(NamedTuple):
    tails: Slots  # Each slot holds the convolution's last inputs, as [HISTORY, heads, dim].
    states: Slots  # Each slot holds the recurrent state, as fp32 [value heads, dim, dim].


class DeltaNet:
    """Gated DeltaNet: a short convolution, the gated delta rule, and a gated norm."""

    needs_unquantised_input = True
    bytes_per_page = 0

    def __init__(self, weights: StoredWeights, config: DecoderConfig, platform: Platform) -> None:
        self.key_heads = config.linear_num_key_heads
        self.heads = config.linear_num_value_heads
        self.dim = config.linear_value_head_dim
        self.eps = config.rms_norm_eps
        self.platform = platform
        self.kernels = platform.kernels
        self.qkv_z = projection(concatenated([weights("in_proj_qkv.weight"), weights("in_proj_z.weight")]), platform)
        # The gates are never quantised, because an error in one compounds over every later token.
        self.a_b = Linear(concatenated([weights("in_proj_a.weight"), weights("in_proj_b.weight")]), platform)
        # A rank computes every head's gates, because BLAS would round a narrower product differently.
        self.local_gates = platform.group.shard(self.a_b.outputs // 2) if platform.group else slice(None)
        self.out = row_parallel_linear(weights("out_proj.weight"), platform)
        plain = decoding(weights)
        self.taps = plain("conv1d.weight")[:, 0].T.float().contiguous().unflatten(1, (-1, self.dim))
        self.decay_rate = -plain("A_log").float().exp()
        self.decay_bias = plain("dt_bias").float()
        self.gain = plain("norm.weight").float()  # Unlike the other norms, this one has no norm_offset.
        self.bytes_per_row = (self.qkv_z.outputs + self.a_b.outputs) * platform.dtype.itemsize
        self.bytes_per_slot = sum(part.nbytes for part in (*self._slots(1), *self._deferred_steps(1)))

    def reserve(self, slots: int, pages: int) -> None:
        self.cached = self._slots(slots)
        self.deferred = self._deferred_steps(slots)

    def allocate(self, batch: AnyBatch) -> DeltaNetWorkspace:
        scratch = self._slots(0 if isinstance(batch, DecodeStep) else batch.slot_capacity)
        return DeltaNetWorkspace(*map(Slots, scratch, self.cached))

    def project(
        self, x: Activation, workspace: DeltaNetWorkspace, micro_batch: AnyMicroBatch
    ) -> tuple[Tensor, Tensor, Gates]:
        qkv_z, a_b = self.qkv_z.beside(self.a_b, x, micro_batch.rows)
        a, b = a_b.unflatten(1, (2, -1))[..., self.local_gates].unbind(1)
        qkv, z = qkv_z.unflatten(1, (-1, self.dim)).tensor_split([-self.heads], 1)
        return qkv, z, Gates(a, b, self.decay_rate, self.decay_bias)

    def copy_pages(self, workspace: DeltaNetWorkspace, batch: AnyBatch) -> None:
        """DeltaNet has no pages, and its kernels use the prefix cache's slots in place."""

    def mix(
        self,
        projected: tuple[Tensor, Tensor, Gates],
        workspace: DeltaNetWorkspace,
        micro_batch: AnyMicroBatch,
        wanted: Rows[Tensor],
    ) -> Resumable[Activation]:
        qkv, z, gates = projected
        qkv = self.kernels.conv(qkv, workspace.tails, self.taps, 2 * self.key_heads, micro_batch)
        q, k, v = qkv.split_with_sizes([self.key_heads, self.key_heads, self.heads], 1)
        if isinstance(micro_batch, DecodeStep):
            mixed = self.kernels.delta_step(q, k, v, gates, workspace.states, self.deferred, micro_batch)
        else:
            mixed = self.kernels.delta_rule(q, k, v, gates, workspace.states, micro_batch)
        yield
        if self.platform.quantization:
            quantise = partial(self.kernels.gated_norm_int8, mixed, z, self.gain, self.eps, micro_batch.rows)
            return on_shared_scales(quantise, self.platform.group)
        return self.kernels.gated_norm(mixed, z, self.gain, self.eps, micro_batch.rows).flatten(1)

    def _slots(self, count: int) -> tuple[Tensor, Tensor]:
        tails = self.platform.empty(count, HISTORY, *self.taps.shape[1:])
        return tails, self.gain.new_empty(count, self.heads, self.dim, self.dim)

    def _deferred_steps(self, slots: int) -> DeferredSteps:
        shape = (slots, DEFERRED_STEPS if self.platform.compiled else 0)
        return DeferredSteps(
            keys=self.platform.empty(*shape, self.key_heads, self.dim),
            updates=self.gain.new_empty(*shape, self.heads, self.dim),
            decays=self.gain.new_empty(*shape, self.heads),
        )
