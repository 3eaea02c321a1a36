"""Counts the experts that a prefill uses. Most of a short prefill's time goes to reading their weights."""

from collections.abc import Sequence
from copy import copy
from dataclasses import replace

import torch
from torch import Tensor

from oneread.ops.interface import from_source
from oneread.ops.tables import Rows
from oneread.ops.types import Routing

from .batching.segments import Segment
from .engine import Engine
from .model.experts import MixtureOfExperts
from .resumable import finish


def experts_used(engine: Engine, trees: Sequence[Segment]) -> list[float]:
    """Return each layer's share of routed experts that get a token, or nothing for a dense model.

    The engine must be idle. The trees run outside its graphs and caches. A pinned prefix is not counted, because a
    request finds that in the cache.
    """
    executor = engine.core.executor
    decoder = executor.decoder
    if not decoder.config.experts:
        return []
    platform = decoder.platform
    planned = finish(executor.plan(trees))
    batch = planned.layout.view(torch.from_numpy(planned.tables).to(platform.device.torch_device))
    chosen: list[Tensor] = []

    def route(logits: Tensor, experts: int, top_k: int, rows: Rows[Tensor]) -> Routing:
        routing = platform.kernels.route(logits, experts, top_k, rows)
        chosen.append(routing.experts[: int(rows.count), :top_k])
        return routing

    recording = replace(platform, kernels=replace(platform.kernels, route=from_source("recording", route)))
    hidden = [decoder.embed(micro_batch.tokens) for micro_batch in batch.micro_batches]
    pinned_rows = len(trees[0].tokens) if trees[0].pinned else 0
    shares = []
    for served in decoder.layers:
        reads_only = served is decoder.layers[-1] and decoder.readout is not None
        layer = copy(served)
        layer.mlp = copy(served.mlp)
        assert isinstance(layer.mlp, MixtureOfExperts)
        layer.mlp.platform = recording
        chosen.clear()
        finish(layer.forward(hidden, batch, reads_only))
        used = torch.cat(chosen)[0 if reads_only else pinned_rows :].unique()
        shares.append(len(used) / decoder.config.experts.num_experts)
    return shares
