"""Starting one model, or several that share a device.

Each stage is done for every model before the next begins, and all on the calling thread. So every checkpoint is checked
before any weights load, tuning has the GPU to itself, no graph is captured while another model runs, and the memory
that is left for requests is measured once nothing more will be allocated.
"""

import logging
import time
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import replace

from oneread.errors import StartupError
from oneread.platforms import Platform, select_platform
from oneread.platforms.group import place_ranks, prepare_runtime
from oneread.platforms.host import end_own_openmp_threads, return_freed_memory, reuse_large_blocks

from .config import EngineConfig
from .core import EngineCore
from .info import ModelInfo
from .loading import Model
from .model.checkpoint import Checkpoint
from .model.footprint import DECODED_SHARE, check_memory_together
from .model.shard import why_ranks_change_bits
from .parallel.messages import LoadSettings
from .parallel.worker_group import WorkerGroup
from .runner.memory import MemoryBudget
from .runner.memory_plan import MemoryNeeds, MemoryPlan
from .runner.model_runner import ModelRunner
from .runner.sizing import MemoryShare
from .scheduler.loop import SchedulerLoop
from .tuning import tune_at_first_start

# A larger micro-batch is no faster on a CPU. Its activations are too large for malloc to keep, and so take new pages.
CPU_MICRO_BATCH = 1024
CPU_PICTURE_CACHE = 64 * 2**20  # bytes

log = logging.getLogger(__name__)


def start_cores(config: EngineConfig, others: Sequence[str] = ()) -> list[EngineCore]:
    """Start the config's model, and the `others` beside it with the same settings."""
    started = time.monotonic()
    ranks = config.tensor_parallel_size
    if others:
        config.check_suits_several_models()
    prepare_runtime(ranks)
    platform = select_platform(*config.platform_options)
    platform.cap_memory(config.gpu_memory_utilization)
    if ranks > 1 and config.deterministic and (problem := why_ranks_change_bits(platform)):
        raise StartupError(f"{ranks} ranks cannot give one device's bits: {problem}, or pass --no-deterministic.")
    placement = place_ranks(platform.device, ranks)
    checkpoints = [Checkpoint.open(model, config.revision) for model in (config.model, *others)]
    models = [Model.open(checkpoint, platform, config.load_format, ranks, config.weights) for checkpoint in checkpoints]
    if others and config.weights == "auto" and not config.quantization:
        models = _packed_if_crowded(models, platform)
    needs = _memory_needs(models, platform, config)
    if others:
        least = [need.device_bytes(embedding_on_host=platform.is_gpu) for need in needs]
        check_memory_together([checkpoint.name for checkpoint in checkpoints], least, platform)
    infos = [ModelInfo.of(model, platform, config) for model in models]
    for model, info in zip(models, infos, strict=True):
        info.announce()
        tune_at_first_start(config, model.config, platform, model.keeps_packed)

    workers = WorkerGroup(placement, platform) if placement else None
    plans = _memory_plans(needs, platform, config.max_num_batched_tokens)
    weights = [need.device_bytes(plan.embedding_on_host) for need, plan in zip(needs, plans, strict=True)]
    load_settings = LoadSettings(
        checkpoints[0],
        config.load_format,
        config.platform_options,
        config.max_thoughts,
        "packed" if models[0].keeps_packed else "decoded",
        config.gpu_memory_utilization,
        plans[0],
    )
    with workers.starting(load_settings) if workers else nullcontext():
        runners = [
            _load(model, platform, config, workers, MemoryShare(len(models), sum(weights[index + 1 :])), plans[index])
            for index, model in enumerate(models)
        ]
        if not platform.is_gpu:
            return_freed_memory()  # The last weights have left gaps in the heap.
            reuse_large_blocks()
        budgets = [MemoryBudget.measure(runner, runners) for runner in runners]
    loop = SchedulerLoop()
    cores = []
    for model, info, runner, budget in zip(models, infos, runners, budgets, strict=True):
        if others:
            log.info("%s is loaded.", info.name)
        cores.append(EngineCore(config, model, info, platform, runner, budget, loop, workers))
        figures = time.monotonic() - started, len(runner.executor.graphs), budget.tree_tokens()
        log.info("Ready in %.1f s, with %d graphs and room for %d tokens.", *figures)
    if not platform.is_gpu:
        end_own_openmp_threads()  # From here on, the scheduler's thread runs the kernels.
    return cores


def model_name(model: str) -> str:
    """The name that responses will give. No weights are read or downloaded."""
    return Checkpoint.open(model, None).name


def _packed_if_crowded(models: list[Model], platform: Platform) -> list[Model]:
    """Apply the default of --weights to the models' sum."""
    decoded = sum(replace(model, keeps_packed=False).loaded_bytes(platform) for model in models)
    if decoded <= DECODED_SHARE * platform.free_memory():
        return models
    return [replace(model, keeps_packed=model.config.quantization_config is not None) for model in models]


def _memory_needs(models: Sequence[Model], platform: Platform, config: EngineConfig) -> list[MemoryNeeds]:
    settings = (not config.enforce_eager, config.prefix_cache_bytes, config.max_thoughts, config.tensor_parallel_size)
    return [model.memory_needs(platform, *settings) for model in models]


def _memory_plans(needs: Sequence[MemoryNeeds], platform: Platform, max_rows: int) -> list[MemoryPlan]:
    """Each model plans for its own weights, and an equal part of what all the weights leave free."""
    if not platform.is_gpu:
        plan = MemoryPlan.roomy(min(max_rows, CPU_MICRO_BATCH), graphs=False)
        return [replace(plan, picture_cache_bytes=CPU_PICTURE_CACHE) for _ in needs]
    part = (platform.free_memory() - sum(need.weight_bytes for need in needs)) // len(needs)
    return [need.plan(need.weight_bytes + part, max_rows) for need in needs]


def _load(
    model: Model,
    platform: Platform,
    config: EngineConfig,
    workers: WorkerGroup | None,
    share: MemoryShare,
    plan: MemoryPlan,
) -> ModelRunner:
    return model.load(
        platform,
        max_rows=config.max_num_batched_tokens,
        graphs=platform.is_gpu and not config.enforce_eager,
        cache_bytes=config.prefix_cache_bytes,
        max_thoughts=config.max_thoughts,
        workers=workers,
        share=share,
        plan=plan,
    )
