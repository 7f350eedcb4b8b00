"""The way up to the engine, which all of a client's threads share.

Any thread posts and flushes. `lock` guards the socket, and only `detach` ever waits for it: a
thread that finds it taken leaves its message to the holder. Threads that queued for the socket
would cost two context switches each. This way their messages make one frame together.
`_has_called` has no lock: it is cleared before each flush, so a race costs only a spare call.
"""

from __future__ import annotations

import threading
from collections import deque
from typing import Callable

from ...limits import BATCH_BYTES, FRAME_MESSAGES
from .. import wire
from ..channel import Channel

WORTH_A_FRAME = 8  # messages. Waiting for more would leave the engine idle
MOST_FRAMES = 16  # sent in one flush, so that no caller works for the others without end


class Uplink:
    def __init__(self, call_io_thread: Callable[[], None]) -> None:
        self.channel: Channel | None = None  # without one, messages are lost
        self.in_pieces = False  # the engine can join them
        self._call_io_thread = call_io_thread
        self._has_called = False  # and no flush has begun since
        self._posted: deque[bytes] = deque()  # sends never block, so it empties as fast as it fills
        self.post = self._posted.append
        self.lock = threading.RLock()  # it knows its owner, which `flush` relies on

    def flush_soon(self) -> None:
        """Leave it to the I/O thread. What others post until it gets its turn shares the frame."""
        if len(self._posted) >= WORTH_A_FRAME:
            self.flush()
        elif not self._has_called:
            self._has_called = True
            self._call_io_thread()

    def flush(self) -> None:
        self._has_called = False
        # Another look after the release finds what was posted by a thread that missed the lock.
        for _ in range(MOST_FRAMES):
            if not self._posted:
                return
            try:  # around the acquire too, or a Ctrl-C just after it would leave the lock taken
                if not self.lock.acquire(blocking=False):
                    return
                self._send_one_frame()
            finally:
                try:  # noqa: SIM105  (suppress() is Python code, which a Ctrl-C can cut short)
                    self.lock.release()
                except RuntimeError:
                    pass  # another thread has it
        self._call_io_thread()

    def _send_one_frame(self) -> None:
        lines: list[bytes] = []
        size = 0
        while self._posted and len(lines) < FRAME_MESSAGES:
            if lines and size + len(self._posted[0]) > BATCH_BYTES:
                break
            lines.append(self._posted.popleft())
            size += len(lines[-1])
        if lines and self.channel is not None:
            frame = b"\n".join(lines)
            pieces = wire.pieces_of(frame) if self.in_pieces else [frame]
            self.channel.send(*pieces)

    def detach(self) -> None:
        """Send what has been posted, and then let go of the socket."""
        with self.lock:
            while self._posted:
                self._send_one_frame()
            self.channel = None
