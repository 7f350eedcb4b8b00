"""This layer's part in the commands. Every command imports it, so the rest is imported where it is used."""

from __future__ import annotations

import argparse
from typing import TYPE_CHECKING, Any, Callable

from ..errors import ConfigError
from .limits import BLOCK_SIZE, HANDOFF_TIMEOUT, KV_BLOCKS, KV_WAIT

if TYPE_CHECKING:
    from ..engine.base import Engine
    from ..transport.caller_side.client import Client
    from ..transport.engine_side.server import Server
    from .nodes import Nodes
    from .role import Role

_SETTINGS = {
    "kv_blocks": (KV_BLOCKS, "blocks in each node's pool"),
    "block_size": (BLOCK_SIZE, "tokens in a block"),
    "kv_wait": (KV_WAIT, "seconds a request may wait for free blocks"),
    "handoff_timeout": (HANDOFF_TIMEOUT, "seconds from the grant of blocks to the state's arrival"),
}


def add_flags(command: argparse.ArgumentParser, name: str) -> None:
    if name in ("serve", "engine"):
        add = command.add_argument_group("prefill and decode").add_argument
        for setting, (default, meaning) in _SETTINGS.items():
            flag = "--" + setting.replace("_", "-")
            add(
                flag,
                type=type(default),
                default=default,
                metavar="N",
                help=f"{meaning} (default {default})",
            )
        add(
            "--cache-task",
            action="store_true",
            help="let prefill compute before decode has granted blocks",
        )


def play_role(engine: Engine, server: Server, args: argparse.Namespace, **link: Any) -> Role:
    """A context manager. What it yields is both the runner's server and its engine."""
    from .decode import Decode
    from .prefill import Prefill

    _need_native_dialect(args)
    settings = {**{name: getattr(args, name) for name in _SETTINGS}, **link}
    if args.role == "prefill":
        return Prefill(engine, server, cache_task=args.cache_task, **settings)
    return Decode(engine, server, **settings)


def make_backend(args: argparse.Namespace, connect: Callable[[str], Client]) -> Nodes:
    from ..transport.addresses import parse_endpoint
    from .nodes import Nodes, SplitNodes

    _need_native_dialect(args)
    addresses = args.connect or args.prefill + args.decode
    if len(set(map(parse_endpoint, addresses))) < len(addresses):
        raise ConfigError("a node's address is given twice")
    for name in ("bind", "address"):
        if not (getattr(args, f"reply_{name}", None) or "*").endswith("*"):
            raise ConfigError(
                f"several nodes can't share one --reply-{name}: use tcp://HOST:* to give each a port"
            )
    if args.connect:
        return Nodes([connect(address) for address in args.connect])
    return SplitNodes(
        [connect(address) for address in args.prefill],
        [connect(address) for address in args.decode],
    )


def _need_native_dialect(args: argparse.Namespace) -> None:
    if args.dialect != "native":
        raise ConfigError(
            f"the {args.dialect} dialect has one engine: no roles, and no second address"
        )
