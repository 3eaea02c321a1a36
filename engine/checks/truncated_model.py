"""A model cut down to a few layers, and small segment trees that take every path through those layers' kernels."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from oneread.engine.batching.segments import QuestionRanges, ReadoutRequest, Segment, Thought, text_positions
from oneread.engine.decisions.caller import ANYONE
from oneread.engine.loading import Model
from oneread.engine.media.picture import CELL, Picture
from oneread.engine.model.config import DecoderConfig, LayerType
from oneread.engine.model.decoder import Decoder
from oneread.engine.model.layers import LMHead
from oneread.engine.model.schemes import declared_schemes
from oneread.engine.model.vision import VisionTower
from oneread.engine.model.vision_config import PREFIX, VisionConfig
from oneread.engine.model.weights import READOUT, StoredWeights, decoding, dummy_weights, within
from oneread.engine.resumable import finish
from oneread.engine.runner.executor import Executor, RunnerConfig
from oneread.engine.runner.head_runner import HeadFactory, HeadRunner
from oneread.engine.runner.model_runner import ModelRunner
from oneread.engine.runner.vision_runner import VisionRunner
from oneread.engine.scheduler.cached_runner import CachedRunner
from oneread.engine.scheduler.job import Job
from oneread.ops.interface import batch_invariant
from oneread.ops.types import Sampling
from oneread.platforms import Platform

from .checked_kernels import CheckedKernels, largest_gap
from .result import CheckResult

ROWS = 256  # A micro-batch of this size holds all the test's trees.
TOKENS = 256  # Every vocabulary has at least this many token ids.
OPTIONS = 8
# These size the prefix cache.
SLOTS = 4
PAGES = 8
SAMPLING = Sampling(temperature=20.0, top_k=20, top_p=0.95)  # It is hot, because the embedding stands in for the head.
LAYERS = 4  # Qwen3.5's first attention layer is its fourth.


@dataclass(frozen=True)
class TruncatedModel:
    config: DecoderConfig
    vision: VisionConfig | None
    weights: StoredWeights
    readout: Tensor | None
    keeps_packed: bool = False
    head_factory: HeadFactory | None = None

    @classmethod
    def of(cls, model: Model) -> "TruncatedModel":
        """The model's first layers, with their own weights."""
        config = _with_layers(model.config, model.config.layer_types[:LAYERS])
        vision = model.vision and model.vision.model_copy(update={"depth": 1})
        readout = model.family.readout(model.weights)
        return cls(config, vision, model.stored, readout, model.keeps_packed, model.head_factory)

    @classmethod
    def shaped_like(cls, config: DecoderConfig, vision: VisionConfig | None, platform: Platform) -> "TruncatedModel":
        """One layer of each kind that there is, and at least two, with random weights.

        If the platform keeps weights packed, layers with different schemes count as different kinds.
        """
        declared = declared_schemes(config) if platform.keeps_packed else {}
        kinds = [
            (kind, tuple(declared.get(f"layers.{index}.{name}") for name in config.layer_shapes(kind)))
            for index, kind in enumerate(config.layer_types)
        ]
        distinct = list(dict.fromkeys(kinds))
        chosen = distinct if len(distinct) > 1 else 2 * distinct
        schemes = {
            f"layers.{index}.{name}": scheme
            for index, (kind, layer_schemes) in enumerate(chosen)
            for name, scheme in zip(config.layer_shapes(kind), layer_schemes, strict=True)
            if scheme
        }
        config = _with_layers(config, [kind for kind, _ in chosen])
        config = config.model_copy(update={"vocab_size": TOKENS, "max_position_embeddings": ROWS})
        vision = vision and vision.model_copy(update={"depth": 1})
        shapes = config.tensor_shapes() | (vision.tensor_shapes() if vision else {})
        shapes[READOUT] = (OPTIONS, config.hidden_size)
        weights = dummy_weights(shapes, platform.device.torch_device, schemes)
        return cls(config, vision, weights, decoding(weights)(READOUT), platform.keeps_packed)

    def check_ops(
        self,
        platform: Platform,
        every_gemm: bool = True,
        rows: int = ROWS,
        cache: bool = True,
        thoughts: bool = True,
    ) -> list[CheckResult]:
        """Check each op that the layers call against its torch definition. The platform must use other kernels."""
        checker = CheckedKernels(platform.kernels, every_gemm)
        checked = replace(platform, kernels=checker.kernels)
        trees = _trees()
        config = RunnerConfig(rows, slots=SLOTS, pages=PAGES, thoughts=2 * thoughts) if cache else RunnerConfig(rows)
        decoder = self._decoder(checked)
        runner = CachedRunner(ModelRunner(Executor(decoder, config), head_runner=self._head_runner(decoder, checked)))
        for _ in range(1 + cache):  # With a prefix cache, the first prefill misses and the second hits.
            runner.logits(trees)
        if config.thoughts:
            _think(runner, [3, 62])
        if self.vision:
            tower = VisionTower(decoding(within(self.weights, PREFIX)), self.vision, checked)
            finish(VisionRunner(tower).encode([_picture()]))
        return checker.results

    def check_bits(self, platform: Platform, graphs: bool) -> Iterator[CheckResult]:
        """Check that logits keep their bits however they are batched. Each error is the largest change in a logit."""
        decoder = self._decoder(platform)
        head_runner = self._head_runner(decoder, platform)
        trees = _trees()

        def runner(rows: int = ROWS, graphs: bool = False, cached: bool = False) -> CachedRunner:
            config = RunnerConfig(rows, graphs=graphs, prefix_caching=cached)
            if cached:
                config = replace(config, slots=SLOTS, pages=PAGES, thoughts=2)
            return CachedRunner(ModelRunner(Executor(decoder, config), head_runner=head_runner))

        def logits(runner: CachedRunner, *batches: Sequence[Segment]) -> Tensor:
            return torch.tensor([read for trees in batches for read in runner.logits(trees)])

        plain = runner()
        first = logits(plain, trees)

        def compared(subject: str, *outputs: Tensor) -> CheckResult:
            return CheckResult("same bits", subject, max(largest_gap(output, first) for output in outputs), 0)

        yield compared("a second time", logits(plain, trees))
        if graphs:
            captured = runner(graphs=True)
            logits(captured, trees[::-1])  # This replay must leave nothing behind that affects the next.
            yield compared("graph replay", logits(captured, trees))
        if not batch_invariant(platform.kernels.sources()):
            return
        state, root = trees
        alone = [[replace(state, children=(child,))] for child in state.children]
        yield compared("each question alone", logits(plain, *alone, [root]))
        yield compared("in 64-row micro-batches", logits(runner(rows=64), trees))
        cached = runner(graphs=graphs, cached=True)
        yield compared("cache miss and hit", logits(cached, trees), logits(cached, trees))
        changed = _think(cached, [3])[0] != _think(cached, [62, 3])[1]
        yield CheckResult("same bits", "a thought alone and batched", float(changed), 0)

    def _head_runner(self, decoder: Decoder, platform: Platform) -> HeadRunner | None:
        return HeadRunner(self.head_factory(platform), decoder) if self.head_factory else None

    def _decoder(self, platform: Platform) -> Decoder:
        platform = replace(platform, keeps_packed=self.keeps_packed)
        head = LMHead(decoding(self.weights)("embed_tokens.weight")[:TOKENS], SAMPLING, platform)
        return Decoder(self.weights, self.readout, self.config, platform, head)


def standard_model(platform: Platform) -> TruncatedModel:
    """Random layers with the 27B's head sizes. A GPU gets its widths too, because a GEMM is chosen by its shape."""

    def size(on_gpu: int, elsewhere: int) -> int:
        return on_gpu if platform.is_gpu else elsewhere

    text = {
        "model_type": "qwen3_5",
        "vocab_size": TOKENS,
        "max_position_embeddings": ROWS,
        "num_hidden_layers": 2,
        "layer_types": ["linear_attention", "full_attention"],
        "hidden_size": size(5120, 128),
        "intermediate_size": size(17408, 192),
        "head_dim": 256,
        "num_attention_heads": size(24, 2),
        "num_key_value_heads": size(4, 1),
        "linear_num_key_heads": size(16, 1),
        "linear_num_value_heads": size(48, 2),
        "rope_parameters": {"partial_rotary_factor": 0.25, "mrope_section": [11, 11, 10]},
    }
    tower = {
        "depth": 1,
        "hidden_size": size(1152, 576),
        "num_heads": size(16, 8),
        "intermediate_size": size(4304, 80),
        "out_hidden_size": text["hidden_size"],
    }
    vision = VisionConfig.model_validate({"vision_config": tower})
    return TruncatedModel.shaped_like(DecoderConfig.model_validate(text), vision, platform)


def segment(length: int, first: int = 0, causal: bool = False, children: tuple[Segment, ...] = ()) -> Segment:
    """A segment of random tokens that starts at position `first`. A leaf has a readout at its last token."""
    tokens = np.random.default_rng(length).integers(0, TOKENS, length, dtype=np.int32)
    options = tuple(range(option * length // OPTIONS + 1) for option in range(OPTIONS))
    read = ReadoutRequest(length - 1, 0, OPTIONS, QuestionRanges(range(length), options))
    reads = () if children else (read,)
    return Segment(tokens, text_positions(first, length), causal, reads, children)


def _trees() -> list[Segment]:
    """A cacheable state with questions both shorter and longer than a chunk, and a lone causal root."""
    questions = segment(2, 70), segment(66, 70, causal=True), segment(21, 70)
    return [segment(70, children=questions), segment(9, causal=True)]


def _think(runner: CachedRunner, lengths: Sequence[int]) -> list[list[int]]:
    """Decode a few tokens after questions of these lengths, which share one state. Returns each question's tokens."""
    generated: list[list[int]] = [[] for _ in lengths]

    def leaf(length: int, tokens: list[int]) -> Segment:
        def on_token(token: int) -> bool:
            tokens.append(token)
            return True

        return replace(segment(length, 70, causal=True), reads=(), thought=Thought(1, length, 4, on_token))

    runner.decodes.add(Job([segment(70, causal=True, children=tuple(map(leaf, lengths, generated)))], ANYONE))
    [(_, [tree])] = runner.decodes.admit(may_free_pages=False)
    runner.logits([tree])
    runner.decodes.start(tree)
    while runner.decodes.step():
        pass
    return generated


def _picture() -> Picture:
    """A random picture with more patches than a chunk has rows."""
    picture = Picture((3 * CELL, 6 * CELL))
    picture.fill([np.random.default_rng(0).integers(0, 256, (*picture.size, 3), dtype=np.uint8)])
    return picture


def _with_layers(config: DecoderConfig, kinds: Sequence[LayerType]) -> DecoderConfig:
    return config.model_copy(update={"layer_types": tuple(kinds), "num_hidden_layers": len(kinds)})
