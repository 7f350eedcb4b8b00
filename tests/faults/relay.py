"""A loopback TCP relay that delays and throttles as a slow link does, and cuts to order.

Each port has a thread that accepts. Each direction of a connection has two: one takes bytes no
faster than the rate, and the other delivers them after the delay. `_lock` guards what they share.
"""

import contextlib
import queue
import socket
import struct
import threading
import time
from collections import defaultdict
from typing import NamedTuple

from ..support import PATIENCE

PIECE_BYTES = 8192
# Loopback's own sizes would let the kernel swallow megabytes at once, as no slow link does.
BUFFER_BYTES = 65536
SEGMENT_BYTES = 1448


class Cut(NamedTuple):
    port: int
    inward: bool  # the bytes that it strikes go towards the port's target
    way: str  # "close", "reset", or "silence": one direction swallows all, and nobody is told
    share: float  # of those bytes, how much still gets through


class Relay:
    def __init__(self, targets, bytes_per_second=float("inf"), round_trip=0):
        """`targets` maps each port to listen on to the port that it leads to."""
        self.targets = targets
        self.seen = None  # set it to a bytearray to collect all that passes
        self.hang_ups = 0  # how often an end has closed a connection
        self._rate = bytes_per_second
        self._delay = round_trip / 2
        self._lock = threading.Lock()
        self._free_at = defaultdict(float)  # by port and direction: its connections share the rate
        self._order = None
        self._was_cut = threading.Event()
        self._sockets = set()
        self._accepters = []
        for port in targets:
            listener = self._new_socket()
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            listener.bind(("127.0.0.1", port))
            listener.listen()
            self._accepters.append(_start(self._accept, listener, port))

    def cut(self, order):
        """Break the next connection that carries such bytes. With heartbeats, one soon does."""
        self._was_cut.clear()
        self._order = order
        assert self._was_cut.wait(PATIENCE), f"nothing passed for {order}"

    def close(self):
        for each in self._sockets.copy():
            _shut(each)
        for thread in self._accepters:
            thread.join(PATIENCE)

    def _new_socket(self):
        made = socket.socket()
        made.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, BUFFER_BYTES)
        made.setsockopt(socket.IPPROTO_TCP, socket.TCP_MAXSEG, SEGMENT_BYTES)
        made.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._sockets.add(made)
        return made

    def _accept(self, listener, port):
        with listener, contextlib.suppress(OSError):  # until the relay closes
            while True:
                near, _ = listener.accept()
                self._sockets.add(near)
                _start(self._connect, near, port)

    def _connect(self, near, port):
        with near, self._new_socket() as far:
            threads = []
            if far.connect_ex(("127.0.0.1", self.targets[port])) == 0:
                for source, sink in ((near, far), (far, near)):
                    place = (port, source is near)
                    in_flight = queue.Queue()
                    threads.append(_start(self._take, source, place, in_flight))
                    threads.append(_start(self._deliver, source, sink, place, in_flight))
            for thread in threads:
                thread.join()
        self._sockets -= {near, far}

    def _take(self, source, place, in_flight):
        with contextlib.suppress(OSError):
            while piece := source.recv(PIECE_BYTES):
                with self._lock:
                    left_at = max(self._free_at[place], time.monotonic()) + len(piece) / self._rate
                    self._free_at[place] = left_at
                    if self.seen is not None:
                        self.seen += piece
                in_flight.put((left_at + self._delay, piece))
                _sleep_until(left_at - 0.01)  # a little early, so that the wire stays busy
        self.hang_ups += 1
        in_flight.put(None)

    def _deliver(self, source, sink, place, in_flight):
        pieces = iter(in_flight.get, None)
        order = None
        with contextlib.suppress(OSError):
            for due_at, piece in pieces:
                _sleep_until(due_at)
                order = self._take_order(place)
                sink.sendall(piece[: int(len(piece) * order.share)] if order else piece)
                if order:
                    break
        if order and order.way == "silence":
            list(pieces)
        for end in (source, sink):
            if order and order.way == "reset":
                end.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            # This wakes the other threads. The peers hear of it when the sockets are closed.
            _shut(end, socket.SHUT_RD)

    def _take_order(self, place):
        with self._lock:
            order = self._order
            if order is None or (order.port, order.inward) != place:
                return None
            self._order = None
        self._was_cut.set()
        return order


def _start(function, *arguments):
    thread = threading.Thread(target=function, args=arguments, daemon=True)
    thread.start()
    return thread


def _sleep_until(moment):
    if moment > time.monotonic():
        time.sleep(max(moment - time.monotonic(), 0))


def _shut(end, how=socket.SHUT_RDWR):
    """Unlike `close`, this wakes a thread that waits on the socket."""
    with contextlib.suppress(OSError):
        end.shutdown(how)
