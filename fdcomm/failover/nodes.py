"""Several Clients, used as one. Any thread may call it: `_changing` guards adding and removing."""

from __future__ import annotations

import contextlib
import os
import threading
from operator import methodcaller
from typing import Any, Sequence

from ..errors import ConfigError, UnknownRequest
from ..messages import Request, is_integer
from ..metrics import Samples, labelled, total
from ..transport.caller_side.client import Client
from ..transport.caller_side.shortcuts import Shortcuts
from ..transport.caller_side.stream import Callback, Stream
from .pool import Pool, Question
from .retry import Retry
from .watcher import Watcher


class Nodes(Shortcuts):
    """A request goes to the least loaded live engine that has its model and can serve it."""

    def __init__(self, clients: Sequence[Client], retries: int = 0) -> None:
        """A request whose engine is lost may run again `retries` times, if that engine allows."""
        if not is_integer(retries, 0):
            raise ConfigError(f"retries must be an integer, 0 or more, not {retries!r}")
        if not clients:
            raise ConfigError("there must be at least one node")
        self._pool = Pool(clients)
        self._retries = retries
        self._watchers: dict[int, Watcher] = {}  # by process id
        self._changing = threading.Lock()
        self._past_metrics: Samples = {}  # of removed clients, so that no counter goes back
        self.limits = self._pool.limits

    def add(self, client: Client) -> None:
        """It gets requests once its engine is live."""
        client.vitals()  # which starts it connecting
        with self._changing:
            self._pool.clients = [*self._pool.clients, client]

    def remove(self, client: Client) -> None:
        """Forget it and close it. What it was still running counts as lost."""
        with self._changing:
            others = [each for each in self._pool.clients if each is not client]
            if not others:
                raise ConfigError("there must be at least one node")
            if client in self._pool.clients:
                self._past_metrics = total([self._past_metrics, client.metrics()])
            self._pool.clients = others
        client.close()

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
        """As `Client.generate`."""
        request = Request.of(prompt, fields)
        return self._run(request, timeout, resumable, meta=meta, on_outputs=on_outputs)

    def submit(self, prompt: str | Sequence[int] | Request = "", **fields: Any) -> str:
        timeout = fields.pop("timeout", None)
        meta = fields.pop("meta", None)
        request = Request.of(prompt, fields)
        submit = methodcaller("submit", request, timeout=timeout, meta=meta)
        self._pool.start(request, submit, timeout, kept=True)
        return request.id

    def attach(
        self,
        request_id: str,
        start: int = 0,
        timeout: float | None = None,
        *,
        on_outputs: Callback | None = None,
    ) -> Stream:
        attach = methodcaller("attach", request_id, start, timeout, on_outputs=on_outputs)
        stream: Stream = self._at_holder(request_id, timeout, attach)
        return stream

    def describe(self, request_id: str, timeout: float | None = None) -> dict[str, Any]:
        _, description = self._pool.search(lambda client: client.describe(request_id, timeout))
        return dict(description)

    def abort(self, request_id: str) -> bool:
        """Returns whether some node knew it. Raises if none did, but one could not answer."""
        for request in self._watcher().requests():  # no engine knows the id of one that has moved
            if isinstance(request, Retry) and request.id == request_id and request.abort():
                return True

        def abort_there(client: Client) -> None:
            if not client.abort(request_id):
                raise UnknownRequest("this node doesn't have it")

        try:
            self._pool.search(abort_there)
        except UnknownRequest:
            return False
        return True

    def control(self, name: str, /, *, timeout: float | None = None, **args: Any) -> Any:
        """The reply of each node that gave one, by address. Metrics come as one, with labels."""

        def ask(client: Client) -> Any:
            return client.control(name, timeout=timeout, **args)

        if name == "keep_value":  # one store is enough, so no blocked node should hold it up
            client, reply = self._pool.search(ask)
            return {client.address: reply}
        if name == "stop_request":  # only one node has it, and no other should hold that up
            with contextlib.suppress(UnknownRequest):
                request_id = args.get("request_id", "")
                return self._at_holder(request_id, timeout, lambda each: {each.address: ask(each)})
        replies = self._pool.ask_all(ask)
        if name not in ("get_metrics", "get_node_metrics"):
            return replies
        samples = {}  # never a sum, which would go back whenever one engine restarts
        for client in self._pool.clients:
            model = self._pool.look_at(client)["model"] or "default"
            for sample, value in replies.get(client.address, {}).items():
                samples[labelled(sample, engine=client.address, model=model)] = value
        return samples

    def check(self, timeout: float | None = None) -> None:
        """Raise unless some node can take a request."""
        self._pool.wait_for_best(None, timeout)

    def vitals(self) -> dict[str, Any]:
        """`up` counts the live nodes. `engines` has the vitals of every node."""
        every = [self._pool.look_at(client) for client in self._pool.clients]
        live = [vitals for vitals in every if vitals["up"]]
        capabilities = [set(vitals["capabilities"]) for vitals in live or every]
        return {
            "up": len(live),
            "capabilities": sorted(set.intersection(*capabilities)),
            "store": any(vitals["store"] for vitals in every),
            "failing": bool(live) and all(vitals["failing"] for vitals in live),
            "engines": every,
        }

    def metrics(self) -> Samples:
        with self._changing:
            present = [client.metrics() for client in self._pool.clients]
            return total([self._past_metrics, *present, self._watcher().metrics.samples()])

    def close(self) -> None:
        for client in self._pool.clients:
            client.close()
        self._watcher().close()

    def _watcher(self) -> Watcher:
        """A forked child gets its own, and leaves its parent's requests alone."""
        pid = os.getpid()
        if pid not in self._watchers:
            self._watchers.setdefault(pid, Watcher(self._pool, self._retries))
        return self._watchers[pid]

    def _run(self, request: Request, timeout: float | None, kept: bool, **reading: Any) -> Stream:
        if kept:  # it never runs again: a later reader couldn't tell which run it had read
            _, stream = self._start_once(request, timeout, kept, **reading)
            return stream
        return Retry(request, timeout=timeout, watcher=self._watcher(), **reading).begin(timeout)

    def _start_once(
        self, request: Request, timeout: float | None, kept: bool, **reading: Any
    ) -> tuple[Client, Stream]:
        start = methodcaller("generate", request, timeout=timeout, resumable=kept, **reading)
        return self._pool.start(request, start, timeout, kept)

    def _at_holder(self, request_id: str, timeout: float | None, action: Question) -> Any:
        result, _ = self._pool.search(lambda client: client.describe(request_id, timeout), action)
        return result
