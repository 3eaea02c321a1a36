"""What a model family provides."""

from typing import Literal, Protocol

from torch import Tensor

from ...kernels_torch.sample import Sampling
from ..decisions.request import Grammar, Request
from ..model.config import DecoderConfig, Shape
from ..model.weights import Weights
from .prepared import AttentionMode, Prepared

QuestionType = Literal["choice", "noul", "score", "box", "track"]
SELECTIONS: tuple[QuestionType, ...] = ("choice", "noul", "score")


class Family(Protocol):
    name: str
    attention_mode: AttentionMode
    calibrated: bool  # trained so that its probabilities mean what they say
    media: tuple[str, ...]  # "image" and "video": those it reads, if the checkpoint has a vision tower
    question_types: tuple[QuestionType, ...]
    grammar: Grammar
    can_think: bool  # the model, that is. The engine runs no thoughts.
    sampling: Sampling | None  # of its thoughts; None if it cannot think
    caveats: tuple[str, ...]  # where its answers fall short of the model's own, for start-up and /v1/models

    def token_limit(self, long_context: bool) -> int:
        """The longest prompt of one question."""

    def readout_shapes(self) -> dict[str, Shape]:
        """The tensors that `readout` needs, beyond the decoder's."""

    def readout(self, weights: Weights) -> Tensor:
        """The [codes, hidden] matrix whose rows a `Read` names."""

    def prepare(self, request: Request, budget: int) -> Prepared:
        """Refuses a request that needs more than `budget` tokens in all. It decodes no media."""


def head_of(config: DecoderConfig) -> str:
    """The tensor that gives the next token's logits."""
    return "embed_tokens.weight" if config.tie_word_embeddings else "lm_head.weight"
