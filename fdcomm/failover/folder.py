"""The store's folder: where it is by default, and how it is made private and opened.

Once the store has started, only its thread uses a `Folder`.
"""

from __future__ import annotations

import contextlib
import os
from pathlib import Path
from typing import TYPE_CHECKING

from ..errors import ConfigError, Unavailable
from ..limits import Limits
from ..metrics import Metrics

if TYPE_CHECKING:
    from .database import Database

FILE_NAME = "results.sqlite3"  # the names of the other files begin with it
_PRIME = 2**64 - 59  # a remainder will do for a hash, and hashlib adds 4 MiB to a process


class DefaultFolder(str):
    """One that nobody named. The first kept request makes it, and no fault of it stops a start."""


def default_folder(service: str) -> str:
    """`service` has all that makes two runs the same service."""
    state_home = os.environ.get("XDG_STATE_HOME", "")
    if not os.path.isabs(state_home):  # its specification says to ignore it then
        state_home = os.path.expanduser("~/.local/state")
    from_systemd = os.environ.get("STATE_DIRECTORY", "").partition(":")[0]
    name = f"{int.from_bytes(os.fsencode(service), 'big') % _PRIME:016x}"
    return os.path.join(from_systemd or os.path.join(state_home, "fdcomm"), name)


class Folder:
    def __init__(
        self, directory: str | os.PathLike[str], owner: str, limits: Limits, metrics: Metrics
    ) -> None:
        if directory == "":  # as an unset variable gives: it would mean the working directory
            raise ConfigError(
                "the store's folder has an empty name: name one, or leave --store out"
            )
        self._directory = directory
        self._arguments = (owner, limits, metrics)
        self.database: Database | None = None
        if not isinstance(directory, DefaultFolder):
            try:
                self.open()
            except Unavailable as error:
                raise ConfigError(f"{directory}: {error}") from None

    def open(self) -> Database:
        """Makes the store, if it isn't there."""
        if self.database is None:
            try:
                from .database import Database  # here, so that only kept work needs SQLite

                self.database = Database(self._make_private() / FILE_NAME, *self._arguments)
            except Exception as error:
                reason = getattr(error, "strerror", None) or error  # HTTP callers see it: no path
                raise Unavailable(
                    f"the engine can't use the store's folder: {reason}. It is left as it is: "
                    "mend that, name another with --store, or pass --no-store"
                ) from None
        return self.database

    def open_if_there(self) -> Database | None:
        """Another engine may make it at any time."""
        if self.database is None and not os.path.exists(os.path.join(self._directory, FILE_NAME)):
            return None
        return self.open()

    def close(self) -> None:
        if self.database is not None:
            with contextlib.closing(self.database):
                self.database.sweep()  # which wipes what was deleted last

    def _make_private(self) -> Path:
        """Results hold users' text, and their ids are secrets."""
        folder = Path(self._directory).expanduser().absolute()
        folder.mkdir(0o700, parents=True, exist_ok=True)
        if folder.stat().st_mode & 0o077:
            if any(not name.startswith(FILE_NAME) for name in os.listdir(folder)):
                raise ValueError("others can open it, and it has other files")
            folder.chmod(0o700)
        return folder
