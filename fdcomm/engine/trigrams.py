"""The n-gram engine's tokenizer and model: which token followed which two in a corpus."""

from __future__ import annotations

import heapq
import math
import re
import zlib
from collections import defaultdict
from typing import Sequence

from ..errors import ConfigError
from ..messages import Logprob

END = 256  # the end-of-sequence token; ids below it are single bytes, and those above it words
DIMENSIONS = 64  # of an embedding
SMOOTHING = 1e-6  # the share of probability spread evenly, so that any prompt has a finite score

_WORD = re.compile(r" ?\w+| ?[^\w\s]|\s", re.ASCII)
_BLANK_LINE = re.compile(r"\n\s*\n")
_PROSE = re.compile(r"\s*[A-Z][^=|*>]{60,}\.")


class Trigrams:
    def __init__(self, corpus: str) -> None:
        """The paragraphs of `corpus` end at blank lines."""
        self.pieces = [bytes([byte]) for byte in range(256)] + [b""]  # each token's bytes
        self._ids = {chr(byte): byte for byte in range(128)}
        self._with_space: dict[int, int] = {}  # from the token "cat" to the token " cat"
        # For each context of one or two tokens, how often each token followed it
        self._followers: dict[tuple[int, ...], dict[int, int]] = defaultdict(dict)
        for paragraph in _BLANK_LINE.split(corpus):
            text = "".join(" " + word for word in paragraph.split())
            tokens = [self._learn_word(word) for word in _WORD.findall(text)]
            if tokens:
                self._learn([END, END, *tokens, END])
        if not self._followers:
            raise ConfigError("the corpus has no words")

    def _learn_word(self, word: str) -> int:
        if word not in self._ids:
            self._ids[word] = len(self.pieces)
            self.pieces.append(word.encode(errors="replace"))
            if word.startswith(" "):
                self._with_space[self._learn_word(word[1:])] = self._ids[word]
        return self._ids[word]

    def _learn(self, tokens: list[int]) -> None:
        for before, last, token in zip(tokens, tokens[1:], tokens[2:]):
            for context in [(before, last), (last,)]:
                counts = self._followers[context]
                counts[token] = counts.get(token, 0) + 1

    # The tokenizer

    def encode(self, text: str) -> list[int]:
        """A word that the corpus lacks is spelled out in bytes."""
        tokens: list[int] = []
        for word in _WORD.findall(text):
            if word in self._ids:
                tokens.append(self._ids[word])
            else:
                tokens.extend(word.encode(errors="replace"))
        return tokens

    def decode(self, tokens: Sequence[int]) -> str:
        return b"".join([self.pieces[token] for token in tokens]).decode(errors="replace")

    # The model

    def counts(self, context: Sequence[int]) -> dict[int, int]:
        """What followed the last two tokens, or else the last one, or else a paragraph's start."""
        before, last = [END, END, *context[-2:]][-2:]
        # A prompt's first word has no space, but should lead to the same text.
        if len(context) == 1:
            last = self._with_space.get(last, last)
        followers = self._followers
        return followers.get((before, last)) or followers.get((last,)) or followers[END, END]

    def logprob(self, context: Sequence[int], token: int, alternatives: int) -> Logprob:
        counts = self.counts(context)
        total = sum(counts.values())

        def score(candidate: int) -> float:
            share = counts.get(candidate, 0) / total
            return math.log((1 - SMOOTHING) * share + SMOOTHING / len(self.pieces))

        likeliest = heapq.nlargest(alternatives, counts, key=counts.__getitem__)
        # All the tokens that never followed are equally unlikely, so any of them can fill the list.
        fillers = [other for other in range(32, 32 + alternatives) if other not in counts]
        top = (likeliest + fillers)[:alternatives]
        entry = self.unscored(token)
        entry["logprob"] = score(token)
        entry["top"] = [[self.decode([other]), score(other)] for other in top]
        return entry

    def unscored(self, token: int) -> Logprob:
        """The entry of a token that nothing predicts."""
        entry: Logprob = {"token": self.decode([token]), "logprob": None, "top": []}
        if 128 <= token < END:  # a part of a character, which its text can't show
            entry["bytes"] = [token]
        return entry

    def embed(self, tokens: Sequence[int]) -> list[float]:
        """A bag of tokens, hashed into a unit vector."""
        vector = [0.0] * DIMENSIONS
        for token in tokens:
            word = self.pieces[token].strip().lower()
            vector[zlib.crc32(word) % DIMENSIONS] += 1
        length = math.hypot(*vector) or 1.0
        return [value / length for value in vector]


def help_topics() -> str:
    """The prose of `help()`, without its code, tables and headings."""
    try:
        from pydoc_data.topics import topics  # type: ignore[import-not-found, unused-ignore]
    except ImportError:
        message = "this Python has no pydoc_data to learn from: pass --corpus FILE"
        raise ConfigError(message) from None
    paragraphs = _BLANK_LINE.split("\n\n".join(topics.values()))
    distinct = dict.fromkeys(paragraphs)
    return "\n\n".join(text for text in distinct if _PROSE.fullmatch(text))
