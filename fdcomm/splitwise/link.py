"""Delivery from one node to another: numbered packets, sent again until they are acknowledged.

A message is one packet, then one for each chunk of its buffers. Requests take turns, packet by
packet, so a large transfer doesn't hold up a small one.

On a slow link a long packet outlasts the heartbeats, which cut the connection. So after any cut the
sender sends in pieces, until it has caught up.

Rules only: no socket, no clock and no lock.
"""

from __future__ import annotations

import contextlib
import mmap
from collections import deque
from concurrent.futures import Future, InvalidStateError
from typing import Any, Iterator, NamedTuple, Sequence

from ..errors import Error, Unavailable
from ..limits import MIB, PIECE_BYTES
from ..messages import is_integer, new_id
from ..transport import wire
from .limits import CHUNK_BYTES, LARGE_AT_ONCE, WINDOW_BYTES, WINDOW_PACKETS

KINDS = ("prefill", "cache_sync", "decode")

_PLACE = {"link": str, "seq": int, "first": int, "id": str}
PACKETS: wire.Shapes = {
    **{kind: {**_PLACE, "body": dict, "sizes": list} for kind in KINDS},
    "chunk": {**_PLACE, "buffer": int, "offset": int},
    "cancel": _PLACE,
}
ACKS: wire.Shapes = {"ack": {"next": int, "refused": dict}}


class Message(NamedTuple):
    kind: str
    request_id: str
    body: wire.Fields
    buffers: list[memoryview]  # of bytes, writable, and the receiver's to keep


def _in_pieces(frames: list[Any]) -> list[Any]:
    """The same packet in short frames, after an empty one that says so."""
    if sum(map(len, frames)) <= PIECE_BYTES:
        return frames
    return [b"", *wire.pieces_of(b"\n".join(frames))]


def parts_of(frames: Sequence[Any]) -> tuple[bytes, memoryview | None]:
    """A packet's JSON and its data, whether or not it came in pieces."""
    first, *rest = frames
    if len(first):
        return bytes(first), memoryview(rest[0]) if len(rest) == 1 else None
    header, _, data = b"".join(rest).partition(b"\n")
    return header, memoryview(data) if data else None


def _chunks(sizes: Sequence[int]) -> Iterator[tuple[int, int]]:
    """Each chunk's buffer and offset, in the order of sending."""
    for index, size in enumerate(sizes):
        for offset in range(0, size, CHUNK_BYTES):
            yield index, offset


class Transfer:
    """One message on its way out."""

    def __init__(
        self, kind: str, request_id: str, body: wire.Fields, buffers: Sequence[Any]
    ) -> None:
        """Raises whatever a body that is not JSON, or a buffer that is not contiguous, causes."""
        self.request_id = request_id
        self.future: Future[None] = Future()
        self.deadline = 0.0
        views = [memoryview(buffer) for buffer in buffers]
        views = [view.cast("B") if view.nbytes else memoryview(b"") for view in views]
        sizes = [len(view) for view in views]
        self.head = wire.to_json({"type": kind, "id": request_id, "body": body, "sizes": sizes})
        self.is_large = sum(sizes) > CHUNK_BYTES
        self._packets: deque[list[Any]] = deque([[self.head]])
        for index, offset in _chunks(sizes):
            fields = {"type": "chunk", "id": request_id, "buffer": index, "offset": offset}
            data = views[index][offset : offset + CHUNK_BYTES]
            self._packets.append([wire.to_json(fields), data])

    def cut(self) -> Packet:
        """The next packet."""
        if self.future.done():  # given up, so the receiver can free whatever it has of it
            return Packet(self, [wire.to_json({"type": "cancel", "id": self.request_id})], True)
        return Packet(self, self._packets.popleft(), last=not self._packets)

    def finish(self, error: Error | None) -> None:
        self._packets.clear()
        # It may have failed already, or the caller may have cancelled it.
        with contextlib.suppress(InvalidStateError):
            if error is None:
                self.future.set_result(None)
            else:
                self.future.set_exception(error)


class Packet(NamedTuple):
    transfer: Transfer
    frames: list[Any]  # a JSON object as text, and then a chunk's bytes
    last: bool


class Outbox:
    """The sending end of a link."""

    def __init__(self) -> None:
        self._name = new_id()[:16]
        self._queues: dict[str, deque[Transfer]] = {}  # by request
        self._turns: deque[str] = deque()
        self._large: set[str] = set()  # the requests that have a large transfer under way
        self._held_back: deque[str] = deque()  # requests that wait for a place among those
        self._unacknowledged: deque[Packet] = deque()
        self._unacknowledged_bytes = 0
        self._first = 0  # the number of the oldest unacknowledged packet
        self._sent = 0  # how many of them the present connection has had
        self._is_in_pieces = False

    def add(self, transfer: Transfer) -> None:
        if transfer.request_id not in self._queues:
            self._queues[transfer.request_id] = deque()
            self._turns.append(transfer.request_id)
        self._queues[transfer.request_id].append(transfer)

    def transfers(self) -> set[Transfer]:
        queued = {transfer for queue in self._queues.values() for transfer in queue}
        return queued | {packet.transfer for packet in self._unacknowledged}

    def peek(self) -> list[Any]:
        """The frames to send next, if there are any. Call `sent` once they have left."""
        if self._sent == len(self._unacknowledged) and not self._cut_another():
            return []
        fields, *data = self._unacknowledged[self._sent].frames
        place = f'"link":"{self._name}","seq":{self._first + self._sent},"first":{self._first}'
        frames = [f'{{"v":{wire.VERSION},{place},{fields[1:]}'.encode(), *data]
        return _in_pieces(frames) if self._is_in_pieces else frames

    def sent(self) -> None:
        self._sent += 1

    def rewind(self) -> None:
        """The connection is a new one, and what the old one held may be lost."""
        self._sent = 0
        self._is_in_pieces = bool(self._unacknowledged)

    def _window_has_room(self) -> bool:
        if len(self._unacknowledged) >= WINDOW_PACKETS:
            return False
        return self._unacknowledged_bytes + CHUNK_BYTES <= WINDOW_BYTES

    def _cut_another(self) -> bool:
        while self._turns and self._window_has_room():
            packet = self._take_turn(self._turns.popleft())
            if packet is not None:
                self._unacknowledged.append(packet)
                self._unacknowledged_bytes += len(packet.frames[-1])
                return True
        return False

    def _take_turn(self, request_id: str) -> Packet | None:
        queue = self._queues[request_id]
        transfer = queue[0]
        if transfer.is_large and request_id not in self._large:
            if len(self._large) >= LARGE_AT_ONCE:
                self._held_back.append(request_id)
                return None
            self._large.add(request_id)
        packet = transfer.cut()
        if packet.last:
            queue.popleft()
            self._large.discard(request_id)
            if transfer.is_large and self._held_back:
                self._turns.appendleft(self._held_back.popleft())
        if queue:
            self._turns.append(request_id)
        else:
            del self._queues[request_id]
        return packet

    def on_ack(self, ack: wire.Fields) -> None:
        while self._unacknowledged and self._first < ack["next"]:
            packet = self._unacknowledged.popleft()
            refusal = ack["refused"].get(str(self._first))
            self._first += 1
            self._sent = max(self._sent - 1, 0)
            self._unacknowledged_bytes -= len(packet.frames[-1])
            if refusal is not None:
                packet.transfer.finish(Unavailable(f"the other node refused a transfer: {refusal}"))
            elif packet.last:
                packet.transfer.finish(None)
        if not self._unacknowledged and not self._queues:
            self._is_in_pieces = False  # pieces are copies, which a fast link shouldn't pay for


class Inbox:
    """The receiving end of a link."""

    def __init__(self) -> None:
        self.heard_at = 0.0
        self.partial: dict[str, _Assembly] = {}  # by request
        self._next = 0
        # Why packets were refused. Every ack repeats it, until the sender is past them.
        self._refused: dict[int, str] = {}

    def take(self, packet: wire.Fields, data: memoryview | None) -> Message | None:
        """Returns the message that this packet completes, if it does."""
        # All before `first` was acknowledged, if not by this process then by an earlier one.
        first = packet["first"]
        self._next = max(self._next, first)
        if self._refused:
            self._refused = {seq: why for seq, why in self._refused.items() if seq >= first}
        if packet["seq"] != self._next:
            return None  # a repeat, or ahead of the sender's rewind
        self._next += 1
        assembly = self.partial.pop(packet["id"], None)
        try:
            if packet["type"] == "cancel":
                return None
            if packet["type"] != "chunk":
                assembly = _Assembly(packet)
            elif assembly is None or data is None:
                raise ValueError("its beginning is lost")
            else:
                assembly.fill(packet["buffer"], packet["offset"], data)
        except (ValueError, OverflowError, MemoryError, OSError) as error:
            self._refused[packet["seq"]] = str(error) or "there is no memory for it"
            return None
        if assembly.expected is None:
            return assembly.message
        self.partial[packet["id"]] = assembly
        return None

    def ack(self) -> bytes:
        fields = {"next": self._next, "refused": self._refused, "minor": wire.MINOR}
        return wire.encode("ack", fields)


class _Assembly:
    """One message on its way in. Each chunk is copied to its place, so no second copy is held."""

    def __init__(self, head: wire.Fields) -> None:
        self._sizes = head["sizes"]
        if not all(is_integer(size, 0) for size in self._sizes):
            raise ValueError("sizes must be integers, 0 or more")
        buffers = [_allocate(0) for _ in self._sizes]  # each grows when its first chunk comes
        self.message = Message(head["type"], head["id"], head["body"], buffers)
        self._chunks = _chunks(self._sizes)
        self.expected = next(self._chunks, None)

    def fill(self, index: int, offset: int, data: memoryview) -> None:
        if (index, offset) != self.expected:
            raise ValueError("it has a hole")
        if len(data) != min(self._sizes[index] - offset, CHUNK_BYTES):
            raise ValueError("a chunk has the wrong size")
        if offset == 0:
            self.message.buffers[index] = _allocate(self._sizes[index])
        self.message.buffers[index][offset : offset + len(data)] = data
        self.expected = next(self._chunks, None)


def _allocate(size: int) -> memoryview:
    """Zeroing a large bytearray would hold the GIL. A mapping gets its pages as they are used."""
    if size < 8 * MIB:
        return memoryview(bytearray(size))
    pages = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    with contextlib.suppress(AttributeError, OSError):  # not every system has huge pages
        pages.madvise(mmap.MADV_HUGEPAGE)
    return memoryview(pages)
