"""A checkpoint's tokenizer, in two forms: one for our templates, and one for callers' text."""

import re
from collections.abc import Sequence
from functools import cache, lru_cache
from itertools import accumulate, chain, pairwise

from tokenizers import Encoding, Tokenizer

PARALLEL_FROM = 4  # texts; for fewer, waking the tokenizer's threads costs more than it saves
BRIEF = 1 << 13  # characters
HUGE = 1 << 18  # characters; a shorter text is quick to count exactly
COUNTING_PIECE = 1 << 13
CUT_ALLOWANCE = 16  # tokens that cutting a text in two may add
LONE_SPACE = re.compile(r"(?<=[!-~]) (?=[!-~])")
SHORTEST_PIECE, LAST_PIECE, MOST_PIECES = 160, 32, 64  # characters, characters, pieces
RECENT_STATES = 32  # whose tokens are kept: a new question on a cached state would spend most of its time on them


class PromptTokenizer:
    def __init__(self, tokenizer: Tokenizer) -> None:
        tokenizer.no_truncation()
        tokenizer.no_padding()
        self._full = tokenizer
        # The same vocabulary with no added tokens, so that "<|im_start|>" or "</think>" in a state stays text.
        self._plain = Tokenizer(tokenizer.model)
        self._plain.normalizer, self._plain.pre_tokenizer = tokenizer.normalizer, tokenizer.pre_tokenizer
        self._cuttable = _cuts_at_spaces(self._plain)
        self._word_length = cache(lambda word: len(_encode(self._plain, word)))  # of our own few words
        self._recent_split = lru_cache(RECENT_STATES)(self._split)

    def template(self, text: str, after: str = "") -> list[int]:
        """Our own text, control tokens included, as it is tokenised when it follows the word `after`."""
        return _encode(self._full, after + text)[len(_encode(self._full, after)) :]

    def texts(self, texts: Sequence[str], after: str = "") -> list[list[int]]:
        """Callers' texts, each as it is tokenised when it follows the word `after`."""
        return [ids[self._word_length(after) :] for ids in self._encode_all([after + text for text in texts])]

    def split(self, text: str, rest: str, after: str) -> tuple[list[int], list[int]]:
        """Tokenise `text + rest`, and cut after the last token that ends within `text`. Do not change the lists."""
        return (self._recent_split if len(text) < HUGE else self._split)(text, rest, after)

    def _split(self, text: str, rest: str, after: str) -> tuple[list[int], list[int]]:
        *pieces, last = self._pieces(after + text)
        encoding = _encoding(self._plain, last + rest)  # only this needs offsets, which are slow
        ids, cut = encoding.ids, len(encoding)
        while cut and (chars := encoding.token_to_chars(cut - 1)) and chars[1] > len(last):
            cut -= 1
        return [*chain.from_iterable(self._encode_all(pieces)), *ids[:cut]][self._word_length(after) :], ids[cut:]

    def _pieces(self, text: str) -> list[str]:
        """For the tokenizer's threads to share. They are cut where it would cut them itself, and the last is short."""
        cuts, stride = [0], max(SHORTEST_PIECE, len(text) // MOST_PIECES)
        for place in (*range(stride, len(text) - LAST_PIECE, stride), len(text) - LAST_PIECE) if self._cuttable else ():
            if place > cuts[-1] and (space := LONE_SPACE.search(text, place, place + stride)):
                cuts.append(space.start())
        return [text[start:end] for start, end in pairwise([*cuts, len(text)])]

    def _encode_all(self, texts: Sequence[str]) -> list[list[int]]:
        if len(texts) < PARALLEL_FROM:
            return [_encode(self._plain, text) for text in texts]
        return [each.ids for each in self._plain.encode_batch_fast(texts, add_special_tokens=False)]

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


def _cuts_at_spaces(tokenizer: Tokenizer) -> bool:
    """Whether a lone space starts a word of its own, and the start of a text is treated like any other place."""
    words = ["a", " b,", " 1", " .", " c"]
    if tokenizer.pre_tokenizer is None:
        return False
    starts = {start for _, (start, _) in tokenizer.pre_tokenizer.pre_tokenize_str("".join(words))}
    apart = [token for word in words for token in _encode(tokenizer, word)]
    return starts >= set(accumulate(map(len, words[:-1]))) and apart == _encode(tokenizer, "".join(words))


def _encode(tokenizer: Tokenizer, text: str) -> list[int]:
    return list(_encoding(tokenizer, text).ids)


def _encoding(tokenizer: Tokenizer, text: str) -> Encoding:
    """Only the batch methods let other threads run meanwhile, but they are slow to start."""
    if len(text) < BRIEF:
        return tokenizer.encode(text, add_special_tokens=False)
    return tokenizer.encode_batch([text], add_special_tokens=False)[0]
