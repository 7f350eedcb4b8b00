"""The client's side of delivery: accept outputs only in order, and ask again for what was lost.

Rules only. The caller passes the time in, and holds whatever lock is needed.
"""

from __future__ import annotations

from typing import Any, Callable

from ...errors import Error, Timeout, Unavailable, copy_of
from ...messages import Output
from .. import wire
from ..wire import Message


class Subscription:
    """One reader's place in one request's outputs."""

    def __init__(
        self, request_id: str, window: int, start: int = 0, submission: str | None = None
    ) -> None:
        self.request_id = request_id
        self.key = ""
        self.submission = submission  # encoded fields, held until the engine is known to have them
        self.attaching = submission is None
        self.meta: Any = None
        self.window = window
        self.next = start  # the only output that will be accepted
        self.consumed = start  # how far the reader has got
        self.limit = start + window  # what the engine was last told
        self.redo = False
        self.asked_in = 0  # a status from before this message knows nothing of what was asked
        self.closed = False  # its reader has gone
        self.ended = False
        self.failure: Error | None = None
        self.timeout: float | None = None  # for a reader that doesn't time its own waits
        self.progress: tuple[int, float] | None = None  # `next` at the last check, and since when

    @property
    def confirmed(self) -> bool:
        return self.submission is None and not self.attaching

    @property
    def needs_room(self) -> bool:
        """Half the window is used, so the engine should hear of it before it has to wait."""
        return self.consumed + self.window // 2 >= self.limit and not self.ended


class Subscriptions:
    """All that is read over one result connection."""

    def __init__(self, name: str, send: Callable[[bytes], object]) -> None:
        self.name = name
        self._send = send
        self.set_route(None, None)
        self.open: dict[str, Subscription] = {}
        self.arrived: dict[Subscription, list[Output]] = {}  # for the caller to hand to the readers
        self.dropped: list[str] = []  # rides on the next message
        self.epoch: str | None = None
        self.n = 0  # the number of the latest message sent
        self._status_n = 0
        self._streams = 0

    def set_route(self, mode: str | None, reply_to: str | None) -> None:
        self._header = wire.to_json(
            {"v": wire.VERSION, "from": self.name, "mode": mode, "reply_to": reply_to}
        )[:-1]

    # To the engine

    def _post(self, fields: str) -> None:
        """A failed send needs no handling: it is one more lost message."""
        self.n += 1
        drop = f'"drop":{wire.to_json(self.dropped)},' if self.dropped else ""
        self.dropped = []
        self._send(
            f'{self._header},"n":{self.n},"epoch":{wire.to_json(self.epoch or "")},{drop}{fields}}}'.encode()
        )

    def add(self, subscription: Subscription) -> None:
        self._streams += 1
        subscription.key = f"{subscription.request_id}#{self._streams}"
        self.open[subscription.key] = subscription
        if subscription.attaching:
            self.sync()
        else:
            self._submit(subscription)

    def _submit(self, subscription: Subscription) -> None:
        self._post(
            f'"stream":{wire.to_json(subscription.key)},"limit":{subscription.limit},{subscription.submission}'
        )
        subscription.asked_in = self.n

    def sync(self) -> None:
        want, redo, attach = {}, [], []
        for key, subscription in self.open.items():
            subscription.limit = subscription.consumed + subscription.window
            want[key] = subscription.next, subscription.limit
            if subscription.redo:
                redo.append(key)
                subscription.redo, subscription.asked_in = False, self.n + 1
            if subscription.attaching:
                attach.append(key)
        self.dropped = []  # what a sync doesn't list is dropped
        self._post(
            wire.to_json({"type": "sync", "want": want, "redo": redo, "attach": attach})[1:-1]
        )

    def leave(self, subscription: Subscription) -> None:
        """Stop reading. The engine aborts an ordinary request, and lets a kept one run on."""
        if not subscription.ended:
            self._remove(subscription)
            self._post('"type":"drop"')

    def say_goodbye(self) -> None:
        self._post('"type":"bye"')

    # From the engine

    def on_out(self, runs: list[Any]) -> None:
        for run in runs:
            subscription, seq = self.open.get(run[0]), run[1]
            if subscription is None or subscription.attaching:
                continue
            for row in run[2:]:
                output = wire.decode_row(subscription.request_id, seq, row)
                seq += output.count
                if output.seq != subscription.next:
                    continue  # a repeat, or beyond a gap that the next status will show
                subscription.next, subscription.submission = seq, None
                self.arrived.setdefault(subscription, []).append(output)
                if output.finish_reason is not None or output.error is not None:
                    subscription.failure = output.error
                    self._remove(subscription)
                    break

    def on_status(self, status: Message) -> None:
        if status["n"] < self._status_n:
            return
        self._status_n = status["n"]
        if status["epoch"] != self.epoch:
            self.epoch = status["epoch"]
            self.fail_all(Unavailable("the engine restarted, and its requests were lost"))
        unknown, ask_again = set(status["unknown"]), False
        for key, subscription in list(self.open.items()):
            if status["n"] < subscription.asked_in:
                continue
            if key in status["meta"]:
                subscription.meta, subscription.attaching = status["meta"][key], False
            if key in status["sent"]:
                subscription.submission = None
                if subscription.attaching:
                    continue  # the status with its meta was lost, and the next sync asks again
                if status["sent"][key] > subscription.next:
                    subscription.redo = ask_again = True
                    continue
            if key in status["ended"]:
                self._end(
                    subscription,
                    wire.decode_row(subscription.request_id, 0, ["", [], status["ended"][key]]),
                )
            elif key in unknown and subscription.submission is not None:
                self._submit(subscription)
            elif (
                key in unknown
            ):  # it arrived once, so it must not run again: find it, or learn why not
                subscription.attaching = ask_again = True
                subscription.asked_in = self.n + 1
        if ask_again:
            self.sync()

    # Endings

    def check_timers(self, now: float) -> None:
        for subscription in list(self.open.values()):
            if subscription.closed:
                self.leave(subscription)
            if subscription.timeout is None:
                continue
            progress, held_back = subscription.progress, subscription.next >= subscription.limit
            if progress is None or progress[0] != subscription.next or held_back:
                subscription.progress = subscription.next, now
            elif now - progress[1] >= subscription.timeout:
                self.fail(
                    subscription, Timeout(f"the engine sent no output for {subscription.timeout} s")
                )

    def fail_all(self, error: Error) -> None:
        for subscription in list(self.open.values()):
            self.fail(subscription, copy_of(error))

    def fail(self, subscription: Subscription, error: Error) -> None:
        if not subscription.ended:
            self._end(subscription, Output(subscription.request_id, error=error))

    def _end(self, subscription: Subscription, ending: Output) -> None:
        ending.seq, ending.count = (
            subscription.next,
            0,
        )  # an ending alone, not an output of the request
        subscription.failure = ending.error
        self.arrived.setdefault(subscription, []).append(ending)
        self._remove(subscription)

    def _remove(self, subscription: Subscription) -> None:
        subscription.ended = True
        del self.open[subscription.key]
        self.dropped.append(subscription.key)
