"""Clients of engines that are alike: which one gets a request, and how all are asked a question.

The list of clients is replaced whole, under `_changing`, so reading it needs no lock. Each question
to each node has a short-lived thread, which completes a future.
"""

from __future__ import annotations

import contextlib
import itertools
import math
import threading
import time
from concurrent.futures import Future, as_completed, wait
from typing import Any, Callable, NamedTuple, Sequence, TypeVar

from ..errors import Closed, ConfigError, Error, Overloaded, Timeout, Unavailable, as_error
from ..messages import is_number, require
from ..metrics import Samples, total
from ..transport.caller_side.client import Client

LOOK_INTERVAL = 0.01  # seconds between looks at the nodes, while a request may be waiting for one
BLOCKED_AFTER = 0.5  # seconds of silence, after which a node is the last to be chosen or asked

_GONE = {"up": 0, "linked": False, "capabilities": [], "load": math.inf}

T = TypeVar("T")
Question = Callable[[Client], Any]


class Answer(NamedTuple):
    client: Client
    value: Any
    error: Error | None


class Pool:
    def __init__(self, clients: Sequence[Client]) -> None:
        if not clients:
            raise ConfigError("there must be at least one node")
        self.clients = list(clients)
        self.limits = clients[0].limits
        self.unlinked: set[Client] = set()  # as `look_at_links` last found
        self._turn = itertools.count()
        self._changing = threading.Lock()
        self._past_metrics: Samples = {}  # of removed clients, so that no counter goes back

    def add(self, client: Client) -> None:
        with self._changing:
            self.clients = [*self.clients, client]

    def remove(self, client: Client) -> None:
        with self._changing:
            others = [each for each in self.clients if each is not client]
            if not others:
                raise ConfigError("there must be at least one node")
            if len(others) < len(self.clients):
                self._past_metrics = total([self._past_metrics, client.metrics()])
            self.clients = others

    def metrics(self) -> Samples:
        with self._changing:
            return total([self._past_metrics, *[client.metrics() for client in self.clients]])

    def look_at(self, client: Client) -> dict[str, Any]:
        """Its vitals and its load. It may have been removed, and so closed, just now."""
        try:
            return {**client.vitals(), "load": client.load()}
        except Closed as error:
            if self.was_removed(client, error):
                return _GONE
            raise

    def look_at_links(self) -> bool:
        """Returns whether some link has gone down, or come up, since the last look."""
        before = self.unlinked
        with contextlib.suppress(Closed):
            self.unlinked = {each for each in self.clients if not each.vitals()["linked"]}
        return self.unlinked != before

    # Choosing

    def best(self, capability: str | None = None) -> Client | None:
        """The least loaded node that can take a request this instant, a blocked one last."""
        clients = self.clients
        turn = next(self._turn) % len(clients)
        ranks = {}
        for client in clients[turn:] + clients[:turn]:  # so that ties take turns
            node = self.look_at(client)
            is_capable = capability is None or capability in node["capabilities"]
            if node["load"] < math.inf and is_capable:
                ranks[client] = (not _is_prompt(node), node["load"])
        if clients[turn] not in ranks:
            with contextlib.suppress(Error):
                clients[turn].check(0)  # a node that refused us is asked again only by a call
        return min(ranks, key=ranks.__getitem__, default=None)

    def start(
        self, start: Callable[[Client], T], timeout: float | None, kept: bool = False
    ) -> tuple[Client, T]:
        """Start a request on the best node, or on the next if that one has gone just now."""
        refused: list[Client] = []
        while True:
            client = self._wait_for_best(timeout)
            try:
                return client, start(client)
            except Error as error:
                # Only a kept request waits for an answer, so only it can fail after it was sent.
                may_have_started = kept and error.request_state != "unstarted"
                if may_have_started or not self.has_gone(client, error):
                    raise
                refused = [each for each in [*refused, client] if each in self.clients]
                if len(refused) >= len(self.clients):
                    raise

    def has_gone(self, client: Client, error: Error) -> bool:
        """Whether an error is about that node alone, so that another might do."""
        return isinstance(error, Unavailable) or self.was_removed(client, error)

    def was_removed(self, client: Client | None, error: Error) -> bool:
        return isinstance(error, Closed) and client not in self.clients

    def check(self, timeout: float | None) -> None:
        """Raise unless some node can take a request."""
        deadline = time.monotonic() + self.seconds(timeout)
        while not sum(self.look_at(client)["up"] for client in self.clients):
            failures = []
            for client in self.clients:
                try:
                    return client.check(min(_left_until(deadline), LOOK_INTERVAL))
                except Error as error:
                    failures.append(error)
            one_may_come = any(isinstance(failure, Timeout) for failure in failures)
            if not one_may_come or not _left_until(deadline):
                raise failures[0]

    def _wait_for_best(self, timeout: float | None) -> Client:
        if len(self.clients) == 1 and timeout is None:
            return self.clients[0]  # it does its own waiting
        deadline = time.monotonic() + self.seconds(timeout)
        while (client := self.best()) is None:
            self.check(_left_until(deadline))
            if not _left_until(deadline):
                raise Timeout("no node could take the request in time")
            time.sleep(LOOK_INTERVAL)
        return client

    def seconds(self, timeout: float | None) -> float:
        if timeout is None:
            return self.limits.stall_timeout
        require(is_number(timeout, 0, math.inf), "timeout", "a number of seconds, 0 or more")
        return min(timeout, threading.TIMEOUT_MAX / 2)

    # Asking

    def ask_all(self, question: Question) -> dict[str, Any]:
        """The reply of each node that gave one, by address. Raises only if none did."""
        answers = [future.result() for future in _ask(self.clients, question)]
        replies = {each.client.address: each.value for each in answers if each.error is None}
        if answers[0].error is not None and not replies:
            raise answers[0].error
        return replies

    def search(self, question: Question, settles: Callable[[Answer], bool]) -> list[Answer]:
        """Ask until an answer settles the matter. Returns the answers that came.

        Nodes that are down or blocked are asked only if no other settles it. The rest are waited
        for even then, until they count as blocked: with a shared store, several may have a result.
        """
        everyone = self.clients
        prompt = [client for client in everyone if _is_prompt(self.look_at(client))]
        slow = [client for client in everyone if client not in prompt]
        futures: list[Future[Answer]] = []
        for clients in (prompt, slow):
            futures += _ask(clients, question)
            if any(settles(future.result()) for future in as_completed(futures)):
                wait(futures, BLOCKED_AFTER)
                break
        answers = [future.result() for future in futures if future.done()]
        # A node that was removed meanwhile has nothing, so its silence leaves no doubt.
        return [each for each in answers if each.error is None or each.client in self.clients]


def _ask(clients: list[Client], question: Question) -> list[Future[Answer]]:
    """Ask side by side. An executor's threads would delay the exit, and not survive a fork."""

    def ask(client: Client, future: Future[Answer]) -> None:
        try:
            future.set_result(Answer(client, question(client), None))
        except Exception as error:
            future.set_result(Answer(client, None, as_error(error)))

    futures: list[Future[Answer]] = [Future() for _ in clients]
    if len(clients) == 1:
        ask(clients[0], futures[0])
        return futures
    for client, future in zip(clients, futures):
        try:
            threading.Thread(
                target=ask, args=[client, future], name="fdcomm-ask", daemon=True
            ).start()
        except RuntimeError as error:
            future.set_result(Answer(client, None, Overloaded(f"a thread can't start: {error}")))
    return futures


def _is_prompt(node: dict[str, Any]) -> bool:
    """A link alone doesn't show it: libzmq answers heartbeats while something holds the GIL."""
    return bool(node["linked"] and node["silent_for"] <= BLOCKED_AFTER)


def _left_until(deadline: float) -> float:
    return max(deadline - time.monotonic(), 0)
