"""The formatter of a response: from a request's outputs to its object and its numbered events.

A background response depends only on the call and its outputs, never on a clock or on how the
outputs were batched. That is why any worker can replay it.
"""

from __future__ import annotations

import math
import time
from json.encoder import encode_basestring_ascii as quote
from typing import Callable

from ..errors import Aborted, Error, InvalidRequest
from ..messages import Output
from ..rows import Row, count_tokens
from ..transport.wire import to_json
from ..web.body import Json
from ..web.errors import describe
from ..web.formatter import Formatter, too_large
from ..web.tools import checked_delta
from .items import ANSWER, FUNCTION_CALL, REASONING, Item, Kind

# About what Python spends beyond the text itself, in bytes.
PIECE_BYTES = 64
ITEM_BYTES = 1024
_INCOMPLETE_REASONS = {"length": "max_output_tokens", "content_filter": "content_filter"}


class ResponseFormatter(Formatter):
    def __init__(self, response: Json, largest: int, after: float = math.inf) -> None:
        """`response` has no output yet. A stream sends the events with numbers above `after`."""
        super().__init__(choices=1)
        self.is_stream = after < math.inf
        self.status = "queued"  # and then "in_progress", until the ending
        self.keep: Callable[[Json], bool] | None = None  # stores the response, or says it can't
        self._response = response
        self._id = response["id"]
        self._largest = largest
        self._after = after
        self._number = -1  # of the latest event
        self._size = 0
        self._items: list[Item] = []
        self._prose: Item | None = None  # being written, until the next item closes it
        self._tool_calls: list[Item] = []  # open to the end, as their deltas may interleave
        self._finish_reason: str | None = None
        begun = {"response": self.as_json("in_progress")}
        self._emit("response.created", begun)
        self._emit("response.in_progress", begun)

    # Outputs

    def begin(self, index: int, first: Output) -> None:
        self.status = "in_progress"
        if self.is_stream:
            self.answer_by = 0

    def add(self, index: int, rows: list[Row]) -> None:
        self.tokens[index] += sum(map(count_tokens, rows))
        for text, _, parts in rows:
            if parts.get("reasoning"):
                self._write(self._prose_of(REASONING), parts["reasoning"])
            if text:
                self._write(self._prose_of(ANSWER), text)
            for delta in parts.get("tool_calls", ()):
                self._add_tool_delta(delta)
            if self._size > self._largest:  # even a stream keeps its text, for its last events
                raise too_large(self._largest, "ask for less, or stream a chat")
        self._finish_reason = parts.get("finish_reason")

    def _write(self, item: Item, piece: str) -> None:
        item.pieces.append(piece)
        self._size += PIECE_BYTES + len(piece)
        self._number += 1
        if self._number > self._after:
            self.events.append(
                f'{item.delta_head}{quote(piece)},"sequence_number":{self._number}}}\n\n'
            )

    def _prose_of(self, kind: Kind) -> Item:
        if self._prose is None or self._prose.kind is not kind:
            self._prose = self._open(kind)
        return self._prose

    def _add_tool_delta(self, given: Json) -> None:
        delta = checked_delta(given, self._id, len(self._tool_calls))
        function = delta["function"]
        if "id" in delta:
            item = self._open(FUNCTION_CALL, call_id=delta["id"], name=function["name"])
            self._tool_calls.append(item)
        if function["arguments"]:
            self._write(self._tool_calls[delta["index"]], function["arguments"])

    def _open(self, kind: Kind, **fields: str) -> Item:
        if self._prose is not None:
            self._close(self._prose, "completed")
        self._prose = None
        item = Item(kind, self._id, len(self._items), **fields)
        self._items.append(item)
        self._size += ITEM_BYTES
        for event in item.opening():
            self._emit(*event)
        return item

    def _close(self, item: Item, status: str) -> None:
        item.status = status
        for event in item.closing():
            self._emit(*event)

    # Endings

    def as_json(self, status: str) -> Json:
        output = [item.as_json() for item in self._items]
        return {**self._response, "status": status, "output": output}

    def finish(self, usage: Json) -> Json:
        if self._finish_reason is None:  # a background response, as it stands
            return self.as_json(self.status)
        reason = _INCOMPLETE_REASONS.get(self._finish_reason)
        status = "completed" if reason is None else "incomplete"
        for item in self._open_items():
            self._close(item, status if item is self._items[-1] else "completed")
        response = self.as_json(status)
        response["usage"] = _usage(usage)
        if reason is not None:
            response["incomplete_details"] = {"reason": reason}
        elif not response["background"]:
            response["completed_at"] = int(time.time())
        if self.keep is not None:
            response["store"] = self.keep(response)
        self._emit(f"response.{status}", {"response": response})
        return response

    def fail(self, error: Error, is_final: bool) -> Json | None:
        is_background = self._response["background"]
        if not (self.is_stream or (is_background and is_final)):
            raise error
        told = self._error_fields(error)
        if is_background and not is_final:
            # The response may go on, so this takes no new number: a resume then misses nothing.
            self.events.append(_event("error", told, int(max(self._number, self._after))))
            return None
        for item in self._open_items():
            item.status = "incomplete"
        if isinstance(error, Aborted):  # no event says "cancelled", so it is told as an error
            self._emit("error", told)
            return self.as_json("cancelled")
        code = "invalid_prompt" if isinstance(error, InvalidRequest) else "server_error"
        response = self.as_json("failed")
        response["store"] &= is_background  # any other is stored only if it finishes
        response["error"] = {"code": code, "message": told["message"]}
        self._emit("response.failed", {"response": response})
        return response

    def _error_fields(self, error: Error) -> Json:
        """The API puts these in the event itself, but Python's SDK raises only on nested ones."""
        _, body = describe(error, self._id)
        fields = {name: body["error"][name] for name in ("code", "message", "param")}
        return {**fields, **body}

    def _open_items(self) -> list[Item]:
        return [item for item in self._items if item.status == "in_progress"]

    def _emit(self, kind: str, fields: Json) -> None:
        self._number += 1
        if self._number > self._after:
            self.events.append(_event(kind, fields, self._number))


def _event(kind: str, fields: Json, number: int) -> str:
    data = to_json({"type": kind, **fields, "sequence_number": number})
    return f"event: {kind}\ndata: {data}\n\n"


def _usage(usage: Json) -> Json:
    return {
        "input_tokens": usage["prompt_tokens"],
        "input_tokens_details": {"cached_tokens": 0, "cache_write_tokens": 0},
        "output_tokens": usage["completion_tokens"],
        "output_tokens_details": {"reasoning_tokens": 0},
        "total_tokens": usage["prompt_tokens"] + usage["completion_tokens"],
    }
