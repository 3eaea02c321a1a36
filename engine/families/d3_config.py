"""A d3 checkpoint's decision_config.json."""

from bisect import bisect_left
from typing import Annotated, Literal, Self

from pydantic import BaseModel, Field, PositiveInt, model_validator

from .family import AttentionMode

Temperature = Annotated[float, Field(gt=0, allow_inf_nan=False)]


class TemperatureTable(BaseModel, frozen=True):
    max_questions: tuple[PositiveInt, ...]
    temperature: tuple[Temperature, ...]  # one for each bound, and one for the rest

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if list(self.max_questions) != sorted(set(self.max_questions)):
            raise ValueError("max_questions must increase")
        if len(self.temperature) != len(self.max_questions) + 1:
            raise ValueError("there must be one temperature more than there are bounds")
        return self


class DecisionConfig(BaseModel, frozen=True):
    format_version: Literal[1]
    format_id: Literal["d3-code-readout-v1"] = "d3-code-readout-v1"
    prompt: Literal["d3"] = "d3"
    prompt_layout: Literal["header-v1"] | None = None
    pooling: Literal["last"] = "last"
    attention_mode: AttentionMode = "causal"
    codes: tuple[str, ...]
    token_ids: tuple[int, ...]
    readout_dtype: Literal["float32", "bfloat16"] = "float32"
    temperature: Temperature = 1.0
    temperature_by_questions: TemperatureTable | None = None
    max_length: PositiveInt | None = None
    validated_length: PositiveInt | None = None

    def temperature_for(self, questions: int) -> float:
        table = self.temperature_by_questions
        return self.temperature if table is None else table.temperature[bisect_left(table.max_questions, questions)]
