"""The operands that ops take, besides plain tensors and the batch's tables."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from types import MappingProxyType
from typing import Any, Literal, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .tables import CACHED_SLOT

PANEL = 128  # An int8 or packed GEMM reads this many input channels in each iteration over K.
STRIP = 32  # A CPU's GEMM computes this many output channels at a time.


@dataclass(frozen=True)
class Int8Rows:
    """A quantised activation: rotated, and then rounded to int8 with one scale for each token.

    A prefill has one plane of bytes. A decode step has a second plane, which holds what the first one rounded away.
    """

    values: Tensor  # [rows * planes, channels]. A token's planes are adjacent; the row stride is a multiple of PANEL.
    scales: Tensor  # [rows], fp32
    source: Tensor | None = None  # The rows before rotation, if an unquantised projection reads them too.

    def __len__(self) -> int:
        return len(self.scales)

    @property
    def planes(self) -> int:
        return len(self.values) // len(self.scales)

    @classmethod
    def empty(cls, rows: int, channels: int, device: torch.device, planes: int = 1) -> "Int8Rows":
        values = torch.empty(rows * planes, channels + -channels % PANEL, dtype=torch.int8, device=device)
        return cls(values[:, :channels], torch.empty(rows, dtype=torch.float32, device=device))

    def index_select(self, dim: int, index: Tensor) -> "Int8Rows":
        picked = Int8Rows.empty(len(index), self.values.shape[1], index.device)
        picked.values.copy_(self.values.index_select(dim, index))
        return replace(picked, scales=self.scales.index_select(dim, index))


@dataclass(frozen=True)
class Int8Weight:
    """A quantised weight: rotated like its activation, with one scale for each output channel."""

    panels: Tensor  # [channels / PANEL, outputs, PANEL]. Zeros pad the last panel.
    scales: Tensor  # [outputs], fp32

    def __len__(self) -> int:
        return len(self.scales)

    @property
    def matrix(self) -> Tensor:
        """The weight as [outputs, channels], with the last panel's padding included."""
        return self.panels.transpose(0, 1).flatten(1)

    @classmethod
    def in_panels(cls, values: Tensor, scales: Tensor) -> "Int8Weight":
        padded = F.pad(values, (0, -values.shape[1] % PANEL))
        return cls(padded.unflatten(1, (-1, PANEL)).transpose(0, 1), scales)


@dataclass(frozen=True)
class StripWeight:
    """A plain or int8 weight in the layout of the CPU kernels. Zeros pad both of its dimensions.

    A word is 4 bytes of one output's consecutive inputs: one fp32, two bf16 or four int8.
    """

    strips: Tensor  # [outputs / STRIP, words, STRIP * values per word]
    shape: tuple[int, ...]  # [outputs, inputs]
    scales: Tensor | None = None  # [outputs], fp32. Only an int8 weight has these, and the next.
    row_sums: Tensor | None = None  # [outputs], int32

    def __len__(self) -> int:
        return self.shape[0]

    def unpacked(self) -> Tensor | Int8Weight:
        """Return the weight as the torch kernels take it."""
        padded = self.strips.unflatten(2, (STRIP, -1)).transpose(1, 2).flatten(2).flatten(0, 1)
        matrix = padded[: self.shape[0], : self.shape[1]]
        return matrix if self.scales is None else Int8Weight.in_panels(matrix, self.scales)


PackedFormat = Literal["fp8", "int4", "nvfp4"]
CODE_BITS = MappingProxyType({"fp8": 8, "int4": 4, "nvfp4": 4})
SCRATCH_BYTES = 192 * 2**20


@dataclass(frozen=True)
class PackedWeight:
    """A weight that keeps its checkpoint's codes and scales. It stands for the bf16 matrix that these decode to.

    | Format | A weight, computed in fp32 and rounded once to bf16 |
    |---|---|
    | fp8 | E4M3 code * scale |
    | int4 | (code - zero point) * scale. Without zero points, that is 8. |
    | nvfp4 | E2M1 code * (E4M3 scale / global scale) |

    Codes, scales and zero points are fields of words, with field 0 in the lowest bits. Codes are not held in bytes,
    because Triton reorders K within its matrix instructions if an operand comes from a load of bytes. The other words
    have 32 bits, because Triton does not load narrower ones ahead of their use.
    """

    format: PackedFormat
    channels: int
    group_size: int  # This many consecutive input channels share a scale.
    scale_dtype: torch.dtype
    # int16 [panels, outputs, words]. Field f of word w is the panel's channel f * words + w. Zeros pad the last panel.
    codes: Tensor
    scales: Tensor  # int32 [words, outputs]. A word's fields are those of consecutive groups.
    zero_points: Tensor | None = None  # These are laid out as the scales are, in fields of 4 bits.
    global_scales: Tensor | None = None  # [1, outputs], fp32
    scratch_bytes: int = SCRATCH_BYTES  # A GPU's GEMM may decode this much of the weight into memory at a time.

    def __len__(self) -> int:
        return self.codes.shape[1]

    def __getitem__(self, outputs: slice | Tensor) -> "PackedWeight":
        """Select rows of the matrix, as indexing a tensor does."""
        return self.with_tensors({name: tensor[:, outputs] for name, tensor in self.tensors.items()})

    @property
    def shape(self) -> tuple[int, int]:
        return len(self), self.channels

    @property
    def tensors(self) -> dict[str, Tensor]:
        """The tensors by their fields' names. In each, dimension 1 is the outputs."""
        return {name: value for name, value in vars(self).items() if isinstance(value, Tensor)}

    def with_tensors(self, tensors: Mapping[str, Any]) -> "PackedWeight":
        return replace(self, **tensors)


def is_packable(group_size: int, channels: int) -> bool:
    """Whether the GEMMs can read a `PackedWeight` with these groups. Any other has to be decoded as it loads."""
    return group_size % 16 == 0 or group_size >= channels


# What a GEMM does with its sums. `out` is [rows, outputs] in the model's dtype, with these exceptions:
# - "add" adds to an fp32 `out`.
# - "swiglu" stores silu(gate) * up as [rows, outputs / 2]. The weight's rows alternate: gate, up, gate, ...
# - "partial" stores an int8 product's int32 sums as [rows * planes, outputs]. `add_sums` finishes them.
Epilogue = Literal["store", "add", "swiglu", "gelu_erf", "gelu_tanh", "partial"]
ExpertEpilogue = Literal["swiglu", "store"]
Activation = Tensor | Int8Rows
Weight = Tensor | Int8Weight | StripWeight | PackedWeight


class Routing(NamedTuple):
    """The experts of each token, which are its top k by falling logit, and then the shared one, numbered last.

    An assignment is a token and one of its experts. It is numbered token * active + the expert's place in that list.
    """

    experts: Tensor  # [rows, active]
    weights: Tensor  # [rows, active], fp32: the softmax of the top k logits, and the sigmoid of the shared expert's
    order: Tensor  # [rows * active]: the live assignments, sorted by expert and then by number
    bounds: Tensor  # [experts + 1]: expert e has order[bounds[e] : bounds[e + 1]]

    @property
    def active(self) -> int:
        return self.experts.shape[1]

    @property
    def expert_count(self) -> int:
        """This includes the shared expert."""
        return len(self.bounds) - 1

    @classmethod
    def empty(cls, rows: int, routed_experts: int, top_k: int, device: torch.device) -> "Routing":
        experts = torch.empty(rows, top_k + 1, dtype=torch.int32, device=device)
        weights = torch.empty_like(experts, dtype=torch.float32)
        return cls(experts, weights, experts.new_empty(experts.numel()), experts.new_empty(routed_experts + 2))


class Rotary(NamedTuple):
    """RoPE's tables. Pair j of a head is its dimensions j and j + pairs. Later dimensions are not rotated."""

    cos: Tensor  # [positions, pairs], fp32
    sin: Tensor
    axes: Tensor  # [pairs]: which of a token's three positions rotates each pair


class HeadNorm(NamedTuple):
    """The RMS norm that each query and key head gets before RoPE."""

    query_gain: Tensor  # [dim], fp32
    key_gain: Tensor
    eps: float


class KVCache(NamedTuple):
    """One attention layer's keys and values: either a prefill's own, or the pages of the prefix cache."""

    keys: Tensor  # [kv heads, rows, dim], or [kv heads, pages, PAGE, dim]
    values: Tensor


class Gates(NamedTuple):
    """DeltaNet's gates. The log of the decay is g = rate * softplus(a + bias), and beta = sigmoid(b)."""

    a: Tensor  # [rows, value heads]
    b: Tensor
    rate: Tensor  # [value heads], fp32, negative
    bias: Tensor


class Slots(NamedTuple):
    """One DeltaNet layer's states or convolution inputs, in two pools that share one range of slot numbers."""

    scratch: Tensor  # [slots, ...]. These last for one prefill.
    cached: Tensor  # [slots, ...]. These are in the prefix cache, and are numbered from CACHED_SLOT.

    def at(self, slot: int) -> Tensor:
        return self.cached[slot - CACHED_SLOT] if slot >= CACHED_SLOT else self.scratch[slot]


class DeferredSteps(NamedTuple):
    """For each slot of the prefix cache, the decode steps that have run since its DeltaNet state was last stored.

    A step multiplies the state by its decay, and adds the outer product of its key and its update.
    """

    keys: Tensor  # [slots, steps, key heads, dim]
    updates: Tensor  # [slots, steps, value heads, dim], fp32
    decays: Tensor  # [slots, steps, value heads], fp32

    @property
    def capacity(self) -> int:
        """The most steps that a sequence defers. The one after those stores the state."""
        return self.decays.shape[1]


MAX_TOP_K = 256


class Sampling(NamedTuple):
    """Sampling parameters, which are applied in this order. A top_k of 1 is greedy."""

    temperature: float  # above 0
    top_k: int
    top_p: float
