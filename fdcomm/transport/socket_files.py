"""The files of ipc sockets: who may bind one, whose one is trusted, and who removes it."""

from __future__ import annotations

import contextlib
import errno
import fcntl
import glob
import os
import re
import socket
import stat
import tempfile
from pathlib import Path
from typing import Iterable

from ..errors import ConfigError

LONGEST_PARENT = 50  # bytes: a socket's path must be short, and TMPDIR may not be


def short_temp_dir() -> str:
    parent = tempfile.gettempdir()
    return parent if len(os.fsencode(parent)) <= LONGEST_PARENT else "/tmp"


def check_owner(path: str) -> None:
    """Where all may write, as in /tmp, any account could take an engine's address before it."""
    trusted = (0, os.geteuid())
    real = Path(os.path.realpath(path))  # a link may lead into such a directory
    for each in (Path(path), *Path(path).parents, real, *real.parents):
        with contextlib.suppress(OSError):  # it is not there yet
            is_open_to_all = each.parent.stat().st_mode & stat.S_IWOTH
            if is_open_to_all and each.lstat().st_uid not in trusted:
                raise ConfigError(
                    f"refusing to use ipc://{path}: another account owns {each}, in a directory "
                    "that all may write. Use a private directory, or one that a group shares"
                )


def is_strangers(path: str) -> bool:
    """Asked once it has connected. A stranger could hide by removing its file, so that counts."""
    try:
        check_owner(path)
    except ConfigError:
        return True
    return not os.path.lexists(path)


class FileLock:
    """A lock that the kernel frees however its holder dies, and that no forked child inherits.

    Such locks don't tell threads apart, so `_held` does. Raises BlockingIOError if it is taken.
    """

    _held: dict[tuple[int, int, int, str], FileLock] = {}

    def __init__(self, path: str) -> None:
        self._path = path
        parent, name = os.path.split(path)
        directory = os.stat(parent)
        self._key = (os.getpid(), directory.st_dev, directory.st_ino, name)
        if self._held.setdefault(self._key, self) is not self:
            raise BlockingIOError
        try:
            self._descriptor = self._take()
        except OSError:
            del self._held[self._key]
            raise

    def _take(self) -> int:
        while True:
            descriptor = os.open(self._path, os.O_CREAT | os.O_RDWR | os.O_NOFOLLOW, 0o600)
            try:
                fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except OSError:
                os.close(descriptor)
                raise
            if os.fstat(descriptor).st_nlink:
                return descriptor
            os.close(descriptor)  # its last holder removed it between our open and our lock

    def release(self, remove: bool = True) -> None:
        if remove:
            with contextlib.suppress(OSError):
                os.unlink(self._path)
        os.close(self._descriptor)
        del self._held[self._key]


class PathClaim:
    """The sole right to a socket file. libzmq itself lets a second bind steal a live path."""

    def __init__(self, path: str) -> None:
        self._path = path
        refusal = f"can't bind ipc://{path}"
        if os.path.lexists(path) and not Path(path).is_socket():
            raise ConfigError(f"{refusal}: a file that is not a socket is in the way")
        try:
            self._lock = FileLock(path + ".lock")
        except BlockingIOError:
            raise ConfigError(f"{refusal}: address already in use") from None
        except OSError as error:
            raise ConfigError(f"{refusal}: {error.strerror}") from None

    def release(self) -> None:
        with contextlib.suppress(OSError):
            os.unlink(self._path)
        self._lock.release()


def reply_file(engine_path: str, tag: str) -> str:
    """Where a per-worker client binds, beside the engine's own files. `tag` is 8 hex digits."""
    return f"{engine_path}.r{tag}"


def remove_dead_reply_files(engine_file: str, paths: Iterable[str] | None = None) -> None:
    """A client that was killed leaves its file. With no `paths`, look at all that there are."""
    if not engine_file:
        return
    if paths is None:
        paths = glob.glob(reply_file(glob.escape(engine_file), "*"))
    pattern = re.escape(reply_file(engine_file, "")) + "[0-9a-f]{8}"
    for path in paths:
        with contextlib.suppress(OSError):
            if re.fullmatch(pattern, path) and is_dead(path):
                os.unlink(path)


def is_dead(path: str) -> bool:
    """Whether it is a socket file that nothing listens at. Any other file refuses too."""
    return probe(path) == errno.ECONNREFUSED and Path(path).is_socket()


def probe(path: str) -> int:
    """The errno of connecting to a Unix socket, or 0."""
    with socket.socket(socket.AF_UNIX) as connection:
        connection.setblocking(False)
        return connection.connect_ex(path)
