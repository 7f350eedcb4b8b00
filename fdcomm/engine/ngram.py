"""A word-level trigram model. It is here to exercise the transport, not to be read for sense.

It is a real model all the same: it samples, has token ids and true logprobs, and its state can move
from one node to another. Each request has its own random numbers, so the batch doesn't matter.
"""

from __future__ import annotations

import heapq
import math
import random
import re
import zlib
from array import array
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from typing import Any, Sequence

from ..errors import ConfigError, InvalidRequest
from ..messages import Logprob, Output, Prompt, Request, is_integer, is_number, require
from .base import Engine

CONTEXT = 32768  # tokens, prompt and reply together
DIMENSIONS = 64  # of an embedding
END = 256  # the end-of-sequence token; ids below it are single bytes, and those above it words
SMOOTHING = 1e-6  # the share of probability spread evenly, so that any prompt has a finite score

_WORD = re.compile(r" ?\w+| ?[^\w\s]|\s", re.ASCII)


@dataclass
class _Sequence:
    request: Request
    tokens: list[int]
    prompt_length: int
    seed: int
    said: Counter[int] = field(default_factory=Counter)


class NgramEngine(Engine):
    capabilities = ("logprobs", "embeddings", "top_k", "frequency_penalty", "presence_penalty")

    def __init__(self, corpus: str | None = None) -> None:
        """Learn from `corpus`, whose paragraphs end at blank lines, or from Python's own help topics."""
        self._pieces = [bytes([byte]) for byte in range(256)] + [b""]
        self._ids = {chr(byte): byte for byte in range(128)}
        self._next: dict[tuple[int, ...], dict[int, int]] = defaultdict(
            dict
        )  # context -> token -> count
        self._spaced: dict[int, int] = {}
        self._sequences: dict[str, _Sequence] = {}
        for paragraph in re.split(r"\n\s*\n", _help_topics() if corpus is None else corpus):
            words = _WORD.findall("".join(" " + word for word in paragraph.split()))
            if words:
                self._learn([END, END, *map(self._learn_word, words), END])
        if not self._next:
            raise ConfigError("the corpus has no words")

    def _learn_word(self, word: str) -> int:
        if word not in self._ids:
            self._ids[word] = len(self._pieces)
            self._pieces.append(word.encode(errors="replace"))
            if word.startswith(
                " "
            ):  # a prompt's first word has no space, but should lead to the same text
                self._spaced[self._learn_word(word[1:])] = self._ids[word]
        return self._ids[word]

    def _learn(self, tokens: list[int]) -> None:
        for before, last, token in zip(tokens, tokens[1:], tokens[2:]):
            for counts in (self._next[before, last], self._next[(last,)]):
                counts[token] = counts.get(token, 0) + 1

    # The tokenizer

    def encode(self, text: str) -> list[int]:
        """A word that the corpus lacks is spelled out in bytes."""
        tokens: list[int] = []
        for word in _WORD.findall(text):
            tokens += [self._ids[word]] if word in self._ids else word.encode(errors="replace")
        return tokens

    def decode(self, tokens: Sequence[int]) -> str:
        return b"".join(self._pieces[token] for token in tokens).decode(errors="replace")

    # The model

    def _counts(self, context: Sequence[int]) -> dict[int, int]:
        """What followed the last two tokens; failing that the last one; failing that, a fresh start."""
        before, last = [END, END, *context[-2:]][-2:]
        if len(context) == 1:
            last = self._spaced.get(last, last)
        return self._next.get((before, last)) or self._next.get((last,)) or self._next[END, END]

    def _logprob(self, context: Sequence[int], token: int, alternatives: int) -> Logprob:
        counts = self._counts(context)
        total = sum(counts.values())

        def score(candidate: int) -> float:
            return math.log(
                (1 - SMOOTHING) * counts.get(candidate, 0) / total + SMOOTHING / len(self._pieces)
            )

        top = heapq.nlargest(alternatives, counts, key=counts.__getitem__)
        top += [other for other in range(32, 32 + alternatives) if other not in counts][
            : alternatives - len(top)
        ]
        pairs = [[self.decode([other]), score(other)] for other in top]
        return {"token": self.decode([token]), "logprob": score(token), "top": pairs}

    def _sample(self, sequence: _Sequence) -> int:
        request, options, said = sequence.request, sequence.request.options, sequence.said
        counts = self._counts(sequence.tokens)
        if options.get("ignore_eos") and END in counts:
            counts = {
                token: count for token, count in counts.items() if token != END
            } or self._next[END, END]
        frequency, presence = (
            options.get("frequency_penalty") or 0,
            options.get("presence_penalty") or 0,
        )
        logits = {token: math.log(count) for token, count in counts.items()}
        for token in logits.keys() & said.keys() if frequency or presence else ():
            logits[token] -= frequency * said[token] + presence
        ranked = sorted(logits, key=logits.__getitem__, reverse=True)[
            : max(options.get("top_k") or 0, 0) or None
        ]
        if request.temperature == 0 or len(ranked) == 1:
            return ranked[0]
        weights = [
            math.exp((logits[token] - logits[ranked[0]]) / request.temperature) for token in ranked
        ]
        enough, mass, kept = request.top_p * sum(weights), weights[0], 1
        while kept < len(weights) and mass < enough:
            mass, kept = mass + weights[kept], kept + 1
        # Seeded by position, so the seed and the tokens are all the state that there is.
        dice = random.Random((sequence.seed % 2**65) * 2 * CONTEXT + len(sequence.tokens))
        return dice.choices(ranked[:kept], weights[:kept])[0]

    def _embed(self, tokens: list[int]) -> list[float]:
        """A bag of tokens, hashed into a unit vector."""
        vector = [0.0] * DIMENSIONS
        for token in tokens:
            vector[zlib.crc32(self._pieces[token].strip().lower()) % DIMENSIONS] += 1
        length = math.hypot(*vector) or 1.0
        return [value / length for value in vector]

    # The Engine interface

    def add(self, request: Request) -> Prompt:
        tokens = self._read_prompt(request)
        seed = random.SystemRandom().getrandbits(64) if request.seed is None else request.seed
        prompt: Prompt = {"token_ids": tokens}
        if request.echo:
            prompt["text"] = self.decode(tokens) if request.prompt_token_ids else request.prompt
        if request.echo and request.logprobs is not None and tokens:
            prompt["logprobs"] = [{"token": self.decode(tokens[:1]), "logprob": None, "top": []}]
            for at in range(1, len(tokens)):
                prompt["logprobs"].append(
                    self._logprob(tokens[max(at - 2, 0) : at], tokens[at], request.logprobs)
                )
        self._sequences[request.id] = _Sequence(request, list(tokens), len(tokens), seed)
        return prompt

    def _read_prompt(self, request: Request) -> list[int]:
        top_k = request.options.get("top_k")
        require(top_k is None or is_integer(top_k, -1), "top_k", "an integer, -1 or more")
        for name in ("frequency_penalty", "presence_penalty"):
            require(is_number(request.options.get(name) or 0, -2, 2), name, "a number from -2 to 2")
        param = "input" if request.embed else "messages" if request.messages else "prompt"
        # No token is this long, so a huge prompt is refused without holding up the batch to read it.
        tokens = request.prompt_token_ids or self.encode(request.prompt[: CONTEXT * 32])
        if len(tokens) + (request.max_tokens or 0) > CONTEXT or len(request.prompt) > CONTEXT * 32:
            message = f"this model's maximum context length is {CONTEXT} tokens, for the prompt and max_tokens together"
            raise InvalidRequest(message, param, "context_length_exceeded")
        require(
            max(tokens, default=0) < len(self._pieces),
            param,
            f"made of token ids below {len(self._pieces)}",
        )
        return tokens

    def step(self) -> list[Output]:
        return [self._advance(sequence) for sequence in self._sequences.values()]

    def _advance(self, sequence: _Sequence) -> Output:
        request, tokens = sequence.request, sequence.tokens
        if request.embed:
            return Output(request.id, embedding=self._embed(tokens), finish_reason="stop")
        token = self._sample(sequence)
        output = Output(request.id, self.decode([token]), [token])
        if request.logprobs is not None:
            output.logprobs = [self._logprob(tokens, token, request.logprobs)]
        tokens.append(token)
        sequence.said[token] += 1
        if token == END or len(tokens) >= CONTEXT:
            output.finish_reason = "stop" if token == END else "length"
        return output

    def remove(self, request_id: str) -> None:
        del self._sequences[request_id]

    def export(self, request_id: str) -> tuple[Any, Sequence[Any]]:
        sequence = self._sequences[request_id]
        return {"seed": sequence.seed, "prompt_length": sequence.prompt_length}, [
            array("i", sequence.tokens)
        ]

    def adopt(self, request: Request, state: Any, buffers: Sequence[memoryview]) -> None:
        tokens, length = list(buffers[0].cast("B").cast("i")), state["prompt_length"]
        self._sequences[request.id] = _Sequence(
            request, tokens, length, state["seed"], Counter(tokens[length:])
        )


def _help_topics() -> str:
    """The prose of `help()`, without its code, tables and headings."""
    try:
        from pydoc_data.topics import topics  # type: ignore[import-not-found, unused-ignore]
    except ImportError:
        raise ConfigError(
            "this Python has no pydoc_data to learn from: pass --corpus FILE"
        ) from None
    paragraphs = dict.fromkeys(re.split(r"\n\s*\n", "\n\n".join(topics.values())))
    return "\n\n".join(text for text in paragraphs if re.fullmatch(r"\s*[A-Z][^=|*>]{60,}\.", text))
