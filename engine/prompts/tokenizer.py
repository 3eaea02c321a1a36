"""A checkpoint's tokenizer in two forms: with control tokens for templates, and without them for callers' text."""

import re
import string
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import lru_cache
from itertools import accumulate, chain
from typing import Any, cast

from tokenizers import Encoding, Tokenizer, models

# Lengths of text, in characters.
LONGEST_WORD = 32  # A longer word is not cached.
LONGEST_QUESTION = 1 << 10  # A longer question is not cached.
BRIEF = 1 << 11  # Less new text is tokenised without releasing the interpreter lock, which is slow to get back.
LONG = 1 << 16  # A longer text is not cut into words, since that holds the lock. The library tokenises it in pieces.
PIECE = 1 << 13
HUGE = 1 << 18  # A shorter text is quick to count exactly.

CUT_ALLOWANCE = 16  # Cutting a text in two may add this many tokens.
COMMON_TOKENS = 1 << 15  # The words among the vocabulary's first tokens, which are the most frequent, are always known.
KNOWN_WORDS = 100_000  # The word cache is cleared when it holds more words than this.
RECENT_QUESTIONS = 4096  # Their tokens are kept, because most callers ask the same questions about each new state.
RECENT_ENDINGS = 256  # of states. Most end in the same few ways, such as a full stop or a brace.
RECENT_STATES = 32  # Their tokens are kept, or a new question on a cached state would spend most of its time here.

LONE_SPACE = re.compile(r" (?<=[!-~] )(?=[!-~])")  # a space between two printable ASCII characters
# A word ends only between two ASCII characters, where the usual pre-tokenizers cut too.
WORD = r"""(?sx)
    [ ]?[A-Za-z]++(?=[ ,.])                       # Most words match here, which is only quicker.
    | .+?(?: (?<=[A-Za-z])(?=[\n -&(-@\[-`{-~])   # after a letter, unless a letter or an apostrophe follows
           | (?<=[0-9])(?=[\n%s])                 # after a digit
           | (?<=[!-~])(?=[ ][!-~])               # before a lone space
           | \Z)
"""
# The first cuts after every digit, so that no number is a new word. The second keeps a run of digits together.
WORD_PATTERNS = (re.compile(WORD % " -~"), re.compile(WORD % " -/:-~"))

Ids = tuple[int, ...]  # The caches hold tuples, because the garbage collector soon stops visiting those.


class PromptTokenizer:
    def __init__(self, tokenizer: Tokenizer) -> None:
        tokenizer.no_truncation()
        tokenizer.no_padding()
        self._full = tokenizer
        # This copy has no added tokens, so that "<|im_start|>" or "</think>" in a state stays text.
        self._plain = Tokenizer(tokenizer.model)
        self._plain.normalizer = tokenizer.normalizer
        self._plain.pre_tokenizer = tokenizer.pre_tokenizer
        self._plain.decoder = tokenizer.decoder
        if isinstance(tokenizer.model, models.BPE | models.Unigram):
            tokenizer.model._resize_cache(0)  # The library's own word cache would be shared by all salts.
        self._word = next((word for word in WORD_PATTERNS if _cuts_at_words(self._plain, word)), None)
        self._common_words = _common_words(self._plain) if self._word else {}
        self._salt = ContextVar("cache_salt", default=b"")
        self._word_cache: dict[bytes, dict[str, Ids]] = {}  # each word's tokens, by cache salt
        self._recent_text = lru_cache(RECENT_QUESTIONS)(lambda _salt, *texts: self._text(*texts))
        self._recent_split = lru_cache(RECENT_STATES)(lambda _salt, *texts: self._split(*texts))
        self._recent_ending = lru_cache(RECENT_ENDINGS)(lambda _salt, *texts: self._ending(*texts))
        self._length = lru_cache(lambda template_word: len(_encode(self._plain, template_word)))

    @contextmanager
    def salted(self, salt: bytes) -> Iterator[None]:
        """Use only this salt's cached words and texts in this block and thread, so timing reveals no other's text."""
        token = self._salt.set(salt)
        try:
            yield
        finally:
            self._salt.reset(token)

    def template(self, text: str, after: str = "") -> list[int]:
        """Tokenise template text, control tokens included, as it would be after the word `after`."""
        return _encode(self._full, after + text)[len(_encode(self._full, after)) :]

    def texts(self, texts: Sequence[str], after: str = "") -> list[list[int]]:
        """Tokenise callers' texts, each as it would be after the word `after`. They yield no control tokens.

        The lists are cached, so the caller must not change them.
        """
        salt = self._salt.get()
        return [
            self._recent_text(salt, text, after) if len(text) <= LONGEST_QUESTION else self._text(text, after)
            for text in texts
        ]

    def decode(self, ids: list[int]) -> str:
        """Return the tokens' text, with control tokens spelt out. An id beyond the vocabulary gives no text."""
        return str(self._full.decode(ids, skip_special_tokens=False))

    def split(self, text: str, rest: str, after: str) -> tuple[list[int], list[int]]:
        """Tokenise `text + rest`, and cut after the last token that ends within `text`.

        The lists are cached, so the caller must not change them.
        """
        if len(text) >= HUGE:
            return self._split(text, rest, after)
        return self._recent_split(self._salt.get(), text, rest, after)

    def far_over(self, text: str, limit: int) -> int | None:
        """Return a lower bound on a huge text's tokens as soon as it passes `limit`, without tokenising the rest.

        Return None if it never does, or if the text is short enough to count exactly.
        """
        if len(text) <= HUGE:
            return None
        count = 0
        for start in range(0, len(text), HUGE // 2):
            pieces = [text[at : at + PIECE] for at in range(start, start + HUGE // 2, PIECE)]
            count += len(self._encode_words(pieces)) - CUT_ALLOWANCE * len(pieces)
            if count > limit:
                return count
        return None

    def _text(self, text: str, after: str) -> list[int]:
        return self._encode_words(self._words(after + text))[self._length(after) :]

    def _split(self, text: str, rest: str, after: str) -> tuple[list[int], list[int]]:
        *words, last = self._words(after + text) or [""]
        is_short = len(last) <= LONGEST_WORD
        ending, bridge = self._recent_ending(self._salt.get(), last, rest) if is_short else self._ending(last, rest)
        return (self._encode_words(words) + ending)[self._length(after) :], bridge

    def _ending(self, last: str, rest: str) -> tuple[list[int], list[int]]:
        """Split at a text's last word. Only that word needs offsets, which are slow."""
        encoding = _encoding(self._plain, last + rest)
        ids = encoding.ids
        cut = len(encoding)
        while cut and (chars := encoding.token_to_chars(cut - 1)) and chars[1] > len(last):
            cut -= 1
        return ids[:cut], ids[cut:]

    def _words(self, text: str) -> list[str]:
        """Cut the text into words, or a long one into pieces, but only where the tokenizer would cut too."""
        if self._word is None:
            return [text]
        return self._word.findall(text) if len(text) < LONG else list(_pieces(text))

    def _encode_words(self, words: Sequence[str]) -> list[int]:
        """Tokenise words through the word cache, which is many times quicker than the library."""
        common = self._common_words
        known = self._word_cache.setdefault(self._salt.get(), {})
        found: list[Any] = [common.get(word) or known.get(word) for word in words]
        if not all(found):
            new = _encode_each(self._plain, list({word for word, ids in zip(words, found, strict=True) if not ids}))
            found = [ids or new[word] for word, ids in zip(words, found, strict=True)]
            known |= {word: ids for word, ids in new.items() if len(word) <= LONGEST_WORD}
            if sum(map(len, list(self._word_cache.values()))) > KNOWN_WORDS:
                self._word_cache.clear()
        return list(chain.from_iterable(found))


def _pieces(text: str) -> Iterator[str]:
    """Cut the text at the first lone space after every PIECE characters."""
    start = 0
    while space := LONE_SPACE.search(text, start + PIECE):
        yield text[start : space.start()]
        start = space.start()
    yield text[start:]


def _cuts_at_words(tokenizer: Tokenizer, pattern: re.Pattern[str]) -> bool:
    """Return whether text may be tokenised word by word, by trying each kind of place where a word ends.

    That needs the pre-tokenizer to cut there, and the start of a text to be treated like any other place.
    """
    if tokenizer.pre_tokenizer is None:
        return False
    text = "".join(f"the{mark}s 1234{mark} " for mark in f"{string.punctuation}\n 7x")
    words = pattern.findall(text)
    starts = {start for _, (start, _) in tokenizer.pre_tokenizer.pre_tokenize_str(text)}
    if not starts.issuperset(accumulate(map(len, words[:-1]))):
        return False
    each = _encode_each(tokenizer, list(set(words)))
    return [token for word in words for token in each[word]] == _encode(tokenizer, text)


def _common_words(tokenizer: Tokenizer) -> dict[str, Ids]:
    """Tokenise the words that the vocabulary starts with. They are no caller's text, so all salts may share them."""
    count = min(COMMON_TOKENS, tokenizer.get_vocab_size(with_added_tokens=False))
    texts = tokenizer.decode_batch([[token] for token in range(count)])
    return _encode_each(tokenizer, [text for text in texts if text.isascii()])


def _encode_each(tokenizer: Tokenizer, texts: list[str]) -> dict[str, Ids]:
    """Tokenise each text by itself, but all in one call of the library."""
    if sum(map(len, texts)) < BRIEF:
        together = tokenizer.encode(texts, is_pretokenized=True, add_special_tokens=False)
        tokens: list[list[int]] = [[] for _ in texts]
        indices = cast("list[int]", together.word_ids)  # Only a special token has none.
        for index, token in zip(indices, together.ids, strict=True):
            tokens[index].append(token)
    else:
        tokens = [encoding.ids for encoding in tokenizer.encode_batch_fast(texts, add_special_tokens=False)]
    return dict(zip(texts, map(tuple, tokens), strict=True))


def _encode(tokenizer: Tokenizer, text: str) -> list[int]:
    return list(_encoding(tokenizer, text).ids)


def _encoding(tokenizer: Tokenizer, text: str) -> Encoding:
    """Use the batch method for a long text: it releases the interpreter lock, but is slow to start."""
    if len(text) < BRIEF:
        return tokenizer.encode(text, add_special_tokens=False)
    return tokenizer.encode_batch([text], add_special_tokens=False)[0]
