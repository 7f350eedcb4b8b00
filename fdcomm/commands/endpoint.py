"""The HTTP endpoint of one process: of `serve` or `http` itself, or of one of their workers.

The main thread starts it, asks it for the engines' health, and drains it.
`WebServer` serves on threads of its own.
"""

from __future__ import annotations

import os
import socket
import time
from argparse import Namespace
from typing import Any

from ..metrics import Samples
from ..transport.io_thread import start_thread
from ..web.ledger import Ledger
from ..web.pipeline import Pipeline
from ..web.server import WebServer
from . import logs, parent, signals
from .ends import make_backend, make_client, make_clients
from .flags import given, limits_in
from .shared_metrics import SharedMetrics
from .tuning import collect_garbage_less, keep_to_one_core, share_freed_memory

TEND_INTERVAL = 0.5  # seconds between looks at children and engines; each costs an idle server
POLL_INTERVAL = 0.05  # the same, while something is about to happen: a start, or a drain's end
QUIET_INTERVAL = 2.0  # the same, for a worker whose engines are well and never change
LAST_WORDS_WAIT = 1.0  # seconds beyond the drain, for open calls to send their error


def run(args: Namespace) -> None:
    """Be one of several workers, on the socket that their parent listens on."""
    signals.catch()
    endpoint = Endpoint(args, socket.socket(fileno=args.listener))
    while not signals.stop.is_set():
        if "engines" in parent.said:
            endpoint.use_engines(parent.said["engines"])
        health = endpoint.health() if args.command == "serve" else {}
        parent.tell(ready=True, health=health)
        if any(each != "fit" for each in health.values()):
            signals.stop.wait(POLL_INTERVAL)
        else:
            signals.stop.wait(TEND_INTERVAL if args.replicas else QUIET_INTERVAL)
    endpoint.drain()


def health_of(client: Any) -> str:
    vitals = client.vitals()
    if not vitals["linked"]:
        return "frozen"  # libzmq keeps a link up through any step, as long as the process runs
    if vitals["silent_for"] > client.limits.stall_timeout:
        return "stalled"
    if not vitals["up"]:
        return "draining"
    if not vitals["failing"]:
        return "fit"
    return "failing with requests open" if client.load() else "failing"


class Endpoint:
    """It serves from its making until `drain`."""

    def __init__(self, args: Namespace, listener: socket.socket) -> None:
        share_freed_memory()  # before any thread of the endpoint starts
        self._args = args
        self._clients = make_clients(args)
        self._backend = make_backend(args, self._clients)
        self._server = self._make_web_server(listener)
        logs.keep_loggers_on()  # a tokenizer's file may have configured logging
        collect_garbage_less()
        self._backend.vitals()  # start connecting
        start_thread("fdcomm-accept", self._server.serve_forever)
        if not args.no_pin:  # the workers of one parent take different cores
            keep_to_one_core(os.getppid() + args.slot if "slot" in args else os.getpid())

    def _make_web_server(self, listener: socket.socket) -> WebServer:
        args = self._args
        steps = given(args, "model", "ips", "chat_template", "trust_request_chat_template")
        pipeline = Pipeline(self._backend, **steps, **limits_in(args))
        serving = given(args, "api_key", "allow_origin", "allow_anyone", "keepalive")
        server = WebServer(pipeline, listener=listener, **serving)

        def own_metrics() -> Samples:
            dropped = {"fdcomm_log_lines_dropped_total": logs.stderr.dropped}
            return {**server.app.own_metrics(), **dropped}

        server.app.worker_metrics = own_metrics
        if args.workers > 1:
            shared = SharedMetrics(args.directory, args.slot, own_metrics)
            start_thread("fdcomm-metrics", shared.keep_saving)
            server.app.worker_metrics = shared.samples
            pipeline.admission.ledger = Ledger(args.ledger, args.slot, args.workers)
        return server

    def health(self) -> dict[str, str]:
        return {address: health_of(client) for address, client in self._clients.items()}

    def use_engines(self, addresses: list[str]) -> None:
        """With --replicas, the engines change while the endpoint runs."""
        for address in addresses:
            if address not in self._clients:
                self._clients[address] = make_client(self._args, address)
                self._backend.add(self._clients[address])
        for address in self._clients.keys() - addresses:
            self._backend.remove(self._clients.pop(address))

    def drain(self) -> None:
        deadline = time.monotonic() + self._server.limits.drain_timeout
        while time.monotonic() < deadline and not signals.stop_at_once.is_set():
            if self._server.drain(POLL_INTERVAL):
                break
        self._backend.close()  # what is still open ends with an error
        self._server.drain(LAST_WORDS_WAIT)
