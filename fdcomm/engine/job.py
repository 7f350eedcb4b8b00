"""One running request: turns the engine's tokens into the rows that its reader gets."""

from __future__ import annotations

import codecs
import math
from typing import Any, Sequence

from ..errors import InvalidRequest, bad_output
from ..messages import Prompt, Request, count_words, is_integer
from ..rows import Row, count_tokens, is_last
from .base import blame_engine

_CONTINUATION_BYTES = bytes(range(0x80, 0xC0))  # no character of UTF-8 begins with one


class Job:
    __slots__ = ("__dict__", "_plain_until", "_tokens")  # what each token touches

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
        # Below this count, a token that is only text and ids needs no change.
        self._plain_until = 0 if request.stop or self._prompt else self._max_tokens

    def advance(self, token: Row) -> Row:
        """Count the token, and apply `max_tokens` and stop strings to it."""
        text, token_ids, parts = token
        if not parts and type(text) is str:
            tokens = self._tokens + (len(token_ids) or 1)
            if tokens < self._plain_until:
                self._tokens = tokens
                return token
        return self._change(token)

    def _change(self, token: Row) -> Row:
        text, token_ids, given = token
        counted_before = self._tokens
        self._tokens += count_tokens(token, 1)
        parts = dict(given)
        if "error" in given:
            parts["error"] = blame_engine(given["error"], self._id)
        elif self._max_tokens == 0:  # only the prompt was wanted
            self._prompt = given.get("prompt") or self._prompt
            self._tokens = 0
            text, token_ids, parts = "", [], {"finish_reason": "length"}
        elif self._tokens >= self._max_tokens:
            parts.setdefault("finish_reason", "length")
        is_whole_answer = counted_before == 0 and "finish_reason" in given
        if isinstance(text, bytes):
            _require_text(text, is_whole_answer and given["finish_reason"] == "stop")
            if len(parts.get("logprobs", ())) == 1:  # half a character has no text of its own
                parts["logprobs"] = [{"bytes": list(text), **parts["logprobs"][0]}]
        text = self._filter(text, parts)

        if is_whole_answer and not len(token_ids):  # count it as a prompt is, by its words
            words = count_words(parts.get("reasoning", "")) + count_words(text)
            self._tokens = max(self._tokens, words)
        if "usage" in given or "finish_reason" in parts:
            parts["usage"] = self._usage(parts.get("usage", {}))
        return text, token_ids, parts

    def held_text(self) -> str:
        """What was being held back, for a request that fails."""
        return self._text.feed("", last=True, may_stop=False)

    def _filter(self, token: str | bytes, parts: dict[str, Any]) -> str:
        may_stop = self._tokens >= self._min_tokens
        text = self._text.feed(token, is_last((token, [], parts)), may_stop)
        if self._text.stopped:
            parts["finish_reason"] = "stop"
            parts.pop("error", None)
        if self._prompt is not None:
            parts["prompt"] = parts.get("prompt") or self._prompt
            self._prompt = None
        self._plain_until = self._max_tokens if self._text.is_transparent() else 0
        return text

    def _usage(self, given: dict[str, Any]) -> dict[str, Any]:
        """The engine's own counts stand, even those that came with an earlier token."""
        for name in ("prompt_tokens", "completion_tokens"):
            if name in given and not is_integer(given[name], 0):
                raise bad_output("the engine's usage must have counts of type int, 0 or more")
        self._own_usage.update(given)
        counts = {"prompt_tokens": self._prompt_tokens, "completion_tokens": self._tokens}
        return {**counts, **self._own_usage}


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


class TextFilter:
    """Holds back half a character, and text that may turn out to begin a stop string."""

    def __init__(self, stops: Sequence[str], keep_stop: bool = False) -> None:
        self._stops = list(filter(None, stops))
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
