"""A StartLux checkpoint's decision_config.json, and which of the three kinds it is."""

from collections.abc import Sequence
from operator import add
from typing import Literal

from pydantic import BaseModel, Field, FiniteFloat, NonNegativeInt, PositiveInt

from ...errors import StartupError
from ...kernels_torch.sample import MOST_CANDIDATES, Sampling
from ..decisions.controls import FirstRead, ThinkMode, ThoughtGeneration
from ..decisions.knockout import LETTERS, KnockOut
from ..decisions.questions import softmax
from ..model.checkpoint import Checkpoint
from .d3_config import Temperature

Kind = Literal["v1", "autothink", "instant"]
PromptAttention = Literal["causal", "bidirectional"]
SelectionType = Literal["choice", "noul", "score"]


class _Attention(BaseModel, frozen=True):
    jev_prompt_attention: PromptAttention = "causal"


class _Sampling(BaseModel, frozen=True, extra="forbid"):
    temperature: FiniteFloat = Field(default=0.6, ge=0)
    top_k: int = Field(default=20, ge=1, le=MOST_CANDIDATES)
    top_p: float = Field(default=0.95, gt=0, le=1)

    def for_device(self) -> Sampling:
        return Sampling(self.temperature, self.top_k, self.top_p) if self.temperature else Sampling(1.0, 1, 1.0)


class AutoThink(BaseModel, frozen=True, extra="forbid"):
    """A checkpoint's way of thinking. A request may override the first six."""

    think_mode: ThinkMode = "auto"
    gate: float = Field(default=0.6, ge=0, le=1)
    mix: float = Field(default=0.75, ge=0, le=1)
    budget: PositiveInt = 4096
    thought_generation: ThoughtGeneration = "auto"
    first_read: FirstRead = "plain"
    prefix: str = "Let me work through this carefully, step by step.\n"
    tail_chars: NonNegativeInt = 4000  # of a thought, for the second readout; 0 is all
    chunk_tokens: NonNegativeInt = 1024  # between looks for a loop; 0 is never
    think_temperature: dict[SelectionType, Temperature] = {"choice": 1.0, "noul": 1.0, "score": 1.0}
    sampling: _Sampling = _Sampling()


class StartLuxConfig(BaseModel, frozen=True):
    temperature_by_type: dict[SelectionType, Temperature]
    letter_token_ids: tuple[int, ...] | None = None
    letter_bias: tuple[FiniteFloat, ...] = Field((0.0,) * LETTERS, min_length=LETTERS, max_length=LETTERS)
    max_options_per_pass: Literal[26] = 26
    wide_choice: KnockOut | None = None
    format: str | None = None
    prompt_attention: PromptAttention | None = None
    auto_think: AutoThink | None = None

    def probabilities(self, logits: Sequence[float], type_: SelectionType) -> list[float]:
        return softmax(list(map(add, logits, self.letter_bias)), self.temperature_by_type.get(type_, 1.0))

    def kind(self, checkpoint: Checkpoint) -> Kind:
        """Read causally, an Instant model gives wrong answers and no error. So any doubt refuses the checkpoint."""
        attention = checkpoint.parse(_Attention, "config.json").jev_prompt_attention
        if self.prompt_attention not in (None, attention):
            raise StartupError(
                f"the prompt attention of {checkpoint.name} is {attention} by config.json, and "
                f"{self.prompt_attention} by decision_config.json"
            )
        has_auto_think = "auto_think" in self.model_fields_set
        if attention == "causal":
            return "v1" if self.format == "StartLux-Decision-v1" and not has_auto_think else "autothink"
        if has_auto_think:
            raise StartupError(f"{checkpoint.name} is bidirectional and cannot think, yet it has auto_think settings")
        return "instant"


def is_startlux(checkpoint: Checkpoint) -> bool:
    settings = checkpoint.json("decision_config.json") if checkpoint.has("decision_config.json") else {}
    marked = "temperature_by_type" in settings or "letter_token_ids" in settings
    return marked or "jev_prompt_attention" in checkpoint.json("config.json")
