"""A word-level trigram engine. It is here to exercise the transport, not to be read for sense.

It is a real model all the same: it samples, has token ids and true logprobs, and its state can move
from one node to another. Each request has its own random numbers, so the batch doesn't matter.
"""

from __future__ import annotations

import math
import random
from array import array
from bisect import bisect_left
from collections import Counter
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any, Sequence

from ..errors import InvalidRequest
from ..messages import Logprob, Output, Prompt, Request, is_integer, is_number, require
from .base import Engine
from .trigrams import END, Trigrams, help_topics

CONTEXT = 32768  # tokens, prompt and reply together
PROMPT_CHARS = 32 * CONTEXT  # a longer prompt is refused unread, so it doesn't hold up the batch
SCORED_AT_ONCE = 256  # tokens of a prompt that get their logprobs in one step


@dataclass
class _Sequence:
    request: Request
    tokens: list[int]  # the prompt's, then the reply's
    prompt_length: int
    seed: int
    in_reply: Counter[int] = field(default_factory=Counter)  # for the penalties
    to_repeat: Sequence[int] = ()  # on a retry, the tokens that the caller has already
    scores: list[Logprob] = field(default_factory=list)  # the prompt's logprobs, so far
    unscored: int = 0  # tokens of the prompt that still need theirs


class NgramEngine(Engine):
    capabilities = (
        "token_ids",
        "retries",
        "logprobs",
        "embeddings",
        "top_k",
        "frequency_penalty",
        "presence_penalty",
        "ignore_eos",
        "add_special_tokens",  # it has none to add
        "add_generation_prompt",  # the runner's plain template obeys this and the next
        "continue_final_message",
    )

    def __init__(self, corpus: str | None = None) -> None:
        """Learn from `corpus`, whose paragraphs end at blank lines, or from Python's help."""
        self._model = Trigrams(help_topics() if corpus is None else corpus)
        self._sequences: dict[str, _Sequence] = {}

    def encode(self, text: str) -> list[int]:
        return self._model.encode(text)

    def decode(self, tokens: Sequence[int]) -> str:
        return self._model.decode(tokens)

    # The Engine interface

    def add(self, request: Request) -> Prompt:
        _check_options(request.options)
        tokens = self._read_prompt(request)
        seed = random.SystemRandom().getrandbits(64) if request.seed is None else request.seed
        sequence = _Sequence(request, list(tokens), len(tokens), seed)
        if request.said:
            self._require_known(request.said, "said")
            sequence.to_repeat = request.said

        prompt: Prompt = {"token_ids": tokens}
        if request.echo:
            prompt["text"] = self.decode(tokens) if request.prompt_token_ids else request.prompt
        if request.echo and request.logprobs is not None and tokens:
            prompt["logprobs"] = sequence.scores
            sequence.unscored = len(tokens)
            if len(tokens) <= SCORED_AT_ONCE:  # a longer one is left for the steps
                self._score_a_piece(sequence)
        self._sequences[request.id] = sequence
        return prompt

    def step(self) -> list[Output]:
        scoring = [sequence for sequence in self._sequences.values() if sequence.unscored]
        if scoring:  # the shortest first, so that one caller's long prompts don't delay the others
            self._score_a_piece(min(scoring, key=lambda sequence: sequence.unscored))
        outputs = []
        for sequence in self._sequences.values():
            if not sequence.unscored:
                outputs += self._advance(sequence)
        return outputs

    def remove(self, request_id: str) -> None:
        del self._sequences[request_id]

    # For prefill and decode nodes

    def export(self, request_id: str) -> tuple[Any, Sequence[Any]]:
        sequence = self._sequences[request_id]
        state = {"seed": sequence.seed, "prompt_length": sequence.prompt_length}
        return state, [array("i", sequence.tokens)]

    def adopt(self, request: Request, state: Any, buffers: Sequence[memoryview]) -> None:
        tokens = list(buffers[0].cast("B").cast("i"))
        sequence = _Sequence(request, tokens, state["prompt_length"], state["seed"])
        sequence.in_reply.update(tokens[sequence.prompt_length :])
        self._sequences[request.id] = sequence

    # The prompt

    def _read_prompt(self, request: Request) -> list[int]:
        tokens = request.prompt_token_ids or self.encode(request.prompt[:PROMPT_CHARS])
        needed = len(tokens) + (request.max_tokens or 0)
        if needed > CONTEXT or len(request.prompt) > PROMPT_CHARS:
            limit = f"this model's maximum context length is {CONTEXT} tokens"
            message = f"{limit}, for the prompt and max_tokens together"
            raise InvalidRequest(message, "prompt", "context_length_exceeded")
        self._require_known(tokens, "prompt")
        return tokens

    def _require_known(self, tokens: Sequence[int], param: str) -> None:
        vocabulary = len(self._model.pieces)
        require(max(tokens, default=0) < vocabulary, param, f"made of token ids below {vocabulary}")

    def _score_a_piece(self, sequence: _Sequence) -> None:
        tokens = sequence.tokens
        alternatives = sequence.request.logprobs or 0
        start = len(sequence.scores)
        count = min(sequence.unscored, SCORED_AT_ONCE)
        for at in range(start, start + count):
            if at == 0:
                entry = self._model.unscored(tokens[0])
            else:
                context = tokens[max(at - 2, 0) : at]
                entry = self._model.logprob(context, tokens[at], alternatives)
            sequence.scores.append(entry)
        sequence.unscored -= count

    # The reply

    def _advance(self, sequence: _Sequence) -> list[Output]:
        request = sequence.request
        if request.embed:
            embedding = self._model.embed(sequence.tokens)
            return [Output(request.id, embedding=embedding, finish_reason="stop")]
        if request.max_tokens == 0:
            return [Output(request.id, finish_reason="length")]
        outputs = []
        for token in sequence.to_repeat:
            outputs.append(self._append(sequence, token))
            if outputs[-1].finish_reason is not None:
                return outputs
        sequence.to_repeat = ()
        outputs.append(self._append(sequence, self._sample(sequence)))
        return outputs

    def _append(self, sequence: _Sequence, token: int) -> Output:
        request = sequence.request
        output = Output(request.id, self.decode([token]), [token])
        if request.logprobs is not None:
            output.logprobs = [self._model.logprob(sequence.tokens, token, request.logprobs)]
        sequence.tokens.append(token)
        sequence.in_reply[token] += 1
        if token == END:
            output.finish_reason = "stop"
        elif len(sequence.tokens) >= CONTEXT:
            output.finish_reason = "length"
        return output

    def _logits(self, sequence: _Sequence) -> dict[int, float]:
        options = sequence.request.options
        counts = self._model.counts(sequence.tokens)
        if options.get("ignore_eos") and END in counts:
            others = {token: count for token, count in counts.items() if token != END}
            counts = others or self._model.counts([])
        logits = {token: math.log(count) for token, count in counts.items()}

        frequency_penalty = options.get("frequency_penalty") or 0
        presence_penalty = options.get("presence_penalty") or 0
        if frequency_penalty or presence_penalty:
            for token in logits.keys() & sequence.in_reply.keys():
                logits[token] -= frequency_penalty * sequence.in_reply[token] + presence_penalty
        return logits

    def _sample(self, sequence: _Sequence) -> int:
        request = sequence.request
        logits = self._logits(sequence)
        ranked = sorted(logits, key=logits.__getitem__, reverse=True)
        top_k = request.options.get("top_k") or 0
        if top_k > 0:
            ranked = ranked[:top_k]
        if request.temperature == 0 or len(ranked) == 1:
            return ranked[0]

        best = logits[ranked[0]]
        weights = [math.exp((logits[token] - best) / request.temperature) for token in ranked]
        sums = list(accumulate(weights))
        kept = bisect_left(sums, request.top_p * sums[-1]) + 1  # the fewest that reach `top_p`
        # Seeded by position, so the seed and the tokens are all the state that there is.
        dice = random.Random((sequence.seed % 2**65) * 2 * CONTEXT + len(sequence.tokens))
        return dice.choices(ranked[:kept], weights[:kept])[0]


def _check_options(options: dict[str, Any]) -> None:
    top_k = options.get("top_k")
    require(top_k is None or is_integer(top_k, -1), "top_k", "an integer, -1 or more")
    for name in ("frequency_penalty", "presence_penalty"):
        require(is_number(options.get(name) or 0, -2, 2), name, "a number from -2 to 2")
