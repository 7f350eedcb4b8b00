"""The command line's grammar."""

from __future__ import annotations

import argparse
from dataclasses import fields
from typing import Any, NoReturn, Sequence

from .. import __version__
from ..errors import ConfigError
from ..limits import Limits
from ..transport.modes import MODES

# Each command, what it does, and the parts that run in it.
COMMANDS = {
    "serve": ("run an engine and the HTTP endpoint", {"engine", "client", "http"}),
    "engine": ("run an engine alone", {"engine"}),
    "http": ("run the HTTP endpoint alone", {"client", "http"}),
    "complete": ("stream one completion to the terminal", {"client"}),
}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {message}\n")


def make_parser(extensions: Sequence[Any]) -> argparse.ArgumentParser:
    """`extensions` are the optional layers, each of which may add flags of its own."""
    parser = _Parser(
        prog="fdcomm", description="The layer between an LLM API server and its engine."
    )
    parser.add_argument("--version", action="version", version=f"fdcomm {__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, (summary, parts) in COMMANDS.items():
        command = commands.add_parser(
            name, help=summary, description=summary.capitalize() + ".", allow_abbrev=False
        )
        command.add_argument("--version", action="version", version=f"fdcomm {__version__}")
        _add_addresses(command, name)
        _add_link_flags(command.add_argument_group("links"), name, parts)
        if "engine" in parts:
            _add_engine_flags(command.add_argument_group("engine"))
        if "http" in parts:
            _add_http_flags(command.add_argument_group("endpoint"))
        for extension in extensions:
            extension.add_flags(command, name)
        _add_limits(command.add_argument_group("limits"), parts)
    return parser


def _add_addresses(command: argparse.ArgumentParser, name: str) -> None:
    add, address = command.add_argument, "ipc://PATH or tcp://HOST:PORT"
    command.set_defaults(
        role=None, split=False, connect=None, prefill=None, decode=None, directory=None
    )
    if name == "serve":
        add("--split", action="store_true", help="run a prefill node and a decode node")
    elif name == "engine":
        add("--bind", required=True, metavar="ADDRESS", help=address)
        add("--role", choices=["prefill", "decode"], help="be one half of a prefill/decode pair")
    elif name == "http":
        add(
            "--connect",
            action="append",
            metavar="ADDRESS",
            help=f"an engine, at {address}; may repeat",
        )
        add(
            "--prefill",
            action="append",
            metavar="ADDRESS",
            help="a prefill node, in place of --connect; may repeat",
        )
        add(
            "--decode",
            action="append",
            metavar="ADDRESS",
            help="a decode node, in place of --connect; may repeat",
        )
    else:
        add(
            "--connect",
            action="append",
            required=True,
            metavar="ADDRESS",
            help=f"the engine, at {address}",
        )
        add("prompt", metavar="PROMPT")
        add("--max-tokens", type=int, default=64, metavar="N", help="default 64")
        add("--temperature", type=float, metavar="T", help="default 1; 0 takes the likeliest token")
        add("--seed", type=int, metavar="N", help="repeat a sampled text")


def _add_link_flags(group: Any, name: str, parts: set[str]) -> None:
    add = group.add_argument
    add(
        "--mode",
        choices=list(MODES),
        help="how outputs are sent: by default per-worker, or as the engine does",
    )
    add("--dialect", choices=["native", "fastdeploy"], default="native", help="the wire protocol")
    add("--trace", action="store_true", help="print each protocol message to standard error")
    add(
        "--insecure",
        action="store_true",
        help="allow binding ZeroMQ beyond loopback without FDCOMM_SECRET",
    )
    if "engine" in parts:
        add("--aggregate", action="store_true", help="merge a request's waiting outputs into one")
    if "client" in parts:
        add(
            "--connections",
            type=int,
            metavar="N",
            help="DEALER connections in per-query mode (default 2)",
        )
    if name in ("http", "complete"):
        add(
            "--reply-bind",
            metavar="ADDRESS",
            help="where a per-worker client binds; tcp://HOST:* takes any port",
        )
        add(
            "--reply-address",
            metavar="ADDRESS",
            help="what it tells the engine to connect to, behind a proxy or NAT",
        )


def _add_engine_flags(group: Any) -> None:
    add = group.add_argument
    add(
        "--engine",
        default="ngram",
        metavar="ENGINE",
        help="ngram (the default), MODULE:NAME or FILE.py:NAME",
    )
    add(
        "--engine-arg",
        action="append",
        default=[],
        type=_pair,
        metavar="KEY=VALUE",
        help="for its constructor",
    )
    add("--corpus", metavar="FILE", help="text for the ngram engine to learn from")
    add(
        "--max-batch",
        type=int,
        default=1024,
        metavar="N",
        help="requests in one step (default 1024)",
    )
    add("--step-ms", type=float, default=0, metavar="MS", help="the least time that a step takes")


def _add_http_flags(group: Any) -> None:
    add = group.add_argument
    add("--host", default="127.0.0.1", help="default 127.0.0.1")
    add("--port", type=int, default=8000, help="default 8000; 0 takes any")
    add(
        "--workers",
        type=int,
        default=1,
        metavar="N",
        help="HTTP processes, which share --max-concurrency",
    )
    add(
        "--no-pin",
        dest="pin",
        action="store_false",
        help="don't keep each HTTP process's threads on one core",
    )
    add("--model", metavar="NAME", help="accept only this model name, and 'default'")
    add(
        "--api-key",
        metavar="KEY",
        help="required on /v1; FDCOMM_API_KEY keeps it out of the process list",
    )
    add(
        "--ips",
        default="",
        metavar="IP,IP",
        help="the deployment's nodes: only the first takes requests",
    )
    add(
        "--chat-template",
        metavar="TEXT_OR_FILE",
        help="the template that the engine renders chats with",
    )
    add(
        "--trust-request-chat-template",
        action="store_true",
        help="let a request bring a template of its own",
    )


def _add_limits(group: Any, parts: set[str]) -> None:
    """Every command takes every limit, so that one set of flags serves both ends. Help shows those that apply."""
    for limit in fields(Limits):
        applies = parts.intersection(limit.metadata["used_by"])
        group.add_argument(
            "--" + limit.name.replace("_", "-"),
            type=int if limit.type == "int" else float,
            metavar="N",
            help=f"{limit.metadata['meaning']} (default {limit.default})"
            if applies
            else argparse.SUPPRESS,
        )


def _pair(text: str) -> list[str]:
    if "=" not in text:
        raise argparse.ArgumentTypeError(f"{text!r} is not KEY=VALUE")
    return text.split("=", 1)


def limits_in(args: argparse.Namespace) -> dict[str, Any]:
    """The limits that were given."""
    given = {limit.name: getattr(args, limit.name) for limit in fields(Limits)}
    return {name: value for name, value in given.items() if value is not None}


def check_combination(args: argparse.Namespace) -> None:
    Limits.of(limits_in(args))
    if args.command == "http" and (
        bool(args.prefill) != bool(args.decode) or bool(args.prefill) == bool(args.connect)
    ):
        raise ConfigError("give either --connect, or both --prefill and --decode")
    workers = getattr(args, "workers", 1)
    if not 1 <= workers <= 256:
        raise ConfigError("--workers must be from 1 to 256")
    if workers > 1 and args.mode == "per-step":
        raise ConfigError(
            "--workers can't be used in per-step mode, where the engine serves one client at a time"
        )
    if workers > 1 and not (getattr(args, "reply_address", None) or "*").endswith("*"):
        raise ConfigError(
            "--workers can't share one --reply-address: use tcp://HOST:* to advertise each one's port"
        )
    if workers > 1 and not (getattr(args, "reply_bind", None) or "*").endswith("*"):
        raise ConfigError(
            "--workers can't share one --reply-bind: use tcp://HOST:* to give each a port"
        )
