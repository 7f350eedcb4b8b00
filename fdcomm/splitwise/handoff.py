"""What a node knows of one request's hand-off, and how it reads the other node's messages."""

from __future__ import annotations

import contextlib
import math
import time
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any, Generator, Iterator, Sequence

from ..errors import Unavailable
from ..messages import Prompt, Request, is_list_of
from ..rows import Row, count_tokens, is_last
from .link import Message


@dataclass(eq=False)
class Handoff:
    """One request on this node, from its arrival to its end."""

    request: Request
    ticket: str  # tells it from an earlier request of the same id
    size: int  # bytes that it counts for while it waits
    steps: Iterator[None] = field(init=False)  # its role's `_steps`, which yields while it waits
    peer: str | None = None  # the other node, for as long as that one should hear of a failure
    heard: dict[str, Message] = field(default_factory=dict)  # by kind, until its steps read them
    sending: Future[None] | None = None
    deadline: float = math.inf  # none, once the decode node has the state
    awaited: str = ""  # what the deadline is for
    blocks: list[int] = field(default_factory=list)
    source: tuple[int, ...] = ()  # on a decode node, the prefill node's blocks
    prompt_tokens: int = 0
    prompt: Prompt | None = None
    result: dict[str, Any] | None = None  # the body of its `decode` message
    buffers: Sequence[Any] = ()

    def allow(self, seconds: float, what: str) -> None:
        self.deadline = time.monotonic() + seconds
        self.awaited = f"{seconds} s in vain for {what}"

    def stop_sending(self) -> None:
        if self.sending is not None:
            self.sending.cancel()
        self.sending = None

    def hear(self, kind: str) -> Generator[None, None, Message]:
        while kind not in self.heard:
            yield
        return self.heard.pop(kind)


@contextlib.contextmanager
def reading(message: Message) -> Iterator[None]:
    """Blames a body of the wrong shape on its sender, not on this node's engine."""
    try:
        yield
    except (LookupError, TypeError, ValueError, AttributeError):
        raise Unavailable(f"the other node sent a damaged {message.kind} message") from None


def blocks_in(message: Message) -> tuple[int, ...]:
    with reading(message):
        if not is_list_of(message.body["blocks"], int):
            raise TypeError
    return tuple(message.body["blocks"])


def goes_on(request: Request, tokens: list[Row]) -> bool:
    """Whether a request outlasts its first tokens, so that its state has to move."""
    if any(map(is_last, tokens)):
        return False
    count = sum(count_tokens(token, blank=1) for token in tokens)
    return request.max_tokens is None or count < request.max_tokens
