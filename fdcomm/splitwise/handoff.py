"""What a node knows of one request's hand-off, and how it reads the other node's messages."""

from __future__ import annotations

import contextlib
import math
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any, Iterator, Sequence

from ..errors import Unavailable
from ..messages import Output, Request, count_tokens, is_last, is_list_of
from .link import Message


@dataclass(eq=False)
class Handoff:
    """One request on this node, from its arrival to its end."""

    request: Request
    ticket: str  # tells it from an earlier request of the same id
    size: int  # bytes that it counts for while it waits
    peer: str | None = None  # the other node, for as long as that one should hear of a failure
    blocks: list[int] = field(default_factory=list)
    peer_blocks: list[int] | None = None
    needs: int = 0  # blocks
    prompt_tokens: int = 0
    deadline: float = math.inf
    awaited: str = ""  # what the deadline is for
    result: dict[str, Any] | None = None  # the body of its `decode` message
    buffers: Sequence[Any] = ()
    sending: Future[None] | None = None


@contextlib.contextmanager
def reading(message: Message) -> Iterator[None]:
    """Blames a body of the wrong shape on its sender, not on this node's engine."""
    try:
        yield
    except (LookupError, TypeError, ValueError, AttributeError):
        raise Unavailable(f"the other node sent a damaged {message.kind} message") from None


def blocks_in(message: Message) -> list[int]:
    with reading(message):
        blocks: list[int] = message.body["blocks"]
        if not is_list_of(blocks, int):
            raise TypeError
    return blocks


def goes_on(request: Request, tokens: list[Output]) -> bool:
    """Whether a request outlasts its first tokens, so that its state has to move."""
    if any(map(is_last, tokens)):
        return False
    count = sum(count_tokens(token, blank=1) for token in tokens)
    return request.max_tokens is None or count < request.max_tokens
