"""The format of the results file. A run fills it in part by part, so any part may be missing.

The fields' names are the file's keys. A field that is renamed must keep its key as an alias.
"""

import json
import logging
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from oneread.errors import first_fault
from oneread.storage import writing

log = logging.getLogger(__name__)


class _Record(BaseModel):
    model_config = ConfigDict(allow_inf_nan=False)


class Timing(_Record):
    calls: int
    p50_ms: float
    p90_ms: float
    max_ms: float


class KernelTime(_Record):
    launches: int
    us: float


class Profile(_Record):
    """The device's time for one call, or for one decode step."""

    computed_tokens: int
    gemm_ms: float
    attention_ms: float
    other_ms: float
    idle_ms: float  # the gaps between the first kernel and the last
    other_us_per_token: float
    kernels: dict[str, KernelTime]


class Decoding(_Record):
    thoughts: Annotated[int, Field(gt=0)]  # the number that were sent at once
    context_tokens: int  # the length of a thought's prompt
    generated_tokens: int
    whole_tokens_per_s: float  # This covers the whole calls, including their prefills and both readouts.
    # These two cover the decode steps that included every thought, and are None if there were no such steps.
    step: Timing | None = None
    step_tokens_per_s: float | None = None


class TimelineStep(_Record):
    """The time that one call spends in a function, apart from any functions in it that are steps of their own."""

    start_ms: float  # since the request was sent
    thread: str
    function: str
    timing: Timing


class RequestRate(_Record):
    via: Literal["engine", "http"]
    clients: Annotated[int, Field(gt=0)]
    requests_per_s: Annotated[float, Field(gt=0)]
    latency: Timing


class Row(_Record):
    """The figures of one workload."""

    name: str
    tokens: int | None = None
    computed_tokens: int | None = None  # the tokens that did not come from the prefix cache
    warm: bool = False  # This is true if the timed calls found their state in the prefix cache.
    experts_used: list[float] | None = None  # each layer's share of its routed experts, in one request
    refusal: str | None = None
    timings: dict[str, Timing] = {}
    projections_ratio: float | None = None  # On a CPU: the median of a request's time over the next projections' time
    decoding: Decoding | None = None
    profile: Profile | None = None
    timeline: list[TimelineStep] | None = None
    request_rates: list[RequestRate] | None = None
    peak_memory_gib: float | None = None


class Level(_Record):
    """The throughput with one number of concurrent clients."""

    via: Literal["engine", "http"]
    clients: Annotated[int, Field(gt=0)]
    requests: int
    requests_per_s: float
    tokens_per_s: int


class UnderLoad(_Record):
    """Short requests beside bulk clients. A request that got a 529 counts as refused, and is not timed."""

    name: str
    clients: Annotated[int, Field(gt=0)]
    small_model: str | None = None  # the second model, if the short requests went to one
    short: Timing | None = None  # This is None if every short request was refused.
    short_refused: int
    bulk_refused: int
    bulk_alone_per_s: Annotated[float, Field(gt=0)]
    bulk_beside_per_s: float
    longest_step_ms: float | None = None  # the longest that the scheduler was seen to go without a pause


class TableRate(_Record):
    """A table's rows a second, from file to file, and the engine's rate on such rows from concurrent clients."""

    rows: Annotated[int, Field(gt=0)]
    rows_per_s: Annotated[float, Field(gt=0)]
    engine_requests_per_s: Annotated[float, Field(gt=0)]


class Startup(_Record):
    """The time from launching a process to its first answer, and the time to read its weights and do nothing else."""

    files_gib: float
    read: Timing
    first: Timing
    second: Timing


class LoadOutcomes(_Record):
    """How many of the load clients' requests had each outcome, and how long /health took meanwhile."""

    outcomes: dict[str, int]
    health: Timing


class Soak(_Record):
    seconds: float
    mischief: LoadOutcomes
    memory: list[dict[str, int]]


class Conditions(_Record):
    """The conditions that the engine reports. For another server, only the model and the device are known."""

    model_config = ConfigDict(extra="allow")

    model: str
    device: str
    dummy_weights: bool | None = None
    dtype: str | None = None
    quantization: str | None = None
    kernels: dict[str, str] = {}
    versions: dict[str, str] = {}


class Results(_Record):
    format: Literal["oneread-bench"]
    format_version: Literal[1]
    date: str
    name: str = "oneread"  # The report gives the measured system this name.
    url: str | None = None
    commit: str | None = None  # the commit of the benchmark suite
    host: dict[str, Any] = {}
    conditions: Conditions
    startup_s: float | None = None
    weights_gib: float | None = None
    baseline_versions: Mapping[str, str | None] = {}
    baseline_precisions: dict[str, str] = {}  # A baseline that is not listed ran in the engine's dtype.
    workloads: list[Row] = []
    throughput: list[Level] = []
    under_load: list[UnderLoad] = []
    table: TableRate | None = None
    startup_from_disk: Startup | None = None
    soak: Soak | None = None

    @classmethod
    def read(cls, path: Path) -> "Results":
        try:
            return cls.model_validate(json.loads(path.read_bytes()))
        except ValidationError as error:
            fault = first_fault(error)
            problem = f"{fault.path or 'the whole'}: {fault.problem}"
        except (ValueError, RecursionError) as error:
            problem = f"it is not JSON: {error}"
        raise ValueError(f"{path} is not a results file that this oneread reads ({problem})")


@dataclass(frozen=True)
class Recorder:
    """Saves the results after each new figure, so that a failure loses no earlier one."""

    results: Results
    path: Path | None

    def row(self, name: str) -> Row:
        if all(row.name != name for row in self.results.workloads):
            self.results.workloads.append(Row(name=name))
        return next(row for row in self.results.workloads if row.name == name)

    def timed(self, name: str, **timings: Timing) -> None:
        self.row(name).timings |= timings
        for kind, timing in timings.items():
            self.save(f"{name}, {kind}: {timing}")

    def level(self, level: Level) -> None:
        self.results.throughput.append(level)
        self.save(f"throughput: {level}")

    def save(self, message: str) -> None:
        log.info("%s", message)
        if self.path:
            with writing(self.path) as draft:
                draft.write_text(self.results.model_dump_json(indent=2, exclude_none=True) + "\n", "utf-8")
