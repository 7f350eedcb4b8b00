"""An `Owner` that also answers for the rest of the store: results, and the work of dead engines.

Its threads and its lock are as in `owner.py`.
"""

from __future__ import annotations

from functools import partial
from typing import Any, Callable

from ..errors import Aborted, Error, InvalidRequest, Unavailable
from ..limits import REMEMBERED_IDS
from ..messages import Request
from ..rows import Row
from ..transport import wire
from ..transport.engine_side.cache import SHARE_TO_START, SHARE_TO_SUBMIT
from ..transport.engine_side.commands import reply_row, run_command
from ..transport.engine_side.dispatcher import UNKNOWN
from ..transport.engine_side.log import Log
from ..transport.engine_side.peer import Peer
from .owner import Owner
from .progress import ELSEWHERE


class Keeper(Owner):
    # Under the lock

    def attach(self, peer: Peer, key: str, start: int, limit: int) -> None:
        """The store is asked every time, as another engine may have deleted the request."""
        if key in peer.cursors or self._is_plain(wire.request_id_of(key)):
            super().attach(peer, key, start, limit)
        elif (peer, key) not in self._asked and len(self._asked) < REMEMBERED_IDS:
            self._asked.add((peer, key))
            self._post(partial(self._attach, peer, key, start, limit))

    def on_sync(self, peer: Peer, message: wire.Fields) -> None:
        """A reader that needs rows which memory has dropped hears `unknown`, and attaches again."""
        for key in peer.cursors.keys() & message["want"].keys():
            cursor = peer.cursors[key]
            received, limit = message["want"][key]
            needed = received if key in message.get("redo", ()) else cursor.sent
            if cursor.log.keep and needed < min(limit, cursor.log.first):
                peer.close_cursor(key)
        super().on_sync(peer, message)

    def on_read(self, log: Log) -> None:
        self._post(lambda: self.folder.open().mark_read(log.id))

    def on_control(self, log: Log, message: wire.Fields, now: float) -> None:
        super().on_control(log, message, now)
        handlers: dict[str, Callable[..., Any]] = {
            "abort": self._abort,
            "stop_request": self._stop_request,
            "keep_value": self._keep_value,
        }
        _, name, args = self.commands[-1]
        request_id = args.get("request_id")
        if name in handlers and isinstance(request_id, str) and not self._is_plain(request_id):
            self.commands.pop()
            self._post(partial(run_command, handlers[name], args, partial(self._reply, log.id)))

    def _is_plain(self, request_id: str) -> bool:
        return request_id in self.cache.logs and not self.cache.logs[request_id].keep

    # The store's thread

    def _attach(self, peer: Peer, key: str, start: int, limit: int) -> None:
        request_id = wire.request_id_of(key)
        failure = None
        try:
            log = self._fetch(request_id)
            if log is not None and log.is_owed and start < min(limit, log.first):
                if not self.cache.has_room_for_kept(SHARE_TO_START):
                    self._asked.discard((peer, key))  # its next sync asks again
                    return
                self._reload(self._entries[request_id])
        except Error as error:
            log, failure = None, error
        with self._lock:
            if not self._is_waiting(peer, key):
                return
            if log is None:
                self.metrics.add(UNKNOWN, int(failure is None))
                peer.refuse(key, failure or self.cache.why_missing(request_id))
                return
            held = self.cache.logs.get(request_id)
            if held in self._copies and held.rows == log.rows[held.first :]:
                self.cache.untrim(held, log.rows)
            elif held in self._copies:  # its id has been used again
                self.cache.remove(held, Aborted("the request was aborted"))
            if request_id not in self.cache.logs:
                self.cache.insert(log, self._now())
                self._hold_as_copy(log)
            held = self.cache.logs[request_id]
            if held is log or held in self._copies:  # or else it is a submit about to be refused
                super().attach(peer, key, start, limit)
                self.cache.make_room()

    def _fetch(self, request_id: str) -> Log | None:
        """The request as the store has it now. Raises if another engine is to be asked."""
        database = self.folder.open_if_there()
        entry = self._entries.get(request_id)
        if database is None:
            return None
        if entry is not None and entry.number:
            if database.has(entry.number):
                return entry.log
            with self._lock:
                self._forget(request_id)
        try:
            return database.result(request_id)
        except Unavailable as error:
            if error.code != ELSEWHERE or not self._adopt(request_id):
                raise
            return self._entries[request_id].log

    def sweep(self) -> None:
        self._can_save = True
        self._refused_share = 0.0
        database = self.folder.open_if_there()
        if database is None:
            return
        if database.sweep() and self.sweep not in self._jobs:
            self._post(self.sweep)
        if self.draining:
            self._hand_over()
        self._adopt()

    def _hand_over(self) -> None:
        """Another engine may start what nobody reads, while this one finishes the rest."""
        with self._lock:
            unstarted = self._entries.keys() - self._active.keys()
            entries = [self._entries[request_id] for request_id in unstarted]
            entries = [each for each in entries if each.number and not each.log.cursors]
        self.folder.open().hand_over([entry.number for entry in entries])
        with self._lock:
            for entry in entries:
                self._disown(entry.log.id)
                self.cache.remove(entry.log, None)

    def _adopt(self, request_id: str | None = None) -> bool:
        if self.is_stopping or self.draining or not self.cache.has_room_for_kept(SHARE_TO_SUBMIT):
            return False
        orphans = self.folder.open().adopt(request_id)
        with self._lock:
            for entry in orphans:
                log = entry.log
                if log.id in self.cache.logs:
                    in_use = InvalidRequest(f"request id {log.id!r} is already in use", "id")
                    self._disown(log.id)
                    self.cache.remove(self.cache.logs[log.id], in_use)
                log.is_owed = True
                self.cache.insert(log, self._now())
                self.queue.put(log.id, log.group, is_kept=True)
                self._entries[log.id] = entry
        if orphans and request_id is None:
            self._post(self._adopt)  # after the other jobs, as there may be many more
        return bool(orphans)

    # Commands, also on that thread

    def _reply(self, command_id: str, row: Row) -> None:
        with self._lock:
            self.publish([(command_id, row)], self._now())

    def _abort(self, request_id: str) -> bool:
        database = self.folder.open_if_there()
        was_stored = database is not None and database.delete(request_id)
        with self._lock:
            entry = self._entries.get(request_id)
            if entry is None or entry.number:  # or else it was submitted after this command
                self._forget(request_id)
        return was_stored

    def _stop_request(self, request_id: str, error: wire.Fields | None = None) -> None:
        self._fetch(request_id)
        with self._lock:
            self.stop_request(request_id, error, self._now())
        self._save()

    def _keep_value(self, request_id: str, value: Any) -> bool:
        """Store a finished result that counts as read, and whose one output has this `extra`."""
        Request(request_id).check()
        log = Log(request_id)
        log.rows = [wire.encode_row(reply_row(value))]
        log.ending = {"finish_reason": "stop", "usage": None}
        if len(log.rows[0]) > self._limits.message_bytes:
            raise InvalidRequest(f"the value exceeds message_bytes, {self._limits.message_bytes}")
        self.folder.open().add_read_result(log)
        return True
