"""Times the candidates for the GEMM and for attention on the local GPU."""

import logging
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from statistics import median
from typing import NamedTuple, cast

import torch
from torch import Tensor

from oneread.errors import describe_briefly
from oneread.kernels_torch.packed import random_packed
from oneread.ops.tables import CHUNK, NONE, Chunk, Rows, Span
from oneread.ops.types import CODE_BITS, Activation, Int8Rows, Int8Weight, KVCache, PackedFormat, Weight

from . import vendor
from .gemms import Candidate, GemmShape, precompile
from .platform import Platform
from .tuning_table import Times, TimesByRows

ROTATED_BYTES = 512 * 2**20  # Launches cycle through this many bytes of weights, so that no cache holds them.
MAX_COPIES = 8
# A timed graph has enough launches for about this many multiplications, which take an H200 half a millisecond.
TIMED_PRODUCTS = 2**37
# Of the candidates with an estimate, at most this many are tried, and none with this many times the lowest estimate.
PROMISING = 6
HOPELESS = 1.3
FINALISTS = 3  # This many of each source's fastest candidates are timed again.
FINAL_ROUNDS = 3
DECODE_ROWS = 256  # An int8 GEMM of up to this many rows is also checked as a decode step runs it, with two planes.
ATTENTION_KEYS = 32_768

Launches = Sequence[Callable[[], object]]

log = logging.getLogger(__name__)


class Dropped(NamedTuple):
    """A candidate that must not serve a shape."""

    name: str
    problem: str

    def warn(self) -> None:
        log.warning("%s %s, so it is left out. Please report it.", self.name, self.problem)

    def remove_from(self, by_rows: TimesByRows) -> None:
        for times in by_rows.values():
            times.pop(self.name, None)


class _Batch(NamedTuple):
    """A random input of a GEMM, and an output for the timed launches to write."""

    x: Activation
    rows: Rows[Tensor]
    out: Tensor


class GemmTuner:
    """Finds each source's fastest candidate for one shape, at any row counts.

    The reference is the first Triton candidate, which is the one that serves by default. A candidate that fails, or
    whose bits differ from the reference's, is dropped at every row count, including those that were timed before.
    """

    def __init__(
        self,
        platform: Platform,
        candidates: Sequence[Candidate],
        shape: GemmShape,
        on_drop: Callable[[Dropped], None] = Dropped.warn,
    ) -> None:
        self.platform = platform
        self.shape = shape
        self.times: TimesByRows = {}
        self._on_drop = on_drop
        self._reference = next(candidate for candidate in candidates if candidate.source == "triton")
        self._candidates = {candidate.name: candidate for candidate in candidates if candidate.source != "vendor"}

    def worth_timing(self, count: int) -> list[Candidate]:
        """Return the candidates that could be the fastest of their source at this many rows."""
        eligible = [gemm for gemm in self._candidates.values() if count <= gemm.max_rows]
        size = (_live_rows(count), self.shape.columns, self.shape.depth)
        estimates = {gemm.name: gemm.estimate(*size) for gemm in eligible if gemm.estimate}
        lowest = sorted(estimates, key=estimates.__getitem__)[:PROMISING]
        promising = [name for name in lowest if estimates[name] < HOPELESS * estimates[lowest[0]]]
        return [gemm for gemm in eligible if gemm.name in promising or not gemm.estimate]

    def measure(self, row_counts: Iterable[int]) -> None:
        """Add these row counts to `times`. No vendor kernel is timed. Call `compile_for` first, to save time."""
        weights = self._weights()
        for count in row_counts:
            self.times[count] = self._fastest(count, weights)
            if self.shape.precision in CODE_BITS:
                torch.cuda.empty_cache()  # A graph leaves its scratch behind, which torch cannot free during a capture.
        torch.cuda.empty_cache()

    def add_vendor(self, row_counts: Iterable[int]) -> None:
        """Time the vendor's BLAS at row counts that have been measured. Ours are timed again, at the same clocks."""
        if self.shape.precision in CODE_BITS:  # BLAS cannot read packed weights.
            return
        weights = self._weights()
        unpanelled = [weight.matrix[:, : self.shape.depth] for weight in weights if isinstance(weight, Int8Weight)]
        for count in row_counts:
            batch = self._batch(count)
            launches = {name: self._launches(self._candidates[name], batch, weights) for name in self.times[count]}
            # In int8 the vendor's time is only for comparison: it is the bare product, on weights not in panels.
            if isinstance(batch.x, Int8Rows):
                launches[vendor.BLAS.name] = [partial(torch._int_mm, batch.x.values, weight.T) for weight in unpanelled]
            else:
                launches[vendor.BLAS.name] = self._launches(vendor.BLAS, batch, weights)
            self.times[count] = fastest_of_each_source(launches)
            torch.cuda.empty_cache()

    def _fastest(self, count: int, weights: Sequence[Weight]) -> Times:
        batch = self._batch(count)
        agreeing = self._agreeing([gemm.name for gemm in self.worth_timing(count)], batch, weights[0])
        times = fastest_of_each_source(
            {name: self._launches(self._candidates[name], batch, weights) for name in agreeing}
        )
        if _may_decode_in_planes(self.shape, count):  # Two planes take a kernel of their own.
            decode_step = self._batch(count // 2, planes=2)
            if self._agreeing(times, decode_step, weights[0]) != list(times):
                return self._fastest(count, weights)
        return times

    def _agreeing(self, names: Iterable[str], batch: _Batch, weight: Weight) -> list[str]:
        """Return those of the named candidates that give the reference's bits, and drop the others."""

        def output_bytes(candidate: Candidate) -> Tensor:
            out = batch.out.clone()
            candidate.run(batch.x, weight, None, out, self.shape.epilogue, batch.rows)
            return out.view(torch.uint8)

        expected = output_bytes(self._reference)
        agreeing = []
        for name in names:
            try:
                actual = output_bytes(self._candidates[name])
            except torch.OutOfMemoryError:
                raise
            except Exception as error:
                self._drop(name, f"failed ({describe_briefly(error)})", batch)
                continue
            if torch.equal(actual, expected):
                agreeing.append(name)
            else:
                self._drop(name, f"lacks the bits of {self._reference.name}", batch)
        return agreeing

    def _drop(self, name: str, fault: str, batch: _Batch) -> None:
        dropped = Dropped(name, f"{fault} on {self.shape}, {len(batch.x)} rows")
        if name == self._reference.name:
            raise RuntimeError(f"a second run of {name} {dropped.problem}")
        del self._candidates[name]
        dropped.remove_from(self.times)
        self._on_drop(dropped)

    def _launches(self, candidate: Candidate, batch: _Batch, weights: Sequence[Weight]) -> Launches:
        _, epilogue, columns, depth = self.shape
        enough = weights[: max(2, TIMED_PRODUCTS // (len(batch.x) * columns * depth))]
        return [partial(candidate.run, batch.x, weight, None, batch.out, epilogue, batch.rows) for weight in enough]

    def _weights(self) -> list[Weight]:
        precision, _, columns, depth = self.shape
        if precision in CODE_BITS:
            return self._packed_weights(cast(PackedFormat, precision))
        int8 = precision == "int8"
        copies = min(MAX_COPIES, -(-ROTATED_BYTES // (columns * depth * (1 if int8 else 2))))
        pack = self.platform.pack_int8 if int8 else self.platform.pack
        return [pack(_random(self.platform, columns, depth) * depth**-0.5) for _ in range(copies)]

    def _packed_weights(self, format: PackedFormat) -> list[Weight]:
        """A shape's key has no group size, so these have the format's usual one."""
        _, _, columns, depth = self.shape
        copies = min(MAX_COPIES, -(-8 * ROTATED_BYTES // (columns * depth * CODE_BITS[format])))
        group_size = {"fp8": depth, "int4": 128, "nvfp4": 16}[format]
        generator = torch.Generator(self.platform.device.torch_device)
        return [
            random_packed(format, (columns, depth), group_size, True, depth**-0.5, generator) for _ in range(copies)
        ]

    def _batch(self, count: int, planes: int = 1) -> _Batch:
        precision, epilogue, columns, depth = self.shape
        rows = replace(_rows(self.platform, _live_rows(count)), planes=planes)
        source = _random(self.platform, count, depth)
        x = self.platform.kernels.quantise(source, rows) if precision == "int8" else source
        if epilogue == "partial":
            return _Batch(x, rows, source.new_ones(count * planes, columns, dtype=torch.int32))
        out = _random(self.platform, count, columns // 2 if epilogue == "swiglu" else columns)
        return _Batch(x, rows, out.float() if epilogue == "add" else out)


def compile_for(tuners: Iterable[GemmTuner], row_counts: Sequence[int]) -> None:
    """Compile, side by side, all that these tuners will time."""
    precompile(
        (gemm, tuner.shape.epilogue, planes)
        for tuner in tuners
        for count in row_counts
        for planes in ((1, 2) if _may_decode_in_planes(tuner.shape, count) else (1,))
        for gemm in tuner.worth_timing(count)
    )


def time_attention(platform: Platform, heads: int, kv_heads: int, dim: int, count: int) -> tuple[str, Times]:
    """Time attention for `count` rows of a long bidirectional state. Return the shape's key and the times."""
    q = _random(platform, count, heads, dim)
    rows = _rows(platform, count)
    kv = KVCache(*_random(platform, 2, kv_heads, ATTENTION_KEYS, dim))
    spans = rows.count.new_tensor([Span(0, ATTENTION_KEYS, NONE, causal=False)])
    ours = platform.kernels.attention
    kernels = {"triton": ours.ours if isinstance(ours, vendor.AttentionChoice) else ours, "vendor": vendor.attention}
    times = {}
    for name, kernel in kernels.items():
        run = partial(kernel, q, kv, q, dim**-0.5, spans, rows)
        run()
        times[name] = round(median(_microseconds(run) for _ in range(FINAL_ROUNDS)), 1)
    return vendor.attention_shape(q, kv), times


def fastest_of_each_source(launches: Mapping[str, Launches]) -> Times:
    timers = {name: _timer(calls) for name, calls in launches.items()}
    # The candidates are timed in both orders, because the clocks fall as the GPU heats up.
    forward, backward = ({name: timers[name]() for name in order} for order in (timers, reversed(timers)))
    ranked = sorted(timers, key=lambda name: forward[name] + backward[name])
    sources = [
        [name for name in ranked if name.split()[0] == source]
        for source in sorted({name.split()[0] for name in ranked})
    ]
    finalists = [name for names in sources for name in names[:FINALISTS]]
    # The finalists are interleaved, so that drifting clocks affect them all alike.
    rounds = [{name: timers[name]() for name in finalists} for _ in range(FINAL_ROUNDS)]
    times = {name: round(median(timed[name] for timed in rounds), 1) for name in finalists}
    return {best: times[best] for best in (min(names[:FINALISTS], key=times.__getitem__) for names in sources)}


def _timer(launches: Launches) -> Callable[[], float]:
    """Return a function that measures the microseconds of one launch. A graph keeps the host's time out of it."""
    graph = torch.cuda.CUDAGraph()
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):  # torch.cuda.graph would empty the allocator's cache each time.
        # The warm-up is on this stream because hipBLASLt makes a handle for each stream, and cannot during a capture.
        launches[0]()
        stream.synchronize()
        graph.capture_begin()
        try:
            for launch in launches:
                launch()
        finally:
            graph.capture_end()
    graph.replay()
    return lambda: _microseconds(graph.replay) / len(launches)


def _microseconds(work: Callable[[], object]) -> float:
    start = torch.cuda.Event(enable_timing=True)
    end = torch.cuda.Event(enable_timing=True)
    start.record()
    work()
    end.record()
    end.synchronize()
    return float(start.elapsed_time(end)) * 1e3


def _may_decode_in_planes(shape: GemmShape, count: int) -> bool:
    return shape.precision == "int8" and count <= DECODE_ROWS


def _live_rows(count: int) -> int:
    """A batch is half a chunk short of its bucket on average, and some tiles then have less to do."""
    return count - CHUNK // 2 if count > CHUNK else count


def _random(platform: Platform, *shape: int) -> Tensor:
    return platform.empty(*shape).normal_()  # Zeros would draw less power, and so run faster than real data.


def _rows(platform: Platform, count: int) -> Rows[Tensor]:
    chunks = [Chunk(start, min(CHUNK, count - start), span=0, offset=start) for start in range(0, count, CHUNK)]
    on_device = partial(torch.tensor, dtype=torch.int32, device=platform.device.torch_device)
    return Rows(on_device([count]), on_device(chunks))
