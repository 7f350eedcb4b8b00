"""A loopback TCP relay that delays and throttles, as a slow link does.

Each port has a thread that accepts. Each direction of a connection has two: one takes bytes no
faster than the rate, and the other delivers them after the delay. A `Wire`'s lock guards its time.
"""

import contextlib
import queue
import socket
import threading
import time

from ..support import PATIENCE

PIECE_BYTES = 8192
# Loopback's own sizes would let the kernel swallow megabytes at once, as no slow link does.
BUFFER_BYTES = 65536
SEGMENT_BYTES = 1448


class Wire:
    """One direction of one port. Its connections share the rate."""

    def __init__(self, bytes_per_second):
        self._rate = bytes_per_second
        self._lock = threading.Lock()
        self._free_at = 0

    def carry(self, size):
        """Returns the time at which the last of these bytes has left."""
        with self._lock:
            self._free_at = max(self._free_at, time.monotonic()) + size / self._rate
            return self._free_at


class Relay:
    def __init__(self, targets, bytes_per_second=float("inf"), round_trip=0):
        """`targets` maps each port to listen on to the port that it leads to."""
        self.hang_ups = 0  # how often an end has closed a connection
        self._rate = bytes_per_second
        self._delay = round_trip / 2
        self._sockets = []
        self._threads = []
        for port, target in targets.items():
            listener = self._new_socket()
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            listener.bind(("127.0.0.1", port))
            listener.listen()
            self._start(self._accept, listener, target)

    def close(self):
        for each in self._sockets:
            _shut(each)
        for thread in self._threads:
            thread.join(PATIENCE)
        for each in self._sockets:
            each.close()

    def _new_socket(self):
        made = socket.socket()
        made.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, BUFFER_BYTES)
        made.setsockopt(socket.IPPROTO_TCP, socket.TCP_MAXSEG, SEGMENT_BYTES)
        made.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._sockets.append(made)
        return made

    def _start(self, function, *arguments):
        thread = threading.Thread(target=function, args=arguments, daemon=True)
        thread.start()
        self._threads.append(thread)

    def _accept(self, listener, target):
        inward = Wire(self._rate)
        outward = Wire(self._rate)
        while True:
            try:
                near, _ = listener.accept()
            except OSError:  # the relay is closing
                return
            self._sockets.append(near)
            far = self._new_socket()
            if far.connect_ex(("127.0.0.1", target)) != 0:
                _shut(near)
                continue
            for source, sink, wire in ((near, far, inward), (far, near, outward)):
                in_flight = queue.Queue()
                self._start(self._take, source, wire, in_flight)
                self._start(self._deliver, sink, in_flight)

    def _take(self, source, wire, in_flight):
        with contextlib.suppress(OSError):
            while piece := source.recv(PIECE_BYTES):
                left_at = wire.carry(len(piece))
                in_flight.put((left_at + self._delay, piece))
                _sleep_until(left_at - 0.01)  # a little early, so that the wire stays busy
        self.hang_ups += 1
        in_flight.put(None)

    def _deliver(self, sink, in_flight):
        with contextlib.suppress(OSError):
            for due_at, piece in iter(in_flight.get, None):
                _sleep_until(due_at)
                sink.sendall(piece)
        _shut(sink)


def _sleep_until(moment):
    time.sleep(max(moment - time.monotonic(), 0))


def _shut(end):
    """Unlike `close`, this wakes a thread that waits on the socket."""
    with contextlib.suppress(OSError):
        end.shutdown(socket.SHUT_RDWR)
