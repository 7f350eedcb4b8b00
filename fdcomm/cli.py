"""From a command line to an exit status: choose the parts that the flags name, and run them.

`flags` has the grammar, `services` the lives of the long-running commands, `launch` their processes and
`tuning` their speed. Only these five modules touch the process itself: its signals, its logging and its limits.
"""

from __future__ import annotations

import contextlib
import importlib
import logging
import os
import resource
import signal
import sys
from argparse import Namespace as Args
from typing import Any, Callable, Sequence

from .commands.flags import check_combination, limits_in, make_parser
from .commands.launch import Parent, Stop, print_line
from .commands.loading import load_engine
from .commands.services import run_endpoint, run_engine, run_worker
from .errors import Busy, ConfigError, Error
from .limits import Limits
from .transport.caller_side.client import Client
from .transport.engine_side.server import Server


def main(argv: Sequence[str] | None = None) -> int:
    argv = list(sys.argv[1:] if argv is None else argv)
    logging.basicConfig(level=logging.WARNING, format="fdcomm: %(message)s")
    _allow_many_descriptors()
    stop, parent = Stop(), None
    try:
        if argv[1:] == ["--supervised"]:  # started by `serve` or `--workers`
            parent = Parent(stop)
            (_engine if argv[0] == "engine" else _worker)(
                Args(**parent.settings), stop, parent.say_ready
            )
        else:
            _run_command(argv, stop)
    except Error as error:
        line = " ".join(str(error).split())
        if parent:
            parent.say_why_not(line)
        else:
            print_line(f"fdcomm: {line}", sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except BrokenPipeError:  # as in `fdcomm complete ... | head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE
    return 0


# The commands


def _run_command(argv: list[str], stop: Stop) -> None:
    args = make_parser(list(filter(None, map(_layer, ("splitwise", "compat"))))).parse_args(argv)
    check_combination(args)
    if args.command == "complete":
        _complete(args)
    elif args.command == "engine":
        greeting = f"fdcomm: the engine is ready at {args.bind}"
        _engine(args, stop, lambda: print_line(f"{greeting}, in {args.mode or 'per-worker'} mode"))
    else:
        if args.command == "http" and args.workers > 1:
            _refuse_per_step_engines(args)
        stop.catch_signals()
        run_endpoint(args, _make_backend, stop)


def _complete(args: Args) -> None:
    signal.signal(
        signal.SIGTERM, lambda number, _: sys.exit(128 + number)
    )  # unwind, so that the request is aborted
    fields = {"max_tokens": args.max_tokens, "temperature": args.temperature, "seed": args.seed}
    with contextlib.closing(_make_backend(args)) as client:
        ending = ""
        try:
            for output in client.generate(args.prompt, **fields):
                sys.stdout.buffer.write(output.text.encode(sys.stdout.encoding, "replace"))
                sys.stdout.buffer.flush()
                ending = "\n"
        finally:
            print(end=ending, flush=True)  # an error gets a line of its own


def _engine(args: Args, stop: Stop, say_ready: Callable[[], None]) -> None:
    engine = load_engine(args.engine, dict(args.engine_arg), args.corpus)
    stop.catch_signals()  # not before: while a model loads there is nothing to drain, and a signal should end it
    with contextlib.ExitStack() as stack:
        server = stack.enter_context(_make_server(args))
        if args.role:
            engine = stack.enter_context(
                _require("splitwise").play_role(engine, server, args, **_link(args))
            )
        run_engine(args, server, engine, stop, say_ready)


def _worker(args: Args, stop: Stop, say_ready: Callable[[], None]) -> None:
    stop.catch_signals()
    run_worker(args, _make_backend, stop, say_ready)


# Their parts


def _make_server(args: Args) -> Any:
    if args.dialect == "fastdeploy":
        return _require("compat").make_server(args, **_link(args))
    return Server(args.bind, args.mode or "per-worker", aggregate=args.aggregate, **_link(args))


def _make_backend(args: Args) -> Any:
    link = _link(args)
    if args.command != "complete":  # with no engine, an endpoint should soon say 503
        link.setdefault("connect_timeout", args.grace or Limits.grace)

    def connect(address: str) -> Any:
        if args.dialect == "fastdeploy":
            return _require("compat").make_client(address, args, **link)
        given = {
            name: getattr(args, name, None)
            for name in ("connections", "reply_bind", "reply_address")
        }
        return Client(
            address,
            args.mode,
            **{name: value for name, value in given.items() if value is not None},
            **link,
        )

    if args.connect and len(args.connect) == 1:
        return connect(args.connect[0])
    return _require("splitwise").make_backend(args, connect)


def _refuse_per_step_engines(args: Args) -> None:
    """With no --mode, only the engines can tell, if they are up."""
    if args.mode is None and args.dialect == "native":
        for address in args.connect or args.prefill + args.decode:
            with contextlib.suppress(Error), Client(address, **_link(args)) as client:
                try:
                    if client.control("get_payload", timeout=1.0)["mode"] == "per-step":
                        args.mode = "per-step"
                except Busy:  # only a per-step engine ever is
                    args.mode = "per-step"
        check_combination(args)


def _link(args: Args) -> dict[str, Any]:
    """The arguments that both ends of any link take."""
    return {
        "insecure": args.insecure,
        "trace": _print_trace if args.trace else None,
        **limits_in(args),
    }


def _print_trace(line: str) -> None:
    os.write(2, f"{line}\n".encode())  # one write, and safe on any thread


def _layer(name: str) -> Any:
    """An optional layer's part in the commands, or None if this copy was made without it."""
    try:
        return importlib.import_module(f".{name}.command", __package__)
    except ModuleNotFoundError as error:
        if error.name not in (f"{__package__}.{name}", f"{__package__}.{name}.command"):
            raise  # the layer is there, but broken
        return None


def _require(name: str) -> Any:
    layer = _layer(name)
    if layer is None:
        raise ConfigError(f"this copy of fdcomm has no {name}/")
    return layer


def _allow_many_descriptors() -> None:
    """Each HTTP connection takes one, and the usual soft limit is 1,024."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = 65536 if hard == resource.RLIM_INFINITY else min(hard, 65536)
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, wanted), hard))
