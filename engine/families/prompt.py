"""The prompt that the d3 and chat families share, as a state block and a block for each question.

    <opening>State:\\n<state>  |  \\n\\nQuestion:\\n<instructions>\\n\\nOptions:\\nA: ...\\n\\nReply with ...<closing>

The state is tokenised once. That gives the whole prompt's tokens, because pieces are only ever joined at the end of one
of our own words, where no tokenizer merges across.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from ..decisions.errors import QuestionError, malformed, too_long
from ..decisions.questions import Question
from .tokenizer import PromptTokenizer

REPLY = " with only the code of the best option."


@dataclass(frozen=True)
class Blocks:
    state: list[int]
    questions: dict[str, list[int]]
    failures: dict[str, QuestionError]


class Prompt:
    def __init__(self, tokenizer: PromptTokenizer, opening: str, closing: str, codes: Sequence[str]) -> None:
        """`opening` and `closing` are the chat template's text before and after the user's message."""
        self.tokenizer, self.codes = tokenizer, codes
        self._openings = {word: tokenizer.template(opening + word) for word in ("State", "Questions")}
        self._closing = tokenizer.template(REPLY + closing, after="Reply")

    def blocks(self, state: str, questions: Mapping[str, Question], limit: int, header: str = "") -> Blocks:
        """A question fails if its whole prompt is over `limit` tokens. A `header` must begin with "Questions"."""
        head = f"{header}State:\n{state or '(empty)'}"
        if count := self.tokenizer.far_over(head, limit):
            return Blocks([], {}, {name: too_long(count, limit, exact=False) for name in questions})
        word = "Questions" if header else "State"
        # A token that straddles the end of the state opens every question's block.
        state_ids, bridge = self.tokenizer.split(head.removeprefix(word), "\n\nQuestion", after=word)
        blocks = Blocks(self._openings[word] + state_ids, {}, {})

        texts = {}
        for name, question in questions.items():
            try:
                texts[name] = self._question_text(question, limit)
            except QuestionError as error:
                blocks.failures[name] = error
        for name, ids in zip(texts, self.tokenizer.texts(list(texts.values()), after="Question"), strict=True):
            block = bridge + ids + self._closing
            if len(blocks.state) + len(block) > limit:
                blocks.failures[name] = too_long(len(blocks.state) + len(block), limit)
            else:
                blocks.questions[name] = block
        return blocks

    def _question_text(self, question: Question, limit: int) -> str:
        if len(question.options) > len(self.codes):
            raise malformed(f"the question has {len(question.options)} options; this model has {len(self.codes)} codes")
        options = "".join(f"\n{code}: {option}" for code, option in zip(self.codes, question.options, strict=False))
        text = f":\n{question.instructions}\n\nOptions:{options}\n\nReply"
        if count := self.tokenizer.far_over(text, limit):
            raise too_long(count, limit, exact=False)
        return text
