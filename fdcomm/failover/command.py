"""This layer's part in the commands. All of them import it, so it loads the rest only when used."""

from __future__ import annotations

import argparse
import json
import os
from typing import Mapping, Sequence

from .. import failover
from ..commands.flags import Flag
from ..errors import ConfigError
from ..transport.addresses import parse_endpoint
from ..transport.caller_side.client import Client
from .folder import DefaultFolder, default_folder

FLAGS = {
    ("failover", "serve http complete batch"): [
        Flag("--retries N", int, "how often to run again what loses its engine (default 0)", 0),
    ],
    ("failover", "serve engine"): [
        Flag("--store DIR", str, "where kept work lives; by default, a state folder"),
        Flag("--no-store", bool, "keep it only in memory"),
    ],
}


def settle_flags(args: argparse.Namespace, addresses: Sequence[str]) -> None:
    """Refuse those that don't go together, and choose the store."""
    if args.retries < 0:
        raise ConfigError(f"--retries must be 0 or more, not {args.retries}")
    if args.store and args.no_store:
        raise ConfigError("give either --store or --no-store")
    if args.retries and (args.split or args.prefill or args.decode):
        raise ConfigError("--retries can't be used with prefill and decode nodes")
    has_several = len(addresses) > 1 and args.command != "status"
    if has_several and len(set(map(parse_endpoint, addresses))) < len(addresses):
        raise ConfigError("a node's address is given twice")
    if args.command in ("serve", "engine"):
        _choose_store(args)


def _choose_store(args: argparse.Namespace) -> None:
    """Once, before any engine's code can change the working directory."""
    if args.store:
        args.store = os.path.abspath(os.path.expanduser(args.store))
        return
    has_no_name = args.command == "serve" and args.port == 0
    if args.no_store or has_no_name or args.dialect != "native":
        return
    source, _, name = args.engine.rpartition(":")
    top = source.partition(".")[0]  # a module is looked for in the working directory first
    if source.endswith(".py") or os.path.exists(top) or os.path.exists(f"{top}.py"):
        source = os.path.abspath(source)
    corpus = args.corpus and os.path.abspath(args.corpus)
    place = args.port if args.command == "serve" else str(parse_endpoint(args.bind))
    service = [source, name, dict(args.engine_arg), corpus, args.model, place]
    args.store = default_folder(json.dumps(service, sort_keys=True))
    args.store_is_default = True


def store_of(args: argparse.Namespace) -> str:
    return DefaultFolder(args.store) if "store_is_default" in args else str(args.store)


def make_backend(args: argparse.Namespace, clients: Mapping[str, Client]) -> failover.Nodes:
    return failover.Nodes(list(clients.values()), retries=args.retries)
