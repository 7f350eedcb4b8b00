"""One running request: turns the engine's tokens into the outputs that its reader gets."""

from __future__ import annotations

import codecs
import math
from typing import Any, Sequence

from ..errors import Error, InvalidRequest, bad_output
from ..messages import (
    Logprob,
    Output,
    Prompt,
    Request,
    count_tokens,
    count_words,
    is_integer,
    is_last,
)
from .base import blame_engine

_CONTINUATION_BYTES = bytes(range(0x80, 0xC0))  # no character of UTF-8 begins with one


class Job:
    # Every token touches it, and slots spare a miss of the processor's cache.
    __slots__ = (
        "_changes_nothing",
        "_id",
        "_max_tokens",
        "_min_tokens",
        "_own_usage",
        "_prompt",
        "_prompt_tokens",
        "_text",
        "_tokens",
    )

    def __init__(self, request: Request, prompt: Prompt | None) -> None:
        """`prompt` is what the engine's `add` returned."""
        prompt = prompt or {}
        has_text = request.prompt or "text" in prompt
        if request.echo and request.prompt_token_ids and not has_text:
            message = "this engine has no tokenizer, so it can't echo token ids: send text"
            raise InvalidRequest(message, "echo")
        token_ids = prompt.get("token_ids")
        self._prompt_tokens = request.count_prompt() if token_ids is None else len(token_ids)

        self._prompt: Prompt | None = None  # goes out with the first output, if it was asked for
        if request.echo or request.options.get("return_token_ids"):
            self._prompt = {"text": request.prompt, "token_ids": request.prompt_token_ids or []}
            self._prompt.update(prompt)

        self._id = request.id
        self._tokens = 0
        self._own_usage: Any = {}  # the counts that the engine has given
        self._min_tokens = request.options.get("min_tokens") or 0
        self._max_tokens = math.inf if request.max_tokens is None else request.max_tokens
        keep_stop = bool(request.options.get("include_stop_str_in_output"))
        self._text = TextFilter(request.stop, keep_stop)
        self._changes_nothing = not request.stop and self._prompt is None

    def advance(self, token: Output) -> Output:
        """Count the token, and apply `max_tokens` and stop strings to it."""
        counted_before = self._tokens
        self._tokens += count_tokens(token, 1)
        if (
            self._changes_nothing
            and self._tokens < self._max_tokens
            and type(token.text) is str
            and token.finish_reason is None
            and token.error is None
            and token.usage is None
        ):
            return token  # most tokens need no change, and this saves copying them

        output = Output(**vars(token))
        if token.error is not None:
            output.error = blame_engine(token.error, self._id)
        elif self._max_tokens == 0:  # only the prompt was wanted
            output = Output(self._id, finish_reason="length", prompt=token.prompt)
            self._tokens = 0
        elif token.finish_reason is None and self._tokens >= self._max_tokens:
            output.finish_reason = "length"
        is_whole_answer = counted_before == 0 and token.finish_reason is not None
        if isinstance(output.text, bytes):
            _require_text(output.text, is_whole_answer and token.finish_reason == "stop")
            output.logprobs = _with_bytes(output.logprobs, output.text)
        self._filter(output)

        if is_whole_answer and not len(token.token_ids):  # count it as a prompt is, by its words
            words = count_words(output.reasoning or "") + count_words(output.text)
            self._tokens = max(self._tokens, words)
        if token.usage is not None or output.finish_reason is not None:
            self._fill_usage(output)
        return output

    def fail(self, error: Error) -> Output:
        """The request's ending, with any text that was being held back."""
        return Output(self._id, self._text.feed("", last=True, may_stop=False), error=error)

    def _filter(self, output: Output) -> None:
        may_stop = self._tokens >= self._min_tokens
        output.text = self._text.feed(output.text, is_last(output), may_stop)
        if self._text.stopped:
            output.finish_reason = "stop"
            output.error = None
        output.prompt = output.prompt or self._prompt
        self._prompt = None
        self._changes_nothing = self._text.is_transparent()

    def _fill_usage(self, output: Output) -> None:
        """The engine's own counts stand, even those that came with an earlier token."""
        self._own_usage.update(output.usage or {})
        output.usage = {"prompt_tokens": self._prompt_tokens, "completion_tokens": self._tokens}
        output.usage.update(self._own_usage)
        counts = [output.usage["prompt_tokens"], output.usage["completion_tokens"]]
        if not all(is_integer(count, 0) for count in counts):
            raise bad_output("the engine's usage must have counts of type int, 0 or more")


def _require_text(token: bytes, is_whole: bool) -> None:
    """A model's token may be any one byte, and may begin or end inside a character."""
    try:
        if is_whole:
            token.decode()
        elif len(token) > 1:
            codecs.utf_8_decode(token.lstrip(_CONTINUATION_BYTES), "strict", False)
    except UnicodeDecodeError:
        raise bad_output(
            "the engine gave bytes that are not UTF-8 text: decode them, or encode a file in base64"
        ) from None


def _with_bytes(logprobs: list[Logprob] | None, token: bytes) -> list[Logprob] | None:
    """A token that is half a character has no text of its own, so its entry carries its bytes."""
    if logprobs is None or len(logprobs) != 1:
        return logprobs
    return [{"bytes": list(token), **logprobs[0]}]


class TextFilter:
    """Holds back half a character, and text that may turn out to begin a stop string."""

    def __init__(self, stops: Sequence[str], keep_stop: bool = False) -> None:
        self._stops = [stop for stop in stops if stop]
        self._keep_stop = keep_stop
        self._longest = max(map(len, self._stops), default=0)
        self._openers = {stop[0] for stop in self._stops}
        self._half_character = b""
        self._held = ""
        self.stopped = False

    def is_transparent(self) -> bool:
        """Whether a str would come out as it went in."""
        return not self._stops and not self._half_character

    def feed(self, token: str | bytes, last: bool, may_stop: bool = True) -> str:
        """The text that is now certain. After a stop string, `stopped` is true."""
        text = self._held + self._decode(token, last)
        if not self._stops:
            return text
        match = self._first_match(text) if may_stop else None
        if match is not None:
            start, end = match
            self.stopped = True
            return text[:end] if self._keep_stop else text[:start]
        certain = len(text) if last else self._first_doubt(text)
        self._held = text[certain:]
        return text[:certain]

    def _decode(self, token: str | bytes, last: bool) -> str:
        if isinstance(token, str):
            if not self._half_character:
                return token
            token = token.encode(errors="replace")
        data = self._half_character + token
        text, used = codecs.utf_8_decode(data, "replace", last)
        self._half_character = data[used:]
        return text

    def _first_match(self, text: str) -> tuple[int, int] | None:
        """The start and end of the first stop string that the newest token completes."""
        matches = []
        for stop in self._stops:
            earliest = max(len(self._held) - len(stop) + 1, 0)
            start = text.find(stop, earliest)
            if start >= 0:
                matches.append((start, start + len(stop)))
        return min(matches, default=None)

    def _first_doubt(self, text: str) -> int:
        """Where the text's end begins to look like the start of a stop string."""
        earliest = max(len(text) - self._longest + 1, 0)
        for at in range(earliest, len(text)):
            if text[at] not in self._openers:
                continue
            tail = text[at:]
            if any(stop.startswith(tail) for stop in self._stops):
                return at
        return len(text)
