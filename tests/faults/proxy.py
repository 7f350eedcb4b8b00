"""A loopback TCP proxy that breaks connections to order.

One thread does all the forwarding. Another may call `cut`, which hands it an order and waits.
"""

import contextlib
import selectors
import socket
import struct
import threading
from typing import NamedTuple

from ..support import PATIENCE


class Cut(NamedTuple):
    port: int
    inward: bool  # the bytes that it strikes go towards the port's target
    way: str  # "close", "reset", or "silence": one direction swallows all, and nobody is told
    share: float  # of those bytes, how much still gets through


class Proxy:
    def __init__(self, targets):
        """`targets` maps each port to listen on to the port that it leads to."""
        self.targets = targets
        self.seen = None  # set it to a bytearray to collect all that passes
        self._selector = selectors.DefaultSelector()
        for port in targets:
            self._selector.register(socket.create_server(("127.0.0.1", port)), selectors.EVENT_READ)
        self._order = None
        self._done = threading.Event()
        self._silenced = set()
        self._closed = False
        self._thread = threading.Thread(target=self._run, daemon=True)
        self._thread.start()

    def cut(self, order):
        """Break the next connection that carries such bytes. With heartbeats, one soon does."""
        self._done.clear()
        self._order = order
        assert self._done.wait(PATIENCE), f"nothing passed for {order}"

    def close(self):
        self._closed = True
        self._thread.join()
        for key in list(self._selector.get_map().values()):
            key.fileobj.close()
        self._selector.close()

    def _run(self):
        while not self._closed:
            for key, _ in self._selector.select(0.05):
                if key.data is None:
                    self._accept(key.fileobj)
                elif key.fileobj.fileno() >= 0:
                    self._forward(key.fileobj, *key.data)

    def _accept(self, listener):
        near, _ = listener.accept()
        port = listener.getsockname()[1]
        try:
            far = socket.create_connection(("127.0.0.1", self.targets[port]), PATIENCE)
        except OSError:
            near.close()
            return
        for source, sink in ((near, far), (far, near)):
            source.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            self._selector.register(source, selectors.EVENT_READ, (sink, port, source is near))

    def _forward(self, source, sink, port, inward):
        try:
            data = source.recv(65536)
            order = self._order
            if self.seen is not None:
                self.seen += data
            if not data:
                self._hang_up(source, sink)
            elif source in self._silenced:
                pass
            elif order is None or order.port != port or order.inward != inward:
                sink.sendall(data)
            else:
                sink.sendall(data[: int(len(data) * order.share)])
                if order.way == "silence":
                    self._silenced.add(source)
                else:
                    self._hang_up(source, sink, reset=order.way == "reset")
                self._order = None
                self._done.set()
        except OSError:
            self._hang_up(source, sink)

    def _hang_up(self, *ends, reset=False):
        for end in ends:
            self._selector.unregister(end)
            self._silenced.discard(end)
            with contextlib.suppress(OSError):
                end.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", reset, 0))
            end.close()
