"""Control commands. A command is a request with one output, so its reply travels like any other.

The Server's lock guards a `Commands`. Built-in commands run under it. Each of the user's handlers
runs on a thread of its own, outside it, so that a slow one delays nothing.
"""

from __future__ import annotations

import threading
from functools import partial
from typing import Any, Callable

from ...errors import ConfigError, InvalidRequest, Overloaded, as_error
from ...limits import RUNNING_COMMANDS
from ...messages import Output
from ...rows import Row, error_row, row_of
from ..io_thread import start_thread

Handler = Callable[..., Any]
Reply = Callable[[Row], None]


class Commands:
    def __init__(self, **built_in: Handler) -> None:
        self._built_in = built_in
        self._handlers: dict[str, Handler] = {}
        self._threads: list[threading.Thread] = []

    def register(self, name: str, handler: Handler) -> None:
        if name in self._built_in:
            raise ConfigError(f"the command {name!r} is built in: choose another name")
        self._handlers[name] = handler

    def start(self, name: str, args: Any, reply: Reply) -> None:
        """`reply` is called once, on this thread or on another."""
        try:
            if name in self._handlers:
                self._start_thread(partial(run_command, self._handlers[name], args, reply))
            elif name in self._built_in:
                run_command(self._built_in[name], args, reply)
            else:
                raise InvalidRequest(f"there is no command {name!r:.100}", "name")
        except (InvalidRequest, Overloaded) as error:
            reply(error_row(error))

    def _start_thread(self, work: Callable[[], None]) -> None:
        self._threads = [thread for thread in self._threads if thread.is_alive()]
        if len(self._threads) >= RUNNING_COMMANDS:
            raise Overloaded(f"{RUNNING_COMMANDS} commands are running already")
        self._threads.append(start_thread("fdcomm-command", work))


def run_command(handler: Handler, args: Any, reply: Reply) -> None:
    try:
        row = reply_row(handler(**args))
    except BaseException as error:  # even after sys.exit(), the caller is owed a reply
        row = error_row(as_error(error))
    reply(row)


def reply_row(value: Any) -> Row:
    return row_of(Output("", extra=value, finish_reason="stop"))
