"""What this layer adds to the endpoint: `CALL` answers POST /v1/responses, and `PAGES` the rest.

The pages act on a stored response, from any worker.
"""

from __future__ import annotations

import re
from contextlib import closing
from urllib.parse import parse_qsl

from ..errors import Aborted
from ..messages import require
from ..rows import Row, count_outputs
from ..web import kept
from ..web.app import Incoming
from ..web.body import Json
from ..web.call import Call
from ..web.formatter import Formatter
from ..web.pipeline import Pipeline
from ..web.reply import Reply
from . import stored
from .call import ResponseCall
from .events import ResponseFormatter

_EVENT_NUMBER = re.compile(r"-1|[0-9]{1,15}")


def retrieve(pipeline: Pipeline, call_id: str, request: Incoming) -> Json | Reply:
    largest = pipeline.limits.reply_bytes
    query = dict(parse_qsl(request.query))
    stream = query.get("stream", "false").lower()
    require(stream in ("true", "false", "1", "0"), "stream", "true or false")
    streams = stream in ("true", "1")
    after = query.get("starting_after", "-1")
    require(bool(_EVENT_NUMBER.fullmatch(after)), "starting_after", "an event's sequence number")
    pipeline.check_master()
    response = stored.foreground(pipeline.client, call_id)
    if response is not None:
        require(not streams, "stream", "false, as this is not a background response")
        return response

    def formatter_for(call: Call, description: Json) -> Formatter:
        assert isinstance(call, ResponseCall)  # as its id says
        response = call.as_json()
        if streams:
            return ResponseFormatter(response, largest, int(after))
        return Retrieved(response, largest, description)

    reply = pipeline.replay(call_id, formatter_for, request.connected)
    request.reply = reply
    if streams:
        return reply
    with closing(reply):
        return reply.wait_for_body()


def cancel(pipeline: Pipeline, call_id: str, request: Incoming) -> Json | Reply:
    """What it had made stays, so that it can still be retrieved."""
    pipeline.check_master()
    with kept.silence_is_unavailable():
        if stored.foreground(pipeline.client, call_id) is None:  # or else it has ended
            ending = Aborted("the response was cancelled", code="cancelled")
            kept.stop(pipeline.client, call_id, 1, ending)
    request.query = ""  # it is never streamed
    return retrieve(pipeline, call_id, request)


def delete(pipeline: Pipeline, call_id: str, request: Incoming) -> Json:
    pipeline.check_master()
    with kept.silence_is_unavailable():
        stored.forget(pipeline.client, call_id)
    return {"id": call_id, "object": "response", "deleted": True}


CALL = ResponseCall
PAGES = {
    f"/v1/responses/({stored.RESPONSE_ID})": {"GET": retrieve, "DELETE": delete},
    f"/v1/responses/({stored.RESPONSE_ID})/cancel": {"POST": cancel},
}


class Retrieved(ResponseFormatter):
    """A background response as it stands: with the outputs that it had when it was described."""

    def __init__(self, response: Json, largest: int, description: Json) -> None:
        super().__init__(response, largest)
        self._wanted = description["outputs"]
        self.status = "queued" if description["state"] == "queued" else "in_progress"
        if not self._wanted:
            self.answer_by = 0

    def add(self, index: int, rows: list[Row]) -> None:
        self._wanted -= sum(map(count_outputs, rows))
        if self._wanted <= 0:
            self.answer_by = 0
        super().add(index, rows)
