"""This layer's part in the commands: its flags, and the two ends of `--dialect fastdeploy`."""

from __future__ import annotations

import inspect
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from typing import TYPE_CHECKING, Any

from ..commands.loading import load
from ..errors import ConfigError
from .settings import ABORT_STATUS

if TYPE_CHECKING:
    from .client import Client
    from .server import Server

_CLIENT_FLAGS = (
    "request_codec",
    "envelope",
    "id_separator",
    "connections",
    "max_model_len",
    "eos_token_ids",
    "guided_decoding",
)
_NATIVE_FLAGS = ("role", "split", "prefill", "reply_bind", "reply_address", "retries", "store")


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
        help="an object with encode and decode, to go between ids and text; or none",
    )
    add(
        "--abort-status",
        type=status,
        default=ABORT_STATUS,
        metavar="N",
        help="5 (the default), 4, or none",
    )
    for flag, offset in (("--result-port", 1), ("--control-port", 2)):
        meaning = f"in per-step mode; by default the address's port plus {offset}"
        add(flag, type=int, metavar="PORT", help=meaning)
    if name == "engine":
        return
    add(
        "--max-model-len",
        type=int,
        metavar="N",
        help="tokens in a prompt and its reply; by default the tokenizer's model_max_length",
    )
    add(
        "--eos-token-ids",
        type=token_ids,
        metavar="A,B",
        help="every end token, the generation config's too; by default the tokenizer's",
    )
    add(
        "--guided-decoding",
        action="store_true",
        help="the engine has a --guided-decoding-backend, so send it guides and response_format",
    )
    add(
        "--request-codec",
        choices=["json", "pickle"],
        default="json",
        help="of requests, as the engine reads them",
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


def token_ids(text: str) -> list[int]:
    """Also as people paste them from generation_config.json: [1, 2]."""
    try:
        return [int(word) for word in text.strip("[] ").replace(",", " ").split()]
    except ValueError:
        raise ArgumentTypeError(f"give whole numbers, as in 1,2, not {text!r}") from None


def make_server(args: Namespace, **link: Any) -> Server:
    from .server import Server  # not at the top, which every command imports

    given = {"codec": args.codec, "aggregate": args.aggregate or None, **_for_both_ends(args)}
    server = Server(args.bind, args.mode, **given, **link)
    args.mode = server.mode  # the environment may have chosen it
    return server


def make_client(address: str, args: Namespace, insecure: bool = False, **link: Any) -> Client:
    """`insecure` means nothing here, as this client binds no port."""
    from .client import Client

    given = {name: getattr(args, name) for name in _CLIENT_FLAGS if getattr(args, name) is not None}
    client = Client(address, args.mode, **given, **_for_both_ends(args), **link)
    client.shares_port = getattr(args, "workers", 1) > 1
    if client.mode == "per-step" and client.shares_port:
        raise ConfigError(
            "--workers can't be used in per-step mode, where the engine serves one client at a time"
        )
    engine_is_fdcomm = args.command == "serve" or args.tokenizer == "none"
    if not engine_is_fdcomm and not (client.max_model_len and client.eos_token_ids):
        raise ConfigError(
            "a FastDeploy engine fails on a request that lacks a length or end tokens: give "
            "--max-model-len and --eos-token-ids, or a --tokenizer that knows them. "
            "For an engine of fdcomm's, give --tokenizer none"
        )
    return client


def _for_both_ends(args: Namespace) -> dict[str, Any]:
    for flag in _NATIVE_FLAGS:
        if getattr(args, flag, None):
            raise ConfigError(f"--{flag.replace('_', '-')} can't be used with --dialect fastdeploy")
    return {
        "tokenizer": _load_tokenizer(args.tokenizer),
        "abort_status": args.abort_status,
        "result_port": args.result_port,
        "control_port": args.control_port,
    }


def _load_tokenizer(reference: str | None) -> Any:
    """NAME is the tokenizer, or a class or function that makes it."""
    if not reference or reference == "none":
        return None
    found = load(reference)
    try:
        return found() if inspect.isclass(found) or inspect.isfunction(found) else found
    except Exception as error:
        raise ConfigError(f"can't load {reference}: {type(error).__name__}: {error}") from None
