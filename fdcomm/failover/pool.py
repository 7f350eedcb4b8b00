"""Clients of engines that are alike: which one gets a request, and how all are asked a question.

The list of clients is replaced whole, under `_changing`, so reading it needs no lock. Each question
to each node has a short-lived thread, and the answers share a queue.
"""

from __future__ import annotations

import contextlib
import itertools
import math
import queue
import threading
import time
from typing import Any, Callable, Iterator, NamedTuple, Sequence, TypeVar

from ..errors import Closed, ConfigError, Error, Overloaded, Timeout, Unavailable, as_error
from ..messages import is_number, require
from ..transport.caller_side.client import Client

LOOK_INTERVAL = 0.02  # seconds between looks at the nodes, while none can take a request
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
        self._turn = itertools.count()
        self._changing = threading.Lock()

    def add(self, client: Client) -> None:
        with self._changing:
            self.clients = [*self.clients, client]

    def remove(self, client: Client) -> None:
        with self._changing:
            others = [each for each in self.clients if each is not client]
            if not others:
                raise ConfigError("there must be at least one node")
            self.clients = others

    def look_at(self, client: Client) -> dict[str, Any]:
        """Its vitals and its load. It may have been removed, and so closed, just now."""
        try:
            return {**client.vitals(), "load": client.load()}
        except Closed as error:
            if self.was_removed(client, error):
                return _GONE
            raise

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
                may_have_started = kept and error.fate != "unstarted"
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
        clients = self.clients
        answers = list(_side_by_side(clients, question, lambda: False))
        answers.sort(key=lambda answer: clients.index(answer.client))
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
        answers: list[Answer] = []

        def is_settled() -> bool:
            return any(map(settles, answers))

        for clients in (prompt, slow):
            if not is_settled():
                for answer in _side_by_side(clients, question, is_settled):
                    answers.append(answer)
        # A node that was removed meanwhile has nothing, so its silence leaves no doubt.
        return [each for each in answers if each.error is None or each.client in self.clients]


def _side_by_side(
    clients: list[Client], question: Question, has_enough: Callable[[], bool]
) -> Iterator[Answer]:
    """Yields answers as they come. Once it has enough, it waits for no node that is silent."""
    answers: queue.Queue[Answer] = queue.Queue()

    def ask(client: Client) -> None:
        try:
            answers.put(Answer(client, question(client), None))
        except Exception as error:
            answers.put(Answer(client, None, as_error(error)))

    if len(clients) == 1:
        ask(clients[0])
    else:
        for client in clients:
            try:
                threading.Thread(target=ask, args=[client], name="fdcomm-ask", daemon=True).start()
            except RuntimeError as error:
                answers.put(Answer(client, None, Overloaded(f"a thread can't start: {error}")))
    for _ in clients:
        try:
            yield answers.get(timeout=BLOCKED_AFTER if has_enough() else None)
        except queue.Empty:
            return


def _is_prompt(node: dict[str, Any]) -> bool:
    """A link alone doesn't show it: libzmq answers heartbeats while something holds the GIL."""
    return bool(node.get("linked", True) and node.get("silent_for", 0) <= BLOCKED_AFTER)


def _left_until(deadline: float) -> float:
    return max(deadline - time.monotonic(), 0)
