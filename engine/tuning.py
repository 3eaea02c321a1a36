"""Tuning for a model on this GPU, at a first start or by `oneread tune`. It needs the config, but no weights."""

import logging
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain

from tqdm import tqdm

from oneread.errors import StartupError, describe_briefly
from oneread.platforms import Platform, select_platform
from oneread.platforms.first_start import coarse_row_counts, tune_once
from oneread.platforms.gemms import Gemms
from oneread.platforms.tuned_ops import TunedOp
from oneread.platforms.tuning import GemmTuner, compile_for, time_attention
from oneread.platforms.tuning_ops import time_op
from oneread.platforms.tuning_table import TuningTable

from .batching.buckets import make_buckets
from .config import EngineConfig
from .model.checkpoint import Checkpoint
from .model.config import DecoderConfig
from .model.decoder import check_fit
from .model.footprint import keeps_packed
from .model.gemm_shapes import gemm_shapes
from .model.shard import check_split, rank_config
from .model.vision_config import VisionConfig
from .tuning_calls import TypicalCalls

DECODE_ROWS = (8, 64)
SMALL_DECODE_ROWS = 16  # A decode step of a few thoughts is far smaller than any bucket, and suits other GEMM tiles.

log = logging.getLogger(__name__)


def tune_at_first_start(config: EngineConfig, decoder: DecoderConfig, platform: Platform, packed: bool) -> None:
    """Tune the shapes that no table has. Call it before any weight is loaded, and before the other ranks start."""
    gemms = platform.kernels.linear
    if not isinstance(gemms, Gemms):
        return
    shapes = gemm_shapes(decoder, platform.quantization, config.tensor_parallel_size, packed)
    if config.tune:
        # Later starts use this table whatever their flags, so it covers at least the default's batches.
        max_rows = max(config.max_num_batched_tokens, EngineConfig.max_num_batched_tokens)
        tune_once(gemms, platform.device, config.platform_options, shapes, _row_counts(max_rows))
    gemms.precompile(shapes, _row_counts(config.max_num_batched_tokens))


def tune(config: EngineConfig) -> Iterator[TuningTable]:
    """Time each candidate kernel at each of the model's shapes. Yield the table as it grows, for the caller to store.

    The vendor's kernels come last, because their libraries may end the process when they fail.
    """
    platform = select_platform(config.platform, config.kernels, config.dtype, config.quantization)
    checkpoint = Checkpoint.open(config.model, config.revision)
    decoder = checkpoint.parse(DecoderConfig, "config.json")
    gemms = platform.kernels.linear
    if not isinstance(gemms, Gemms):
        raise StartupError("there is nothing to tune: these kernels have one way to do each op")
    ranks = config.tensor_parallel_size
    check_fit(decoder, platform)
    check_split(decoder, platform, ranks)
    max_rows = config.max_num_batched_tokens
    row_counts = _row_counts(max_rows)
    platform.cap_memory(config.gpu_memory_utilization)
    packed = keeps_packed(config.weights, decoder, None, platform, ranks)
    shapes = gemm_shapes(decoder, platform.quantization, ranks, packed)
    tuners = [GemmTuner(platform, gemms.candidates_for(shape), shape) for shape in shapes]
    table = TuningTable(device=platform.device.table_names[0])
    compile_for(tuners, row_counts)
    for tuner in tuners:
        tuner.measure(_with_progress(row_counts, str(tuner.shape)))
        table.shapes[str(tuner.shape)] = tuner.times
        yield table
    shard = rank_config(decoder, ranks)
    has_tower = checkpoint.json("config.json").get("vision_config")
    calls = TypicalCalls(shard, checkpoint.parse(VisionConfig, "config.json") if has_tower else None, platform)
    for op, counts in calls.ops(coarse_row_counts(_bucket_rows(max_rows)), DECODE_ROWS).items():
        if isinstance(kernel := getattr(platform.kernels, op), TunedOp):
            table.shapes |= time_op(kernel, chain.from_iterable(map(getattr(calls, op), _with_progress(counts, op))))
            yield table
    for tuner in tuners:
        try:
            tuner.add_vendor(_with_progress(_bucket_rows(max_rows), f"{tuner.shape}, vendor"))
        except Exception as error:
            log.warning("The vendor's BLAS could not be timed on %s: %s", tuner.shape, describe_briefly(error))
        table.shapes[str(tuner.shape)] = tuner.times
        yield table
    try:
        name, times = time_attention(
            platform, shard.num_attention_heads, shard.num_key_value_heads, shard.head_dim, max_rows
        )
    except Exception as error:
        log.warning("Attention could not be compared with the vendor's: %s", describe_briefly(error))
    else:
        table.shapes[name] = {max_rows: times}
        yield table


def _row_counts(max_rows: int) -> list[int]:
    return [SMALL_DECODE_ROWS, *_bucket_rows(max_rows)]


def _bucket_rows(max_rows: int) -> list[int]:
    return [bucket.rows for bucket in make_buckets(max_rows)]


def _with_progress(row_counts: Sequence[int], title: str) -> Iterable[int]:
    return tqdm(row_counts, title, leave=False, disable=None)
