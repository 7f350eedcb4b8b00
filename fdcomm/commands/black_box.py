"""What a child process was doing when it died.

A crash leaves no time to say anything, so the child keeps this record current in a nameless file,
and its parent reads that afterwards. Only the runner's thread writes to it.

    byte 0      whether the engine has seen a request through
    then        a slot for the short id of each running request
    after them  the Python stacks, which `faulthandler` writes as the process crashes
"""

from __future__ import annotations

import faulthandler
import mmap
import os
import sys
import tempfile
from typing import IO, NamedTuple

from ..messages import short_id

SLOTS = 1024  # further running requests go unrecorded
SLOT_BYTES = 48
STACK_BYTES = 1024 * 1024  # how much of the stacks is read
THREADS_SHOWN = 8  # the oldest, when none of them is the one that crashed

_STACKS_AT = 1 + SLOTS * SLOT_BYTES


class Findings(NamedTuple):
    finished_a_request: bool
    running: list[str]
    stacks: str


def make_file(directory: str) -> IO[bytes]:
    file = tempfile.TemporaryFile(dir=directory)  # noqa: SIM115
    file.write(bytes(_STACKS_AT))  # now, as a full disk would kill whoever wrote through the map
    file.flush()
    return file


def read(file: IO[bytes]) -> Findings:
    record = os.pread(file.fileno(), _STACKS_AT + STACK_BYTES, 0)
    slots = record[1:_STACKS_AT].decode(errors="replace")
    running = [name for name in slots.split("\0") if name]
    stacks = record[_STACKS_AT:].decode(errors="replace").strip()
    return Findings(record[0] == 1, running, _telling_part(stacks))


def _telling_part(stacks: str) -> str:
    """Leave out the threads that didn't crash, unless the one that did is no Python thread."""
    paragraphs = stacks.split("\n\n")
    others = [paragraph for paragraph in paragraphs if paragraph.startswith("Thread 0x")]
    hidden = others if "Current thread 0x" in stacks else others[:-THREADS_SHOWN]
    return "\n".join(paragraph for paragraph in paragraphs if paragraph not in hidden)


class Recorder:
    """The child's end."""

    def __init__(self, descriptor: int) -> None:
        os.set_inheritable(descriptor, False)
        faulthandler.enable(descriptor)
        self._record = mmap.mmap(descriptor, _STACKS_AT)
        self._free_slots = list(reversed(range(1, _STACKS_AT, SLOT_BYTES)))
        self._slot_of: dict[str, int] = {}

    def note(self, request_id: str, is_running: bool) -> None:
        if is_running:
            self._begin(request_id)
        elif not _is_exiting():  # a request that an exit cuts short was running, as in a crash
            self._end(request_id)

    def _begin(self, request_id: str) -> None:
        if self._free_slots:
            slot = self._free_slots.pop()
            self._slot_of[request_id] = slot
            self._fill(slot, short_id(request_id).encode(errors="replace"))

    def _end(self, request_id: str) -> None:
        self._record[0] = 1
        if request_id in self._slot_of:
            slot = self._slot_of.pop(request_id)
            self._free_slots.append(slot)
            self._fill(slot, b"")

    def _fill(self, slot: int, name: bytes) -> None:
        self._record[slot : slot + SLOT_BYTES] = name[: SLOT_BYTES - 1].ljust(SLOT_BYTES, b"\0")


def _is_exiting() -> bool:
    """Whether the engine's code has called `sys.exit()`, and the runner is on its way out."""
    return isinstance(sys.exc_info()[1], (SystemExit, KeyboardInterrupt))
