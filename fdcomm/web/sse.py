"""A reply as server-sent events.

The threads and the lock are those of `reply`. While the call's thread is asleep, the Client's thread
writes events straight to the socket, without blocking. Only when the socket is full does the call's
thread wake, to do the blocking write.
"""

from __future__ import annotations

import re
import time
from json.encoder import encode_basestring_ascii as quote
from typing import Callable, Iterator

from ..errors import InvalidRequest
from ..messages import Output, Request, merge
from ..transport.wire import to_json
from .admission import LOOK_INTERVAL
from .call import Call, Json
from .errors import describe
from .reply import Reply

OTHER_CHOICES_WAIT = 0.25  # seconds that the status line waits for a later prompt to be refused
USAGE_SENT = "-end"  # marks the event id of the usage event


class EventStream(Reply):
    """An iterable of bytes, which its consumer must close."""

    def __init__(self, call: Call, requests: list[Request], connected: Callable[[], bool]) -> None:
        super().__init__(call, requests, connected)
        # Takes all the bytes without blocking, and says whether they have all left.
        self.direct_write: Callable[[bytes], bool] | None = None
        self.delivered = False  # the client may have seen the call's id
        self.over = False  # the bytes just yielded are the last
        self._asleep = False
        self._events: list[str] = []  # at most a window of outputs per choice
        self._held: list[list[Output]] = [
            [] for _ in range(call.choices)
        ]  # fewer than fill an event
        self._silent = set(range(call.choices))
        # For each choice: 0 before its opening event, and then one more than the outputs sent.
        self._positions = [0] * call.choices
        self._usage_sent = False
        self._bare = call.tokens_per_event == 1 and not (call.return_token_ids or call.offsets)
        self._head = "data: " + to_json(call.envelope(call.chunk_object))[:-1] + ',"choices":['
        self._tail = '],"usage":null}\n\n' if call.include_usage else "]}\n\n"

    # Event ids

    def _id_line(self) -> str:
        if not self.call.resumable:
            return ""
        numbers = "-".join(map(str, self._positions + self.call.offsets))
        return f"id: {numbers}{USAGE_SENT if self._usage_sent else ''}\n"

    def skip_past(self, event_id: str | None) -> list[int]:
        """Go on after this event. Returns the first output to read of each choice."""
        if event_id:
            found = re.fullmatch(rf"([0-9]{{1,15}}(?:-[0-9]{{1,15}})*)({USAGE_SENT})?", event_id)
            numbers = [int(number) for number in found[1].split("-")] if found else []
            if not found or len(numbers) != self.call.choices + len(self.call.offsets):
                raise InvalidRequest(
                    "Last-Event-ID is not the id of an event of this stream", "Last-Event-ID"
                )
            self._positions, self.call.offsets = (
                numbers[: self.call.choices],
                numbers[self.call.choices :],
            )
            self._usage_sent = bool(found[2])
        return [max(position - 1, 0) for position in self._positions]

    # The Client's thread

    def _take(self, index: int, outputs: list[Output]) -> None:
        if not self._positions[index] and outputs:
            self._open(index, outputs[0])
        call, elapsed = self.call, time.monotonic() - self.began
        before, after = call.around_text(index, elapsed)
        for output in outputs:
            self.tokens[index] += len(output.token_ids) or (output.count if output.text else 0)
            if self._bare and not (
                output.finish_reason or output.logprobs or output.reasoning or output.prompt
            ):
                # Nearly every output is text alone, and this costs a fraction of building and encoding a dict.
                self._positions[index] = output.seq + output.count + 1
                id_line = self._id_line() if call.resumable else ""
                self._events.append(
                    f"{id_line}{self._head}{before}{quote(output.text)}{after}{self._tail}"
                )
            else:
                self._held[index].append(output)
                if (
                    len(self._held[index]) >= call.tokens_per_event
                    or output.finish_reason is not None
                ):
                    self._release_held(index, elapsed)
        if (
            index in self._silent and outputs
        ):  # only now, so that a bad first output still gets an HTTP status
            self._silent.remove(index)
            self._changed.notify()
        if not self._events:
            return
        if (
            self._asleep
            and self.direct_write is not None
            and self.direct_write(self._take_events())
        ):
            return
        self._asleep = False
        if index < len(self.streams):
            self.streams[index].pause()
        self._changed.notify()

    def _open(self, index: int, first: Output) -> None:
        self._ensure_echo(index, first)
        for each in range(self.call.choices) if self.call.opens_together else [index]:
            if not self._positions[each]:
                self._positions[each] = 1
                opening = self.call.opening_choice(each, first)
                if opening is not None:
                    self._add_event(opening)

    def _release_held(self, index: int, elapsed: float) -> None:
        held, self._held[index] = self._held[index], []
        if held:
            output = held[0] if len(held) == 1 else merge(held)
            choice = self.call.chunk_choice(index, output, elapsed)
            self._positions[index] = output.seq + output.count + 1
            self._add_event(choice)

    def _add_event(self, choice: Json) -> None:
        self._events.append(f"{self._id_line()}{self._head}{to_json(choice)}{self._tail}")

    def _take_events(self) -> bytes:
        data = "".join(self._events).encode()
        self._events.clear()
        return data

    # The call's thread

    def wait_for_first_output(self) -> None:
        """Raise if the engine refuses, while that can still be an HTTP status."""
        with self._lock:
            self._wait(lambda: len(self._silent) < self.call.choices)
            if self.call.choices > self.call.n:
                self._changed.wait_for(lambda: self.error or not self._silent, OTHER_CHOICES_WAIT)
            refused = (
                isinstance(self.error, InvalidRequest) or len(self._silent) == self.call.choices
            )
            if self.error is not None and refused:
                raise self.error

    def __iter__(self) -> Iterator[bytes]:
        self.delivered = True
        while True:
            with self._lock:
                self.over = self.error is not None or not self.unfinished
                data = self._last_events() if self.over else self._take_events()
            if self.over:
                self.close()  # first, so that its slot is free when the client sees the end
                yield data
                return
            yield data  # even if empty, so that the writer can finish what a direct write left
            with self._lock:
                if not self._events:
                    for stream in self.streams:
                        stream.resume()
                    self._asleep = True
                    try:
                        # It looks less often, since the next write that fails shows a disconnect too.
                        self._wait(lambda: not self._asleep, 2 * LOOK_INTERVAL)
                    finally:
                        self._asleep = False

    def _last_events(self) -> bytes:
        if self.error is not None:
            for index in range(self.call.choices):
                self._release_held(index, time.monotonic() - self.began)
            self._events.append(f"data: {to_json(describe(self.error)[1])}\n\n")
            return self._take_events()
        if self.call.include_usage and not self._usage_sent:
            self._usage_sent = True
            usage: Json = self.call.total_usage(self.usages)
            self._events.append(f'{self._id_line()}{self._head}],"usage":{to_json(usage)}}}\n\n')
        self._events.append("data: [DONE]\n\n")
        return self._take_events()
