"""Gathering results files and published figures into series, which the report and the charts compare."""

import tomllib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from importlib import resources
from typing import NamedTuple, TypeVar

from oneread.engine import batch_invariant

from .results import Decoding, Level, Results, Row, Timing, UnderLoad
from .workloads import OVER_HTTP

Key = TypeVar("Key", str, int)
# The report's words for those of a row's timings that are not its main figure.
OTHER_TIMINGS = {
    "http_outside_engine": "ms that HTTP adds",
    "short_beside": "ms of text-1 beside it",
    "decode_alone": "ms to decode its file alone",
    "as_text": "ms of text with as many tokens",
    "outside_device": "ms outside the device",
    "http_repeated": "ms when repeated, over HTTP (warm)",
    "with_head": "ms in the scheduler, with the decision head",
    "without_head": "ms in the scheduler, without the decision head",
    "http_untraced": "ms over HTTP",
    "http_traced": "ms over HTTP while traced for the timeline",
}


class System(NamedTuple):
    """The system that a figure measures. Each is a column of the report."""

    name: str
    precision: str | None
    device: str
    published: bool = False

    def __str__(self) -> str:
        return ", ".join(
            filter(None, (self.name, self.precision, self.device, "published" if self.published else None))
        )


class Figure(NamedTuple):
    value: float | None  # The charts plot the value, and the report prints the text.
    text: str


@dataclass
class Series:
    """All the figures of one model on one system."""

    model: str
    system: System
    source: str | None = None  # Only published figures have a source.
    latency: dict[str, Figure] = field(default_factory=dict)  # ms, by workload
    throughput: dict[int, Figure] = field(default_factory=dict)  # tokens/s, by the number of clients
    # These two are by workload, and cover only the time in which all its thoughts were decoding.
    steps: dict[str, Figure] = field(default_factory=dict)  # ms a decode step
    decoding: dict[str, Figure] = field(default_factory=dict)  # tokens/s
    others: dict[str, str] = field(default_factory=dict)  # text, by label


def gather(runs: Sequence[Results]) -> list[Series]:
    """Runs of one model on one system make one series. Where two have the same figure, the later run's stands."""
    found: dict[tuple[str, System], Series] = {}

    def series(run: Results, name: str, precision: str | None) -> Series:
        key = run.conditions.model.rpartition("/")[2], System(name, precision, run.conditions.device)
        return found.setdefault(key, Series(*key))

    for run in runs:
        _add_run(series(run, f"{run.name} over HTTP" if run.url else run.name, precision_of(run)), run)
    for run in runs:  # The baselines' columns come after those of all the runs themselves.
        for row in run.workloads:
            if "projections" in row.timings:
                series(run, "projections alone", precision_of(run)).latency[row.name] = _timing(row, "projections")
            for name in ("transformers", "llama.cpp"):
                if name in row.timings:
                    precision = _short(run.baseline_precisions.get(name, run.conditions.dtype))
                    series(run, name, precision).latency[row.name] = _timing(row, name)
    return [*found.values(), *_published(list(found.values()))]


def precision_of(run: Results) -> str | None:
    precision = run.conditions.quantization or _short(run.conditions.dtype)
    return precision if batch_invariant(run.conditions.kernels) else f"{precision} with vendor kernels"


def _short(dtype: str | None) -> str | None:
    return {"bfloat16": "bf16", "float32": "fp32"}.get(dtype or "", dtype)


def _add_run(series: Series, run: Results) -> None:
    via = "http" if run.url else "engine"
    for row in run.workloads:
        main = "http" if row.name == OVER_HTTP.name else via
        if main in row.timings:
            series.latency[row.name] = _timing(row, main)
        elif row.refusal:
            series.latency[row.name] = Figure(None, "refused")
        if main != via and via in row.timings:
            series.others[f"{row.name}: ms in process"] = _timing(row, via).text
        if row.decoding:
            _add_decoding(series, row.name, row.decoding)
        for kind, words in OTHER_TIMINGS.items():
            if kind in row.timings:
                series.others[f"{row.name}: {words}"] = _timing(row, kind).text
        if row.projections_ratio:
            series.others[f"{row.name}: time over the projections' time, by turns"] = f"{row.projections_ratio:.2f}"
        _add_request_rates(series, row)
        if row.experts_used:  # The last layer's experts get only the tokens that are read out.
            *earlier, last = row.experts_used
            series.others[f"{row.name}: share of the experts used in a layer"] = (
                f"{min(earlier, default=last):.0%} to {max(earlier, default=last):.0%}, and {last:.0%} in the last"
            )
        if row.profile:
            kinds = row.profile.gemm_ms, row.profile.attention_ms, row.profile.other_ms
            series.others[f"{row.name}: device ms in GEMMs + attention + the rest"] = " + ".join(map(number, kinds))
            series.others[f"{row.name}: the rest, in microseconds a token"] = number(row.profile.other_us_per_token)
    for level in run.throughput:
        if level.via == via:
            series.throughput[level.clients] = _rate(level)
        else:
            series.others[f"tokens/s over HTTP, {level.clients} clients"] = _rate(level).text
    for load in run.under_load:
        _add_load(series, load)
    if table := run.table:
        share = table.rows_per_s / table.engine_requests_per_s
        series.others[f"a table of {table.rows:,} rows against the engine's throughput: rows/s"] = (
            f"{number(table.rows_per_s)} against {number(table.engine_requests_per_s)} ({share:.0%})"
        )
    if startup := run.startup_from_disk:
        series.others["start-up from disk: s, the first"] = percentiles(startup.first, 1e-3)
        series.others["start-up from disk: s, the second"] = percentiles(startup.second, 1e-3)
        series.others["start-up from disk: s to read the files"] = percentiles(startup.read, 1e-3)
    if run.soak:
        outcomes = run.soak.mischief.outcomes
        health = run.soak.mischief.health
        counts = ", ".join(f"{count:,} {outcome}" for outcome, count in outcomes.items())
        series.others["soak (states repeat): outcomes"] = f"{counts}, in {run.soak.seconds:g} s"
        series.others["soak: ms of /health"] = f"{percentiles(health)}, longest {number(health.max_ms)}"


def _add_request_rates(series: Series, row: Row) -> None:
    rates = {rate.via: rate for rate in row.request_rates or ()}
    for rate in rates.values():
        where = f"{'over HTTP' if rate.via == 'http' else 'in process'}, {rate.clients} clients"
        share = (
            f" ({rate.requests_per_s / rates['engine'].requests_per_s:.0%})"
            if rate.via == "http" and "engine" in rates
            else ""
        )
        series.others[f"{row.name}: requests/s {where}"] = number(rate.requests_per_s) + share
        series.others[f"{row.name}: ms {where}"] = percentiles(rate.latency)


def _add_load(series: Series, load: UnderLoad) -> None:
    short = load.short
    where = f" on {load.small_model}" if load.small_model else ""
    latency = f"{percentiles(short)}, longest {number(short.max_ms)}, of {short.calls}" if short else "all refused"
    figures = {
        f"ms of tokens-256{where} under load": latency,
        "the bulk's share of its throughput alone": f"{load.bulk_beside_per_s / load.bulk_alone_per_s:.0%}",
        "529s to tokens-256 + to the bulk": f"{load.short_refused:,} + {load.bulk_refused:,}",
    }
    if load.longest_step_ms is not None:
        figures["ms of the scheduler's longest step"] = number(load.longest_step_ms)
    series.others |= {f"{load.name}: {words}": text for words, text in figures.items()}


def _add_decoding(series: Series, name: str, decoding: Decoding) -> None:
    step = decoding.step
    rate = decoding.step_tokens_per_s
    if step and rate:
        series.steps[name] = Figure(step.p50_ms, percentiles(step))
        series.decoding[name] = Figure(rate, number(rate))
    else:
        series.steps[name] = Figure(None, "never all at once")
        series.decoding[name] = series.steps[name]
    series.others[f"{name}: tokens/s over the whole calls"] = number(decoding.whole_tokens_per_s)


def number(value: float) -> str:
    return f"{value:,.{0 if value >= 100 else 1 if value >= 10 else 2}f}"


def percentiles(timing: Timing, scale: float = 1) -> str:
    return f"{number(timing.p50_ms * scale)} / {number(timing.p90_ms * scale)}"


def _timing(row: Row, kind: str) -> Figure:
    timing = row.timings[kind]
    computed = "" if row.computed_tokens is None else f", {row.computed_tokens:,} tokens computed"
    warmth = f" (warm{computed})" if row.warm else ""
    return Figure(timing.p50_ms, percentiles(timing) + warmth)


def _rate(level: Level) -> Figure:
    return Figure(level.tokens_per_s, f"{level.tokens_per_s:,}")


def _published(measured: Sequence[Series]) -> Iterator[Series]:
    """The published figures that have a measured one to be compared with."""
    for entry in tomllib.loads((resources.files(__package__) / "published.toml").read_text("utf-8"))["published"]:
        peers = [series for series in measured if series.model == entry["model"]]
        figures = (
            _beside(entry.get("ms", {}), (peer.latency for peer in peers)),
            _beside(entry.get("tokens_per_s", {}), (peer.throughput for peer in peers)),
            _beside(entry.get("step_ms", {}), (peer.steps for peer in peers)),
            _beside(entry.get("decoded_per_s", {}), (peer.decoding for peer in peers)),
        )
        if any(figures):
            system = System(entry["name"], entry["precision"], entry["device"], published=True)
            yield Series(entry["model"], system, entry["source"], *figures)


def _beside(published: Mapping[str, float], measured: Iterable[Mapping[Key, Figure]]) -> dict[Key, Figure]:
    keys = {str(key): key for figures in measured for key in figures}
    return {keys[name]: Figure(value, f"{value:,}") for name, value in published.items() if name in keys}
