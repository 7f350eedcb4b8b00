"""The ways to answer with a response: streamed, whole, just started, or as it stands.

The threads and the lock are those of `web.reply`.
"""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Callable

from ..errors import Aborted, EngineError
from ..messages import Output, Request
from ..web.body import Json
from ..web.call import Visit
from ..web.reply import Choice, WholeReply
from ..web.sse import EventStream
from .builder import ResponseBuilder

if TYPE_CHECKING:
    from .call import ResponseCall

REFUSAL_WAIT = 0.25  # seconds that a background response's status line waits for a refusal
REPLAY_WAIT = 0.25  # seconds for a replay, if an older engine doesn't say how long it is


class ResponseStream(EventStream):
    def __init__(
        self,
        call: ResponseCall,
        requests: list[Request],
        connected: Callable[[], bool],
        visit: Visit,
        largest: int,
        after: int = -1,
    ) -> None:
        """A replay reads every output again, and sends the events numbered above `after`."""
        super().__init__(call, requests, connected, visit)
        self._builder = ResponseBuilder(call, largest, self._events, after)

    def _format(self, choice: Choice, outputs: list[Output]) -> None:
        last = outputs[-1]
        were_merged = last.seq + last.count - outputs[0].seq > len(outputs)
        if were_merged and self.call.resumable:
            raise EngineError("an older engine that aggregates can't stream in the background")
        choice.tokens += self._builder.add(outputs)

    def _format_ending(self) -> None:
        if self.error is None:
            self._builder.finish(self.usages[0])
        elif self.call.resumable and not self.failed_for_good:
            self._builder.interrupt(self.error)
        else:
            self._builder.fail(self.error)

    def wait_for_first_output(self) -> None:
        if not self.call.resumable:
            super().wait_for_first_output()
            return
        with self._lock:
            self._wait(self._has_begun, min(REFUSAL_WAIT, self._keepalive))
            if self.error is not None and not self._has_begun() and _is_refusal(self.error):
                raise self.error


class ResponseBody(WholeReply):
    def __init__(
        self,
        call: ResponseCall,
        requests: list[Request],
        connected: Callable[[], bool],
        visit: Visit,
        largest: int,
    ) -> None:
        super().__init__(call, requests, connected, visit, largest)
        self._builder = ResponseBuilder(call, largest, events=[])
        self._outputs_read = 0
        self._outputs_wanted = math.inf

    def _take(self, choice: Choice, outputs: list[Output]) -> None:
        choice.tokens += self._builder.add(outputs)
        self._outputs_read = outputs[-1].seq + outputs[-1].count
        if self._has_enough():
            self._ring()

    def _has_enough(self) -> bool:
        return self._outputs_read >= self._outputs_wanted

    def wait_for_body(self) -> Json:
        with self._lock:
            self._wait(lambda: False)
            if self.error is not None:
                raise self.error
            return self._builder.finish(self.usages[0])

    def _leave_it_running(self) -> None:
        """This call has succeeded, whatever becomes of the response."""
        self.error = None
        self.unfinished = 0
        self.delivered = True


class Started(ResponseBody):
    """A background response that is not streamed: the caller gets its id, and comes back."""

    def wait_for_body(self) -> Json:
        with self._lock:
            self._outputs_wanted = 1
            self._wait(self._has_enough, REFUSAL_WAIT)
            if self.error is not None and not self._has_enough() and _is_refusal(self.error):
                raise self.error
            status = "in_progress" if self._has_enough() else "queued"
            self._leave_it_running()
            return {**self._builder.as_json(status), "output": []}


class Retrieved(ResponseBody):
    """A background response as it stands."""

    def __init__(
        self,
        call: ResponseCall,
        description: Json,
        connected: Callable[[], bool],
        visit: Visit,
        largest: int,
    ) -> None:
        super().__init__(call, [], connected, visit, largest)
        self._description = description

    def wait_for_body(self) -> Json:
        with self._lock:
            if self._description["outputs"] is None:
                self._wait(lambda: False, REPLAY_WAIT)
            else:
                self._outputs_wanted = self._description["outputs"]
                self._wait(self._has_enough)
            response = self._response()
            self._leave_it_running()
            return response

    def _response(self) -> Json:
        if self.error is not None:
            if not self.failed_for_good:
                raise self.error
            return self._builder.fail(self.error)
        if not self.unfinished:
            return self._builder.finish(self.usages[0])
        is_queued = self._description["state"] == "queued" and not self._outputs_read
        return self._builder.as_json("queued" if is_queued else "in_progress")


def _is_refusal(error: Exception) -> bool:
    """Any other failure is the response's own ending, however soon it comes."""
    return not isinstance(error, (EngineError, Aborted))
