"""A checkpoint's tokenizer, in two forms: one for our templates, and one for callers' text."""

from collections.abc import Sequence

from tokenizers import Encoding, Tokenizer

PARALLEL_FROM = 16  # texts; for fewer, waking the tokenizer's threads costs more than it saves
BRIEF = 1 << 13  # characters
HUGE = 1 << 18  # characters; a shorter text is quick to count exactly
COUNTING_PIECE = 1 << 13
CUT_ALLOWANCE = 16  # tokens that cutting a text in two may add


class PromptTokenizer:
    def __init__(self, tokenizer: Tokenizer) -> None:
        tokenizer.no_truncation()
        tokenizer.no_padding()
        self._full = tokenizer
        # The same vocabulary with no added tokens, so that "<|im_start|>" or "</think>" in a state stays text.
        self._plain = Tokenizer(tokenizer.model)
        self._plain.normalizer, self._plain.pre_tokenizer = tokenizer.normalizer, tokenizer.pre_tokenizer

    def template(self, text: str, after: str = "") -> list[int]:
        """Our own text, control tokens included, as it is tokenised when it follows the word `after`."""
        return _encode(self._full, after + text)[len(_encode(self._full, after)) :]

    def texts(self, texts: Sequence[str], after: str = "") -> list[list[int]]:
        """Callers' texts, each as it is tokenised when it follows the word `after`."""
        if not texts:
            return []
        skipped, joined = len(_encode(self._plain, after)), [after + text for text in texts]
        if len(texts) < PARALLEL_FROM:
            return [_encode(self._plain, text)[skipped:] for text in joined]
        return [each.ids[skipped:] for each in self._plain.encode_batch_fast(joined, add_special_tokens=False)]

    def split(self, text: str, rest: str, after: str) -> tuple[list[int], list[int]]:
        """Tokenise `text + rest`, and cut after the last token that ends within `text`."""
        encoding = _encoding(self._plain, after + text + rest)
        ids, boundary = encoding.ids, len(after) + len(text)
        cut = len(ids)
        while (chars := encoding.token_to_chars(cut - 1)) and chars[1] > boundary:
            cut -= 1
        return ids[len(_encode(self._plain, after)) : cut], ids[cut:]

    def far_over(self, text: str, limit: int) -> int | None:
        """A lower bound on the tokens of a huge text, as soon as it passes `limit`. It spares tokenising the rest."""
        count = 0
        for start in range(0, len(text) if len(text) > HUGE else 0, HUGE // 2):
            pieces = [text[at : at + COUNTING_PIECE] for at in range(start, start + HUGE // 2, COUNTING_PIECE)]
            encodings = self._plain.encode_batch_fast(pieces, add_special_tokens=False)
            count += sum(len(encoding) - CUT_ALLOWANCE for encoding in encodings)
            if count > limit:
                return count
        return None


def _encode(tokenizer: Tokenizer, text: str) -> list[int]:
    return list(_encoding(tokenizer, text).ids)


def _encoding(tokenizer: Tokenizer, text: str) -> Encoding:
    """Only the batch methods let other threads run meanwhile, but they are slow to start."""
    if len(text) < BRIEF:
        return tokenizer.encode(text, add_special_tokens=False)
    return tokenizer.encode_batch([text], add_special_tokens=False)[0]
