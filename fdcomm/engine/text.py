"""From tokens to final text: characters and stop strings can both be split over tokens."""

from __future__ import annotations

import codecs
from typing import Any, Sequence

_Utf8Decoder = codecs.getincrementaldecoder("utf-8")


class TextFilter:
    """Holds back half a character, and text that may turn out to begin a stop string."""

    def __init__(self, stops: Sequence[str]) -> None:
        self._stops = [stop for stop in stops if stop]
        self._longest = max(map(len, self._stops), default=0)
        self._openers = {stop[0] for stop in self._stops}
        self._decoder: codecs.IncrementalDecoder | None = None
        self._held = ""
        self.stopped = False
        self.transparent = not self._stops  # a str would come out as it went in

    def feed(self, token: str | bytes, last: bool) -> str:
        """The text that is now certain. After a stop string, `stopped` is true."""
        text = self._held + self._decode(token, last)
        matches = [at for at in map(text.find, self._stops) if at >= 0]
        if matches:
            self.stopped = True
            return text[: min(matches)]
        certain = len(text) if last else self._first_doubt(text)
        self._held = text[certain:]
        return text[:certain]

    def _decode(self, token: str | bytes, last: bool) -> str:
        if isinstance(token, str):
            return (
                self._decoder.decode(b"", final=bool(token) or last) + token
                if self._decoder
                else token
            )
        if self._decoder is None:
            self._decoder, self.transparent = _Utf8Decoder("replace"), False
        return self._decoder.decode(token, last)

    def _first_doubt(self, text: str) -> int:
        for at in range(max(len(text) - self._longest + 1, 0), len(text)):
            if text[at] in self._openers and any(
                stop.startswith(text[at:]) for stop in self._stops
            ):
                return at
        return len(text)


def plain_chat(messages: Sequence[dict[str, Any]]) -> str:
    """Chat messages as a prompt, for engines that have no template."""
    lines = [
        f"{message.get('role', 'user')}: {message.get('content') or ''}\n" for message in messages
    ]
    return "".join(lines) + "assistant:"
