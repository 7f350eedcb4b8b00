"""From flags to the two ends of a link: an engine's server, and a caller's client."""

from __future__ import annotations

from argparse import Namespace
from typing import Any, Callable

from ..limits import Limits
from ..transport.caller_side.client import Client
from ..transport.engine_side.server import Server
from . import layers, logs
from .flags import given, limits_in


def make_server(args: Namespace) -> Any:
    link = link_arguments(args)
    if args.dialect == "fastdeploy":
        return layers.require("compat").make_server(args, **link)
    mode = args.mode or "per-worker"
    return Server(args.bind, mode, aggregate=args.aggregate, **given(args, "store"), **link)


def make_client(args: Namespace, address: str) -> Any:
    link = link_arguments(args)
    if args.command in ("serve", "http"):  # with no engine, an endpoint should soon say 503
        link.setdefault("connect_timeout", args.grace or Limits.grace)
    if args.dialect == "fastdeploy":
        return layers.require("compat").make_client(address, args, **link)
    sockets = given(args, "connections", "reply_bind", "reply_address")
    return Client(address, args.mode, **sockets, **link)


def make_backend(args: Namespace, connect: Callable[[str], Any]) -> Any:
    """One client, or several that are used as one. `connect` makes the client for an address."""
    if args.prefill:
        return layers.require("splitwise").make_backend(args, connect)
    if len(args.connect) > 1 or args.retries or args.replicas:
        return layers.require("failover").make_backend(args, connect)
    return connect(args.connect[0])


def link_arguments(args: Namespace) -> dict[str, Any]:
    """The arguments that both ends of any link take."""
    trace = logs.stderr.write if args.trace else None
    return {"insecure": args.insecure, "trace": trace, **limits_in(args)}
