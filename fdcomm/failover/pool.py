"""Clients of several engines: which one gets a request, and how all are asked a question.

The list of clients is replaced whole, so reading it needs no lock. Each question to each node has
a short-lived thread, which completes a future.
"""

from __future__ import annotations

import contextlib
import itertools
import math
import time
from concurrent.futures import Future, as_completed, wait
from functools import partial
from typing import Any, Callable, Sequence, TypeVar

from ..errors import Aborted, Closed, Error, Expired, Timeout, Unavailable, UnknownRequest
from ..messages import Request
from ..options import engines_for
from ..transport.caller_side.client import Client, seconds_of
from ..transport.io_thread import start_thread
from .progress import CAPABILITY, ELSEWHERE

LOOK_INTERVAL = 0.02  # seconds between looks at the nodes, while none can take a request
BLOCKED_AFTER = 0.5  # seconds of silence, after which a node is the last to be chosen or asked
HANDOVER_WAIT = 5.0  # seconds for a kept request to turn up, while it goes from engine to engine

_GONE = {
    "up": 0,
    "store": False,
    "linked": False,
    "capabilities": [],
    "model": None,
    "load": math.inf,
}

T = TypeVar("T")
Question = Callable[[Client], Any]


class Pool:
    def __init__(self, clients: Sequence[Client]) -> None:
        self.clients = list(clients)
        self.limits = clients[0].limits
        self.unlinked: set[Client] = set()  # as `look_at_links` last found
        self._turn = itertools.count()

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

    def nodes_for(self, request: Request | None) -> list[dict[str, Any]]:
        nodes = [{**self.look_at(client), "client": client} for client in self.clients]
        return nodes if request is None else engines_for(request, nodes)

    def best(self, request: Request | None, repeating: str | None = None) -> Client | None:
        """The least loaded node that can take it this instant, a blocked one last.

        For a retry, `repeating` is the name of the engine that was lost.
        """
        nodes = self.nodes_for(request)
        turn = next(self._turn) % max(len(nodes), 1)
        ranks = {}
        for node in nodes[turn:] + nodes[:turn]:  # so that ties take turns
            is_capable = repeating is None or repeating == name_for_retries(node)
            if node["up"] and node["load"] < math.inf and is_capable:
                ranks[node["client"]] = (not _is_prompt(node), node["load"])
        return min(ranks, key=ranks.__getitem__, default=None)

    def wait_for_best(self, request: Request | None, timeout: float | None) -> Client:
        """Waits only while some node may yet come up."""
        deadline = time.monotonic() + seconds_of(timeout, self.limits)
        while (client := self.best(request)) is None:
            nodes = self.nodes_for(request)
            if request is not None and not nodes:
                raise Unavailable(f"no engine has the name {request.model!r:.100}")
            failures = []
            for node in nodes:
                try:
                    node["client"].check(0)
                except Timeout:
                    pass
                except Error as error:
                    failures.append(error)
            if len(failures) == len(nodes):
                raise failures[0]
            if time.monotonic() >= deadline:
                raise Timeout("no node could take the request in time")
            time.sleep(LOOK_INTERVAL)
        return client

    def start(
        self,
        request: Request,
        start: Callable[[Client], T],
        timeout: float | None,
        kept: bool = False,
    ) -> tuple[Client, T]:
        """Start a request on the best node, or on the next if that one has gone just now."""
        refusals = 0
        while True:
            clients = self.clients
            is_alone = len(clients) == 1 and timeout is None  # so it can do its own waiting
            client = clients[0] if is_alone else self.wait_for_best(request, timeout)
            try:
                return client, start(client)
            except Error as error:
                # Only a kept request waits for an answer, so only it can fail after it was sent.
                may_have_started = kept and error.request_state != "unstarted"
                if client in self.clients:
                    refusals += 1
                is_last = refusals >= len(self.clients)
                if may_have_started or is_last or not self.has_gone(client, error):
                    raise

    def has_gone(self, client: Client, error: Error) -> bool:
        """Whether an error is about that node alone, so that another might do."""
        return isinstance(error, Unavailable) or self.was_removed(client, error)

    def was_removed(self, client: Client | None, error: Error) -> bool:
        return isinstance(error, Closed) and client not in self.clients

    # Asking

    def ask_all(self, question: Question) -> dict[str, Any]:
        """The reply of each node that gave one, by address. Raises only if none did."""
        asked = _ask(self.clients, question)
        answered = [answer for answer in asked if answer.exception() is None]
        return {asked[answer].address: answer.result() for answer in answered or asked}

    def search(self, question: Question, then: Question = lambda client: client) -> tuple[Any, Any]:
        """The reply of the node that knows a request, and what `then` gives for that node.

        The others raise `UnknownRequest`. It starts over if that node goes away in between.
        """
        deadline = time.monotonic() + HANDOVER_WAIT
        while True:
            client = None
            try:
                client, reply = self._search_once(question)
                return then(client), reply
            except Error as error:
                has_gone = client is not None and self.has_gone(client, error)
                if not (has_gone or error.code == ELSEWHERE) or time.monotonic() > deadline:
                    raise
            time.sleep(LOOK_INTERVAL)

    def _search_once(self, question: Question) -> tuple[Client, Any]:
        """Nodes that are down or blocked are asked only if no other knows the request.

        The rest are waited for until they count as blocked: with a shared store, several may.
        """
        everyone = self.clients
        prompt = [client for client in everyone if _is_prompt(self.look_at(client))]
        slow = [client for client in everyone if client not in prompt]
        asked: dict[Future[Any], Client] = {}
        for clients in (prompt, slow):
            asked.update(_ask(clients, question))
            if any(_doubt(answer) <= 1 for answer in as_completed(asked)):
                wait(asked, BLOCKED_AFTER)
                break
        # A node that was removed meanwhile has nothing, so its silence leaves no doubt.
        done = [each for each in asked if each.done()]
        answers = [each for each in done if _doubt(each) == 0 or asked[each] in self.clients]
        if not answers:
            raise UnknownRequest("the nodes that were asked for it have been removed")
        best = min(answers, key=_doubt)
        return asked[best], best.result()


def _ask(clients: list[Client], question: Question) -> dict[Future[Any], Client]:
    """Ask side by side. An executor's threads would delay the exit, and not survive a fork."""

    def ask(answer: Future[Any], client: Client) -> None:
        try:
            answer.set_result(question(client))
        except Exception as error:
            answer.set_exception(error)

    asked: dict[Future[Any], Client] = {Future(): client for client in clients}
    for answer, client in asked.items():
        start_thread("fdcomm-ask", partial(ask, answer, client))
    return asked


def _doubt(answer: Future[Any]) -> int:
    """Lower is more telling."""
    error = answer.exception()
    if error is None:
        return 0
    if isinstance(error, (Aborted, Expired)):
        return 1  # it was on that node
    if getattr(error, "code", None) == ELSEWHERE:
        return 2  # it is in the store
    if not isinstance(error, UnknownRequest):
        return 3  # it may be on that node
    return 4


def name_for_retries(vitals: dict[str, Any]) -> str | None:
    """A request may run again only where this is the same, and nowhere if it is None."""
    return (vitals["model"] or "default") if CAPABILITY in vitals["capabilities"] else None


def _is_prompt(node: dict[str, Any]) -> bool:
    """A link alone doesn't show it: libzmq answers heartbeats while something holds the GIL."""
    return bool(node["linked"] and node["silent_for"] <= BLOCKED_AFTER)
