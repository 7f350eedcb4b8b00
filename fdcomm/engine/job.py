"""One running request: turns the engine's tokens into the outputs that its reader gets."""

from __future__ import annotations

import math

from ..errors import InvalidRequest
from ..messages import Logprob, Output, Prompt, Request, count_tokens
from .text import TextFilter


class Job:
    # Slots are for what every token touches: see docs/performance.md.
    __slots__ = ("__dict__", "_changes_nothing", "_max_tokens", "_tokens")

    def __init__(self, request: Request, prompt: Prompt | None) -> None:
        """`prompt` is what the engine's `add` returned."""
        prompt = prompt or {}
        if request.echo and request.prompt_token_ids and "text" not in prompt:
            raise InvalidRequest("this engine has no tokenizer, so it can't echo token ids", "echo")
        token_ids = prompt.get("token_ids")
        self._prompt_tokens = request.count_prompt() if token_ids is None else len(token_ids)

        self._prompt: Prompt | None = None  # goes out with the first output, if it was asked for
        if request.echo or request.options.get("return_token_ids"):
            self._prompt = {"text": request.prompt, "token_ids": request.prompt_token_ids or []}
            self._prompt.update(prompt)

        self._tokens = 0
        self._min_tokens = request.options.get("min_tokens") or 0
        self._max_tokens = math.inf if request.max_tokens is None else request.max_tokens
        keep_stop = bool(request.options.get("include_stop_str_in_output"))
        self._text = TextFilter(request.stop, keep_stop)
        self._changes_nothing = self._text.transparent and self._prompt is None

    def advance(self, token: Output) -> Output:
        """Count the token, and apply `max_tokens` and stop strings to it."""
        if self._max_tokens == 0 and token.error is None:  # only the prompt was wanted
            token = Output(token.request_id, finish_reason="length")
        reason = token.finish_reason
        failed = token.error is not None
        self._tokens += count_tokens(token, blank=1)
        if reason is None and not failed:
            if self._tokens >= self._max_tokens:
                reason = "length"
            elif self._changes_nothing and type(token.text) is str:
                return token  # most tokens need no change, and this saves copying them

        output = Output(**vars(token))
        ends = reason is not None or failed
        output.text = self._text.feed(token.text, ends, self._tokens >= self._min_tokens)
        if token.logprobs and isinstance(token.text, bytes):
            output.logprobs = _with_bytes(token.logprobs, token.text)
        output.prompt = self._prompt
        self._prompt = None
        self._changes_nothing = self._text.transparent
        if self._text.stopped:
            reason = "stop"
            output.error = None
        if reason is not None:
            output.finish_reason = reason
            output.usage = {"prompt_tokens": self._prompt_tokens, "completion_tokens": self._tokens}
        return output


def _with_bytes(logprobs: list[Logprob], token: bytes) -> list[Logprob]:
    """A token that is half a character has no text of its own, so its entry carries its bytes."""
    if len(logprobs) != 1 or "bytes" in logprobs[0]:
        return logprobs
    entry = logprobs[0].copy()
    entry["bytes"] = list(token)
    return [entry]
