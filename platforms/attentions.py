"""The choice among hand-written attention kernels and Triton's, by the heads' shape and the batch's size."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from torch import Tensor

from oneread.ops.interface import Attention
from oneread.ops.tables import Rows
from oneread.ops.types import KVCache


@dataclass(frozen=True)
class AttentionCandidate:
    run: Attention
    suits: Callable[[Tensor, KVCache, Tensor | None], bool]  # This takes q, kv and gate, and ignores their rows.
    min_queries: int = 0  # A micro-batch with fewer rows times heads takes the next one, to use more of the GPU.


class Attentions:
    """Serves the `attention` op with the first candidate that fits. Triton serves the heads that none of them suits.

    The candidates all give the same bits, so the choice among them may depend on the batch. Whether Triton's kernel
    runs never does, because another release of Triton may sum in another order.
    """

    def __init__(self, source: str, candidates: Sequence[AttentionCandidate], triton: Attention) -> None:
        self.source = f"{source}+triton"
        self._candidates = candidates
        self._triton = triton

    def __call__(
        self, q: Tensor, kv: KVCache, gate: Tensor | None, scale: float, spans: Tensor, rows: Rows[Tensor],
        out: Tensor | None = None,
    ) -> Tensor:  # fmt: skip
        candidates = self.candidates_for(q, kv, gate)
        if not candidates:
            return self._triton(q, kv, gate, scale, spans, rows, out)
        queries = q.shape[0] * q.shape[1]
        chosen = next((candidate for candidate in candidates if queries >= candidate.min_queries), candidates[-1])
        return chosen.run(q, kv, gate, scale, spans, rows, out)

    def candidates_for(self, q: Tensor, kv: KVCache, gate: Tensor | None) -> list[AttentionCandidate]:
        return [candidate for candidate in self._candidates if candidate.suits(q, kv, gate)]
