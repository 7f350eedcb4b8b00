"""The private directory, where `serve` and its children keep their sockets and shared files."""

from __future__ import annotations

import contextlib
import fcntl
import os
import shutil
import socket
import stat
import tempfile

from ..errors import ConfigError

LONGEST_PARENT = 50  # bytes: a socket's path must be short, and TMPDIR may not be


class DirectoryDamaged(Exception):
    """No child can start in the private directory, so everything must start again in a new one."""


class PrivateDirectory:
    def __init__(self) -> None:
        parent = tempfile.gettempdir()
        if len(os.fsencode(parent)) > LONGEST_PARENT:
            parent = "/tmp"
        try:
            self.path = tempfile.mkdtemp(prefix="fdcomm-", dir=parent)  # with mode 0700
            # Whatever clears out the sockets, by their age or their kind, takes this one too.
            self._canary = os.path.join(self.path, "canary")
            with socket.socket(socket.AF_UNIX) as canary:
                canary.bind(self._canary)
        except OSError as error:
            raise ConfigError(f"can't make a directory for sockets in {parent}: {error}") from None
        self._descriptor = os.open(self.path, os.O_RDONLY)
        self._as_made = os.fstat(self._descriptor)
        with contextlib.suppress(OSError):
            fcntl.flock(self._descriptor, fcntl.LOCK_SH)  # systemd-tmpfiles spares what is locked

    def is_intact(self) -> bool:
        try:
            now = os.lstat(self.path)
            canary = os.lstat(self._canary)
        except OSError:
            return False
        is_same = os.path.samestat(now, self._as_made) and now.st_mode == self._as_made.st_mode
        return is_same and stat.S_ISSOCK(canary.st_mode)

    def remove(self) -> None:
        with contextlib.suppress(OSError):
            os.fchmod(self._descriptor, 0o700)
        remove_directory(self.path)
        os.close(self._descriptor)


def remove_directory(path: str) -> None:
    """If ours was deleted, another user may have taken its name."""
    with contextlib.suppress(OSError):
        if os.lstat(path).st_uid == os.geteuid():
            shutil.rmtree(path, ignore_errors=True)
