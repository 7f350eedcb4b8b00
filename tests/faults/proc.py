"""What Linux's /proc says of a process. Where there is no /proc, asking skips the test."""

import contextlib
import os
import socket
import struct
from pathlib import Path

import pytest

LISTENING = "0A"  # a state in /proc/net/tcp


def _directory(pid):
    if not os.path.exists("/proc/self/status"):
        pytest.skip("this system has no /proc")
    return Path(f"/proc/{pid}")


def _status(pid, name):
    """The first word of a line of the process's status, or None if there is no such process."""
    try:
        status = (_directory(pid) / "status").read_text(errors="replace")
    except OSError:
        return None
    return status.partition(f"\n{name}:")[2].split()[0]


def is_alive(pid):
    return _status(pid, "State") not in (None, "Z", "X")


def children(pid):
    pids = [int(name) for name in os.listdir(_directory(pid).parent) if name.isdigit()]
    return {each for each in pids if _status(each, "PPid") == str(pid) and is_alive(each)}


def arguments(pid):
    return (_directory(pid) / "cmdline").read_text().split("\0")[:-1]


def threads(pid):
    return int(_status(pid, "Threads"))


def memory(pid):
    """Resident bytes."""
    return int(_status(pid, "VmRSS")) * 1024


def peak_memory(pid):
    return int(_status(pid, "VmHWM")) * 1024


def allocated(pid):
    """Bytes of private, writable memory, resident or not. RLIMIT_DATA bounds these."""
    return int(_status(pid, "VmData")) * 1024


def descriptors(pid):
    """What each one leads to."""
    targets = []
    for link in (_directory(pid) / "fd").iterdir():
        with contextlib.suppress(OSError):  # it was closed meanwhile
            targets.append(os.readlink(link))
    return targets


def listeners(pid):
    """The hosts and ports on which it listens for TCP. An IPv6 host stays in hexadecimal."""
    own = descriptors(pid)
    found = []
    for table in (_directory(pid) / "net").glob("tcp*"):
        for line in table.read_text().splitlines()[1:]:
            columns = line.split()
            state = columns[3]
            inode = columns[9]
            if state != LISTENING or f"socket:[{inode}]" not in own:
                continue
            host, port = columns[1].split(":")
            if len(host) == 8:
                host = socket.inet_ntoa(struct.pack("=I", int(host, 16)))
            found.append((host, int(port, 16)))
    return found
