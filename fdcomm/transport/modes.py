"""The three send modes: each one's result sockets at both ends, and how it groups outputs.

Requests travel the same way in all three: a client connects a PUSH to the engine's PULL.
Every engine also binds a ROUTER, and every client connects a DEALER to it. That is how a client
that doesn't know the mode yet can be told it.

A *run* is some consecutive outputs of one request. One message holds one or more runs.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Callable, ClassVar, Iterable, Iterator, NamedTuple

import zmq

from ..errors import ConfigError
from ..limits import BATCH_BYTES
from .addresses import Endpoint, parse_endpoint
from .sockets import ALWAYS_HEARTBEAT, Channel, Options, Sockets

if TYPE_CHECKING:
    from .engine_side.sender import Run

# Clients send nothing to the ROUTER.
ROUTER_OPTIONS: Options = {zmq.MAXMSGSIZE: 1024}


class Route(NamedTuple):
    """The engine's way to one client."""

    channel: Channel
    envelope: tuple[bytes, ...] = ()  # on a ROUTER, a first frame names the DEALER to send to


class Mode:
    """All that depends on the mode. Delivery, replay and their guarantees do not."""

    name: ClassVar[str]

    # The engine's end

    def bind_router(self, sockets: Sockets, endpoint: Endpoint) -> Channel:
        return sockets.bind(zmq.ROUTER, endpoint, ROUTER_OPTIONS)

    def open_route(self, sockets: Sockets, to_dealer: Route, reply_to: object) -> Route:
        """The way that a new client's outputs will take."""
        raise NotImplementedError

    def group(self, runs: Iterable[Run]) -> Iterator[list[Run]]:
        """Share out the runs that one client is owed. Each list is sent as one message."""
        raise NotImplementedError

    def rivals(self, clients: Iterable[str]) -> list[str]:
        """Those of the present clients that must be gone before another is let in."""
        return []

    # The caller's end

    def count_dealers(self, connections: int) -> int:
        """How many DEALERs a client connects to the engine's ROUTER."""
        raise NotImplementedError

    def bind_inlet(self, bind: Callable[[int], Channel]) -> Channel | None:
        """A socket that the client binds to get its outputs on, unless its DEALERs get them."""
        return None


class PerQuery(Mode):
    """One message for each request.

    engine: ROUTER (binds) --+--> DEALER (connects)  one client's pool
                             +--> DEALER (connects)
    """

    name = "per-query"

    def open_route(self, sockets: Sockets, to_dealer: Route, reply_to: object) -> Route:
        return to_dealer

    def group(self, runs: Iterable[Run]) -> Iterator[list[Run]]:
        for run in runs:
            yield [run]

    def count_dealers(self, connections: int) -> int:
        return connections


class PerStep(Mode):
    """One message for the whole step, so there can be only one client.

    engine: ROUTER (binds) -----> DEALER (connects)  the one client
    """

    name = "per-step"

    def bind_router(self, sockets: Sockets, endpoint: Endpoint) -> Channel:
        # A client that froze must lose its link, or no other could take over.
        return sockets.bind(zmq.ROUTER, endpoint, {**ROUTER_OPTIONS, **ALWAYS_HEARTBEAT})

    def open_route(self, sockets: Sockets, to_dealer: Route, reply_to: object) -> Route:
        return to_dealer

    def group(self, runs: Iterable[Run]) -> Iterator[list[Run]]:
        return _in_batches(runs)

    def rivals(self, clients: Iterable[str]) -> list[str]:
        return list(clients)

    def count_dealers(self, connections: int) -> int:
        return 1


class PerWorker(Mode):
    """One message for each client, with that client's share of the step.

    engine: PUSH (connects) ----> PULL (binds)  one client
            PUSH (connects) ----> PULL (binds)  another
    """

    name = "per-worker"

    def open_route(self, sockets: Sockets, to_dealer: Route, reply_to: object) -> Route:
        endpoint = parse_endpoint(reply_to)
        if not (endpoint.path or endpoint.port):
            raise ConfigError(f"the reply address {endpoint} needs a port")
        return Route(sockets.connect(zmq.PUSH, endpoint))

    def group(self, runs: Iterable[Run]) -> Iterator[list[Run]]:
        return _in_batches(runs)

    def count_dealers(self, connections: int) -> int:
        return 1  # it gets only refusals

    def bind_inlet(self, bind: Callable[[int], Channel]) -> Channel:
        return bind(zmq.PULL)


def _in_batches(runs: Iterable[Run]) -> Iterator[list[Run]]:
    """All in one message, unless that would be so large as to hold up the next step's."""
    batch = []
    size = 0
    for run in runs:
        batch.append(run)
        size += len(run[0])
        if size >= BATCH_BYTES:
            yield batch
            batch = []
            size = 0
    if batch:
        yield batch


MODES = {mode.name: mode for mode in (PerQuery(), PerStep(), PerWorker())}


def check_mode(name: object) -> str:
    return mode_named(name).name


def mode_named(name: object) -> Mode:
    if not isinstance(name, str) or name not in MODES:
        raise ConfigError(f"there is no mode {name!r}: choose from {', '.join(MODES)}")
    return MODES[name]
