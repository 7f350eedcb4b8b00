"""Which clients have a place at the engine, and how each loses it.

No socket, thread or clock. It is called with the time, and with the Server's lock held.
"""

from __future__ import annotations

import logging
from typing import Callable

from ...errors import Busy, ConfigError, Error, Expired, Overloaded, Unavailable, copy_of
from ...limits import Limits
from ...metrics import Metrics
from .. import wire
from ..channel import is_worth_logging
from ..modes import ResultSockets
from .peer import Peer

logger = logging.getLogger(__name__)

LAPSED = "fdcomm_leases_expired_total"

LONG_SILENCE = 3.0  # seconds; even an idle client syncs more often
MOST_UNANSWERED_SYNCS = 4


class Leases:
    def __init__(
        self,
        mode: str,
        limits: Limits,
        sockets: ResultSockets,
        metrics: Metrics,
        drop: Callable[[Peer, str, Error | None], None],
    ) -> None:
        """`drop` closes one stream of a client that loses its place."""
        self._mode = mode
        self._limits = limits
        self._sockets = sockets
        self._metrics = metrics
        self._drop = drop
        self._turned_away = 0
        self.peers: dict[str, Peer] = {}  # by name

    def admit(self, name: str, message: wire.Fields) -> Peer:
        """Give a new client a place, or raise why not."""
        if message.get("mode") != self._mode:
            raise ConfigError(f"the engine's mode is {self._mode}", code="wrong_mode")
        if self._mode == "per-step" and self.is_held():
            raise Busy("another client holds this per-step engine")
        self._make_room()
        if self._mode == "per-worker":
            self._sockets.connect_back(name, message.get("reply_to"))
        self.peers[name] = Peer(name)
        return self.peers[name]

    def is_held(self) -> bool:
        """Whether a client that is still connected holds the engine. A dead one is forgotten."""
        for peer in list(self.peers.values()):
            if not self._sockets.is_connected(peer.name):
                why = "another client took the engine over while this one's link was down"
                self.forget(peer, Busy(why))
        return bool(self.peers)

    def _make_room(self) -> None:
        count = len(self.peers)
        if count >= self._limits.max_clients:
            why = f"max_clients is {count}"
        elif count and not self._sockets.has_room():
            why = "it is short of file descriptors, so raise its ulimit -n"
        else:
            return
        for peer in sorted(self.peers.values(), key=lambda peer: peer.heard_at):
            if self._forget_if_departed(peer):
                return
        raise Overloaded(f"the engine has too many clients: {why}")

    def refuse(self, name: str, error: Error) -> None:
        self._sockets.route(name, [wire.refuse(name, self._mode, error)])
        if error.code != "wrong_mode":  # that is only how a new client learns the mode
            self._turned_away += 1
            if is_worth_logging(self._turned_away):
                logger.info("turned a client away (%d so far): %r", self._turned_away, str(error))

    def check_way_back(self, peer: Peer, reply_to: object, now: float) -> None:
        """Call it at each sync. If those come up but no status can go down, it raises why."""
        if not peer.unanswered_syncs:
            peer.unanswered_since = now
        peer.unanswered_syncs += 1
        # Time alone would blame a client that was paused; a count alone, an engine that was.
        failing_for = now - peer.unanswered_since
        is_long = failing_for > self._limits.grace
        are_many = peer.unanswered_syncs > MOST_UNANSWERED_SYNCS
        if is_long and are_many and self._sockets.cannot_connect_back(peer.name, failing_for):
            error = Unavailable(f"the engine can't connect back to {reply_to}: see reply_address")
            self.forget(peer, error)
            raise copy_of(error)

    def forget(self, peer: Peer, reason: Error | None) -> None:
        for key in list(peer.cursors):
            self._drop(peer, key, reason)
        del self.peers[peer.name]
        self._sockets.disconnect(peer.name)

    def expire_leases(self, now: float) -> None:
        lease = self._limits.lease
        for peer in list(self.peers.values()):
            silence = now - peer.heard_at
            if silence > lease:
                self._metrics.add(LAPSED)
                reason = Expired(f"the engine heard nothing from this client for {lease} s")
                self.forget(peer, reason)
            elif silence > LONG_SILENCE:
                may_come_back_for_outputs = self._sockets.links_can_break and peer.cursors
                if not may_come_back_for_outputs:
                    self._forget_if_departed(peer)

    def _forget_if_departed(self, peer: Peer) -> bool:
        """A process that exits without closing its client says no goodbye."""
        is_owed_nothing = all(cursor.is_at_end for cursor in peer.cursors.values())
        if not is_owed_nothing or self._sockets.is_connected(peer.name):
            return False
        self.forget(peer, Expired("the engine lost its link to this client"))
        return True
