"""POST /v1/responses"""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, Callable

from ..errors import InvalidRequest
from ..limits import META_BYTES, Limits
from ..messages import Request, is_shallow, require
from ..transport.wire import to_json
from ..web.body import Json, is_whole_float, take_flag
from ..web.call import Visit
from ..web.chat import Chat
from ..web.reply import Reply
from .body import as_chat
from .pages import pages_at
from .replies import ResponseBody, ResponseStream, Started

# The fields that a response repeats from its request, with their defaults.
_SETTINGS: Json = {
    "instructions": None,
    "max_output_tokens": None,
    "metadata": {},
    "parallel_tool_calls": True,
    "temperature": 1.0,
    "tool_choice": "auto",
    "tools": [],
    "top_p": 1.0,
}
SETTINGS_BYTES = META_BYTES - 4096  # of a background response; the rest of its meta is small
_OWN_NAMES = {
    "messages": "input",
    "max_tokens": "max_output_tokens",
    "response_format": "text.format",
    "verbosity": "text.verbosity",
    "reasoning_effort": "reasoning.effort",
}


@dataclass
class ResponseCall(Chat):
    route = "responses"
    id_prefix = "resp_"
    streams_chunks = False

    background: bool = False
    settings: Json = field(default_factory=dict)

    def translate(self, body: Json) -> Json:
        self.background = take_flag(body, "background")
        forbids_storing = body.get("store") is False
        require(
            not (self.background and forbids_storing), "store", "true for a background response"
        )
        take_flag(body, "store")
        if is_whole_float(body.get("max_output_tokens")):
            body["max_output_tokens"] = int(body["max_output_tokens"])
        self.settings = {name: body.get(name, default) for name, default in _SETTINGS.items()}
        metadata = self.settings["metadata"]
        require(type(metadata) is dict and is_shallow(metadata), "metadata", "an object")
        return as_chat(body)

    def own_name(self, param: str | None) -> str | None:
        return _OWN_NAMES.get(param or "", param)

    def read(self, body: Json, limits: Limits) -> list[Request]:
        requests = super().read(body, limits)
        self.resumable = self.background
        size = _size(self.settings)  # which also shows that any response can repeat them
        if self.background and size > SETTINGS_BYTES:
            self._shorten_settings()
        return requests

    def _shorten_settings(self) -> None:
        """They have to fit in the meta. The engine still gets all of the instructions and tools."""
        self.settings["instructions"] = None
        self.settings["tools"] = [
            {"type": "function", "name": tool["name"]} for tool in self.settings["tools"] or []
        ]
        if _size(self.settings) > SETTINGS_BYTES:
            raise InvalidRequest(
                f"in the background, metadata and the tools' names have {SETTINGS_BYTES} bytes "
                "at most",
                "metadata" if self.settings["metadata"] else "tools",
            )

    def meta(self) -> Json:
        # An engine would merge outputs differently in each replay, and so change the events.
        return {**super().meta(), "fdcomm_unmerged": True}

    def own_reply(
        self, requests: list[Request], connected: Callable[[], bool], visit: Visit, limits: Limits
    ) -> Reply:
        if self.stream:
            return ResponseStream(self, requests, connected, visit, limits.reply_bytes)
        if self.background:
            return Started(self, requests, connected, visit, limits.reply_bytes)
        return ResponseBody(self, requests, connected, visit, limits.reply_bytes)

    @classmethod
    def pages(cls, path: str) -> dict[str, Callable[..., Any]]:
        return pages_at(path)

    def as_json(self, status: str) -> Json:
        """The response object, with no output in it yet."""
        return {
            "id": self.id,
            "object": "response",
            "created_at": self.created,
            "model": self.model,
            "status": status,
            "background": self.background,
            "store": self.background,
            **self.settings,
            "output": [],
            "usage": None,
            "error": None,
            "incomplete_details": None,
        }


def _size(settings: Json) -> int:
    try:
        return len(to_json(settings))
    except ValueError as error:  # 1e999 parses, as infinity, but can't be sent back
        raise InvalidRequest(f"the request can't be sent: {error}") from None
