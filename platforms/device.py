"""What a vendor's module reports about the device it found."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch

from oneread.kernels_triton.tiles import Tiles
from oneread.ops.interface import Kernels

from .attentions import AttentionCandidate
from .gemms import Candidate


@dataclass(frozen=True)
class NativeKernels:
    """Hand-written kernels for one kind of GPU."""

    name: str  # This is the value of --kernels that selects them.
    gemms: Callable[[], Sequence[Candidate]]  # This raises StartupError if their compiler is missing.
    # This swaps in the kernels that run only when --kernels names this set, such as those that round differently.
    prefer: Callable[[Kernels], Kernels] = lambda kernels: kernels
    attentions: Callable[[], Sequence[AttentionCandidate]] = tuple  # This is called only if `gemms` has succeeded.
    # This swaps in the quantising kernels that have the bits of Triton's. It is called only if `gemms` has succeeded.
    quantisers: Callable[[Kernels], Kernels] = lambda kernels: kernels


@dataclass(frozen=True)
class Device:
    """A CPU or a GPU, and the facts about it that decide which kernels run and how weights are laid out."""

    platform: str  # rocm, cuda or cpu
    name: str
    torch_device: torch.device
    tiles: Tiles | None = None  # This is None where the Triton kernels do not run.
    # Rows that lie a multiple of this many bytes apart all fall on one memory channel, so such weights are padded.
    channel_conflict_stride: int | None = None
    native: NativeKernels | None = None
    processors: int = 1  # A GPU's SMs or CUs
    hardware: str | None = None  # This identifies the GPU where its name may not, as in "gfx942, 304 CUs".
    relatives: tuple[str, ...] = ()  # The tuning tables of these similar GPUs serve the shapes that its own lacks.
    # The tests cannot run a whole model on this kind of device, so even `Engine` runs the start-up check.
    is_untested: bool = False

    @property
    def table_names(self) -> tuple[str, ...]:
        """The names under which tuning tables are looked for. New ones are stored under the first."""
        return tuple(dict.fromkeys(name for name in (self.hardware, self.name, *self.relatives) if name))
