"""Which clients have a place at the engine, and how each loses it.

Rules only. The caller passes the time in, and holds the Server's lock.
"""

from __future__ import annotations

import logging
from functools import partial
from typing import Callable, Protocol

from ...errors import Busy, ConfigError, Error, Expired, Overloaded, Unavailable, copy_of
from ...limits import Limits
from ...metrics import Metrics
from .. import wire
from ..channel import is_worth_logging
from ..modes import Mode
from .sender import Sender

logger = logging.getLogger(__name__)

LAPSED = "fdcomm_leases_expired_total"

LONG_SILENCE = 3.0  # seconds; even an idle client syncs more often
MOST_UNANSWERED_SYNCS = 4


class Routes(Protocol):
    """The ways down to clients. Nothing here blocks, and a send says whether it was taken."""

    links_can_break: bool  # if not, a client whose link has gone has died

    def has_descriptors(self) -> bool: ...
    def open(self, name: str, reply_to: object) -> None: ...
    def close(self, name: str) -> None: ...
    def send(self, name: str, *frames: bytes) -> bool: ...
    def send_refusal(self, name: str, frame: bytes) -> bool: ...
    def is_connected(self, name: str) -> bool: ...
    def cannot_connect(self, name: str, failing_for: float) -> bool: ...


class Roster:
    def __init__(
        self,
        mode: Mode,
        limits: Limits,
        routes: Routes,
        aggregate: bool,
        metrics: Metrics,
        close_stream: Callable[[Sender, str, Error | None], None],
    ) -> None:
        self._mode = mode
        self._limits = limits
        self._routes = routes
        self._aggregate = aggregate
        self._metrics = metrics
        self._close_stream = close_stream
        self._turned_away = 0
        self.senders: dict[str, Sender] = {}  # by the client's name

    def admit(self, name: str, message: wire.Fields) -> Sender:
        """Give a new client a place, or raise why not."""
        if message.get("mode") != self._mode.name:
            raise ConfigError(f"the engine's mode is {self._mode.name}", code="wrong_mode")
        for rival in self._mode.rivals(self.senders):
            if self._routes.is_connected(rival):
                raise Busy("another client holds this per-step engine")
            takeover = Busy("another client took the engine over while this one's link was down")
            self.forget(self.senders[rival], takeover)
        self._make_place()
        self._routes.open(name, message.get("reply_to"))
        sender = Sender(name, partial(self._routes.send, name), self._mode, self._aggregate)
        self.senders[name] = sender
        return sender

    def _make_place(self) -> None:
        count = len(self.senders)
        if count >= self._limits.max_clients:
            why = f"max_clients is {count}"
        elif count and not self._routes.has_descriptors():
            why = "it is short of file descriptors, so raise its ulimit -n"
        else:
            return
        for sender in sorted(self.senders.values(), key=lambda sender: sender.heard_at):
            if self._forget_if_departed(sender):
                return
        raise Overloaded(f"the engine has too many clients: {why}")

    def refuse(self, name: str, error: Error) -> None:
        self._routes.send_refusal(name, wire.refuse(name, self._mode.name, error))
        if error.code != "wrong_mode":  # that is only how a new client learns the mode
            self._turned_away += 1
            if is_worth_logging(self._turned_away):
                logger.info("turned a client away (%d so far): %r", self._turned_away, str(error))

    def note_sync(self, sender: Sender, reply_to: object, now: float) -> None:
        """If syncs come up but no status can go down, the client must be told why."""
        if not sender.unanswered_syncs:
            sender.unanswered_since = now
        sender.unanswered_syncs += 1
        # Time alone would blame a client that was paused; a count alone, an engine that was.
        failing_for = now - sender.unanswered_since
        is_long = failing_for > self._limits.grace
        are_many = sender.unanswered_syncs > MOST_UNANSWERED_SYNCS
        if is_long and are_many and self._routes.cannot_connect(sender.name, failing_for):
            error = Unavailable(f"the engine can't connect back to {reply_to}: see reply_address")
            self.forget(sender, error)
            raise copy_of(error)

    def forget(self, sender: Sender, reason: Error | None) -> None:
        for key in list(sender.cursors):
            self._close_stream(sender, key, reason)
        del self.senders[sender.name]
        self._routes.close(sender.name)

    def expire(self, now: float) -> None:
        lease = self._limits.lease
        for sender in list(self.senders.values()):
            silence = now - sender.heard_at
            if silence > lease:
                self._metrics.add(LAPSED)
                reason = Expired(f"the engine heard nothing from this client for {lease} s")
                self.forget(sender, reason)
            elif silence > LONG_SILENCE:
                may_come_back_for_outputs = self._routes.links_can_break and sender.cursors
                if not may_come_back_for_outputs:
                    self._forget_if_departed(sender)

    def _forget_if_departed(self, sender: Sender) -> bool:
        """A process that exits without closing its client says no goodbye."""
        is_owed_nothing = all(cursor.is_at_end for cursor in sender.cursors.values())
        if not is_owed_nothing or self._routes.is_connected(sender.name):
            return False
        self.forget(sender, Expired("the engine lost its link to this client"))
        return True
