"""The parts that time something else on the engine's model and workloads. On a GPU, the engine must be closed."""

import logging
from pathlib import Path
from tempfile import TemporaryDirectory

from oneread.bench import llama_cpp
from oneread.bench.baseline import Baseline
from oneread.bench.projections import time_projections
from oneread.bench.run import Run
from oneread.bench.timing import time_calls
from oneread.bench.workloads import SHORT
from oneread.engine import BaselineModel

log = logging.getLogger(__name__)


def time_projections_alone(run: Run) -> None:
    int8 = run.recorder.results.conditions.quantization == "int8"
    for workload in run.with_baselines():
        timing = time_projections(BaselineModel(run.engine), run.tokens(workload), int8)
        run.recorder.timed(workload.name, projections=timing)


def time_llama_cpp(run: Run) -> None:
    """Each of a request's trees is one prompt. llama.cpp gets Q8_0 beside int8, and BF16 beside the rest."""
    results = run.recorder.results
    precision: llama_cpp.Precision = "Q8_0" if results.conditions.quantization else "BF16"
    results.baseline_precisions["llama.cpp"] = precision
    with TemporaryDirectory() as folder:
        path = Path(folder, "model.gguf")
        llama_cpp.write_gguf(BaselineModel(run.engine), precision, path)
        for workload in run.with_baselines():
            timing, build = llama_cpp.time_prompts(path, run.computed_lengths(workload))
            results.baseline_versions = {**results.baseline_versions, "llama.cpp": build}
            run.recorder.timed(workload.name, **{"llama.cpp": timing})


def time_transformers(run: Run) -> None:
    workloads = run.with_baselines()
    if not workloads:
        return
    if not BaselineModel(run.engine).reads_last_tokens:
        log.warning("There is no figure for transformers, whose baseline reads only the last token of a prompt.")
        return
    versions = Baseline.versions()
    results = run.recorder.results
    results.baseline_versions = {**results.baseline_versions, **versions}
    has_delta_net = BaselineModel(run.engine).has_delta_net
    if run.engine.core.platform.is_gpu and has_delta_net and versions["fla-core"] is None:
        log.warning("fla-core is not installed, so transformers will be slower than it can be.")
    if run.engine.core.platform.is_gpu:
        baseline = Baseline(run.engine)
    else:
        baseline = Baseline.in_faster_dtype(run.engine, next(SHORT.requests()))
    results.baseline_precisions["transformers"] = str(baseline.dtype).removeprefix("torch.")
    for workload in workloads:
        run.recorder.timed(workload.name, transformers=time_calls(baseline.respond, workload.requests()))
