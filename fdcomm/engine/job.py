"""One running request: turns the engine's tokens into the outputs that its reader gets."""

from __future__ import annotations

import codecs
import math
import re
from typing import Any, Sequence

from ..errors import Error, InvalidRequest, bad_output
from ..messages import Logprob, Output, Prompt, Request, count_tokens, is_integer
from .base import blame_engine

STRAY_BYTES = 6  # the most in a model's token: three at each end can belong to its neighbours

_Utf8Decoder = codecs.getincrementaldecoder("utf-8")
_CONTROL_BYTE = re.compile(rb"[\x00-\x08\x0e-\x1a\x1c-\x1f]")


class Job:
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
        self._changes_nothing = self._text.transparent and self._prompt is None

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
        self._filter(output)

        is_whole_answer = counted_before == 0 and token.finish_reason is not None
        if is_whole_answer and not len(token.token_ids):  # count it as a prompt is, by its words
            words = f"{output.reasoning or ''} {output.text}".split()
            self._tokens = max(self._tokens, len(words))
        if token.usage is not None or output.finish_reason is not None:
            self._fill_usage(output)
        return output

    def fail(self, error: Error) -> Output:
        """The request's ending, with any text that was being held back."""
        output = Output(self._id, error=error)
        output.text = self._text.feed("", last=True, may_stop=False)
        return output

    def _filter(self, output: Output) -> None:
        if output.logprobs and isinstance(output.text, bytes):
            output.logprobs = _with_bytes(output.logprobs, output.text)
        ends = output.finish_reason is not None or output.error is not None
        output.text = self._text.feed(output.text, ends, self._tokens >= self._min_tokens)
        if self._text.stopped:
            output.finish_reason = "stop"
            output.error = None
        output.prompt = output.prompt or self._prompt
        self._prompt = None
        self._changes_nothing = self._text.transparent

    def _fill_usage(self, output: Output) -> None:
        """The engine's own counts stand, even those that came with an earlier token."""
        self._own_usage.update(output.usage or {})
        output.usage = {"prompt_tokens": self._prompt_tokens, "completion_tokens": self._tokens}
        output.usage.update(self._own_usage)
        counts = [output.usage["prompt_tokens"], output.usage["completion_tokens"]]
        if not all(is_integer(count, 0) for count in counts):
            raise bad_output("the engine's usage must have counts of type int, 0 or more")


def _with_bytes(logprobs: list[Logprob], token: bytes) -> list[Logprob]:
    """A token that is half a character has no text of its own, so its entry carries its bytes."""
    if len(logprobs) != 1 or "bytes" in logprobs[0]:
        return logprobs
    entry = logprobs[0].copy()
    entry["bytes"] = list(token)
    return [entry]


class TextFilter:
    """Holds back half a character, and text that may turn out to begin a stop string."""

    def __init__(self, stops: Sequence[str], keep_stop: bool = False) -> None:
        self._stops = [stop for stop in stops if stop]
        self._keep_stop = keep_stop
        self._longest = max(map(len, self._stops), default=0)
        self._openers = {stop[0] for stop in self._stops}
        self._decoder: codecs.IncrementalDecoder | None = None
        self._held = ""
        self.stopped = False
        self.transparent = not self._stops  # a str would come out as it went in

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
            if self._decoder is None:
                return token
            # Half a character that text follows will never be completed.
            broken_character = self._decoder.decode(b"", final=bool(token) or last)
            return broken_character + token
        if self._decoder is None:
            self._decoder = _Utf8Decoder("replace")
            self.transparent = False
        text = self._decoder.decode(token, last)
        if "\N{REPLACEMENT CHARACTER}" in text:
            _require_text(token)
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


def _require_text(token: bytes) -> None:
    """A model may give a stray byte. A file has many, or has them among control bytes."""
    strays = len(token) - len(token.decode(errors="ignore").encode())
    if strays > STRAY_BYTES or (strays and _CONTROL_BYTE.search(token)):
        raise bad_output(
            "the engine gave bytes that are not UTF-8 text: decode them, or encode a file in base64"
        )
