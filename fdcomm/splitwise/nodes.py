"""The front end's side: a request goes to a prefill node and to a decode node.

When either node's stream fails, the other must hear of it, as its peer may be dead. The prefill
Client's thread only notes how its stream ended. The watcher's thread does the telling, which waits.
"""

from __future__ import annotations

import contextlib
import math
from dataclasses import dataclass, replace
from typing import Any, Sequence

from .. import errors
from ..errors import Closed, ConfigError, Error
from ..failover.nodes import Nodes
from ..failover.pool import BLOCKED_AFTER, Pool
from ..failover.watcher import Watcher
from ..messages import Output, Request, new_id
from ..metrics import Samples, total
from ..transport.addresses import parse_endpoint
from ..transport.caller_side.client import Client
from ..transport.caller_side.stream import Stream

DONE_WAIT = 0.1  # seconds: a short request can end just ahead of the prefill node's "done"


class SplitNodes(Nodes):
    """A request goes to one node of each role, and its stream is the decode node's."""

    def __init__(self, prefill: Sequence[Client], decode: Sequence[Client]) -> None:
        super().__init__(decode)
        self._prefill = Nodes(prefill)

    def _run(self, request: Request, timeout: float | None, kept: bool, **reading: Any) -> Stream:
        ticket = new_id()
        for_decode = replace(request, handoff={"role": "decode", "ticket": ticket})
        decode, stream = self._start_once(for_decode, timeout, kept, **reading)
        try:
            pair = _Pair(ticket, kept, decode, stream, self._watcher())
            pair.start_prefill(request, self._prefill._pool, timeout)
        except BaseException:
            stream.close()
            if kept:
                with contextlib.suppress(Error):
                    decode.abort(request.id)
            raise
        return stream

    def submit(self, prompt: str | Sequence[int] | Request = "", **arguments: Any) -> str:
        with self.generate(prompt, resumable=True, **arguments) as stream:
            return stream.id

    def abort(self, request_id: str) -> bool:
        known = super().abort(request_id)
        # The decode node may not know yet which prefill node to tell. Their answers don't matter,
        # so a blocked one is not waited for.
        with contextlib.suppress(Error):
            self._prefill.control("abort", timeout=BLOCKED_AFTER, request_id=request_id)
        return known

    def control(self, name: str, /, *, timeout: float | None = None, **args: Any) -> Any:
        if name == "stop_request":  # the stream is a decode node's, and that tells its peer
            return super().control(name, timeout=timeout, **args)
        both = Nodes([*self._pool.clients, *self._prefill._pool.clients])
        replies = both.control(name, timeout=timeout, **args)
        if name == "get_metrics":
            with contextlib.suppress(Error):
                return total([replies, both.control("get_node_metrics", timeout=timeout)])
        return replies

    def check(self, timeout: float | None = None) -> None:
        self.vitals()  # so that all start connecting at once
        super().check(timeout)
        self._prefill.check(timeout)

    def vitals(self) -> dict[str, Any]:
        """`up` counts the decode nodes. Every request needs both roles."""
        decode = super().vitals()
        prefill = self._prefill.vitals()
        up = decode["up"] if prefill["up"] else 0
        return {**decode, "up": up, "failing": decode["failing"] or prefill["failing"]}

    def metrics(self) -> Samples:
        return total([super().metrics(), self._prefill.metrics()])

    def close(self) -> None:
        self._prefill.close()
        super().close()


@dataclass(eq=False)
class _Pair:
    """One request's two streams, until the prefill node's ends."""

    _ticket: str
    _kept: bool
    _decode: Client
    _stream: Stream
    _watcher: Watcher
    _error: Error | None = None  # of the prefill node
    _is_done: bool = False
    _give_up_at: float = math.inf

    def start_prefill(self, request: Request, pool: Pool, timeout: float | None) -> None:
        def start(client: Client) -> Stream:
            handoff = {
                "role": "prefill",
                "ticket": self._ticket,
                # In full, as the nodes may have other working directories.
                "prefill": str(parse_endpoint(client.address)),
                "decode": str(parse_endpoint(self._decode.address)),
            }
            for_prefill = replace(request, handoff=handoff)
            return client.generate(for_prefill, resumable=self._kept, on_outputs=self._on_prefill)

        self._prefill, self._prefill_stream = pool.start(request, start, timeout, self._kept)
        self._watcher.add(self)
        if self._is_done:  # before the watcher knew of it
            self._watcher.wake()

    def _on_prefill(self, outputs: list[Output]) -> None:
        """A prefill node answers with an ending alone. Tokens or usage show an ordinary engine."""
        if self._is_done:
            return
        last = outputs[-1]
        self._error = last.error
        if last.error is None and (last.finish_reason is None or last.usage is not None):
            self._error = ConfigError("a --prefill node lacks --role prefill")
        self._is_done = True
        if self._error is not None or self._kept:
            self._watcher.wake()
        else:
            self._watcher.forget(self)

    def tend(self, now: float) -> bool:
        if self._is_unwanted():
            self._give_up_at = min(self._give_up_at, now + DONE_WAIT)
        if not self._is_done and now < self._give_up_at:
            return self._give_up_at < math.inf
        self._watcher.forget(self)
        self._prefill_stream.close()
        if isinstance(self._error, Closed):  # this process is going, and a kept request goes on
            return False
        if self._error is not None:
            failure = errors.to_dict(self._error)
            self._tell(self._decode, "prefill_failed", ticket=self._ticket, error=failure)
        if self._kept:  # it was kept only so that it would outlive this process
            self._tell(self._prefill, "abort")
        return False

    def _is_unwanted(self) -> bool:
        """A kept request outlives its reader, and this process too."""
        if not self._kept:
            return self._stream.ended
        failure = self._stream.failure
        return failure is not None and not isinstance(failure, Closed)

    def _tell(self, node: Client, command: str, **args: Any) -> None:
        """If the node doesn't hear, its own deadline ends the request."""
        timeout = node.limits.connect_timeout
        with contextlib.suppress(Error):
            node.control(command, timeout=timeout, request_id=self._stream.id, **args)
