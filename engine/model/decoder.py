"""The decoder's forward pass: a prefill goes from tokens to option logits, and a decode step to the next tokens."""

import math
from collections import deque
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from torch import Tensor

from oneread.engine.resumable import Resumable, finish
from oneread.ops.tables import Batch, DecodeStep, MicroBatch
from oneread.ops.types import Rotary
from oneread.platforms import Platform

from .config import DecoderConfig, LayerType
from .experts import MixtureOfExperts
from .layers import MLP, LMHead, RMSNorm
from .mixers import AnyBatch, AnyMicroBatch, Attention, DeltaNet, Mixer
from .rotary import rotary_tables
from .shard import shard_of
from .weights import StoredWeights, decoding, within


class Layer:
    """One decoder layer: a mixer and then an MLP, each with an RMS norm before it and a residual connection."""

    def __init__(
        self, kind: LayerType, weights: StoredWeights, rotary: Rotary, config: DecoderConfig, platform: Platform
    ) -> None:
        plain = decoding(weights)
        self.mixer_norm = RMSNorm(plain("input_layernorm.weight"), config, platform)
        self.mixer: Mixer[Any, Any] = (
            Attention(within(weights, "self_attn."), rotary, config, platform)
            if kind == "full_attention"
            else DeltaNet(within(weights, "linear_attn."), config, platform)
        )
        self.mlp_norm = RMSNorm(plain("post_attention_layernorm.weight"), config, platform)
        self.mlp = (
            MixtureOfExperts(within(plain, "mlp."), config.experts, platform)
            if config.experts
            else MLP(within(weights, "mlp."), platform)
        )

    def forward(self, hidden: list[Tensor], batch: AnyBatch, reads_only: bool = False) -> Resumable[None]:
        """Update each micro-batch's hidden state, fp32 [rows, hidden], in place.

        With `reads_only`, only the rows that are read go on after the mixer, and they replace the hidden state.
        """
        workspace = self.mixer.allocate(batch)
        projected = deque[Any]()
        micro_batches: Sequence[AnyMicroBatch] = batch.micro_batches
        for h, micro_batch in zip(hidden, micro_batches, strict=True):
            x = self.mixer_norm.for_projection(h, micro_batch.rows, keep_source=self.mixer.needs_unquantised_input)
            projected.append(self.mixer.project(x, workspace, micro_batch))
            yield
        self.mixer.copy_pages(workspace, batch)
        for index, micro_batch in enumerate(micro_batches):
            h = hidden[index]
            rows = micro_batch.rows
            if not (reads_only and isinstance(micro_batch, MicroBatch)):
                mixed = yield from self.mixer.mix(projected.popleft(), workspace, micro_batch, rows)
            else:
                wanted = replace(rows, chunks=micro_batch.chunks_with_reads)
                mixed = yield from self.mixer.mix(projected.popleft(), workspace, micro_batch, wanted)
                h = h.index_select(0, micro_batch.read_rows)
                mixed = mixed.index_select(0, micro_batch.read_rows)
                rows = micro_batch.reads
                hidden[index] = h
            self.mixer.out.add_to(h, mixed, rows)
            self.mlp.add_to(h, self.mlp_norm.for_projection(h, rows, self.mlp.needs_unquantised_input), rows)
            yield


class Decoder:
    """The language model, or one tensor-parallel rank's shard of it. Its mixers own the prefix cache's tensors."""

    def __init__(
        self,
        weights: StoredWeights,
        readout: Tensor | None,
        config: DecoderConfig,
        platform: Platform,
        head: LMHead | None = None,
    ) -> None:
        """A model with a decision head has no `readout`. Its prefills end with the last layer's output."""
        weights, config, platform = shard_of(weights, config, platform)
        rotary = rotary_tables(config, platform.device.torch_device)
        plain = decoding(weights)
        self.embedding = plain("embed_tokens.weight")
        self.layers = [
            Layer(kind, within(weights, f"layers.{index}."), rotary, config, platform)
            for index, kind in enumerate(config.layer_types)
        ]
        self.norm = RMSNorm(plain("norm.weight"), config, platform)
        self.readout = None if readout is None else readout.float()
        self.head = head
        self.config = config
        self.platform = platform
        self.kernels = platform.kernels
        self.bytes_per_slot = sum(layer.mixer.bytes_per_slot for layer in self.layers)
        self.bytes_per_page = sum(layer.mixer.bytes_per_page for layer in self.layers)

    @property
    def bytes_per_row(self) -> int:
        """The bytes that a prefill holds at once for each row: the fp32 hidden state, and one layer's projections."""
        return 4 * self.embedding.shape[1] + max(layer.mixer.bytes_per_row for layer in self.layers)

    @property
    def layer_bytes(self) -> int:
        """The bytes of the layers' weights that a row meets. A prefill's time is roughly this times its rows."""
        active = self.config.active
        shapes = (shape for kind in active.layer_types for shape in active.layer_shapes(kind).values())
        return sum(map(math.prod, shapes)) * (1 if self.platform.quantization else self.platform.dtype.itemsize)

    def reserve(self, slots: int, pages: int) -> None:
        """Allocate the prefix cache: slots for DeltaNet's states, and pages for the KV cache."""
        for layer in self.layers:
            layer.mixer.reserve(slots, pages)

    def embed(self, tokens: Tensor) -> Tensor:
        return self.embedding.index_select(0, tokens).float()

    def forward(self, hidden: list[Tensor], batch: Batch[Tensor]) -> Resumable[list[Tensor]]:
        """Run a prefill. It overwrites each micro-batch's embeddings, and returns its [reads, MAX_OPTIONS] logits.

        All micro-batches go through one layer before any goes through the next, because a bidirectional segment needs
        all of its keys at each layer.
        """
        yield from self.run_layers(self.layers, hidden, batch)
        return self.read_out(hidden, batch)

    def run_layers(self, layers: Sequence[Layer], hidden: list[Tensor], batch: Batch[Tensor]) -> Resumable[None]:
        """Run some of a prefill's layers. Only `hidden` passes from one layer to the next."""
        for layer in layers:
            yield from layer.forward(hidden, batch, reads_only=layer is self.layers[-1] and self.readout is not None)

    def read_out(self, hidden: list[Tensor], batch: Batch[Tensor]) -> list[Tensor]:
        if self.readout is None:
            return hidden
        return [
            self.kernels.readout(self.norm(h, micro_batch.reads), self.readout, micro_batch.options)
            for h, micro_batch in zip(hidden, batch.micro_batches, strict=True)
        ]

    def decode(self, tokens: Tensor, batch: DecodeStep[Tensor]) -> Tensor:
        """Run a decode step. It takes each sequence's last token, and returns its next, both as int32 [rows]."""
        assert self.head, "only a model that thinks is given thoughts"
        h = self.embed(tokens)
        for layer in self.layers:
            finish(layer.forward([h], batch))
        return self.head(self.norm.for_projection(h, batch.rows), batch.draws, batch.rows)


def check_fit(config: DecoderConfig, platform: Platform) -> None:
    """Refuse a model whose dimensions the platform's kernels cannot run."""
    widths = [config.hidden_size, config.intermediate_size, config.num_attention_heads * config.head_dim]
    widths.append(config.linear_num_value_heads * config.linear_value_head_dim)
    platform.check_shapes(widths, [config.head_dim, 2 * config.rotary_pairs, config.linear_value_head_dim])
