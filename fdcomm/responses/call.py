"""POST /v1/responses"""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import ClassVar

from ..errors import Error, InvalidRequest, sendable
from ..limits import KIB, META_BYTES, Limits
from ..messages import Request, is_shallow, require, without_nulls
from ..rows import Row
from ..transport.caller_side.client import Backend
from ..transport.wire import to_json
from ..web.body import Json, take_flag
from ..web.chat import Chat
from ..web.formatter import Formatter
from ..web.reply import Reply
from . import stored
from .body import as_chat
from .events import ResponseFormatter

REFUSAL_WAIT = 0.25  # seconds that a background response's status line waits for a refusal

# The fields that a response repeats from its request, with their defaults.
_SETTINGS: Json = {
    "frequency_penalty": 0.0,
    "instructions": None,
    "max_output_tokens": None,
    "max_tool_calls": None,
    "metadata": {},
    "parallel_tool_calls": True,
    "presence_penalty": 0.0,
    "previous_response_id": None,
    "prompt_cache_key": None,
    "reasoning": {},
    "safety_identifier": None,
    "temperature": 1.0,
    "text": {},
    "tool_choice": "auto",
    "tools": [],
    "top_p": 1.0,
}
_EMPTY_TOOL = {"description": None, "parameters": None, "strict": None}
SETTINGS_BYTES = 64 * KIB  # an open response holds no more of its request
STORED_SETTINGS_BYTES = META_BYTES - 4096  # in the background; the rest of its meta is small


@dataclass
class ResponseCall(Chat):
    route = "responses"
    id_prefix = "resp_"
    field_names: ClassVar = {
        "messages": "input",
        "max_tokens": "max_output_tokens",
        "response_format": "text.format",
        "verbosity": "text.verbosity",
        "reasoning_effort": "reasoning.effort",
    }

    background: bool = False
    settings: Json = field(default_factory=dict)
    store: bool = True
    draft: stored.Draft | None = None  # if it is being stored; no part of the meta

    def respell(self, body: Json, client: Backend, limits: Limits) -> Json:
        body = without_nulls(body)
        self.background = take_flag(body, "background")
        is_stored = "store" not in body or take_flag(body, "store")
        require(is_stored or not self.background, "store", "true for a background response")
        self.settings = {name: body.get(name, default) for name, default in _SETTINGS.items()}
        for name in ("metadata", "reasoning", "text"):
            value = self.settings[name]
            require(type(value) is dict and is_shallow(value), name, "an object")
        items = stored.conversation(body, client, limits)
        self.store = is_stored and client.vitals()["store"]
        if self.store:
            self.draft = stored.Draft(client, self.id, items)
        return super().respell(as_chat(body, items), client, limits)

    def read(self, body: Json, limits: Limits) -> list[Request]:
        requests = super().read(body, limits)
        self.settings["max_output_tokens"] = requests[0].max_tokens  # 8, if it was given as 8.0
        self.resumable = self.background
        self._shorten_settings(STORED_SETTINGS_BYTES if self.background else SETTINGS_BYTES)
        return requests

    def _shorten_settings(self, largest: int) -> None:
        """The engine still gets all of the instructions, tools and schema."""
        settings = self.settings
        if _size(settings) <= largest:
            return
        settings["instructions"] = None
        settings["tools"] = [
            {"type": "function", "name": tool["name"]} for tool in settings["tools"] or []
        ]
        text_format = settings["text"].get("format") or {}
        if "schema" in text_format:
            settings["text"] = {"format": {**text_format, "schema": {}}}
        if _size(settings) > largest:
            culprit = max(settings, key=lambda name: _size(settings[name]))
            message = f"{culprit} is too large: this response repeats {largest} bytes at most"
            raise InvalidRequest(message, culprit)

    def formatter(self, limits: Limits) -> Formatter:
        kind = Started if self.background and not self.stream else ResponseFormatter
        formatter = kind(self.as_json(), limits.reply_bytes, after=-1 if self.stream else math.inf)
        if self.background:  # its caller gets the id soon, even while it is queued
            formatter.answer_by = formatter.began + REFUSAL_WAIT
        elif self.draft is not None:
            formatter.keep = self.draft.finish
        return formatter

    def meta(self) -> Json:
        meta = super().meta()
        del meta["call"]["draft"]
        # An engine would merge outputs differently in each replay, and so change the events.
        return {**meta, "fdcomm_unmerged": True}

    def after_submit(self, reply: Reply) -> None:
        if self.draft is not None:
            self.draft.begin(reply)

    def as_json(self) -> Json:
        """The response object, but for its status and output."""
        settings = {**_SETTINGS, **self.settings}  # a call that release 1.1 stored has fewer
        return {
            "id": self.id,
            "object": "response",
            "created_at": self.created,
            "completed_at": None,
            "model": self.model,
            "background": self.background,
            "store": self.store,
            **settings,
            "reasoning": {"effort": settings["reasoning"].get("effort"), "summary": None},
            "text": {"format": {"type": "text"}, **without_nulls(settings["text"])},
            "tools": [{**_EMPTY_TOOL, **tool} for tool in settings["tools"] or []],
            "service_tier": "default",
            "top_logprobs": 0,
            "truncation": "disabled",
            "usage": None,
            "error": None,
            "incomplete_details": None,
        }


class Started(ResponseFormatter):
    """A new background response that is not streamed. Its caller gets no output yet."""

    def add(self, index: int, rows: list[Row]) -> None:
        self.answer_by = 0

    def fail(self, error: Error, is_final: bool) -> Json:
        if self.status == "queued":
            raise error
        return self.as_json(self.status)


def _size(value: object) -> int:
    return len(sendable(to_json, value))
