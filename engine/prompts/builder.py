"""Building prompts as a state block and one block for each question. `PromptBuilder` gives them this layout:

    <opening><media>State:\\n<state>  |  \\n\\nQuestion:\\n<instructions>\\n\\nOptions: ...\\n\\nReply ...<closing>

Each of the caller's texts is tokenised once, apart from the rest. The result equals tokenising the whole prompt,
because pieces are joined only at a control token or at the end of a template word, where no tokenizer merges.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

from oneread.engine.batching.segments import ReadoutRequest, Thought
from oneread.engine.decisions.errors import QuestionError, malformed, too_long, too_much_work
from oneread.engine.decisions.questions import Answer, Selection
from oneread.engine.decisions.values import check_characters

from .span import Placeholder, PromptSpan
from .tokenizer import PromptTokenizer

REPLY = "Reply with only the code of the best option."

# Makes a question's answer from the probabilities of each of its readouts, in order.
AnswerFunction = Callable[[list[list[float]]], Answer]


class PromptVariant(NamedTuple):
    """What differs among one question's prompts. Track has a variant for each moment, and other types have one."""

    media: PromptSpan  # the pictures that come before the state's text
    suffix_ids: list[int]  # the template's tokens after the caller's text
    reads: tuple[ReadoutRequest, ...]  # Their offsets count back from the prompt's end.


class QuestionSpec(NamedTuple):
    """A question before tokenising. Its text follows the word "Question", and must end in a template word."""

    texts: Sequence[str]
    images: Sequence[PromptSpan]  # One image lies between each two texts.
    variants: Sequence[PromptVariant]
    answer: AnswerFunction


class Prompt(NamedTuple):
    """One whole prompt. Prompts that share a state block hold the same `state` object, which is how they are merged."""

    state: PromptSpan
    question: PromptSpan
    reads: tuple[ReadoutRequest, ...]
    thought: Thought | None = None  # A prompt with a thought has no reads.


class SystemPrefix:
    """The tokens that start every causal prompt of a model, which stay pinned in the prefix cache.

    `text` runs up to the word that heads the state. The prefix also takes in the colon and line break after that word.
    """

    def __init__(self, tokenizer: PromptTokenizer, text: str) -> None:
        self._ids = tokenizer.template(text)
        self._pinned_ids = tokenizer.template(text + ":\n")

    def state(self, first: list[int], rest: Sequence[list[int] | Placeholder] = ()) -> PromptSpan:
        """Return the state block, given the tokens `first` that follow the heading word, and any further parts.

        If the line break has merged with the start of the state into one token, the block has no prefix to pin.
        """
        ids = self._ids + first
        cut = len(self._pinned_ids)
        if ids[:cut] != self._pinned_ids or not (len(ids) > cut or rest):
            return PromptSpan((ids, *rest))
        return PromptSpan((self._pinned_ids, ids[cut:], *rest), has_system_prefix=True)


class PromptBuilder:
    def __init__(
        self,
        tokenizer: PromptTokenizer,
        opening: str,
        closing: str,
        codes: Sequence[str],
        pins_opening: bool = False,
        reply: str = REPLY,
        empty_state: str = "(empty)",
    ) -> None:
        """`opening` and `closing` are the chat template's text before and after the user's message."""
        self.tokenizer = tokenizer
        self.codes = codes
        self._system_prefix = SystemPrefix(tokenizer, opening + "State") if pins_opening else None
        self._openings = {word: tokenizer.template(opening + word) for word in ("", "State", "Questions")}
        self._reply_word, space, rest = reply.partition(" ")
        self._reply = tokenizer.template(space + rest + closing, after=self._reply_word)
        self._empty_state = empty_state

    def selection_text(self, question: Selection, codes: Sequence[str] = ()) -> str:
        """Return the text of a question that lists options, from the word "Question" to the reply's first word."""
        codes = codes or self.codes
        if error := too_many_options(question, codes):
            raise error
        return f":\n{question.instructions}\n\nOptions:{option_lines(question, codes)}\n\n{self._reply_word}"

    def selection_variant(self, question: Selection, media: PromptSpan, first_code: int = 0) -> PromptVariant:
        """Return a variant that is read at its last token, at one readout row per option from `first_code` on."""
        return PromptVariant(media, self._reply, (ReadoutRequest(-1, first_code, len(question.options)),))

    def build(
        self, state: str, specs: Mapping[str, QuestionSpec], limit: int, budget: int, header: str = ""
    ) -> Mapping[str, list[Prompt] | QuestionError]:
        """Tokenise the state and the questions, and return each question's prompts.

        A question fails if one of its prompts is over `limit` tokens. The request is refused if its text is far over
        `budget` tokens. A `header` must begin with "Questions", and cannot be combined with media.
        """
        head = f"{header}State:\n{state or self._empty_state}"
        first_word = "Questions" if header else "State"
        texts = {name: "".join(spec.texts) for name, spec in specs.items()}
        failures = failed_before_tokenising(self.tokenizer, head, texts, limit, budget)
        outcomes: dict[str, list[Prompt] | QuestionError] = {**failures}
        specs = {name: spec for name, spec in specs.items() if name not in failures}
        if not specs:
            return outcomes
        # A token that straddles the end of the state belongs to `bridge`, which starts every question's block.
        state_ids, bridge = self.tokenizer.split(head.removeprefix(first_word), "\n\nQuestion", after=first_word)

        all_media = {variant.media for spec in specs.values() for variant in spec.variants}
        states = {media: self._state_block(media, first_word, state_ids) for media in all_media}
        openings = self.tokenizer.texts([spec.texts[0] for spec in specs.values()], after="Question")
        for (name, spec), opening in zip(specs.items(), openings, strict=True):
            parts: list[list[int] | Placeholder] = [bridge, opening]
            if spec.images:
                for image, text in zip(spec.images, self.tokenizer.texts(spec.texts[1:]), strict=True):
                    parts += [*image.parts, text]
            prompts = [
                Prompt(states[media], PromptSpan((*parts, suffix_ids)), reads)
                for media, suffix_ids, reads in spec.variants
            ]
            outcomes[name] = check_lengths(limit, prompts)
        return outcomes

    def _state_block(self, media: PromptSpan, first_word: str, state_ids: list[int]) -> PromptSpan:
        if media.parts:
            return PromptSpan.join([self._openings[""], media, self.tokenizer.template(first_word), state_ids])
        if self._system_prefix and first_word == "State":
            return self._system_prefix.state(state_ids)
        return PromptSpan((self._openings[first_word], state_ids))


def too_many_options(question: Selection, codes: Sequence[str]) -> QuestionError | None:
    if len(question.options) <= len(codes):
        return None
    return malformed(f"the question has {len(question.options)} options; this model has {len(codes)} codes")


def option_lines(question: Selection, codes: Sequence[str]) -> str:
    return "".join(map("\n{}: {}".format, codes, question.options))


def failed_before_tokenising(
    tokenizer: PromptTokenizer, state: str, texts: Mapping[str, str], limit: int, budget: int
) -> dict[str, QuestionError]:
    """Return the questions that cannot fit, because their text or the state is far over `limit` tokens.

    The request is refused if it has too many characters, or if its questions are far over `budget` tokens.
    """
    check_characters(len(state) + sum(map(len, texts.values())))
    if count := tokenizer.far_over(state, limit):
        return {name: too_long(count, limit, exact=False) for name in texts}
    return far_too_long(tokenizer, texts.items(), limit, budget)


def far_too_long(
    tokenizer: PromptTokenizer, texts: Iterable[tuple[str, str]], limit: int, budget: int
) -> dict[str, QuestionError]:
    """Fail each question whose text is far over `limit`, while tokenising as little of it as possible.

    `texts` pairs a question's name with a text. The request is refused if all of them together are far over `budget`.
    """
    failures = {}
    others = []
    counted = 0
    for name, text in texts:
        if count := tokenizer.far_over(text, limit):
            failures[name] = too_long(count, limit, exact=False)
            counted += count
        else:
            others.append(text)
        if counted > budget:
            raise too_much_work(counted, budget, exact=False)
    if count := tokenizer.far_over("".join(others), budget):
        raise too_much_work(count, budget, exact=False)
    return failures


def check_lengths(limit: int, prompts: list[Prompt]) -> list[Prompt] | QuestionError:
    """Return one question's prompts unchanged, or its error if any of them has more than `limit` tokens."""
    for state, question, _, _ in prompts:
        if state.tokens + question.tokens > limit:
            media_tokens = state.media_tokens + question.media_tokens
            return too_long(state.tokens + question.tokens, limit, media_tokens=media_tokens)
    return prompts
