"""From a checkpoint to a model runner that is warmed up. Checks that need no weights come before the download."""

import logging
import math
from dataclasses import dataclass, replace
from functools import cache, partial

import torch
from torch import Tensor

from oneread.errors import StartupError
from oneread.platforms import Platform

from .families.family import Family, HeadSpec, head_of
from .families.registry import open_family, with_base
from .families.unsupported import refuse_unsupported_checkpoint
from .model.adapter import Adapter
from .model.checkpoint import INDEX, Checkpoint
from .model.config import DecoderConfig, Shape
from .model.contents import Contents
from .model.decoder import Decoder, check_fit
from .model.footprint import (
    WeightsName,
    bytes_per_row,
    check_memory,
    embedding_bytes,
    head_bytes,
    in_units,
    keeps_packed,
    loaded_bytes,
)
from .model.layers import LMHead
from .model.matrices import Matrix, decoded
from .model.processor_config import check_processors
from .model.schemes import declared_schemes
from .model.shard import check_split, rank_config
from .model.vision import VisionTower
from .model.vision_config import PREFIX, VisionConfig
from .model.weights import (
    LoadFormat,
    StoredWeights,
    Weights,
    decoding,
    dummy_weights,
    fetch_shards,
    fetch_weights,
    may_hold,
    stored_weights,
    with_progress,
    within,
)
from .parallel.driver import DriverExecutor
from .parallel.worker_group import WorkerGroup
from .runner.executor import Executor, RunnerConfig
from .runner.head_runner import HeadFactory, HeadRunner
from .runner.memory_plan import MemoryNeeds, MemoryPlan
from .runner.model_runner import ModelRunner
from .runner.sizing import ALONE, MemoryShare, with_cache
from .runner.vision_runner import VisionRunner, graph_bytes

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Model:
    """A checkpoint that has been checked, with none of its weights on the device yet."""

    checkpoint: Checkpoint
    config: DecoderConfig
    vision: VisionConfig | None
    family: Family
    stored: StoredWeights
    dummy: bool
    contents: Contents
    head_weights: Weights  # the decision head's own, if there is one
    keeps_packed: bool = False

    @classmethod
    def open(
        cls,
        checkpoint: Checkpoint,
        platform: Platform,
        load_format: LoadFormat,
        ranks: int = 1,
        weights: WeightsName = "auto",
    ) -> "Model":
        checkpoint = with_base(checkpoint)
        refuse_unsupported_checkpoint(checkpoint)
        contents = Contents(checkpoint)
        config = checkpoint.backbone.parse(DecoderConfig, "config.json")
        dummy = load_format == "dummy"
        check_fit(config, platform)
        check_split(config, platform, ranks)
        family = open_family(checkpoint, config)
        vision = _vision_config(checkpoint, dummy) if family.capabilities.media else None
        if vision:
            check_processors(checkpoint, family.capabilities.media)
            platform.check_shapes([vision.hidden_size], [1 << (vision.head_dim - 1).bit_length()])  # Heads are padded.
            if vision.out_hidden_size != config.hidden_size:
                raise StartupError(f"the vision tower of {checkpoint.name} does not end in the decoder's hidden size")
        if weights == "packed" and not config.quantization_config:
            log.warning("--weights packed has no effect on %s, which is not a quantised checkpoint.", checkpoint.name)
        packed = keeps_packed(weights, config, vision, platform, ranks)
        check_memory(checkpoint.name, config, vision, replace(platform, keeps_packed=packed), dummy, ranks)
        if vision and not dummy and not checkpoint.has(INDEX):
            fetch_shards(checkpoint)
            vision = vision if may_hold(checkpoint, PREFIX) else None  # A lone shard has no index to ask earlier.
        place = platform.device.torch_device
        shapes = _network_shapes(config, vision) | family.readout_shapes()
        compression = config.quantization_config
        head_weights = _head_weights(checkpoint, family.decision_head, contents, dummy, place)
        if dummy:
            stored = dummy_weights(shapes, place, declared_schemes(config))
        else:
            adapter = Adapter(checkpoint, config, place) if checkpoint.base else None
            backbone = checkpoint.backbone
            files = fetch_weights(backbone, shapes, compression)
            contents.backbone.add_weights(files)
            stored = stored_weights(backbone.name, files, shapes, compression, place, bool(family.decision_head))
            if adapter:
                contents.add_weights(adapter.files)
                stored = adapter.merged_into(stored)
        return cls(checkpoint, config, vision, family, stored, dummy, contents, head_weights, packed)

    @property
    def weights(self) -> Weights:
        """The weights, with each quantised one decoded."""
        return decoding(self.stored)

    @property
    def head_factory(self) -> HeadFactory | None:
        """What puts the family's decision head on a platform, if the family has one."""
        head = self.family.decision_head
        return partial(head.build, self.head_weights, self.weights) if head else None

    def loaded_bytes(self, platform: Platform, ranks: int = 1) -> int:
        held = replace(platform, keeps_packed=self.keeps_packed)
        size = loaded_bytes(rank_config(self.config, ranks), self.vision, held, self.dummy)
        if head := self.family.decision_head:  # Unlike a readout, a head may keep the whole LM head.
            shapes = [*head.shapes.values(), *self.family.readout_shapes().values()]
            size += sum(map(math.prod, shapes)) * platform.dtype.itemsize
        return size

    def memory_needs(
        self, platform: Platform, graphs: bool, cache_bytes: int | None, max_thoughts: int, ranks: int = 1
    ) -> MemoryNeeds:
        capabilities = self.family.capabilities
        thinks = bool(capabilities.thinking and max_thoughts)
        return MemoryNeeds(
            weight_bytes=self.loaded_bytes(platform, ranks) + thinks * head_bytes(self.config, platform),
            embedding_bytes=embedding_bytes(self.config, self.dummy),
            bytes_per_row=bytes_per_row(rank_config(self.config, ranks), platform),
            context_tokens=self.config.max_position_embeddings,
            cache_bytes=cache_bytes if capabilities.caches_states else 0,
            graphs=graphs,
            packed=self.keeps_packed,
            pictures=self.vision is not None,
            tower_graph_bytes=graph_bytes(self.vision, platform) if self.vision else 0,
            thinks=thinks,
        )

    def load(
        self,
        platform: Platform,
        max_rows: int,
        graphs: bool,
        cache_bytes: int | None,
        max_thoughts: int = 0,
        workers: WorkerGroup | None = None,
        share: MemoryShare = ALONE,
        plan: MemoryPlan | None = None,
    ) -> ModelRunner:
        """Given `workers`, this process is the driver, which alone has the vision tower."""
        plan = plan or MemoryPlan.roomy(max_rows, graphs)
        self._announce_weights(platform)
        plan.announce()
        try:
            vision_runner = None
            split = replace(platform, group=workers.group if workers else None)
            with with_progress(self.stored, _network_shapes(self.config, self.vision)) as weights:
                decoder = self.decoder(weights, split, max_thoughts, plan)
                if self.vision:
                    tower = VisionTower(decoding(within(weights, PREFIX)), self.vision, platform)
                    vision_runner = VisionRunner(tower, plan.picture_cache_bytes)
            head_runner = HeadRunner(self.head_factory(platform), decoder) if self.head_factory else None
            self.contents.check_unchanged()
            if head_runner and platform.compiled:
                head_runner.warm_up(plan.max_eager_rows)
            thoughts = max_thoughts if decoder.head else 0
            runner_config = RunnerConfig(plan.max_rows, plan.max_eager_rows, graphs, thoughts=thoughts)
            if self.family.capabilities.caches_states:
                mode = self.family.capabilities.attention_mode
                free = share.of((workers or platform).free_memory())
                runner_config = with_cache(runner_config, decoder, free, cache_bytes, causal=mode != "prefix_bidir")
            return ModelRunner(
                DriverExecutor(decoder, runner_config, workers) if workers else Executor(decoder, runner_config),
                vision_runner,
                head_runner,
            )
        except torch.OutOfMemoryError as error:
            raise StartupError(f"{self.checkpoint.name} does not fit in the free memory of the GPU") from error

    def decoder(
        self, weights: StoredWeights, platform: Platform, max_thoughts: int, plan: MemoryPlan | None = None
    ) -> Decoder:
        platform = replace(platform, keeps_packed=self.keeps_packed)
        if plan:
            platform = replace(platform, scratch_bytes=plan.scratch_bytes)

        def placed(name: str) -> Matrix:
            stays_on_host = plan and plan.embedding_on_host and name == "embed_tokens.weight"
            return platform.on_host(decoded(weights(name))) if stays_on_host else weights(name)

        readout, head = self._readout_and_head(platform, max_thoughts)
        return Decoder(placed, readout, self.config, platform, head)

    def _announce_weights(self, platform: Platform) -> None:
        if not (compression := self.config.quantization_config):
            return
        size = in_units(self.loaded_bytes(platform))
        if self.keeps_packed:
            log.info("The %s weights stay packed, and take %s.", compression.label, size)
        else:
            packed = replace(self, keeps_packed=True).loaded_bytes(replace(platform, quantization=None))
            log.info(
                "The %s weights are decoded to %s as they load, and take %s. Packed, they would take %s.",
                *(compression.label, platform.precision, size, in_units(packed)),
            )

    def _readout_and_head(self, platform: Platform, max_thoughts: int) -> tuple[Tensor | None, LMHead | None]:
        weights = cache(self.stored)  # The readout and the LM head come from one large tensor, which is read once.
        thinking = self.family.capabilities.thinking
        head = LMHead(weights(head_of(self.config)), thinking.sampling, platform) if thinking and max_thoughts else None
        return self.family.readout(decoding(weights)), head


def _head_weights(
    checkpoint: Checkpoint, head: HeadSpec | None, contents: Contents, dummy: bool, device: torch.device
) -> Weights:
    shapes = head.shapes if head else {}
    if dummy:
        return decoding(dummy_weights(shapes, device))
    files = checkpoint.fetch([head.file] if head and head.file else [])
    contents.add_weights(files)
    return decoding(stored_weights(checkpoint.name, files, shapes, None, device))


def _vision_config(checkpoint: Checkpoint, dummy: bool) -> VisionConfig | None:
    """A checkpoint may leave out the tower's weights, and then serves text alone."""
    if not checkpoint.json("config.json").get("vision_config"):
        return None
    present = dummy or may_hold(checkpoint, PREFIX)
    return checkpoint.parse(VisionConfig, "config.json") if present else None


def _network_shapes(config: DecoderConfig, vision: VisionConfig | None) -> dict[str, Shape]:
    return config.tensor_shapes() | (vision.tensor_shapes() if vision else {})
