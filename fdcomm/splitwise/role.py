"""What a prefill node and a decode node share.

A role stands on both sides of the runner, as its server and as its engine: `Runner(role, role)`.
The runner is given a request only when it can be computed. One that waits for the other node takes
no place in the batch, so two full batches can't wait for each other.

Each request's way through a node is one generator, `_steps`, which yields whenever it must wait.
The runner's thread does everything. Other threads only put news in `_inbox`.
"""

from __future__ import annotations

import contextlib
import math
import queue
import time
from collections import OrderedDict
from concurrent.futures import Future
from typing import Any, ClassVar, Iterator, Sequence

from .. import errors
from ..engine.base import Engine, blame_engine
from ..errors import Closed, ConfigError, Error, InvalidRequest, Overloaded, Unavailable
from ..limits import LONGEST_TIME, REMEMBERED_IDS
from ..messages import Output, Request, is_number
from ..transport.closing import Closing
from ..transport.engine_side.log import LOG_OVERHEAD
from ..transport.engine_side.server import Server
from .blocks import BlockPool
from .connector import Connector
from .handoff import Handoff, reading
from .limits import BLOCK_SIZE, HANDOFF_TIMEOUT, KV_BLOCKS, KV_WAIT
from .link import Message

LOOK_INTERVAL = 0.002  # seconds between looks for new requests, while some wait for a peer
TAKEN_AT_ONCE = 256  # new requests, so that a flood of them can't starve the running ones
EXPIRY_INTERVAL = 0.05  # seconds between looks at deadlines


class Role(Closing, Engine):
    name: ClassVar[str]
    needs: ClassVar[str]  # the engine's method that moves a request's state out, or in
    failure_kind: ClassVar[str]  # the message in which the other node hears of a failure

    def __init__(
        self,
        engine: Engine,
        server: Server,
        *,
        kv_blocks: int = KV_BLOCKS,
        block_size: int = BLOCK_SIZE,
        kv_wait: float = KV_WAIT,
        handoff_timeout: float = HANDOFF_TIMEOUT,
        **link: Any,
    ) -> None:
        """`link` is for the `Connector`."""
        self._move_state: Any = getattr(engine, self.needs, None)
        if self._move_state is None:
            raise ConfigError(
                f"this engine can't be a {self.name} node: it has no {self.needs} method. "
                "Give it one, or serve it without a role"
            )
        if not is_number(kv_wait, 0, LONGEST_TIME):
            raise ConfigError(f"kv_wait must be 0 or more, not {kv_wait!r}")
        if not is_number(handoff_timeout, 0.001, LONGEST_TIME):
            raise ConfigError(f"handoff_timeout must be above zero, not {handoff_timeout!r}")
        self.capabilities = set(engine.capabilities) - {"retries"}  # that would take both nodes
        self._engine = engine
        self._on_blocks = getattr(engine, "on_blocks", None) or (lambda *arguments: None)
        self._server = server
        self._pool = BlockPool(kv_blocks, block_size)
        self._kv_wait = kv_wait
        self._handoff_timeout = handoff_timeout
        self._handoffs: dict[str, Handoff] = {}
        self._line: OrderedDict[str, Handoff] = OrderedDict()  # waiting for blocks
        self._ready: OrderedDict[str, Handoff] = OrderedDict()  # waiting for the runner
        # By ticket, as the other node may be ahead of the front end's own copy of a request.
        self._early: OrderedDict[str, Message] = OrderedDict()
        self._waiting_bytes = 0
        self._ended: list[str] = []  # for the runner to hear of
        self._expire_at = 0.0
        self._inbox: queue.Queue[Message | str] = queue.Queue()  # an id: its send has ended
        self._is_closed = False
        self._connector = Connector(
            server.address, self._inbox.put, timeout=handoff_timeout, **link
        )
        self.report = server.report
        self.drain = server.drain
        server.register("get_node_metrics", self._connector.metrics)
        server.report(role=self.name, kv_blocks=kv_blocks, block_size=block_size, kv_blocks_used=0)

    def close(self) -> None:
        """The runner calls it as it stops. Calling it again does nothing."""
        if self._is_closed:
            return
        self._is_closed = True
        farewell = Unavailable(f"the {self.name} node shut down before the request's end")
        for request_id in list(self._handoffs):
            with contextlib.suppress(Closed):
                self._end(request_id, farewell)
        self._connector.close()
        self._engine.close()

    def _steps(self, handoff: Handoff) -> Iterator[None]:
        """It may be resumed for no reason, so each wait is a loop."""
        raise NotImplementedError

    # As the runner's server

    def receive(self, timeout: float | None = None) -> Request | None:
        """May give None before the timeout."""
        if not self._ready:
            if not self._handoffs:
                self._take_in(self._server.receive(timeout))
            elif timeout != 0:
                with contextlib.suppress(queue.Empty):
                    self._on_news(self._inbox.get(timeout=LOOK_INTERVAL))
            self._tend()
        # An ended request must leave the engine before its blocks are used again.
        if self._ended or not self._ready:
            return None
        _, handoff = self._ready.popitem(last=False)
        self._waiting_bytes -= handoff.size
        handoff.size = 0
        return handoff.request

    def cancelled(self) -> list[str]:
        for request_id in self._server.cancelled():
            self._end(request_id, Unavailable(f"the {self.name} node gave the request up"))
        self._tend()
        ended = self._ended
        self._ended = []
        return ended

    # As the runner's engine

    def has_room(self, request: Request) -> bool:
        return self._engine.has_room(request)

    # Running the steps

    def _tend(self) -> None:
        for _ in range(TAKEN_AT_ONCE):
            request = self._server.receive(0)
            if request is None:
                break
            self._take_in(request)
        for _ in range(self._inbox.qsize()):
            self._on_news(self._inbox.get())
        while self._line:
            first = next(iter(self._line))
            self._resume(first)
            if first in self._line:
                break
        now = time.monotonic()
        if now >= self._expire_at:
            self._expire_at = now + EXPIRY_INTERVAL
            for handoff in [each for each in self._handoffs.values() if now > each.deadline]:
                late = Unavailable(f"the {self.name} node waited {handoff.awaited}")
                self._end(handoff.request.id, late)

    def _take_in(self, request: Request | None) -> None:
        if request is None:
            return
        given = request.handoff or {}
        size = len(repr(request)) + LOG_OVERHEAD
        budget = self._server.limits.cache_bytes
        if given.get("role") != self.name:
            misused = ConfigError(f"this is a {self.name} node: give its address as --{self.name}")
            self._server.send([Output(request.id, error=misused)])
        elif self._waiting_bytes + size > budget // 2:
            full = Overloaded(f"no room to queue the request: cache_bytes is {budget}")
            self._server.send([Output(request.id, error=full)])
        else:
            handoff = Handoff(request, str(given.get("ticket")), size)
            handoff.steps = self._steps(handoff)
            self._handoffs[request.id] = handoff
            self._waiting_bytes += size
            self._resume(request.id)
            if handoff.ticket in self._early:
                self._on_news(self._early.pop(handoff.ticket))

    def _on_news(self, news: Message | str) -> None:
        if isinstance(news, str):
            self._resume(news)
            return
        handoff = self._handoffs.get(news.request_id)
        ticket = str(news.body.get("ticket"))
        if handoff is not None and handoff.ticket == ticket:
            if handoff.deadline < math.inf:  # or else the other node no longer matters
                handoff.heard["error" if "error" in news.body else news.kind] = news
                self._resume(news.request_id)
        elif news.kind == "prefill" or "error" in news.body:
            self._early[ticket] = news._replace(buffers=[])
            if len(self._early) > REMEMBERED_IDS:
                self._early.popitem(last=False)

    def _resume(self, request_id: str) -> None:
        """Let a request go on until it has to wait. Whatever it raises fails it alone."""
        handoff = self._handoffs.get(request_id)
        if handoff is None:
            return
        sending = handoff.sending
        try:
            if "error" in handoff.heard:
                handoff.peer = None
                with reading(handoff.heard["error"]):
                    self._end(request_id, errors.from_dict(handoff.heard["error"].body["error"]))
            elif sending is not None and sending.done() and sending.exception() is not None:
                handoff.peer = None
                self._end(request_id, Unavailable(str(sending.exception())))
            else:
                next(handoff.steps, None)
        except BaseException as error:
            self._end(request_id, blame_engine(error, request_id))

    def _end(self, request_id: str, error: Error) -> None:
        """Fail a request from outside the runner, at whatever stage it is."""
        handoff = self._release(request_id)
        if handoff is not None:
            self._ended.append(request_id)
            if handoff.peer is not None:
                self._tell_peer(handoff, self.failure_kind, {"error": errors.to_dict(error)})
            self._server.send([Output(request_id, error=error)])

    def _release(self, request_id: str) -> Handoff | None:
        """The only place where blocks are freed. Returns None if it had ended already."""
        handoff = self._handoffs.pop(request_id, None)
        if handoff is not None:
            self._line.pop(request_id, None)
            self._ready.pop(request_id, None)
            self._waiting_bytes -= handoff.size
            self._pool.give_back(handoff.blocks)
            self._server.report(kv_blocks_used=self._pool.used)
            handoff.stop_sending()
            del handoff.steps  # they refer to it, and a cycle would keep its buffers
        return handoff

    # For the steps

    def _wait_for_turn(self, handoff: Handoff) -> Iterator[None]:
        """First come, first served, so small requests can't starve a large one."""
        if handoff.request.id not in self._line:
            handoff.allow(self._kv_wait, "room and free KV blocks")
            self._line[handoff.request.id] = handoff
        while next(iter(self._line)) != handoff.request.id:
            yield

    def _reserve(self, handoff: Handoff, tokens: int) -> Iterator[None]:
        count = self._pool.blocks_for(tokens)
        if count > self._pool.size:
            raise InvalidRequest(
                f"the request needs {count} KV blocks, "
                f"and the {self.name} node has {self._pool.size} in all",
                "messages" if handoff.request.messages else "prompt",
                "context_length_exceeded",
            )
        yield from self._wait_for_turn(handoff)
        while not self._take_blocks(handoff, count):
            yield
        del self._line[handoff.request.id]

    def _take_blocks(self, handoff: Handoff, count: int) -> bool:
        blocks = self._pool.take(count)
        if blocks is not None:
            handoff.blocks += blocks
            self._server.report(kv_blocks_used=self._pool.used)
        return blocks is not None

    def _tell_peer(
        self, handoff: Handoff, kind: str, body: dict[str, Any], buffers: Sequence[Any] = ()
    ) -> Future[None]:
        """The request fails if this message does."""
        request_id = handoff.request.id
        body = {"ticket": handoff.ticket, **body}
        handoff.sending = self._connector.send(str(handoff.peer), kind, request_id, body, buffers)
        handoff.sending.add_done_callback(lambda _: self._inbox.put(request_id))
        return handoff.sending
