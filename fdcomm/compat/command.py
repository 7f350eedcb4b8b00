"""This layer's part in the commands: its flags, and the two ends that `--dialect fastdeploy` makes."""

from __future__ import annotations

import inspect
import logging
import os
from argparse import ArgumentParser, Namespace
from typing import TYPE_CHECKING, Any

from ..commands.loading import load
from ..errors import ConfigError
from .settings import ABORT_STATUS

if TYPE_CHECKING:
    from .client import Client
    from .server import Server


def add_flags(command: ArgumentParser, name: str) -> None:
    add = command.add_argument_group("with --dialect fastdeploy").add_argument
    add(
        "--codec",
        choices=["json", "msgpack", "pickle"],
        default="pickle",
        help="of per-query results, as written",
    )
    add(
        "--tokenizer",
        metavar="MODULE:NAME",
        help="an object with encode and decode, to go between ids and text",
    )
    add(
        "--abort-status",
        type=status,
        default=ABORT_STATUS,
        metavar="N",
        help="5 (the default), 4, or none",
    )
    add(
        "--result-port",
        type=int,
        metavar="PORT",
        help="in per-step mode; by default the address's port plus 1",
    )
    add(
        "--control-port",
        type=int,
        metavar="PORT",
        help="in per-step mode; by default the address's port plus 2",
    )
    if name != "engine":
        add(
            "--request-codec",
            choices=["json", "pickle"],
            default="json",
            help="pickle for a multimodal engine",
        )
        add("--envelope", action="store_true", help="wrap each request in __meta and data")
        add(
            "--id-separator",
            default="_",
            metavar="TEXT",
            help="between a call's id and a choice's number (default _)",
        )


def status(text: str) -> int | None:
    return None if text == "none" else int(text)


def make_server(args: Namespace, **link: Any) -> Server:
    from .server import Server  # not at the top, which every command imports

    server = Server(
        args.bind,
        args.mode,
        codec=args.codec,
        aggregate=args.aggregate or None,
        **_shared(args),
        **link,
    )
    args.mode = server.mode  # the environment may have chosen it
    return server


def make_client(address: str, args: Namespace, insecure: bool = False, **link: Any) -> Client:
    """`insecure` means nothing here, as this client binds no port."""
    from .client import Client

    given = {
        name: getattr(args, name)
        for name in ("request_codec", "envelope", "id_separator", "connections")
    }
    given = {name: value for name, value in given.items() if value is not None}
    client = Client(address, args.mode, **given, **_shared(args), **link)
    if client.mode == "per-step" and getattr(args, "workers", 1) > 1:
        raise ConfigError(
            "--workers can't be used in per-step mode, where the engine serves one client at a time"
        )
    return client


def _shared(args: Namespace) -> dict[str, Any]:
    for flag in ("role", "split", "prefill", "reply_bind", "reply_address"):
        if getattr(args, flag, None):
            raise ConfigError(f"--{flag.replace('_', '-')} can't be used with --dialect fastdeploy")
    if os.environ.get("FDCOMM_SECRET"):
        logging.getLogger(__name__).warning(
            "FDCOMM_SECRET is not used: FastDeploy's wire has no secret"
        )
    given = {name: getattr(args, name) for name in ("abort_status", "result_port", "control_port")}
    return {**given, "tokenizer": args.tokenizer and _load_tokenizer(args.tokenizer)}


def _load_tokenizer(reference: str) -> Any:
    """NAME is the tokenizer, or a class or function that makes it."""
    found = load(reference)
    try:
        return found() if inspect.isclass(found) or inspect.isfunction(found) else found
    except Exception as error:
        raise ConfigError(f"can't load {reference}: {type(error).__name__}: {error}") from None
