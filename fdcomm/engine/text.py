"""Text on its way to and from an engine: chats as prompts, and tokens as final text."""

from __future__ import annotations

import codecs
import json
from typing import Any, Mapping, Sequence

from ..messages import require

_Utf8Decoder = codecs.getincrementaldecoder("utf-8")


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
        return self._decoder.decode(token, last)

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


def chat_ending(options: Mapping[str, Any]) -> dict[str, bool]:
    """How a chat's prompt ends, as the two arguments that chat templates take for it."""
    continues = options.get("continue_final_message")
    opens_turn = options.get("add_generation_prompt")
    require(continues in (None, True, False), "continue_final_message", "true or false")
    require(opens_turn in (None, True, False), "add_generation_prompt", "true or false")
    require(not (continues and opens_turn), "add_generation_prompt", "false to continue a message")
    if opens_turn is None:
        opens_turn = not continues
    return {"continue_final_message": bool(continues), "add_generation_prompt": bool(opens_turn)}


def plain_chat(messages: Sequence[dict[str, Any]], options: Mapping[str, Any] | None = None) -> str:
    """Chat messages as a prompt, for engines that have no template."""
    ending = chat_ending(options or {})
    text = "\n".join(_plain_message(message) for message in messages)
    if ending["continue_final_message"]:
        return text
    if ending["add_generation_prompt"]:
        return text + "\nassistant:"
    return text + "\n"


def _plain_message(message: dict[str, Any]) -> str:
    content = message.get("content") or ""
    if not content and message.get("tool_calls"):
        content = json.dumps(message["tool_calls"], ensure_ascii=False)
    return f"{message.get('role', 'user')}: {content}"
