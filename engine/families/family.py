"""What a model family provides."""

from typing import Literal, Protocol

from torch import Tensor

from ..decisions.request import Request
from ..model.config import Shape
from ..model.weights import Weights
from .prepared import AttentionMode, Prepared

QuestionType = Literal["choice", "noul", "score", "box", "track"]
SELECTIONS: tuple[QuestionType, ...] = ("choice", "noul", "score")


class Family(Protocol):
    name: str
    attention_mode: AttentionMode
    calibrated: bool  # trained so that its probabilities mean what they say
    reads_media: bool  # if the checkpoint has a vision tower
    question_types: tuple[QuestionType, ...]

    def token_limit(self, long_context: bool) -> int:
        """The longest prompt of one question."""

    def readout_shapes(self) -> dict[str, Shape]:
        """The tensors that `readout` needs, beyond the decoder's."""

    def readout(self, weights: Weights) -> Tensor:
        """The [codes, hidden] matrix whose rows a `Read` names."""

    def prepare(self, request: Request, budget: int) -> Prepared:
        """Refuses a request that needs more than `budget` tokens in all. It decodes no media."""
