"""The front end's side: several Clients, used as one.

`Nodes` has no thread and no lock. `SplitNodes` has one thread, which does what a Client's callback
may not, because it blocks. `_lock` guards its list of hand-offs.
"""

from __future__ import annotations

import contextlib
import itertools
import math
import queue
import threading
import time
from concurrent.futures import Future
from dataclasses import dataclass, replace
from typing import Any, Callable, Sequence

from .. import errors
from ..errors import (
    Aborted,
    Closed,
    ConfigError,
    Error,
    Expired,
    Timeout,
    Unavailable,
    UnknownRequest,
)
from ..messages import Output, Request, new_id
from ..metrics import Samples, total
from ..transport.addresses import parse_endpoint
from ..transport.caller_side.client import Client
from ..transport.caller_side.stream import Callback, Stream

LOOK_INTERVAL = 0.02  # seconds between looks at the nodes, while none can take a request
WATCH_INTERVAL = 0.1  # seconds between looks at unfinished hand-offs

_NOT_FIELDS = {
    "timeout",
    "resumable",
    "meta",
    "on_outputs",
}  # arguments of `generate` that are no part of the request


class Nodes:
    """Engines that are alike. A request goes to the least loaded live one, and never to a second."""

    def __init__(self, clients: Sequence[Client]) -> None:
        if not clients:
            raise ConfigError("there must be at least one node")
        self._clients = list(clients)
        self._turn = itertools.count()

    def generate(self, prompt: str | Sequence[int] | Request = "", **arguments: Any) -> Stream:
        """As `Client.generate`."""
        return self._start(lambda client: client.generate(prompt, **arguments), arguments)[1]

    def submit(self, prompt: str | Sequence[int] | Request = "", **arguments: Any) -> str:
        with self.generate(prompt, resumable=True, **arguments) as stream:
            return stream.id

    def attach(
        self,
        request_id: str,
        start: int = 0,
        timeout: float | None = None,
        *,
        on_outputs: Callback | None = None,
    ) -> Stream:
        client = self._clients[0] if len(self._clients) == 1 else self._find(request_id, timeout)
        return client.attach(request_id, start, timeout, on_outputs=on_outputs)

    def abort(self, request_id: str) -> bool:
        return any(self._ask(lambda client: client.abort(request_id)).values())

    def control(self, name: str, /, *, timeout: float | None = None, **args: Any) -> Any:
        """The reply of each node that gave one, by address. Those to `get_metrics` are added up."""
        replies = self._ask(lambda client: client.control(name, timeout=timeout, **args))
        return total(replies.values()) if name in ("get_metrics", "get_node_metrics") else replies

    def check(self, timeout: float | None = None) -> None:
        """Raise unless some node can take a request."""
        deadline = self._deadline(timeout)
        while min(client.load() for client in self._clients) == math.inf:
            failures = []
            for client in self._clients:
                try:
                    return client.check(min(max(deadline - time.monotonic(), 0), LOOK_INTERVAL))
                except Error as error:
                    failures.append(error)
            if time.monotonic() >= deadline or not any(
                isinstance(failure, Timeout) for failure in failures
            ):
                raise failures[0]

    def metrics(self) -> Samples:
        return total(client.metrics() for client in self._clients)

    def close(self) -> None:
        for client in self._clients:
            client.close()

    def __enter__(self) -> Nodes:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _deadline(self, timeout: float | None) -> float:
        return time.monotonic() + (
            self._clients[0].limits.stall_timeout if timeout is None else timeout
        )

    def _start(
        self, generate: Callable[[Client], Stream], arguments: dict[str, Any]
    ) -> tuple[Client, Stream]:
        for _ in self._clients[1:]:
            client = self._choose(arguments.get("timeout"))
            try:
                return client, generate(client)
            except (
                Unavailable
            ):  # the node went just now. Only a resumable request may have been sent all the same
                if arguments.get("resumable"):
                    raise
        client = self._choose(arguments.get("timeout"))
        return client, generate(client)

    def _choose(self, timeout: float | None) -> Client:
        if len(self._clients) == 1:
            return self._clients[0]
        deadline, turn = self._deadline(timeout), next(self._turn) % len(self._clients)
        while True:
            loads = {
                client: client.load() for client in self._clients[turn:] + self._clients[:turn]
            }  # ties take turns
            best = min(loads, key=loads.__getitem__)
            if loads[best] < math.inf:
                if loads[self._clients[turn]] == math.inf:
                    with contextlib.suppress(
                        Error
                    ):  # a node that refused this client is asked again only by a call
                        self._clients[turn].check(0)
                return best
            self.check(max(deadline - time.monotonic(), 0))
            if time.monotonic() >= deadline:
                raise Timeout("no node could take the request in time")
            time.sleep(LOOK_INTERVAL)

    def _find(self, request_id: str, timeout: float | None) -> Client:
        failures = []
        for client in sorted(
            self._clients, key=lambda client: client.load()
        ):  # the live ones first
            try:
                client.attach(
                    request_id, 2**62, timeout
                ).close()  # past every output, so none is sent
                return client
            except (Aborted, Expired):  # it was here
                raise
            except Error as error:
                failures.append(error)
        # "Unknown" is certain only if every node says so.
        raise min(failures, key=lambda failure: isinstance(failure, UnknownRequest))

    def _ask(self, question: Callable[[Client], Any]) -> dict[str, Any]:
        """Raises only if no node answers."""
        replies, failures = {}, []
        for client in self._clients:
            try:
                replies[client.address] = question(client)
            except Error as error:
                failures.append(error)
        if not replies:
            raise failures[0]
        return replies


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
        failure = self.stream.failure
        return (
            (failure is not None and not isinstance(failure, Closed))
            if self.kept
            else self.stream.ended
        )


class SplitNodes(Nodes):
    """Prefill nodes and decode nodes. A request goes to one of each, and its stream is the decode node's."""

    def __init__(self, prefill: Sequence[Client], decode: Sequence[Client]) -> None:
        super().__init__(decode)
        self._prefill = Nodes(prefill)
        self._all = Nodes([*decode, *prefill])
        self._lock = threading.Lock()
        self._pairs: dict[str, _Pair] = {}  # by ticket
        self._endings: queue.SimpleQueue[tuple[_Pair, Error | None]] = queue.SimpleQueue()
        self._thread: threading.Thread | None = None

    def generate(self, prompt: str | Sequence[int] | Request = "", **arguments: Any) -> Stream:
        how = {name: arguments.pop(name) for name in _NOT_FIELDS & arguments.keys()}
        request, ticket, kept = Request.of(prompt, arguments), new_id(), bool(how.get("resumable"))
        for_decode = replace(request, handoff={"role": "decode", "ticket": ticket})
        decode, stream = self._start(lambda client: client.generate(for_decode, **how), how)
        ending: Future[Error | None] = Future()

        def on_ending(outputs: list[Output]) -> None:
            last = outputs[-1]
            if not ending.done():
                has_tokens = last.error is None and (
                    last.finish_reason is None or last.usage is not None
                )
                ending.set_result(
                    ConfigError("a --prefill node lacks --role prefill")
                    if has_tokens
                    else last.error
                )

        def start_prefill(client: Client) -> Stream:
            # The nodes may have other working directories.
            pair = {
                "prefill": str(parse_endpoint(client.address)),
                "decode": str(parse_endpoint(decode.address)),
            }
            for_prefill = replace(request, handoff={"role": "prefill", "ticket": ticket, **pair})
            return client.generate(for_prefill, resumable=kept, on_outputs=on_ending)

        try:
            pair = _Pair(ticket, kept, decode, stream, *self._prefill._start(start_prefill, how))
        except BaseException:
            stream.close()
            if kept:
                with contextlib.suppress(Error):
                    decode.abort(request.id)
            raise
        with self._lock:
            self._pairs[ticket] = pair
            if self._thread is None or not self._thread.is_alive():  # also after a fork
                self._thread = threading.Thread(
                    target=self._watch, name="fdcomm-handoffs", daemon=True
                )
                self._thread.start()
        ending.add_done_callback(lambda done: self._endings.put((pair, done.result())))
        return stream

    def abort(self, request_id: str) -> bool:
        known = super().abort(request_id)
        with contextlib.suppress(
            Error
        ):  # the decode node may not know yet which prefill node to tell
            self._prefill.abort(request_id)
        return known

    def control(self, name: str, /, *, timeout: float | None = None, **args: Any) -> Any:
        replies = self._all.control(name, timeout=timeout, **args)
        if name == "get_metrics":
            with contextlib.suppress(Error):
                return total([replies, self._all.control("get_node_metrics", timeout=timeout)])
        return replies

    def check(self, timeout: float | None = None) -> None:
        for client in self._all._clients:
            client.load()  # so that all connect at once
        super().check(timeout)
        self._prefill.check(timeout)

    def metrics(self) -> Samples:
        return self._all.metrics()

    def close(self) -> None:
        self._all.close()

    def _watch(self) -> None:
        """When either stream fails, the other node must hear of it, as its peer may be dead."""
        look_at = 0.0
        while True:
            with contextlib.suppress(queue.Empty):
                self._settle(*self._endings.get(timeout=WATCH_INTERVAL))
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
                # Acted on at the next look: a short request can end just ahead of the prefill node's "done".
                pair.orphaned = pair.is_unwanted()

    def _settle(self, pair: _Pair, error: Error | None) -> None:
        with self._lock:
            if self._pairs.pop(pair.ticket, None) is None:
                return
        pair.prefill_stream.close()
        if error is not None and not isinstance(error, Closed):
            with contextlib.suppress(Error):  # failing that, the decode node has its deadline
                failure = {
                    "request_id": pair.stream.id,
                    "ticket": pair.ticket,
                    "error": errors.to_dict(error),
                }
                pair.decode.control(
                    "prefill_failed", timeout=pair.decode.limits.connect_timeout, **failure
                )
        if pair.kept:  # it was kept only so that it would outlive this process
            with contextlib.suppress(Error):
                pair.prefill.control(
                    "abort", timeout=pair.prefill.limits.connect_timeout, request_id=pair.stream.id
                )
