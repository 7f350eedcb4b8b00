"""The front end's side: a request goes to a prefill node and to a decode node.

One thread does what a Client's callback may not, because it waits. It lives while any hand-off is
open. `_lock` guards the hand-offs, and which thread it is.
"""

from __future__ import annotations

import contextlib
import queue
import threading
import time
from concurrent.futures import Future
from dataclasses import dataclass, replace
from typing import Any, Sequence

from .. import errors
from ..errors import Closed, ConfigError, Error, Overloaded
from ..failover.nodes import Nodes
from ..failover.pool import BLOCKED_AFTER
from ..messages import Output, Request, new_id
from ..metrics import Samples, total
from ..transport.addresses import parse_endpoint
from ..transport.caller_side.client import Client
from ..transport.caller_side.stream import Callback, Stream

WATCH_INTERVAL = 0.1  # seconds between looks at unfinished hand-offs


@dataclass(eq=False)
class _Pair:
    """One request's two streams, until the prefill node's ends."""

    ticket: str
    kept: bool
    decode: Client
    stream: Stream
    prefill: Client
    prefill_stream: Stream
    orphaned: bool = False

    def is_unwanted(self) -> bool:
        """A kept request outlives its reader, and this process too."""
        if not self.kept:
            return self.stream.ended
        failure = self.stream.failure
        return failure is not None and not isinstance(failure, Closed)


class SplitNodes(Nodes):
    """A request goes to one node of each role, and its stream is the decode node's."""

    def __init__(self, prefill: Sequence[Client], decode: Sequence[Client]) -> None:
        super().__init__(decode)
        self._prefill = Nodes(prefill)
        self._lock = threading.Lock()
        self._pairs: dict[str, _Pair] = {}  # by ticket
        self._endings: queue.Queue[tuple[_Pair, Error | None]] = queue.Queue()
        self._thread: threading.Thread | None = None

    @property
    def _all(self) -> Nodes:
        return Nodes([*self._pool.clients, *self._prefill._pool.clients])

    def generate(
        self,
        prompt: str | Sequence[int] | Request = "",
        *,
        timeout: float | None = None,
        resumable: bool = False,
        meta: Any = None,
        on_outputs: Callback | None = None,
        **fields: Any,
    ) -> Stream:
        request = Request.of(prompt, fields)
        ticket = new_id()
        ending: Future[Error | None] = Future()  # of the prefill node's stream

        def start_decode(client: Client) -> Stream:
            for_decode = replace(request, handoff={"role": "decode", "ticket": ticket})
            return client.generate(
                for_decode, timeout=timeout, resumable=resumable, meta=meta, on_outputs=on_outputs
            )

        def start_prefill(client: Client) -> Stream:
            handoff = {
                "role": "prefill",
                "ticket": ticket,
                # In full, as the nodes may have other working directories.
                "prefill": str(parse_endpoint(client.address)),
                "decode": str(parse_endpoint(decode.address)),
            }
            for_prefill = replace(request, handoff=handoff)
            return client.generate(for_prefill, resumable=resumable, on_outputs=on_ending)

        def on_ending(outputs: list[Output]) -> None:
            if not ending.done():
                ending.set_result(_error_of_prefill(outputs[-1]))

        decode, stream = self._pool.start(start_decode, timeout, resumable)
        try:
            prefill, prefill_stream = self._prefill._pool.start(start_prefill, timeout, resumable)
            pair = _Pair(ticket, resumable, decode, stream, prefill, prefill_stream)
            self._add(pair)
        except BaseException:
            stream.close()
            if resumable:
                with contextlib.suppress(Error):
                    decode.abort(request.id)
            raise
        ending.add_done_callback(lambda done: self._endings.put((pair, done.result())))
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
        replies = self._all.control(name, timeout=timeout, **args)
        if name == "get_metrics":
            with contextlib.suppress(Error):
                return total([replies, self._all.control("get_node_metrics", timeout=timeout)])
        return replies

    def check(self, timeout: float | None = None) -> None:
        self._all.vitals()  # so that all start connecting at once
        super().check(timeout)
        self._prefill.check(timeout)

    def vitals(self) -> dict[str, Any]:
        """The decode nodes', whose streams the callers read. None is of use without prefill."""
        vitals = super().vitals()
        return vitals if self._prefill.vitals()["up"] else {**vitals, "up": 0}

    def metrics(self) -> Samples:
        return self._all.metrics()

    def close(self) -> None:
        self._all.close()

    def _add(self, pair: _Pair) -> None:
        with self._lock:
            self._pairs[pair.ticket] = pair
            if self._thread is None or not self._thread.is_alive():  # also after a fork
                thread = threading.Thread(target=self._watch, name="fdcomm-handoffs", daemon=True)
                try:
                    thread.start()
                except RuntimeError as error:
                    raise Overloaded(f"a thread can't start: {error}") from None
                self._thread = thread

    def _watch(self) -> None:
        """When either stream fails, the other node must hear of it, as its peer may be dead."""
        look_at = 0.0
        while True:
            with contextlib.suppress(queue.Empty):
                pair, error = self._endings.get(timeout=WATCH_INTERVAL)
                self._settle(pair, error)
            if time.monotonic() < look_at:
                continue
            look_at = time.monotonic() + WATCH_INTERVAL
            with self._lock:
                pairs = list(self._pairs.values())
                if not pairs:
                    self._thread = None
                    return
            for pair in pairs:
                if pair.orphaned:
                    self._settle(pair, None)
                # It takes two looks: a short request can end just ahead of prefill's "done".
                pair.orphaned = pair.is_unwanted()

    def _settle(self, pair: _Pair, error: Error | None) -> None:
        with self._lock:
            if self._pairs.pop(pair.ticket, None) is None:
                return
        pair.prefill_stream.close()
        request_id = pair.stream.id
        if error is not None and not isinstance(error, Closed):
            failure = errors.to_dict(error)
            _tell(pair.decode, "prefill_failed", request_id, ticket=pair.ticket, error=failure)
        if pair.kept:  # it was kept only so that it would outlive this process
            _tell(pair.prefill, "abort", request_id)


def _tell(node: Client, command: str, request_id: str, **args: Any) -> None:
    """If the node doesn't hear, its own deadline ends the request."""
    with contextlib.suppress(Error):
        node.control(command, timeout=node.limits.connect_timeout, request_id=request_id, **args)


def _error_of_prefill(output: Output) -> Error | None:
    """A prefill node answers with an ending alone. Tokens or usage show an ordinary engine."""
    if output.error is None and (output.finish_reason is None or output.usage is not None):
        return ConfigError("a --prefill node lacks --role prefill")
    return output.error
