"""The vendor's BLAS and attention, through torch. They are not batch-invariant, so they need --no-deterministic."""

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from oneread.kernels_torch.linear import write
from oneread.ops.interface import Attention
from oneread.ops.tables import NONE, Rows, Span
from oneread.ops.types import Activation, Epilogue, KVCache, Weight

from .gemms import Candidate
from .tuning_table import TuningTable, warn_of_stale_entry

# The library makes a new plan for each length, which a state of fewer tokens than this does not repay.
LONG_STATE = 16_384
BACKENDS = (SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION)
ATTENTION_CANDIDATES = ("triton", "vendor")  # In tuning tables, the first stands for any kernel of ours.


def linear(
    x: Activation, weight: Weight, bias: Tensor | None, out: Tensor, epilogue: Epilogue, rows: Rows[Tensor]
) -> None:
    """The `linear` op for unquantised operands, since BLAS cannot read int8 panels. It computes padding rows too."""
    assert isinstance(x, Tensor)
    assert isinstance(weight, Tensor)
    if epilogue == "store" and bias is None:
        torch.mm(x, weight.T, out=out)
    else:
        write(out, F.linear(x, weight), bias, epilogue)


BLAS = Candidate("vendor", "BLAS", "bf16", linear)


def attention(
    q: Tensor,
    kv: KVCache,
    gate: Tensor | None,
    scale: float,
    spans: Tensor,
    rows: Rows[Tensor],
    out: Tensor | None = None,
) -> Tensor:
    """The `attention` op for rows that all lie in one bidirectional root segment."""
    out = torch.empty_like(q) if out is None else out
    chunks = rows.live_chunks()
    live = slice(chunks[0].start, chunks[-1].start + chunks[-1].size)
    span = Span(*spans[chunks[0].span].tolist())
    queries = q[live].transpose(0, 1)[None]
    keys, values = (part[None, :, span.start : span.start + span.size] for part in kv)
    with sdpa_kernel(list(BACKENDS), set_priority=True):
        mixed = F.scaled_dot_product_attention(queries, keys, values, scale=scale, enable_gqa=True)
    out[live] = mixed[0].transpose(0, 1)
    if gate is not None:
        out[live].mul_(gate[live].sigmoid())
    return out


def attention_shape(q: Tensor, kv: KVCache) -> str:
    """Return the shape's key in tuning tables."""
    return f"attention {q.shape[1]}/{len(kv.keys)}x{q.shape[2]}"


class AttentionChoice:
    """Runs the vendor's attention on a long state's micro-batches if the table found it faster, and otherwise ours."""

    def __init__(self, ours: Attention, table: TuningTable, our_source: str = "triton") -> None:
        self.source = f"{our_source}+vendor"
        self.ours = ours
        self.table = table
        self._has_warned = False

    def __call__(
        self,
        q: Tensor,
        kv: KVCache,
        gate: Tensor | None,
        scale: float,
        spans: Tensor,
        rows: Rows[Tensor],
        out: Tensor | None = None,
    ) -> Tensor:
        shape = attention_shape(q, kv)
        unknown = [name for name in self.table.times(shape, len(q)) if name not in ATTENTION_CANDIDATES]
        if unknown and not self._has_warned:
            warn_of_stale_entry(self.table, shape, unknown)
            self._has_warned = True
        faster = self.table.fastest(shape, len(q), ATTENTION_CANDIDATES) == "vendor"
        # The choice reads the batch's tables on the host, which is not possible while a graph is being captured.
        use_vendor = faster and not torch.cuda.is_current_stream_capturing() and _in_one_long_root(spans, rows)
        return (attention if use_vendor else self.ours)(q, kv, gate, scale, spans, rows, out)


def _in_one_long_root(spans: Tensor, rows: Rows[Tensor]) -> bool:
    chunks = rows.live_chunks()
    span = Span(*spans[chunks[0].span].tolist())
    return chunks[-1].span == chunks[0].span and span.parent == NONE and not span.causal and span.size >= LONG_STATE
