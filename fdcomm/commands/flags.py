"""The command line's grammar."""

from __future__ import annotations

import argparse
from dataclasses import Field, fields
from typing import Any, Callable, NoReturn, Sequence

from .. import __version__
from ..limits import Limits
from ..transport.modes import MODES
from . import values

# Each command, what it does, and the parts that run in it.
COMMANDS = {
    "serve": ("run an engine and the HTTP endpoint", {"engine", "client", "http"}),
    "engine": ("run an engine alone", {"engine"}),
    "http": ("run the HTTP endpoint alone", {"client", "http"}),
    "complete": ("stream one completion to the terminal", {"client"}),
    "status": ("list the requests that an engine has", {"client"}),
}

# What a command that lacks one of these flags finds in its place.
_ABSENT = {
    "connect": None,
    "prefill": None,
    "decode": None,
    "role": None,
    "split": False,
    "replicas": None,
    "restart_unhealthy": None,
    "workers": 1,
    "dialect": "native",
    "connections": None,
    "reply_bind": None,
    "reply_address": None,
    "retries": 0,
    "store": None,
}

_ADDRESS = "ipc://PATH or tcp://HOST:PORT"

Add = Callable[..., object]  # the `add_argument` of a command, or of a group of its flags


class _Parser(argparse.ArgumentParser):
    def __init__(self, **settings: Any) -> None:
        super().__init__(**settings)
        self.add_argument("--version", action="version", version=f"fdcomm {__version__}")
        # Better messages for every `type=int` and `type=float`, the layers' too.
        self.register("type", int, values.whole_number)  # type: ignore[arg-type, unused-ignore]
        self.register("type", float, values.number)  # type: ignore[arg-type, unused-ignore]

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {message}\n")


def make_parser(layers: Sequence[Any]) -> argparse.ArgumentParser:
    """Each of the optional `layers` adds flags of its own."""
    parser = _Parser(
        prog="fdcomm", description="The layer between an LLM API server and its engine."
    )
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, (summary, parts) in COMMANDS.items():
        description = f"{summary[0].upper()}{summary[1:]}."
        command = commands.add_parser(
            name, help=summary, description=description, allow_abbrev=False
        )
        command.set_defaults(**_ABSENT)
        _OWN_FLAGS[name](command.add_argument)
        _add_link_flags(command.add_argument_group("links").add_argument, name, parts)
        if "engine" in parts:
            _add_engine_flags(command.add_argument_group("engine").add_argument)
        if "http" in parts:
            _add_endpoint_flags(command.add_argument_group("endpoint").add_argument)
        if name != "status":
            for layer in layers:
                layer.add_flags(command, name)
        _add_log_flags(command.add_argument_group("log").add_argument, parts)
        _add_limits(command.add_argument_group("limits").add_argument, parts)
    return parser


def limits_in(args: argparse.Namespace) -> dict[str, Any]:
    """The limits that were given."""
    return given(args, *[limit.name for limit in fields(Limits)])


def given(args: argparse.Namespace, *names: str) -> dict[str, Any]:
    """Those of these flags that were given, as keyword arguments."""
    return {name: getattr(args, name) for name in names if getattr(args, name) is not None}


# The flags of one command


def _add_to_serve(add: Add) -> None:
    add("--split", action="store_true", help="run a prefill node and a decode node")
    add("--replicas", type=int, metavar="N", help="engines; SIGHUP replaces them one at a time")
    add(
        "--restart-unhealthy",
        type=values.seconds,
        metavar="S",
        help="replace an engine that has been frozen, stalled or failing for S seconds",
    )


def _add_to_engine(add: Add) -> None:
    _add_address(add, "--bind", _ADDRESS, required=True)
    add(
        "--role",
        type=values.choice,
        choices=["prefill", "decode"],
        help="be one half of a prefill/decode pair",
    )


def _add_to_http(add: Add) -> None:
    _add_address(add, "--connect", f"an engine, at {_ADDRESS}; may repeat", action="append")
    for role in ("prefill", "decode"):
        meaning = f"a {role} node, in place of --connect; may repeat"
        _add_address(add, f"--{role}", meaning, action="append")


def _add_to_complete(add: Add) -> None:
    _add_the_engine(add)
    add("prompt", metavar="PROMPT")
    add("--max-tokens", type=int, default=64, metavar="N", help="default 64")
    add("--temperature", type=float, metavar="T", help="default 1; 0 takes the likeliest token")
    add("--seed", type=int, metavar="N", help="repeat a sampled text")


def _add_the_engine(add: Add) -> None:
    _add_address(add, "--connect", f"the engine, at {_ADDRESS}", action="append", required=True)


def _add_address(add: Add, flag: str, meaning: str, **settings: Any) -> None:
    add(flag, type=values.address, metavar="ADDRESS", help=meaning, **settings)


_OWN_FLAGS = {
    "serve": _add_to_serve,
    "engine": _add_to_engine,
    "http": _add_to_http,
    "complete": _add_to_complete,
    "status": _add_the_engine,
}


# The flags that several commands share


def _add_link_flags(add: Add, name: str, parts: set[str]) -> None:
    add(
        "--mode",
        type=values.choice,
        choices=list(MODES),
        help="how outputs are sent: by default per-worker, or as the engine does",
    )
    if name != "status":
        add("--dialect", type=values.choice, choices=["native", "fastdeploy"], help="the protocol")
    add("--trace", action="store_true", help="print each protocol message to standard error")
    add("--insecure", action="store_true", help="bind ZeroMQ beyond loopback without FDCOMM_SECRET")
    if "engine" in parts:
        add("--aggregate", action="store_true", help="merge a request's waiting outputs into one")
    if "client" in parts:
        add("--connections", type=int, metavar="N", help="DEALERs in per-query mode (default 2)")
    if "engine" not in parts:
        _add_address(add, "--reply-bind", "where a per-worker client binds; a port of * takes any")
        _add_address(add, "--reply-address", "what it tells the engine to connect to, behind NAT")


def _add_engine_flags(add: Add) -> None:
    add(
        "--engine",
        type=values.path,
        default="ngram",
        help="ngram (the default), MODULE:NAME or FILE.py:NAME",
    )
    add(
        "--engine-arg",
        type=values.key_and_value,
        action="append",
        default=[],
        metavar="KEY=VALUE",
        help="for its constructor; may repeat",
    )
    add("--corpus", type=values.path, metavar="FILE", help="text for the ngram engine to learn")
    add("--max-batch", type=int, default=1024, metavar="N", help="requests a step (default 1024)")
    add(
        "--step-ms",
        type=values.milliseconds,
        default=0,
        metavar="MS",
        help="the least time that a step takes",
    )
    add("--threads", type=int, metavar="N", help="run a function that blocks on up to N threads")
    add(
        "--batch-wait-ms",
        type=values.milliseconds,
        default=0,
        metavar="MS",
        help="how long an idle engine waits after a request for more",
    )


def _add_endpoint_flags(add: Add) -> None:
    add("--host", type=values.host, default="127.0.0.1", help="default 127.0.0.1")
    add("--port", type=int, default=8000, help="default 8000; 0 takes any")
    add("--workers", type=int, metavar="N", help="HTTP processes, which share --max-concurrency")
    add(
        "--no-pin",
        dest="pin",
        action="store_false",
        help="don't keep each HTTP process's threads on one core",
    )
    add("--model", type=values.name, metavar="NAME", help="accept only this name, and 'default'")
    add("--api-key", metavar="KEY", help="required on /v1; FDCOMM_API_KEY keeps it out of ps")
    add("--ips", default="", metavar="IP,IP", help="the nodes, of which the first takes requests")
    add("--chat-template", metavar="TEXT_OR_FILE", help="what the engine renders chats with")
    add(
        "--trust-request-chat-template",
        action="store_true",
        help="let a request bring a template of its own",
    )
    add(
        "--allow-origin",
        action="append",
        default=[],
        metavar="ORIGIN",
        help="let pages from this origin call from a browser; may repeat, or be *",
    )
    add(
        "--keepalive",
        type=values.seconds,
        metavar="S",
        help="send a comment on a stream that has been silent for S seconds",
    )


def _add_log_flags(add: Add, parts: set[str]) -> None:
    default = "warning" if parts == {"client"} else "info"  # a single call needs no commentary
    add(
        "--log-level",
        type=values.choice,
        choices=["debug", "info", "warning", "error"],
        default=default,
        help=f"default {default}",
    )
    add(
        "--log-error-text",
        action="store_true",
        help="log exceptions' messages, which may quote a prompt",
    )


def _add_limits(add: Add, parts: set[str]) -> None:
    """Every command takes every limit, so that one set of flags serves both ends."""
    for limit in fields(Limits):
        meaning = argparse.SUPPRESS
        if parts.intersection(limit.metadata["used_by"]):
            meaning = f"{limit.metadata['meaning']} (default {limit.default})"
        add("--" + limit.name.replace("_", "-"), type=_type_of(limit), metavar="N", help=meaning)


def _type_of(limit: Field[Any]) -> Callable[[str], object]:
    if limit.name.endswith("_bytes"):
        return values.size
    return int if limit.type == "int" else values.seconds
