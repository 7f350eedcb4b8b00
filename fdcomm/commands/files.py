"""The text files that flags name."""

from __future__ import annotations

import logging
import os
import threading
from concurrent import futures
from pathlib import Path

from ..errors import ConfigError
from . import values

logger = logging.getLogger(__name__)

PIPE_WAIT = 5.0  # seconds for a chat template to come through a pipe


def read_text(path: str, what: str) -> str:
    try:
        return Path(path).read_text("utf-8-sig")
    except OSError as error:
        raise ConfigError(f"can't read the {what} {path}: {error.strerror}") from None
    except UnicodeError:
        raise ConfigError(f"can't read the {what} {path}: save it as UTF-8 text") from None


def read_chat_template(value: str | None) -> str | None:
    """`--chat-template` is the template itself, or the path of a file or pipe that holds it."""
    if not value:
        return None
    path = values.path(value)
    if not os.path.lexists(path):
        if any(mark in path for mark in "{}<>\n"):
            return value
        could_be_a_path = "/" in path or "\\" in path or os.path.splitext(path)[1]
        if not could_be_a_path:  # an engine may know its templates by name
            logger.warning("--chat-template %r names no file, so it is the template itself", value)
            return value
    if Path(path).is_char_device() or Path(path).is_block_device():
        raise ConfigError(f"can't read the chat template {path}: it is a device")
    template = _read_in_time(path)
    if not template.strip():
        raise ConfigError(f"the chat template {path} is empty")
    return template


def _read_in_time(path: str) -> str:
    """On a thread, because a pipe that nobody writes to never opens."""
    template: futures.Future[str] = futures.Future()

    def read() -> None:
        try:
            template.set_result(read_text(path, "chat template"))
        except ConfigError as error:
            template.set_exception(error)

    threading.Thread(target=read, name="fdcomm-read", daemon=True).start()
    try:
        return template.result(PIPE_WAIT)
    except futures.TimeoutError:
        reason = f"it had not ended after {PIPE_WAIT:g} s"
        raise ConfigError(f"can't read the chat template {path}: {reason}") from None
