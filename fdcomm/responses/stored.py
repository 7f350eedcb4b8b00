"""What the engine's store has of a response, and the conversation that a request reads from it.

A foreground response is one value, under the id that its request had, and a background one is a
kept request. The input is in that value, or else in one beside it. It is the whole conversation so
far, so the next turn reads one response, and doesn't need the earlier ones.

All of it blocks, so it is for the call's own thread.
"""

from __future__ import annotations

import contextlib
import logging
import re
from typing import Any

from ..errors import Error, InvalidRequest, Unavailable, UnknownRequest
from ..limits import Limits
from ..messages import is_shallow, require, short_id
from ..rows import row_of
from ..transport.caller_side.client import Backend
from ..transport.wire import to_json
from ..web.body import Json
from ..web.budget import SMALL_BYTES
from ..web.call import choice_id
from ..web.kept import gone_is_unknown
from ..web.reply import Reply
from .body import items_of, kind_of, string_in
from .events import ResponseFormatter

logger = logging.getLogger(__name__)

RESPONSE_ID = "resp_[0-9a-f]{32}"
_ITEM_ID = re.compile("^[a-z]+_([0-9a-f]{32})_[0-9]+$")  # with the digits of its response's id
KEEP_WAIT = 10.0  # seconds that an answer waits for the store, before it goes without


class Draft:
    """A response on its way to the store."""

    def __init__(self, client: Backend, response_id: str, items: list[Json]) -> None:
        self._client = client
        self._id = response_id
        self._items: list[Json] | None = items  # None once they have gone ahead
        self._has_failed = False
        self._is_stored = False

    def begin(self, reply: Reply) -> None:
        """Only a small input waits for its response. The engine keeps no prompt past its end."""
        is_small = is_shallow(self._items) and len(repr(self._items)) <= SMALL_BYTES
        if reply.call.resumable or not is_small:
            self._has_failed = not self._keep(_input_id(self._id), {"input": self._items})
            self._items = None
            reply.on_close.append(self._clean_up)

    def finish(self, response: Json) -> bool:
        value = {"input": self._items, "response": response}
        self._is_stored = not self._has_failed and self._keep(choice_id(self._id, 0), value)
        return self._is_stored

    def _clean_up(self, reply: Reply) -> None:
        """Remove an input that no response will follow."""
        if not (self._is_stored or (reply.call.resumable and reply.delivered)):
            with contextlib.suppress(Error):  # then it expires
                self._client.control("abort", timeout=KEEP_WAIT, request_id=_input_id(self._id))

    def _keep(self, key: str, value: Json) -> bool:
        try:
            self._client.control("keep_value", timeout=KEEP_WAIT, request_id=key, value=value)
        except Error as error:
            logger.warning("the response %s is not stored: %s", short_id(self._id), error)
            return False
        return True


def foreground(client: Backend, response_id: str) -> Json | None:
    """The stored response, or None if it is a background one."""
    key = choice_id(response_id, 0)
    with gone_is_unknown():
        if client.describe(key)["meta"] is not None:
            return None
        response: Json = _value(client, key)["response"]
    return response


def forget(client: Backend, response_id: str) -> None:
    with contextlib.suppress(Unavailable):  # most have none, so no engine may own up to it
        client.abort(_input_id(response_id))
    if not client.abort(choice_id(response_id, 0)):
        raise UnknownRequest("there is no such response")


def conversation(body: Json, client: Backend, limits: Limits) -> list[Json]:
    """The previous response's items and then the body's own, with each reference looked up."""
    room = limits.body_bytes  # or a short body could name any amount of text

    def read(response_id: str, param: str) -> list[Json]:
        nonlocal room
        items = _input_and_output(client, response_id, param, limits)
        room -= len(to_json(items))
        if room < 0:
            message = f"the conversation exceeds body_bytes, {limits.body_bytes}: begin a new one"
            raise InvalidRequest(message, param)
        return items

    items = items_of(body)
    known: dict[str, Json] = {}
    for place in reversed(range(len(items))):  # the latest response has the earlier items too
        if kind_of(items[place]) != "item_reference":
            continue
        item_id = string_in(items[place], "id")
        if item_id not in known:
            found = read(_ITEM_ID.sub(r"resp_\1", item_id), "input")
            known.update({str(item.get("id")): item for item in found})
        if item_id not in known:
            raise InvalidRequest(f"there is no item {item_id!r:.100} in its response", "input")
        items[place] = known.pop(item_id)  # so that a repeated one counts again
    previous = body.get("previous_response_id")
    if previous is None:
        return items
    require(type(previous) is str, "previous_response_id", "a string")
    return read(previous, "previous_response_id") + items


def _input_and_output(client: Backend, response_id: str, param: str, limits: Limits) -> list[Json]:
    key = choice_id(response_id, 0)
    with contextlib.suppress(UnknownRequest), gone_is_unknown():
        if re.fullmatch(RESPONSE_ID, response_id):
            description = client.describe(key)
            if description["meta"] is None:
                value = _value(client, key)
                items = value["input"] or _value(client, _input_id(response_id))["input"]
                return [*items, *value["response"]["output"]]
            if description["state"] != "finished":
                message = f"the response {response_id} is {description['state']}, not finished"
                raise InvalidRequest(message, param)
            items = _value(client, _input_id(response_id))["input"]
            formatter = ResponseFormatter({"id": response_id}, limits.reply_bytes)
            with client.attach(key) as outputs:
                for output in outputs:
                    formatter.add(0, [row_of(output)])
            return [*items, *formatter.as_json("completed")["output"]]
    raise InvalidRequest(
        f"{response_id!r:.100} is not stored: it expired, was deleted or had store false, or the "
        "engine has no store. Send the whole conversation in input, with store false",
        param,
        "previous_response_not_found" if param == "previous_response_id" else None,
    )


def _value(client: Backend, key: str) -> Any:
    with client.attach(key) as stream:
        return next(stream).extra


def _input_id(response_id: str) -> str:
    return f"{response_id}-input"
