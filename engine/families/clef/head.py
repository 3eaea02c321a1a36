"""Clef's joint head: a small transformer in which the options, and then the questions, attend to the whole prompt.

It keeps a request's bits in any batch. Products, norms and attention are the engine's own ops. `embedding_bag` adds up
each list in order, and the one softmax has rows of a fixed length. All else works on single values, and rounds exactly.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from oneread.engine.batching.planner import PlacedSegment
from oneread.engine.model.layers import LayerNorm
from oneread.engine.model.linear import Linear
from oneread.engine.model.weights import Weights, within
from oneread.engine.runner.head_graphs import HeadGraphs
from oneread.engine.runner.head_runner import HiddenStates
from oneread.ops.tables import MAX_OPTIONS, Rows
from oneread.ops.types import KVCache
from oneread.platforms import Platform

from .config import PROJECTIONS, HeadConfig
from .tables import Bags, LayerTables, PoolingTables, upload_tables

NORM_EPS = 1e-5
COSINE_EPS = 1e-20  # This only keeps a vector of zeros from giving NaN.
MAX_SCALE = 100


class Source(NamedTuple):
    """The rows that attention takes its keys and values from, with a span for each request."""

    x: Tensor
    rows: Rows[Tensor]
    spans: Tensor


class Pooled(NamedTuple):
    """All that the head's layers see of the prompts."""

    memory: Tensor  # [tokens, width]
    questions: Tensor  # [questions, hidden]: the mean of each one's tokens
    last_tokens: Tensor  # [questions, hidden]: the last token of its whole prompt
    options: Tensor  # [options, hidden]: the mean of each one's tokens
    lexical: Tensor  # [options, hidden]: the mean of the LM head's rows for those tokens


class Attention:
    """Multi-head attention with no mask and no positions, as in torch's `MultiheadAttention`."""

    def __init__(self, weights: Weights, config: HeadConfig, platform: Platform) -> None:
        weight = weights("in_proj_weight")
        bias = weights("in_proj_bias")
        self.query = Linear(weight[: config.width], platform, bias[: config.width])
        self.key_value = Linear(weight[config.width :], platform, bias[config.width :])
        self.out = _linear(weights, "out_proj", platform)
        self.heads = config.heads
        self.kernels = platform.kernels

    def add_to(self, residual: Tensor, x: Tensor, rows: Rows[Tensor], source: Source) -> None:
        q = self.query(x, rows).unflatten(1, (self.heads, -1))
        projected = self.key_value(source.x, source.rows).unflatten(1, (2, self.heads, -1))
        kv = KVCache(*projected.permute(1, 2, 0, 3).contiguous())
        mixed = self.kernels.attention(q, kv, None, q.shape[-1] ** -0.5, source.spans, rows)
        self.out.add_to(residual, mixed.flatten(1), rows)


class MLP:
    """A norm, and then two linear layers with a GELU between them. `norm`, `up` and `down` name their weights."""

    def __init__(self, weights: Weights, norm: str, up: str, down: str, platform: Platform) -> None:
        self.norm = _norm(weights, norm, platform)
        self.up = _linear(weights, up, platform)
        self.down = _linear(weights, down, platform)

    def add_to(self, residual: Tensor, rows: Rows[Tensor]) -> None:
        self.down.add_to(residual, self.up(self.norm(residual, rows), rows, "gelu_erf"), rows)


class EvidenceLayer:
    """Each option gathers evidence from the prompt."""

    def __init__(self, weights: Weights, config: HeadConfig, platform: Platform) -> None:
        self.query_norm = _norm(weights, "query_norm", platform)
        self.memory_norm = _norm(weights, "memory_norm", platform)
        self.attention = Attention(within(weights, "attention."), config, platform)
        self.mlp = MLP(weights, "feedforward_norm", "feedforward.0", "feedforward.3", platform)

    def forward(self, options: Tensor, memory: Source, tables: LayerTables) -> None:
        """The memory is in fp32, as a norm takes it."""
        rows = tables.options
        normalised = memory._replace(x=self.memory_norm(memory.x, memory.rows))
        self.attention.add_to(options, self.query_norm(options, rows), rows, normalised)
        self.mlp.add_to(options, rows)


class FieldLayer:
    """The questions attend to each other and then to the prompt, as in torch's pre-norm `TransformerDecoderLayer`."""

    def __init__(self, weights: Weights, config: HeadConfig, platform: Platform) -> None:
        self.self_norm = _norm(weights, "norm1", platform)
        self.self_attention = Attention(within(weights, "self_attn."), config, platform)
        self.cross_norm = _norm(weights, "norm2", platform)
        self.cross_attention = Attention(within(weights, "multihead_attn."), config, platform)
        self.mlp = MLP(weights, "norm3", "linear1", "linear2", platform)

    def forward(self, fields: Tensor, memory: Source, tables: LayerTables) -> None:
        rows = tables.questions
        x = self.self_norm(fields, rows)
        self.self_attention.add_to(fields, x, rows, Source(x, rows, tables.question_spans))
        self.cross_attention.add_to(fields, self.cross_norm(fields, rows), rows, memory)
        self.mlp.add_to(fields, rows)


class Cosine:
    """Gives the cosine of each question's vector with those of its options, times a constant."""

    def __init__(self, scale: float, width: int, platform: Platform) -> None:
        # An RMS norm with this gain scales a row to unit length.
        self.unit_gain = torch.full((width,), width**-0.5, dtype=torch.float32, device=platform.device.torch_device)
        self.scaled_gain = scale * self.unit_gain
        self.kernels = platform.kernels

    def __call__(self, questions: Tensor, options: Tensor, tables: LayerTables) -> Tensor:
        x = self.kernels.rms_norm(questions.float(), self.scaled_gain, COSINE_EPS, torch.float32, tables.questions)
        weight = self.kernels.rms_norm(options.float(), self.unit_gain, COSINE_EPS, torch.float32, tables.options)
        return self.kernels.readout(x, weight, tables.option_ranges)


class JointHead:
    """A question's vector is called a field. Options and fields are fp32 residual streams of [rows, width]."""

    def __init__(self, weights: Weights, lm_head: Tensor, config: HeadConfig, platform: Platform) -> None:
        platform.check_shapes([config.width, config.feedforward], [config.width // config.heads])
        self.lm_head = lm_head  # Only its rows are looked up.
        self.hidden_norm = _norm(weights, "hidden_norm", platform)
        self.project = {name: Linear(weights(f"{name}_projection.weight"), platform) for name in PROJECTIONS}
        self.type_embedding = weights("type_embedding.weight").float()
        self.evidence_layers = [
            EvidenceLayer(within(weights, f"evidence_layers.{index}."), config, platform)
            for index in range(config.routing_layers)
        ]
        self.layers = [FieldLayer(within(weights, f"layers.{i}."), config, platform) for i in range(config.layers)]
        self.summary_norm = _norm(weights, "option_summary_norm", platform)
        self.field_norm = _norm(weights, "field_norm", platform)
        self.option_norm = _norm(weights, "option_norm", platform)

        # The gate weighs the joint cosine and the scorer, so it is folded into both.
        gate = float(weights("residual_gate").float().sigmoid())
        self.prior_cosine = Cosine(_scale(weights("prior_logit_scale")), config.hidden_size, platform)
        self.joint_cosine = Cosine(gate * _scale(weights("joint_logit_scale")), config.width, platform)
        self.scorer = _linear(weights, "residual_scorer.0", platform)
        # The scorer's last bias is left out, because it adds the same to every logit.
        self.score_weight = gate * weights("residual_scorer.3.weight").float()

        self.width = config.width
        self.platform = platform
        self.kernels = platform.kernels
        self.columns = torch.arange(MAX_OPTIONS, dtype=torch.int32, device=lm_head.device)

    def __call__(self, hidden: HiddenStates, leaves: Sequence[PlacedSegment], graphs: HeadGraphs) -> Tensor:
        for_layers, for_pooling = upload_tables(leaves, self.lm_head.device)
        pooled = self._pool(hidden, PoolingTables.of(for_pooling))

        def run_layers(flat: Tensor, *vectors: Tensor) -> Tensor:
            return self._logits(Pooled(*vectors), LayerTables.of(for_layers._replace(flat=flat)))

        return graphs.run(for_layers.shapes, run_layers, for_layers.flat, *pooled)

    def _pool(self, hidden: HiddenStates, tables: PoolingTables) -> Pooled:
        tokens = self.hidden_norm(hidden(tables.prefill_rows, tables.tokens).float(), tables.tokens)
        return Pooled(
            memory=self.project["memory"](tokens, tables.tokens),
            questions=_means(tokens, tables.question_tokens),
            last_tokens=tokens.index_select(0, tables.last_tokens),
            options=_means(tokens, tables.option_tokens),
            lexical=self._lexical_means(tables),
        )

    def _logits(self, pooled: Pooled, tables: LayerTables) -> Tensor:
        memory = Source(pooled.memory, tables.tokens, tables.token_spans)
        questions = pooled.questions
        last_tokens = pooled.last_tokens
        lexical = pooled.lexical

        options = self._zeros(len(tables.owners))
        self.project["option_context"].add_to(options, pooled.options, tables.options)
        self.project["option_lexical"].add_to(options, lexical, tables.options)
        self.project["option_question"].add_to(options, questions.index_select(0, tables.owners), tables.options)
        fp32_memory = memory._replace(x=memory.x.float())
        for evidence_layer in self.evidence_layers:
            evidence_layer.forward(options, fp32_memory, tables)

        fields = self._zeros(len(questions))
        self.project["question"].add_to(fields, questions, tables.questions)
        fields += self.summary_norm(self._summaries(fields, options, tables), tables.questions)
        self.project["global"].add_to(fields, last_tokens, tables.questions)
        fields += self.type_embedding.index_select(0, tables.kinds)
        for layer in self.layers:
            layer.forward(fields, memory, tables)

        fields = self.field_norm(fields, tables.questions)
        options = self.option_norm(options, tables.options)
        prior = self.prior_cosine(questions + last_tokens, lexical, tables)
        return prior + self.joint_cosine(fields, options, tables) + self._scores(fields, options, tables)

    def _lexical_means(self, tables: PoolingTables) -> Tensor:
        """Return the mean of the LM head's rows for each option's tokens."""
        looked_up = self.lm_head.index_select(0, tables.option_token_ids).to(self.platform.dtype)
        return _means(looked_up, Bags(_in_order(looked_up), tables.option_tokens.starts))

    def _summaries(self, fields: Tensor, options: Tensor, tables: LayerTables) -> Tensor:
        """Return the sum of each question's options, weighted by the softmax of their likeness to its field."""
        scores = self.kernels.readout(fields * self.width**-0.5, options, tables.option_ranges)
        shares = scores.masked_fill(self.columns >= tables.option_ranges[:, 1:], -math.inf).softmax(-1)
        weights = shares.flatten().index_select(0, tables.logit_places)
        return F.embedding_bag(
            _in_order(options), options, tables.first_options, mode="sum", per_sample_weights=weights
        )

    def _scores(self, fields: Tensor, options: Tensor, tables: LayerTables) -> Tensor:
        """Score each option against its field with a small MLP."""
        owners = fields.index_select(0, tables.owners)
        features = torch.cat([owners, options, owners * options, (owners - options).abs()], 1)
        activations = self.scorer(features, tables.options, "gelu_erf").float()
        return self.kernels.readout(self.score_weight.repeat(len(fields), 1), activations, tables.option_ranges)

    def _zeros(self, rows: int) -> Tensor:
        return self.type_embedding.new_zeros(rows, self.width)


def _means(table: Tensor, bags: Bags) -> Tensor:
    return F.embedding_bag(bags.rows, table, bags.starts, mode="mean")


def _in_order(table: Tensor) -> Tensor:
    return torch.arange(len(table), dtype=torch.int32, device=table.device)


def _scale(logarithm: Tensor) -> float:
    return math.exp(min(float(logarithm), math.log(MAX_SCALE)))


def _linear(weights: Weights, name: str, platform: Platform) -> Linear:
    return Linear(weights(f"{name}.weight"), platform, weights(f"{name}.bias"))


def _norm(weights: Weights, name: str, platform: Platform) -> LayerNorm:
    return LayerNorm(within(weights, f"{name}."), NORM_EPS, platform)
