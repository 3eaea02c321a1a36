"""Where DeltaNet leaves what one run hands to the next."""

from typing import NamedTuple

from torch import Tensor

from .tables import KEPT


class Slots(NamedTuple):
    own: Tensor  # [the pass's slots, ...]
    kept: Tensor  # [the state cache's slots, ...]

    def at(self, slot: int) -> Tensor:
        return self.kept[slot - KEPT] if slot >= KEPT else self.own[slot]
