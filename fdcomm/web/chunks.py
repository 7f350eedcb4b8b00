"""The events of a streamed completion or chat, and the ids by which it resumes.

The threads and the lock are those of `reply`.
"""

from __future__ import annotations

import contextlib
import re
import time
from json.encoder import encode_basestring_ascii as quote
from typing import Callable

from ..errors import InvalidRequest
from ..limits import MIB
from ..messages import Output, Request, count_tokens, is_bare, merge, size_of
from ..transport.wire import to_json
from .body import Json
from .call import Call, Visit
from .errors import describe
from .reply import Choice
from .sse import EventStream

HELD_BYTES = 16 * MIB  # outputs that wait to be merged into events, over all of a call's choices
USAGE_SENT = "-end"  # marks the id of the usage event
DONE_ID = "done"  # the id of the very last event, for a caller that asks for one
_EVENT_ID = re.compile(rf"([0-9]{{1,15}}(?:-[0-9]{{1,15}})*)({USAGE_SENT})?")


class ChunkStream(EventStream):
    __slots__ = ("_after_text", "_has_arrival_time", "_id_format", "_tail")

    def __init__(
        self, call: Call, requests: list[Request], connected: Callable[[], bool], visit: Visit
    ) -> None:
        super().__init__(call, requests, connected, visit)
        self.names_its_end = False  # the last event has DONE_ID
        # For each choice: 0 before its opening event, and then one more than the outputs sent.
        # Only a resumable stream keeps them up to date.
        self._positions = [0] * call.choices
        self._usage_sent = False
        # An event's id is the positions and the call's offsets.
        numbers = ["%d"] * (call.choices + len(call.offsets))
        self._id_format = f"id: {'-'.join(numbers)}\n" if call.resumable else ""
        self._held: list[list[Output]] = [[] for _ in range(call.choices)]
        self._held_bytes = [0] * call.choices
        # An event is the head, a choice and the tail.
        envelope = to_json(call.envelope(call.chunk_object))
        self._head = f'data: {envelope[:-1]},"choices":['
        self._tail = '],"usage":null}\n\n' if call.include_usage else "]}\n\n"
        # For text alone: each choice's event up to the text, and what follows the text in all.
        is_one_event_each = call.tokens_per_event == 1
        self._after_text = call.after_text() if is_one_event_each else ""
        for choice in self.choices:
            choice.before_text = self._head + call.before_text(choice.index)
        self._has_arrival_time = call.has_arrival_time

    # Event ids

    def _id_line(self) -> str:
        if not self._id_format:
            return ""
        return self._id_format % (*self._positions, *self.call.offsets)

    def skip_past(self, event_id: str) -> None:
        """Go on after this event."""
        choices = self.call.choices
        found = _EVENT_ID.fullmatch(event_id)
        numbers = [int(number) for number in found[1].split("-")] if found else []
        if not found or len(numbers) != choices + len(self.call.offsets):
            message = "Last-Event-ID is not the id of an event of this stream"
            raise InvalidRequest(message, "Last-Event-ID")
        self._positions = numbers[:choices]
        self.call.offsets = numbers[choices:]
        self._usage_sent = bool(found[2])
        for choice, position in zip(self.choices, self._positions):
            choice.start = max(position - 1, 0)

    # Events

    def _format(self, choice: Choice, outputs: list[Output]) -> None:
        index = choice.index
        if choice.is_silent and not self._positions[index]:
            self._open(index, outputs[0])
        before = choice.before_text
        after = self._after_text
        stamp = f"{time.monotonic() - self.began:.6f}" if self._has_arrival_time else ""
        for output in outputs:
            choice.tokens += count_tokens(output)
            if not (after and is_bare(output)):
                self._hold(index, output)
                continue
            # Nearly every output comes this way, which costs a fraction of encoding a dict.
            if self._id_format:
                self._positions[index] = output.seq + output.count + 1
                self._events.append(self._id_line())
            self._events.append(f"{before}{quote(output.text)}{after}{stamp}}}{self._tail}")

    def _open(self, index: int, first: Output) -> None:
        self._ensure_echo(index, first)
        # A chat's choices open together: OpenAI's client fails if choice 1 comes before choice 0.
        opening_now = range(self.call.choices) if self.call.is_chat else [index]
        for each in opening_now:
            if not self._positions[each]:
                self._positions[each] = 1
                opening = self.call.opening_choice(each, first)
                if opening is not None:
                    self._add_event(opening)

    def _hold(self, index: int, output: Output) -> None:
        """Keep an output until its event is full."""
        held = self._held[index]
        held.append(output)
        if len(held) < self.call.tokens_per_event and output.finish_reason is None:
            # Each choice has a fixed share, so its events don't depend on the others' pace.
            self._held_bytes[index] += size_of(output)
            if self._held_bytes[index] < HELD_BYTES // self.call.choices:
                return
        self._release_held(index)

    def _release_held(self, index: int) -> None:
        held = self._held[index]
        self._held[index] = []
        self._held_bytes[index] = 0
        if held:
            output = held[0] if len(held) == 1 else merge(held)
            choice = self.call.chunk_choice(index, output, time.monotonic() - self.began)
            self._positions[index] = output.seq + output.count + 1
            self._add_event(choice)

    def _add_event(self, choice: Json) -> None:
        self._events.append(f"{self._id_line()}{self._head}{to_json(choice)}{self._tail}")

    def _format_ending(self) -> None:
        if self.error is None:
            self._add_usage()
            last_data = "[DONE]"
        else:
            for index in range(self.call.choices):
                with contextlib.suppress(Exception):  # a bad output must not hide the error
                    self._release_held(index)
            _, body = describe(self.error)
            last_data = to_json(body)
        if self.names_its_end and (self.error is None or self.failed_for_good):
            self._events.append(f"id: {DONE_ID}\n")
        self._events.append(f"data: {last_data}\n\n")

    def _add_usage(self) -> None:
        if self.call.include_usage and not self._usage_sent:
            id_line = self._id_line().replace("\n", f"{USAGE_SENT}\n")
            usage = to_json(self.call.total_usage(self.usages))
            self._events.append(f'{id_line}{self._head}],"usage":{usage}}}\n\n')
