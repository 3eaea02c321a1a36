"""The StartLux-Decision models: a Qwen3.5 decoder, read at its own head's rows for the letters A to Z.

<opening>Evidence:\\n<state>\\n\\n  |  Question: <instructions>\\nOptions:\\nA) ...\\nB) ...<closing>
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain
from string import ascii_uppercase
from typing import Any, NamedTuple

from torch import Tensor

from ...errors import StartupError
from ..decisions.errors import QuestionError, too_long
from ..decisions.knockout import KnockOut
from ..decisions.lettered import LETTERED, LetteredChoice
from ..decisions.questions import Answer, Noul, Question, Score
from ..decisions.request import Request
from ..decisions.values import check_characters
from ..model.checkpoint import Checkpoint
from ..model.config import DecoderConfig, Shape
from ..model.weights import Weights
from ..runtime.forest import Read
from .chat_template import load_template
from .family import SELECTIONS, head_of
from .passage import Passage, Shown
from .prepared import AnotherRound, AttentionMode, Prepared, Reading, shares_state
from .prompt import Row, far_too_long, within
from .startlux_config import AutoThink, StartLuxConfig
from .startlux_evidence import Evidence
from .startlux_wording import Ballot, noul_text, score_text

SYSTEM = "Apply the criterion to the evidence. Choose exactly one listed option. Answer with its letter only."
EMPTY_THOUGHT = "<think>\n\n</think>\n\n"
IMAGE_TOKENS = ("<|vision_start|>", "<|image_pad|>", "<|vision_end|>")
NO_THOUGHTS = (
    "This engine does not think yet. Every answer is AutoThink's first readout, as with think_mode 'never', so it is "
    "less accurate where the model is unsure."
)


class _Asked(NamedTuple):
    """One prompt's own part."""

    text: str
    letters: int


class StartLux:
    name = "startlux"
    calibrated = True
    media: tuple[str, ...] = ("image",)
    question_types = SELECTIONS
    grammar = LETTERED

    def __init__(self, checkpoint: Checkpoint, config: DecoderConfig) -> None:
        self.config, self.settings = config, checkpoint.parse(StartLuxConfig, "decision_config.json")
        kind = self.settings.kind(checkpoint)
        self.attention_mode: AttentionMode = "noncausal_full_attention" if kind == "instant" else "causal"
        self.can_think = kind != "instant"
        self.auto_think = self.settings.auto_think or AutoThink(think_mode="never" if kind == "v1" else "auto")
        self.sampling = self.auto_think.sampling.for_device() if self.can_think else None
        self.caveats: tuple[str, ...] = (NO_THOUGHTS,) if kind == "autothink" else ()
        self.knock_out = self.settings.wide_choice or KnockOut()

        self.tokenizer, opening, closing = load_template(checkpoint, SYSTEM)
        if not closing.endswith(EMPTY_THOUGHT):
            raise StartupError(f"the chat template of {checkpoint.name} does not end in an empty thought")
        encode = self.tokenizer.template
        self.opening, self.closing = encode(opening + "Evidence"), encode(closing)
        self.letter_ids, self.image_ids = ([*chain(*map(encode, each))] for each in (ascii_uppercase, IMAGE_TOKENS))
        stated = self.settings.letter_token_ids
        if len(self.letter_ids) != len(ascii_uppercase) or stated not in (None, tuple(self.letter_ids)):
            raise StartupError(f"the tokenizer of {checkpoint.name} does not give the letter_token_ids of its config")
        if len(self.image_ids) != len(IMAGE_TOKENS):
            raise StartupError(f"the tokenizer of {checkpoint.name} lacks one of {', '.join(IMAGE_TOKENS)}")

    def token_limit(self, long_context: bool) -> int:
        return self.config.max_position_embeddings

    def readout_shapes(self) -> dict[str, Shape]:
        return {head_of(self.config): (self.config.vocab_size, self.config.hidden_size)}

    def readout(self, weights: Weights) -> Tensor:
        return weights(head_of(self.config))[self.letter_ids]

    def prepare(self, request: Request, budget: int) -> Prepared:
        evidence, limit = Evidence.of(request), request.options.token_limit(self.token_limit)
        check_characters(len(request.state))
        if count := self.tokenizer.far_over(request.state, limit):
            refused = {name: too_long(count, limit, exact=False) for name in request.questions}
            return Prepared.grow({}, refused, self.attention_mode, budget)

        hearing = _Hearing(self, self._block(evidence), limit, request.controls)
        asked, readings, failures = {}, {}, {}
        for name, question in request.questions.items():
            try:
                asked[name], readings[name] = hearing.first_round(question)
            except QuestionError as error:
                failures[name] = error
        texts = [(name, each.text) for name, prompts in asked.items() for each in prompts]
        check_characters(len(request.state) + sum(len(text) for _, text in texts))
        failures |= far_too_long(self.tokenizer, texts, limit, budget)
        rows = {name: hearing.rows(prompts) for name, prompts in asked.items() if name not in failures}
        reserved = hearing.reserve([request.questions[name] for name, each in rows.items() if isinstance(each, list)])
        prepared = Prepared.grow(readings, {**rows, **failures}, self.attention_mode, budget, reserved=reserved)
        decoding = [image.decode for image in evidence.images] if prepared.forest else []
        return replace(prepared, decoding=decoding, counts_whole_prompts=True)

    def _block(self, evidence: Evidence) -> Passage:
        (start, pad, end), (first, *others) = self.image_ids, evidence.texts
        parts: list[list[int] | Shown] = [self.opening, self.tokenizer.split(first, "", after="Evidence")[0]]
        for image, text in zip(evidence.images, self.tokenizer.texts(others), strict=True):
            parts += [[start], Shown(image.picture, pad), [end], text]
        return Passage(tuple(parts))


class _Hearing:
    """One request's questions on its evidence, through every round."""

    def __init__(self, family: StartLux, evidence: Passage, limit: int, controls: Mapping[str, Any]) -> None:
        self.family, self.evidence, self.limit, self.controls = family, evidence, limit, controls
        self.choice, self.noul, self.score = (
            partial(family.settings.probabilities, type_=each) for each in ("choice", "noul", "score")
        )

    def first_round(self, question: Question) -> tuple[list[_Asked], Reading]:
        if isinstance(question, Noul):  # "yes" is listed first
            return [_Asked(noul_text(question), 2)], Reading(lambda reads: question.answer(reads[0][::-1]), self.noul)
        if isinstance(question, Score):
            asked = _Asked(score_text(question), len(question.options))
            return [asked], Reading(lambda reads: question.answer(*reads), self.score)
        assert isinstance(question, LetteredChoice), "the engine refuses the other types"
        ballot = self._ballot(question)
        if len(ballot.options) + ballot.offers_none == 1:
            return [], Reading(lambda _: ballot.answer([0], [1.0]), self.choice)
        if len(ballot.options) <= ballot.places:
            return self._deciding(ballot, ballot.options)
        groups = ballot.knock_out.groups(len(ballot.options))
        prompts = [_Asked(ballot.text(group, with_none=False), len(group)) for group in groups]
        return prompts, Reading(partial(self._final, ballot), self.choice)

    def rows(self, prompts: Sequence[_Asked]) -> list[Row] | QuestionError:
        encoded = self.family.tokenizer.texts([each.text for each in prompts])
        rows = [
            Row(self.evidence, Passage((ids, self.family.closing)), (Read(-1, 0, each.letters),))
            for each, ids in zip(prompts, encoded, strict=True)
        ]
        return within(self.limit, rows)

    def reserve(self, questions: Sequence[Question]) -> int:
        """The tokens of their finals, if the longest options should win."""
        choices = [each for each in questions if isinstance(each, LetteredChoice)]
        wide = [ballot for ballot in map(self._ballot, choices) if len(ballot.options) > ballot.places]
        tokens = self.evidence.tokens * (bool(wide) if shares_state(self.family.attention_mode) else len(wide))
        for ballot in wide:
            texts = [ballot.text([], ballot.offers_none), *ballot.longest_lines()]
            frame, *lines = map(len, self.family.tokenizer.texts(texts))
            finalists = ballot.knock_out.finalists(lines, ballot.places)
            tokens += frame + sum(lines[option] for option in finalists) + len(self.family.closing)
        return tokens

    def _ballot(self, question: LetteredChoice) -> Ballot:
        allows = self.controls.get("allow_none", False) if question.allow_none is None else question.allow_none
        return Ballot(question, allows or self.controls.get("none_check", True), allows, self.family.knock_out)

    def _deciding(
        self, ballot: Ballot, options: Sequence[int], in_groups: Sequence[float] = ()
    ) -> tuple[list[_Asked], Reading]:
        def answer(reads: list[list[float]]) -> Answer:
            return ballot.answer(options, reads[0], in_groups)

        asked = _Asked(ballot.text(options, ballot.offers_none), len(options) + ballot.offers_none)
        return [asked], Reading(answer, self.choice)

    def _final(self, ballot: Ballot, reads: list[list[float]]) -> AnotherRound:
        in_groups = list(chain.from_iterable(reads))
        prompts, reading = self._deciding(ballot, ballot.knock_out.finalists(in_groups, ballot.places), in_groups)
        return AnotherRound(reading, self.rows(prompts))
