"""One running request: turns the engine's tokens into the outputs that its reader gets."""

from __future__ import annotations

import math
from typing import Any

from ..errors import InvalidRequest
from ..messages import Logprob, Output, Prompt, Request, count_tokens
from .text import TextFilter

LEAST_LOGPROB = -9999.0  # JSON has no minus infinity, and OpenAI writes it so


class Job:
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
            elif self._is_final(token):
                return token  # most tokens need no change, and this saves copying them

        output = Output(**vars(token))
        is_last = reason is not None or failed
        output.text = self._text.feed(token.text, is_last, self._tokens >= self._min_tokens)
        if token.logprobs:
            output.logprobs = _sendable(token.logprobs, token.text)
        output.prompt = self._take_prompt()
        if self._text.stopped:
            reason = "stop"
            output.error = None
        if reason is not None:
            output.finish_reason = reason
            output.usage = {"prompt_tokens": self._prompt_tokens, "completion_tokens": self._tokens}
        return output

    def _is_final(self, token: Output) -> bool:
        """Whether the token can go to its reader as it is."""
        return (
            self._text.transparent
            and self._prompt is None
            and token.logprobs is None
            and type(token.text) is str
        )

    def _take_prompt(self) -> Prompt | None:
        prompt = self._prompt
        self._prompt = None
        if prompt is not None and prompt.get("logprobs"):
            prompt["logprobs"] = _sendable(prompt["logprobs"])
        return prompt


def _sendable(logprobs: list[Logprob], text: str | bytes = "") -> list[Logprob]:
    """The entries without minus infinity, and with the bytes of a token that came as bytes."""
    entries = [_finite(entry) for entry in logprobs]
    if isinstance(text, bytes) and len(entries) == 1 and "bytes" not in entries[0]:
        entries[0] = entries[0].copy()
        entries[0]["bytes"] = list(text)
    return entries


def _finite(entry: Logprob) -> Logprob:
    def clamp(logprob: Any) -> Any:
        return LEAST_LOGPROB if logprob == -math.inf else logprob

    top = entry.get("top") or []
    scores = [entry.get("logprob"), *[pair[1] for pair in top]]
    if -math.inf not in scores:
        return entry
    entry = entry.copy()  # the engine may use its own again
    entry["logprob"] = clamp(entry["logprob"])
    entry["top"] = [[pair[0], clamp(pair[1])] for pair in top]
    return entry
