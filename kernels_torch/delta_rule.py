"""The gated delta rule. Each value head keeps a [key, value] matrix S, and for each token in turn:

    S = exp(g) * S
    S = S + k (beta * (v - S^T k))^T
    o = S^T q / sqrt(dim)

A segment starts from its parent's final S. `delta_step` follows the recurrence as written, and `_chunk` solves
up to CHUNK updates at once.
"""

import torch
from torch import Tensor

from oneread.ops.tables import CACHED_SLOT, CHUNK, NONE, DecodeStep, MicroBatch, Scan
from oneread.ops.types import DeferredSteps, Gates, Slots

from .maths import by_head, sigmoid, softplus


def delta_rule(q: Tensor, k: Tensor, v: Tensor, gates: Gates, states: Slots, micro_batch: MicroBatch[Tensor]) -> Tensor:
    """q and k are [rows, key heads, dim], v is [rows, value heads, dim], and a state is [value heads, dim, dim]."""
    out = v.new_empty(v.shape)
    group = v.shape[1] // k.shape[1]
    dim = k.shape[2]
    for scan in map(Scan._make, torch.cat([*micro_batch.scans, micro_batch.short_leaves]).tolist()):
        if not scan.size:
            continue
        state = torch.zeros_like(states.at(0)) if scan.load_slot == NONE else states.at(scan.load_slot).clone()
        for start in range(scan.start, scan.start + scan.size, CHUNK):
            chunk = slice(start, min(start + CHUNK, scan.start + scan.size))
            query, key = (x[chunk].float().transpose(0, 1).repeat_interleave(group, 0) for x in (q, k))
            g = gates.rate * softplus(gates.a[chunk].float() + gates.bias)
            beta = sigmoid(gates.b[chunk].float())
            mixed, state = _chunk(query * dim**-0.5, key, v[chunk].float().transpose(0, 1), g.T, beta.T, state)
            out[chunk] = mixed.transpose(0, 1)
        if scan.store_slot != NONE:
            states.at(scan.store_slot).copy_(state)
    return out


def delta_step(
    q: Tensor, k: Tensor, v: Tensor, gates: Gates, states: Slots, deferred: DeferredSteps, batch: DecodeStep[Tensor]
) -> Tensor:
    """The delta rule for a decode batch. Each row either defers its step, or stores the state in its slot."""
    out = v.new_empty(v.shape)
    group = v.shape[1] // k.shape[1]
    dim = k.shape[2]

    def as_columns(heads: Tensor) -> Tensor:
        return heads.float().repeat_interleave(group, 0)[..., None]

    for row, slot in enumerate(batch.tail_slots[: int(batch.rows.count)].tolist()):
        keys, updates, decays = (part[slot - CACHED_SLOT] for part in deferred)
        count = int(batch.steps[row]) % (deferred.capacity + 1)
        state = states.at(slot)
        for step in range(count):
            state = state * decays[step, :, None, None] + as_columns(keys[step]) * updates[step, :, None]

        decay = (gates.rate * softplus(gates.a[row].float() + gates.bias)).exp()
        state = state * decay[:, None, None]
        update = sigmoid(gates.b[row].float())[:, None] * (v[row] - (state * as_columns(k[row])).sum(1))
        state += as_columns(k[row]) * update[:, None]
        out[row] = (state * as_columns(q[row])).sum(1) * dim**-0.5
        if count == deferred.capacity:
            states.at(slot).copy_(state)
        else:
            keys[count] = k[row]
            updates[count] = update
            decays[count] = decay
    return out


def _chunk(q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
    """Return a chunk's outputs and its final state. q, k and v are [heads, rows, dim]; g and beta [heads, rows]."""
    log_decay = g.cumsum(1)[..., None]
    beta = beta[..., None]
    state_decay = log_decay.exp()  # This much of the incoming state is left at each row.
    pair_decay = (log_decay - log_decay.mT).tril().exp().tril()  # At row i, this much of row j's update is left.
    # Each row's update depends on the updates before it: a triangular system with a unit diagonal.
    system = beta * by_head(k, k.mT) * pair_decay
    errors = beta * (v - state_decay * by_head(k, state))
    updates = torch.linalg.solve_triangular(system, errors.contiguous(), upper=False, unitriangular=True)
    out = state_decay * by_head(q, state) + by_head(by_head(q, k.mT) * pair_decay, updates)
    return out, state_decay[:, -1:] * state + by_head(k.mT, pair_decay[:, -1:].mT * updates)
