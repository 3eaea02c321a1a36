"""Kernels that check themselves: each call also runs through its torch definition, in fp32, on copies of its inputs."""

import math
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from oneread.kernels_torch.int8 import LARGEST, joined
from oneread.kernels_torch.packed import decode
from oneread.ops.interface import ExpertGemm, Kernels
from oneread.ops.tables import Rows, Tokens
from oneread.ops.types import (
    Activation,
    DeferredSteps,
    Epilogue,
    ExpertEpilogue,
    Int8Rows,
    KVCache,
    PackedWeight,
    Routing,
    Slots,
    StripWeight,
    Weight,
)
from oneread.platforms.attentions import Attentions
from oneread.platforms.expert_gemms import ExpertGemms
from oneread.platforms.gemms import IN_SCRATCH, Candidate, Gemms, GemmShape
from oneread.platforms.kernels import torch_kernels

from .result import CheckResult

# These limit the worst row's error, as a fraction of that row. Each is about twice what a correct kernel can reach.
ROUNDED = 2**-7  # Rounding to bf16 costs up to 2^-8.
CHAINED = 2**-4  # The delta rule chains five bf16 products.
# This one is a fraction of the row's peak. Two correct values can round a step apart, on slightly different scales.
QUANTISED = 2.5 / LARGEST


class CheckedKernels:
    """Wraps a set of kernels, and keeps the worst error of each op over all its calls.

    With `every_gemm`, each product also runs through the GEMMs that other batch sizes would get. A product with
    packed weights must also give the bits of the bf16 GEMM.
    """

    def __init__(self, kernels: Kernels, every_gemm: bool) -> None:
        self.selected = kernels
        self.reference = torch_kernels()
        self.every_gemm = every_gemm
        self._worst: dict[tuple[str, str], CheckResult] = {}

    @property
    def kernels(self) -> Kernels:
        """The wrapped kernels, for a platform to use in place of its own. Any of torch's need no check."""
        sources = self.selected.sources()
        wrapped: dict[str, Any] = {
            op: _CheckedOp(op, source, self) for op, source in sources.items() if source != "torch"
        }
        return replace(self.selected, **wrapped, side_linear=self._side_linear if self.selected.side_linear else None)

    @property
    def results(self) -> list[CheckResult]:
        return sorted(self._worst.values())

    def call(self, op: str, source: str, arguments: tuple[Any, ...], launch: dict[str, Any]) -> Any:
        """Run an op and its reference, record the error, and return the op's result."""
        if op == "linear" and arguments[4] == "partial":
            return self._partial(source, *arguments)
        if op == "linear":
            return self._cpu_linear(source, *arguments) if self.selected.is_cpu_set else self._linear(*arguments)
        if op == "expert_linear":
            return self._expert_linear(source, *arguments)
        copies = list(map(_fp32_copy, arguments))
        before = [part.clone() for part in _cache_tensors(arguments)]
        expected = getattr(self.reference, op)(*copies)
        actual = getattr(self.selected, op)(*arguments, **launch)
        errors = list(map(_cache_error, _cache_tensors(arguments), _cache_tensors(copies), before))
        if op == "readout":
            asked = torch.arange(actual.shape[1], device=actual.device) < arguments[-1][:, 1:]
            errors.append(_row_error(actual.where(asked, 0), expected.where(asked, 0)))
        elif op == "sample":
            errors.append(float((actual != expected).any()))
        elif op == "route":
            errors.append(_routing_error(actual, expected, arguments[-1]))
        elif actual is not None:
            rows = next(argument for argument in arguments if isinstance(argument, Rows | Tokens))
            errors.append(_result_error(actual, expected, rows.rows if isinstance(rows, Tokens) else rows))
        limit = QUANTISED if isinstance(actual, Int8Rows) else CHAINED if op == "delta_rule" else ROUNDED
        self._record(CheckResult(op, source, max(errors), 0 if op in ("add_sums", "add_experts") else limit))
        if op == "attention":
            self._other_attentions(actual, *arguments[:6])
        return actual

    def _other_attentions(
        self, result: Tensor, q: Tensor, kv: KVCache, gate: Tensor | None, scale: float, spans: Tensor,
        rows: Rows[Tensor],
    ) -> None:  # fmt: skip
        """The hand-written kernels that other batch sizes would get must give the same bits."""
        attentions = self.selected.attention
        for other in attentions.candidates_for(q, kv, gate) if isinstance(attentions, Attentions) else ():
            out = other.run(q, kv, gate, scale, spans, rows, torch.full_like(result, torch.nan))
            gap = max((largest_gap(out[live], result[live]) for live in rows.slices()), default=0.0)
            self._record(CheckResult("same bits", "every attention kernel", gap, 0))

    def _partial(
        self,
        source: str,
        x: Activation,
        weight: Weight,
        bias: None,
        out: Tensor,
        epilogue: Epilogue,
        rows: Rows[Tensor],
    ) -> None:
        """Check the int32 partial sums of a tensor-parallel rank. They are exact, so the error counts wrong ones."""
        expected = out.fill_(-1).clone()
        live = int(rows.count) * rows.planes
        self.reference.linear(x, _fp32_copy(weight), bias, expected, epilogue, rows)
        self.selected.linear(x, weight, bias, out, epilogue, rows)
        self._record(CheckResult("linear, partial", source, float((out != expected)[:live].sum()), 0))

    def _cpu_linear(
        self,
        source: str,
        x: Activation,
        weight: Weight,
        bias: Tensor | None,
        out: Tensor,
        epilogue: Epilogue,
        rows: Rows[Tensor],
    ) -> None:
        """A CPU has one GEMM for every batch size, so there are no others to compare it with."""
        live = int(rows.count)
        expected = _fp32_copy(out if epilogue == "add" else out.fill_(torch.nan))
        residual = expected[:live].clone() if epilogue == "add" else 0
        self.reference.linear(_fp32_copy(x), _fp32_copy(weight), bias, expected, epilogue, rows)
        self.selected.linear(x, weight, bias, out, epilogue, rows)
        error = _row_error(out[:live] - residual, expected[:live] - residual)
        self._record(CheckResult("linear, int8" if isinstance(x, Int8Rows) else "linear", source, error, ROUNDED))

    def _linear(
        self, x: Activation, weight: Weight, bias: Tensor | None, out: Tensor, epilogue: Epilogue, rows: Rows[Tensor]
    ) -> None:
        gemms = self.selected.linear
        assert isinstance(gemms, Gemms), "the torch kernels are the reference, and are never checked"
        shape = GemmShape.of(x, weight, epilogue)
        live = int(rows.count)
        start = out.clone() if epilogue == "add" else torch.full_like(out, torch.nan)
        expected = _fp32_copy(start)
        chosen = gemms.choose(shape, len(x) * rows.planes)
        self.reference.linear(_fp32_copy(x), _fp32_copy(weight), bias, expected, epilogue, rows)
        # The residual is subtracted before comparing, because a large one would hide a wrong product.
        residual = start[:live] if epilogue == "add" else 0

        def run(gemm: Candidate, target: Tensor) -> Tensor:
            gemm.run(x, weight, bias, target, epilogue, rows)
            error = _row_error(target[:live] - residual, expected[:live] - residual)
            self._record(CheckResult(f"linear, {shape.precision}", gemm.source, error, ROUNDED))
            return target[:live]

        result = run(chosen, out.copy_(start))
        others = _in_use(gemms, shape) if self.every_gemm else []
        if isinstance(weight, PackedWeight):
            others = others or _in_use(gemms, shape, always=(IN_SCRATCH,))
            unpacked = start.clone()
            bf16_gemm = gemms.candidates_for(shape._replace(precision="bf16"))[0]
            bf16_gemm.run(x, decode(weight), bias, unpacked, epilogue, rows)
            gap = largest_gap(unpacked[:live], result)
            self._record(CheckResult("same bits", f"{shape.precision} packed and decoded", gap, 0))
        for other in others:
            gap = largest_gap(run(other, start.clone()), result)
            if "vendor" not in (chosen.source, other.source):
                self._record(CheckResult("same bits", f"every {shape.precision} GEMM", gap, 0))

    def _side_linear(self, x: Tensor, weight: Tensor, out: Tensor, rows: Rows[Tensor]) -> None:
        assert self.selected.side_linear
        live = int(rows.count)
        expected = torch.empty_like(out)
        self._linear(x, weight, None, expected, "store", rows)
        self.selected.side_linear(x, weight, out.fill_(torch.nan), rows)
        self._record(CheckResult("same bits", "every bf16 GEMM", largest_gap(out[:live], expected[:live]), 0))

    def _expert_linear(
        self,
        source: str,
        x: Activation,
        weight: Weight,
        routing: Routing,
        out: Tensor,
        epilogue: ExpertEpilogue,
        rows: Rows[Tensor],
    ) -> None:
        """The weight takes gigabytes, so it is not copied. The reference widens one expert's at a time."""
        precision = "int8" if isinstance(x, Int8Rows) else "bf16"
        name = "expert_linear, int8" if isinstance(x, Int8Rows) else "expert_linear"
        live = int(rows.count)
        expected = _fp32_copy(out.fill_(torch.nan))
        plain = weight.unpacked() if isinstance(weight, StripWeight) else weight
        self.reference.expert_linear(_fp32_copy(x), plain, routing, expected, epilogue, rows)

        def run(gemm: ExpertGemm, target: Tensor) -> Tensor:
            gemm(x, weight, routing, target, epilogue, rows)
            error = _row_error(target[:live].flatten(0, 1), expected[:live].flatten(0, 1))
            self._record(CheckResult(name, source, error, ROUNDED))
            return target[:live]

        gemms = self.selected.expert_linear
        result = run(gemms, out)
        # A long prefill's tiles are always checked too. A decode step has too few rows to use them.
        for other in gemms.candidates_for(x) if isinstance(gemms, ExpertGemms) and rows.planes == 1 else ():
            gap = largest_gap(run(other, torch.full_like(out, torch.nan)), result)
            self._record(CheckResult("same bits", f"every {precision} grouped GEMM", gap, 0))

    def _record(self, result: CheckResult) -> None:
        key = (result.check, result.subject)
        if key not in self._worst or result.error > self._worst[key].error:
            self._worst[key] = result


@dataclass(frozen=True)
class _CheckedOp:
    op: str
    source: str  # `Kernels.sources` reads this attribute.
    checker: CheckedKernels

    def __call__(self, *arguments: Any, **launch: Any) -> Any:
        return self.checker.call(self.op, self.source, arguments, launch)


def largest_gap(first: Tensor, second: Tensor) -> float:
    """The largest absolute difference. Equal values differ by 0, even where they are not finite."""
    same = (first == second) | (first.isnan() & second.isnan())
    return _largest((first.float() - second.float()).abs().masked_fill(same, 0))


def _in_use(gemms: Gemms, shape: GemmShape, always: Collection[str] | None = None) -> list[Candidate]:
    """The GEMMs that the tuning table picks at any size, and some of Triton's, which an untuned GPU picks by estimate.

    `always` names the tiles of those, and None stands for all of them.
    """
    picked = {gemms.choose(shape, rows).name for rows in gemms.table.shapes.get(str(shape), ())}
    return [
        gemm
        for gemm in gemms.candidates_for(shape)
        if gemm.name in picked or (gemm.source == "triton" and (always is None or gemm.tile in always))
    ]


def _fp32_copy(value: Any) -> Any:
    """A copy of an argument in fp32. Tables and int8 operands are not copied, because no op writes to them."""
    if isinstance(value, StripWeight):
        value = value.unpacked()
    if isinstance(value, Tensor) and value.is_floating_point():
        return value.to(torch.float32, copy=True)
    if isinstance(value, KVCache | Slots | DeferredSteps):
        return type(value)(*map(_fp32_copy, value))
    return torch.float32 if isinstance(value, torch.dtype) else value


def _cache_tensors(arguments: Any) -> Iterator[Tensor]:
    """The caches among an op's arguments, flattened to a row for each key, value, slot or deferred step."""
    for argument in arguments:
        if isinstance(argument, KVCache):
            yield from (part.flatten(0, -2) for part in argument)
        elif isinstance(argument, Slots):
            yield from (part.flatten(1) for part in argument)
        elif isinstance(argument, DeferredSteps):
            yield from (part.flatten(2).flatten(0, 1) for part in argument)


def _cache_error(actual: Tensor, expected: Tensor, before: Tensor) -> float:
    """The error in the rows that the kernel or the reference wrote. The other rows may hold anything, even NaN."""
    written = torch.zeros(len(before), dtype=torch.bool, device=before.device)
    for after in actual, expected:
        written |= ((after != before) & ~(after.isnan() & before.isnan())).any(1)
    return _row_error(actual[written], expected[written])


def _result_error(actual: Any, expected: Any, rows: Rows[Tensor]) -> float:
    if not isinstance(actual, Int8Rows):  # Attention may be given only some of the chunks.
        return max((_row_error(actual[chunk], expected[chunk]) for chunk in rows.slices()), default=0.0)
    live = int(rows.count)
    ours = joined(actual.values, actual.planes)[:live] * actual.scales[:live, None]
    theirs = joined(expected.values, expected.planes)[:live] * expected.scales[:live, None]
    error = _largest((ours - theirs).abs() / (LARGEST * expected.scales[:live, None]))
    return error if actual.source is None else max(error, _result_error(actual.source, expected.source, rows))


def _routing_error(actual: Routing, expected: Routing, rows: Rows[Tensor]) -> float:
    """The error in the weights, or infinity if any token has other experts, or is listed under another."""
    live = int(rows.count)
    ours, theirs = (
        torch.cat([each.experts[:live].flatten(), each.order[: live * each.active], each.bounds])
        for each in (actual, expected)
    )
    return _row_error(actual.weights[:live], expected.weights[:live]) if torch.equal(ours, theirs) else math.inf


def _row_error(actual: Tensor, expected: Tensor) -> float:
    """The worst row's relative error. Rows are compared singly, so that one wrong row cannot hide among right ones."""
    actual = actual.float().flatten(1)
    expected = expected.flatten(1)
    return _largest((actual - expected).norm(dim=1) / expected.norm(dim=1).clamp_min(torch.finfo().tiny))


def _largest(errors: Tensor) -> float:
    """The largest of the errors, with NaN counted as infinite."""
    return float(errors.nan_to_num(math.inf, math.inf).max()) if errors.numel() else 0.0
