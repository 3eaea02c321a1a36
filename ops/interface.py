"""The ops that a model is written in: what each one computes, and the shapes of its operands.

`kernels_torch` holds each op's reference implementation, and a platform chooses the kernel that serves it. These rules
hold for every op:

- An activation has a fixed capacity of rows. Only the live ones, which `Rows` gives, are computed. The rest of an
  output is undefined.
- A row's bits do not depend on the other segments in its batch. Only vendor kernels are exempt.
- Activations are in the model's dtype, unless an op says otherwise. Gains, biases, scales and the residual stream are
  fp32, and tables are int32.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Protocol, TypeVar

import torch
from torch import Tensor

from .tables import DecodeStep, MicroBatch, Rows, Tokens
from .types import (
    Activation,
    DeferredSteps,
    Epilogue,
    ExpertEpilogue,
    Gates,
    HeadNorm,
    Int8Rows,
    KVCache,
    Rotary,
    Routing,
    Sampling,
    Slots,
    Weight,
)


class Quantise(Protocol):
    def __call__(self, x: Tensor, rows: Rows[Tensor], min_scales: Tensor | None = None) -> Int8Rows: ...


class GatedQuantise(Protocol):
    def __call__(
        self, x: Tensor, gate: Tensor, gain: Tensor, eps: float, rows: Rows[Tensor], min_scales: Tensor | None = None
    ) -> Int8Rows: ...


class Attention(Protocol):
    def __call__(
        self,
        q: Tensor,
        kv: KVCache,
        gate: Tensor | None,
        scale: float,
        spans: Tensor,
        rows: Rows[Tensor],
        out: Tensor | None = None,
    ) -> Tensor: ...


Gemm = Callable[[Activation, Weight, Tensor | None, Tensor, Epilogue, Rows[Tensor]], None]
ExpertGemm = Callable[[Activation, Weight, Routing, Tensor, ExpertEpilogue, Rows[Tensor]], None]

EXPERT_OPS = ("route", "expert_linear", "add_experts")  # A dense model never calls these.

Result = TypeVar("Result")


@dataclass(frozen=True)
class Kernels:
    """One implementation of every op. Each is a callable whose `source` attribute names its kernel set."""

    # linear(x, weight, bias, out, epilogue, rows) writes epilogue(x @ weight.T + bias) to `out`.
    # x is [rows, in], weight [out, in] and bias [out] or None. Either both operands are int8, or neither is.
    # A `PackedWeight` gives exactly the bits of the matrix that it decodes to.
    # `Epilogue` gives the shape and dtype of `out`.
    linear: Gemm

    # add_sums(residual, sums, x_scales, weight_scales, rows) finishes an int8 product whose "partial" sums were
    # all-reduced. It scales the int32 sums [rows * planes, out] by x_scales [rows] and weight_scales [out], adds them
    # to residual [rows, out] in place, and returns the residual.
    add_sums: Callable[[Tensor, Tensor, Tensor, Tensor, Rows[Tensor]], Tensor]

    # layer_norm(x, gain, bias, eps, dtype, rows) normalises fp32 x [rows, width], and returns it in `dtype`.
    # gain and bias are [width].
    layer_norm: Callable[[Tensor, Tensor, Tensor, float, torch.dtype, Rows[Tensor]], Tensor]

    # rms_norm(x, gain, eps, dtype, rows) is the RMS norm, with the same shapes.
    rms_norm: Callable[[Tensor, Tensor, float, torch.dtype, Rows[Tensor]], Tensor]

    # gated_norm(x, gate, gain, eps, rows) RMS-normalises each head, and multiplies it by silu(gate).
    # x, gate and the result are [rows, heads, dim], and gain is [dim].
    gated_norm: Callable[[Tensor, Tensor, Tensor, float, Rows[Tensor]], Tensor]

    # quantise(x, rows, min_scales=None) rotates x [rows, width] and rounds it to int8, with one scale for each row.
    # No scale falls below min_scales [rows], which is how ranks that each hold part of a row come to share its scale.
    quantise: Quantise

    # rms_norm_int8(x, gain, eps, dtype, keep_source, rows) is `rms_norm` and then `quantise`.
    # With keep_source, the result's `source` holds the norm's output too.
    rms_norm_int8: Callable[[Tensor, Tensor, float, torch.dtype, bool, Rows[Tensor]], Int8Rows]

    # gated_norm_int8(x, gate, gain, eps, rows, min_scales=None) is `gated_norm` and then `quantise`.
    # The result is [rows, heads * dim].
    gated_norm_int8: GatedQuantise

    # rope(q, k, v, norm, rotary, kv, tokens) applies the head norm, if any, and then RoPE to q [rows, heads, dim] and
    # k [rows, kv heads, dim]. It returns the queries, and writes the keys and v to rows `tokens.key_rows` of `kv`.
    rope: Callable[[Tensor, Tensor, Tensor, HeadNorm | None, Rotary, KVCache, Tokens[Tensor]], Tensor]

    # move_pages(kv, pages, page_copies) copies between a prefill's keys and values [kv heads, rows, dim] and the prefix
    # cache's [kv heads, pages, PAGE, dim], in the direction that each `PageCopy` gives.
    move_pages: Callable[[KVCache, KVCache, Tensor], None]

    # attention(q, kv, gate, scale, spans, rows) is softmax attention over segment trees. A row sees all of its
    # segment's ancestors, and its own segment: up to itself if that is causal, or else all of it. The result is
    # multiplied by sigmoid(gate), unless gate is None. q, gate and the result are [rows, heads, dim]. Given `out`, it
    # writes only the rows of `rows.chunks` there, so that several calls can each compute some of the chunks.
    attention: Attention

    # conv(x, tails, taps, unit_heads, tokens) is DeltaNet's causal depthwise convolution, and then SiLU. The first
    # unit_heads heads, which are the queries and keys, are then scaled to unit length. x and the result are
    # [rows, heads, dim], and fp32 taps [HISTORY + 1, heads, dim], oldest first. It reads and writes slots of `tails`,
    # each [HISTORY, heads, dim], as `tokens.history` and `tokens.tail_slots` say.
    conv: Callable[[Tensor, Slots, Tensor, int, Tokens[Tensor]], Tensor]

    # delta_rule(q, k, v, gates, states, micro_batch) runs the gated delta rule along each `Scan`. q and k are
    # [rows, key heads, dim], and v and the result [rows, value heads, dim]. It reads and writes slots of `states`,
    # each fp32 [value heads, dim, dim]. `kernels_torch.delta_rule` gives the recurrence.
    delta_rule: Callable[[Tensor, Tensor, Tensor, Gates, Slots, MicroBatch[Tensor]], Tensor]

    # readout(x, weight, options) multiplies each row of x [reads, hidden] by the rows of fp32 weight [codes, hidden]
    # that options [reads, 2] asks for. It returns fp32 logits [reads, MAX_OPTIONS], filled from the left.
    readout: Callable[[Tensor, Tensor, Tensor], Tensor]

    # attention_step(q, kv, gate, scale, batch) is paged attention for a decode step. Each row sees its own sequence's
    # pages of `kv`, which is the prefix cache as [kv heads, pages * PAGE, dim]. The other shapes are `attention`'s.
    attention_step: Callable[[Tensor, KVCache, Tensor | None, float, DecodeStep[Tensor]], Tensor]

    # delta_step(q, k, v, gates, states, deferred, batch) is the delta rule for a decode step. Each row takes the state
    # in its slot, `batch.tail_slots`, and repeats that slot's deferred steps on that. It then defers its own step
    # too, or stores the state if there is no room. The bits are the same either way. The shapes are `delta_rule`'s.
    delta_step: Callable[[Tensor, Tensor, Tensor, Gates, Slots, DeferredSteps, DecodeStep[Tensor]], Tensor]

    # sample(logits, draws, sampling, rows) picks int32 tokens [rows] from fp32 logits [rows, vocabulary].
    # draws [rows] are uniform integers below DRAWS. Of two equal logits, the lower token id ranks first.
    sample: Callable[[Tensor, Tensor, Sampling, Rows[Tensor]], Tensor]

    # route(logits, experts, top_k, rows) assigns each row to experts. A row of logits has one for each routed expert,
    # then one for the shared expert's gate, and then any padding. Of two equal logits, the lower expert ranks first.
    route: Callable[[Tensor, int, int, Rows[Tensor]], Routing]

    # expert_linear(x, weight, routing, out, epilogue, rows) is the grouped GEMM. The weight is [experts * outputs, in],
    # and `out` has a row for each assignment, as [rows, active, width]. Both sizes of an expert are multiples of PANEL.
    # - Under "swiglu", x is [rows, in], which all of a token's experts read. The result is multiplied by the routing's
    #   weight.
    # - Under "store", x is [rows, active * in], of which each expert reads its own part.
    expert_linear: ExpertGemm

    # add_experts(residual, outputs, rows) adds outputs [rows, active, width] to residual [rows, width] in place, one
    # expert after another, and returns the residual.
    add_experts: Callable[[Tensor, Tensor, Rows[Tensor]], Tensor]

    # side_linear(x, weight, out, rows) gives the bits of `linear` under "store", for a narrow bf16 weight and no bias.
    # It may run at the same time as the `linear` just before it. So x must be computed, and `out` allocated, before
    # that one is called. It is None where kernels cannot overlap.
    side_linear: Callable[[Tensor, Tensor, Tensor, Rows[Tensor]], None] | None = None

    def sources(self) -> dict[str, str]:
        """Return each op's kernel set, such as {"conv": "triton"}, as the function that will run declares it.

        These strings are in the fingerprint, so they must stay the same when a field or a module is renamed.
        """
        ops = {
            "linear": self.linear,
            "add_sums": self.add_sums,
            "layer_norm": self.layer_norm,
            "rms_norm": self.rms_norm,
            "gated_norm": self.gated_norm,
            "quantise": self.quantise,
            "rms_norm_int8": self.rms_norm_int8,
            "gated_norm_int8": self.gated_norm_int8,
            "rope": self.rope,
            "move_pages": self.move_pages,
            "attention": self.attention,
            "conv": self.conv,
            "delta_rule": self.delta_rule,
            "readout": self.readout,
            "attention_step": self.attention_step,
            "delta_step": self.delta_step,
            "sample": self.sample,
            "route": self.route,
            "expert_linear": self.expert_linear,
            "add_experts": self.add_experts,
        }
        return {name: _source(kernel) for name, kernel in ops.items()}

    @property
    def compiled(self) -> bool:
        """Whether these are compiled GPU kernels."""
        return not (self.is_reference or self.is_cpu_set)

    @property
    def is_reference(self) -> bool:
        """Whether these are the torch kernels. One op is enough to tell, as every other set has its own attention."""
        return _source(self.attention) == "torch"

    @property
    def is_cpu_set(self) -> bool:
        """Whether these are `kernels_cpu`'s, whose GEMM reads a `StripWeight`."""
        return _source(self.attention).startswith("cpu")

    def tiled_for(self, heads: int, kv_heads: int, value_heads: int) -> "Kernels":
        """Return kernels for a tensor-parallel rank, given the head counts of the whole model.

        Triton orders a head's sum by the shape of its tile, so a rank must use the whole model's tiles to get the bits
        of one GPU.
        """
        kernels = self
        if _source(self.rope) == "triton":
            kernels = replace(kernels, rope=from_source("triton", self.rope, tile_heads=(heads, kv_heads)))
        if "triton" in (source := _source(self.gated_norm_int8)):
            retiled = from_source(source, self.gated_norm_int8, tile_heads=value_heads)
            kernels = replace(kernels, gated_norm_int8=retiled)
        return kernels


def from_source(source: str, function: Callable[..., Result], **launch: object) -> Callable[..., Result]:
    """Bind a function's launch settings, and give it the `source` attribute that `Kernels` requires."""
    kernel = partial(function, **launch)
    vars(kernel)["source"] = source
    return kernel


def _source(kernel: Any) -> str:
    return str(kernel.source)


def batch_invariant(sources: Mapping[str, str]) -> bool:
    """Whether kernels with these `Kernels.sources()` give a row the same bits in any batch. Vendor kernels do not."""
    return not any("vendor" in source for source in sources.values())
