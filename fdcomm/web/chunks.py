"""The formatter of a streamed completion or chat: its events, and the ids by which it resumes."""

from __future__ import annotations

import contextlib
import re
from json.encoder import encode_basestring_ascii as quote
from time import monotonic

from ..errors import Error, InvalidRequest
from ..limits import MIB
from ..messages import Output
from ..rows import Row, count_tokens, merge, output_of, size_of
from ..transport.wire import to_json
from .body import Json
from .call import Call
from .errors import describe
from .formatter import Formatter

HELD_BYTES = 16 * MIB  # outputs that wait to be merged into events, over all of a call's choices
OTHER_PROMPTS_WAIT = 0.25  # seconds that the status line waits for a later prompt to be refused
USAGE_SENT = "-end"  # marks the id of the usage event
DONE_ID = "done"  # the id of the very last event, for a caller that asks for one
_EVENT_ID = re.compile(rf"([0-9]{{1,15}}(?:-[0-9]{{1,15}})*)({USAGE_SENT})?")


class ChunkFormatter(Formatter):
    # What each token touches, as in `Reply`.
    __slots__ = ("_after_text", "_before_text", "_has_time", "_id_format", "_tail")
    is_stream = True

    def __init__(self, call: Call) -> None:
        super().__init__(call.choices)
        self.call = call
        self.names_its_end = False  # the last event has DONE_ID
        self._silent = call.choices  # how many have had no output yet
        # For each choice: 0 before its opening event, and then one more than the outputs sent.
        # Only a resumable stream keeps them up to date.
        self._positions = [0] * call.choices
        self._usage_sent = False
        # An event's id is the positions and the call's offsets.
        numbers = ["%d"] * (call.choices + len(call.offsets))
        self._id_format = f"id: {'-'.join(numbers)}\n" if call.resumable else ""
        self._held: list[list[Row]] = [[] for _ in range(call.choices)]
        self._held_bytes = [0] * call.choices
        # An event is the head, a choice and the tail.
        envelope = to_json(call.envelope(call.chunk_kind))
        self._head = f'data: {envelope[:-1]},"choices":['
        self._tail = '],"usage":null}\n\n' if call.include_usage else "]}\n\n"
        before, after = call.template
        # A tuple, as a list would cost each token one more miss of the processor's cache.
        self._before_text = tuple(self._head + before % index for index in range(call.choices))
        has_offsets = call.offsets and not call.is_chat  # which a completion's every event shows
        shows_text_alone = call.tokens_per_event == 1 and not (call.return_token_ids or has_offsets)
        self._after_text = after if shows_text_alone else ""
        self._has_time = self._after_text.endswith('"arrival_time":')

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
        self.starts = [max(position - 1, 0) for position in self._positions]

    # Events

    def begin(self, index: int, first: Output) -> None:
        self._silent -= 1
        has_several_prompts = self.call.choices > self.call.n
        if has_several_prompts and self._silent:
            self.answer_by = min(self.answer_by, monotonic() + OTHER_PROMPTS_WAIT)
        else:
            self.answer_by = 0
        # A chat's choices open together: OpenAI's client fails if choice 1 comes before choice 0.
        for each in range(self.call.choices) if self.call.is_chat else [index]:
            if not self._positions[each]:
                self._positions[each] = 1
                if opening := self.call.opening(each, first):
                    self._add_event(opening)

    def add(self, index: int, rows: list[Row]) -> None:
        after = self._after_text
        if self._has_time:
            after += f"{monotonic() - self.began:.6f}"
        for text, token_ids, parts in rows:
            if parts or not (text and after):
                self._hold(index, (text, token_ids, parts))
                continue
            # Filling in a template costs a fraction of encoding a dict.
            self.tokens[index] += len(token_ids) or 1
            if self._id_format:
                self._positions[index] += 1
                self.events.append(self._id_line())
            self.events.append(f"{self._before_text[index]}{quote(text)}{after}}}{self._tail}")

    def _hold(self, index: int, row: Row) -> None:
        """Keep a row until its event is full."""
        self.tokens[index] += count_tokens(row)
        held = self._held[index]
        held.append(row)
        if len(held) < self.call.tokens_per_event and "finish_reason" not in row[2]:
            # Each choice has a fixed share, so its events don't depend on the others' pace.
            self._held_bytes[index] += size_of(row)
            if self._held_bytes[index] < HELD_BYTES // self.call.choices:
                return
        self._release_held(index)

    def _release_held(self, index: int) -> None:
        held = self._held[index]
        self._held[index] = []
        self._held_bytes[index] = 0
        if held:
            output = output_of(merge(held))
            choice = self.call.choice(index, output, monotonic() - self.began)
            self._positions[index] += output.count
            self._add_event(choice)

    def _add_event(self, choice: Json) -> None:
        self.events.append(f"{self._id_line()}{self._head}{to_json(choice)}{self._tail}")

    def finish(self, usage: Json) -> None:
        if self.call.include_usage and not self._usage_sent:
            id_line = self._id_line().replace("\n", f"{USAGE_SENT}\n")
            self.events.append(f'{id_line}{self._head}],"usage":{to_json(usage)}}}\n\n')
        self._add_last_event("[DONE]", is_final=True)

    def fail(self, error: Error, is_final: bool) -> None:
        for index in range(self.call.choices):
            with contextlib.suppress(Exception):  # a bad output must not hide the error
                self._release_held(index)
        _, body = describe(error, self.call.id)
        self._add_last_event(to_json(body), is_final)

    def _add_last_event(self, data: str, is_final: bool) -> None:
        id_line = f"id: {DONE_ID}\n" if self.names_its_end and is_final else ""
        self.events.append(f"{id_line}data: {data}\n\n")
