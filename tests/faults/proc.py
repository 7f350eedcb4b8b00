"""What Linux's /proc says of a process."""

import contextlib
import os
import socket
import struct
from pathlib import Path

import pytest


def _stat(pid):
    """The fields that follow the name, or none if there is no such process."""
    if not os.path.exists("/proc/self/stat"):
        pytest.skip("this system has no /proc")
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    except OSError:
        return []


def is_alive(pid):
    return _stat(pid)[:1] not in ([], ["Z"], ["X"])


def is_stopped(pid):
    return _stat(pid)[:1] == ["T"]


def children(pid):
    _stat(pid)
    pids = [int(name) for name in os.listdir("/proc") if name.isdigit()]
    return {each for each in pids if _stat(each)[1:2] == [str(pid)] and is_alive(each)}


def threads(pid):
    return int(_stat(pid)[17])


def memory(pid):
    """Resident bytes."""
    return int(_stat(pid)[21]) * os.sysconf("SC_PAGE_SIZE")


def peak_memory(pid):
    _stat(pid)
    return int(Path(f"/proc/{pid}/status").read_text().partition("VmHWM:")[2].split()[0]) * 1024


def descriptors(pid):
    _stat(pid)
    targets = []
    for name in os.listdir(f"/proc/{pid}/fd"):
        with contextlib.suppress(OSError):
            targets.append(os.readlink(f"/proc/{pid}/fd/{name}"))
    return targets


def listeners(pid):
    """The hosts and ports on which it listens for TCP. An IPv6 host stays in hexadecimal."""
    found, own = [], descriptors(pid)
    for table in Path(f"/proc/{pid}/net").glob("tcp*"):
        for row in map(str.split, table.read_text().splitlines()[1:]):
            if row[3] == "0A" and f"socket:[{row[9]}]" in own:
                host, port = row[1].split(":")
                host = host if len(host) > 8 else socket.inet_ntoa(struct.pack("=I", int(host, 16)))
                found.append((host, int(port, 16)))
    return found
