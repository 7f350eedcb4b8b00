"""The routes under /v1/responses/ID, which act on a background response from any worker."""

from __future__ import annotations

import re
from functools import partial
from typing import TYPE_CHECKING, Any, Callable, Mapping, cast

from ..errors import Aborted, UnknownRequest
from ..messages import require
from ..web import kept
from ..web.body import Json
from ..web.call import Call, Visit
from .replies import ResponseStream, Retrieved

if TYPE_CHECKING:
    from ..web.pipeline import Pipeline
    from .call import ResponseCall

_PATH = re.compile(r"(resp_[0-9a-f]{32})(/cancel)?")


def pages_at(path: str) -> dict[str, Callable[..., Any]]:
    found = _PATH.fullmatch(path)
    if found is None:
        return {}
    response_id = found[1]
    if found[2]:
        return {"POST": partial(cancel, response_id)}
    return {"GET": partial(retrieve, response_id), "DELETE": partial(delete, response_id)}


def retrieve(
    response_id: str,
    pipeline: Pipeline,
    query: Mapping[str, str],
    connected: Callable[[], bool],
    visit: Visit,
) -> Json | ResponseStream:
    largest = pipeline.limits.reply_bytes
    streams = _wants_stream(query)
    after = _starting_after(query)

    def new_reply(call: Call, description: Json) -> ResponseStream | Retrieved:
        if streams:
            return ResponseStream(_as_response(call), [], connected, visit, largest, after)
        return Retrieved(_as_response(call), description, connected, visit, largest)

    reply = pipeline.replay(response_id, new_reply, connected, visit)
    if isinstance(reply, ResponseStream):
        return reply
    try:
        return reply.wait_for_body()
    finally:
        reply.close()


def cancel(
    response_id: str,
    pipeline: Pipeline,
    query: Mapping[str, str],
    connected: Callable[[], bool],
    visit: Visit,
) -> Json | ResponseStream:
    """What it had made stays, so that it can still be retrieved."""
    pipeline.check_master()
    with kept.silence_is_unavailable():
        call, _ = kept.recall(pipeline.client, pipeline.routes, response_id)
        ending = Aborted("the response was cancelled", code="cancelled")
        kept.stop(pipeline.client, _as_response(call), ending)
    return retrieve(response_id, pipeline, {}, connected, visit)


def delete(
    response_id: str,
    pipeline: Pipeline,
    query: Mapping[str, str],
    connected: Callable[[], bool],
    visit: Visit,
) -> Json:
    visit.id = response_id
    pipeline.abort(response_id)
    return {"id": response_id, "object": "response", "deleted": True}


def _as_response(call: Call) -> ResponseCall:
    if call.route != "responses":
        raise UnknownRequest("there is no such response")
    return cast("ResponseCall", call)


def _wants_stream(query: Mapping[str, str]) -> bool:
    stream = query.get("stream", "false").lower()
    require(stream in ("true", "false", "1", "0"), "stream", "true or false")
    return stream in ("true", "1")


def _starting_after(query: Mapping[str, str]) -> int:
    number = query.get("starting_after", "-1")
    is_valid = re.fullmatch(r"-1|[0-9]{1,15}", number) is not None
    require(is_valid, "starting_after", "the sequence number of an event")
    return int(number)
