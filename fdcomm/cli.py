"""The four commands. Only here does fdcomm touch the process: signals, logging, limits.

The main thread runs the engine, or else supervises; HTTP is served from other threads.
"""

from __future__ import annotations

import argparse
import contextlib
import importlib
import json
import logging
import math
import os
import resource
import shlex
import socket
import sys
import tempfile
import threading
import time
from pathlib import Path
from typing import Any, Callable, Iterator, Sequence

from .engine.loading import load_engine
from .engine.runner import Runner
from .errors import ConfigError, Error
from .flags import check_combination, limits_in, make_parser
from .launch import EXIT_WAIT, Child, ChildFailed, Parent, on_stop_signal, stop_all
from .limits import Limits
from .transport.client import Client
from .transport.server import Server

Args = argparse.Namespace

TEND_INTERVAL = 0.1  # seconds between looks at children and signals


def main(argv: Sequence[str] | None = None) -> int:
    argv = sys.argv[1:] if argv is None else argv
    logging.basicConfig(level=logging.WARNING, format="fdcomm: %(message)s")
    _allow_many_descriptors()
    try:
        if list(argv[1:]) == ["--supervised"]:
            parent = Parent()
            (run_engine if argv[0] == "engine" else run_worker)(Args(**parent.settings), parent)
        else:
            args = make_parser(list(filter(None, map(_layer, ("splitwise", "compat"))))).parse_args(argv)
            check_combination(args)
            commands: dict[str, Callable[[Args], None]] = {"engine": run_engine, "complete": complete}
            commands.get(args.command, run_endpoint)(args)
    except ChildFailed:
        return 1
    except Error as error:
        print("fdcomm:", " ".join(str(error).split()), file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # as in `fdcomm complete ... | head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    return 0


# The commands


def complete(args: Args) -> None:
    with contextlib.closing(_make_backend(args)) as client:
        fields = {"max_tokens": args.max_tokens, "temperature": args.temperature, "seed": args.seed}
        for output in client.generate(args.prompt, **fields):
            sys.stdout.buffer.write(output.text.encode(sys.stdout.encoding, "replace"))
            sys.stdout.buffer.flush()
        print()


def run_engine(args: Args, parent: Parent | None = None) -> None:
    # A step in pure Python would otherwise keep the I/O thread waiting 5 ms for each message.
    sys.setswitchinterval(0.0005)
    engine = load_engine(args.engine, dict(args.engine_arg), args.corpus)
    with contextlib.ExitStack() as stack:
        server = stack.enter_context(_make_server(args))
        if args.role:
            engine = stack.enter_context(_require("splitwise").play_role(engine, server, args, **_link(args)))
        runner = Runner(server, engine, max_batch=args.max_batch, step_ms=args.step_ms)

        def stop(at_once: bool) -> None:
            seconds = 0 if at_once or (parent and parent.gone) else _limits(args).drain_timeout
            runner.stop(seconds)
            watchdog = threading.Timer(seconds + EXIT_WAIT / 2, _abandon, [server])
            watchdog.daemon = True
            watchdog.start()

        on_stop_signal(stop)
        if parent:
            parent.say_ready()
        else:
            print(f"fdcomm: the engine is ready at {args.bind}, in {server.mode} mode", flush=True)
        runner.run()


def _abandon(server: Server) -> None:
    """The engine is stuck in a step, which nothing can interrupt."""
    logging.warning("the engine's step did not end, so it is abandoned")
    server.close()
    os._exit(0)


def run_endpoint(args: Args) -> None:
    """`serve` and `http`: this process is the one worker, or supervises several."""
    from .web.server import listen  # not at the top, so that an engine doesn't load the web layer

    stopping: list[bool] = []
    on_stop_signal(stopping.append)
    children: list[Child] = []
    with contextlib.ExitStack() as stack:
        listener = stack.enter_context(listen(args.host, args.port))
        if args.command == "serve" or args.workers > 1:
            args.directory = stack.enter_context(_private_directory())
        if args.command == "serve":
            engines = _start_engines(args)
            stack.callback(stop_all, engines, 0)  # last: by then the endpoint has drained
            children += engines
        elif args.workers > 1:
            _refuse_per_step_engines(args)
        greeting = _greeting(args, listener)
        is_up: Callable[[], bool] = lambda: True  # noqa: E731
        if args.workers == 1:
            is_up = stack.enter_context(_serving(args, listener, stopping))
        else:
            settings = {**vars(args), "listener": listener.fileno()}
            workers = [
                Child("worker", "http", {**settings, "slot": slot}, [listener.fileno()]) for slot in range(args.workers)
            ]
            stack.callback(stop_all, workers, _limits(args).drain_timeout)
            stack.callback(listener.close)
            children += workers
        while not stopping:
            for child in children:
                child.tend()
            if greeting and all(child.ready for child in children) and is_up():
                print(greeting, flush=True)
                greeting = ""
            time.sleep(TEND_INTERVAL)


def run_worker(args: Args, parent: Parent) -> None:
    stopping: list[bool] = []
    on_stop_signal(lambda at_once: stopping.append(at_once or parent.gone))
    with _serving(args, socket.socket(fileno=args.listener), stopping) as is_up:
        ready = False
        while not stopping:
            if not ready and (ready := is_up()):
                parent.say_ready()
            time.sleep(TEND_INTERVAL)


@contextlib.contextmanager
def _serving(args: Args, listener: socket.socket, stopping: list[bool]) -> Iterator[Callable[[], bool]]:
    """Serve HTTP on other threads, and drain on leaving. Yields a test of whether to announce it."""
    from .web.pipeline import Pipeline
    from .web.server import WebServer
    from .web.workers import SharedMetrics

    limits = _limits(args)
    with contextlib.closing(_make_backend(args)) as client:
        pipeline = Pipeline(
            client,
            model=args.model,
            ips=args.ips,
            chat_template=_text_or_file(args.chat_template),
            trust_request_chat_template=args.trust_request_chat_template,
            **{**limits_in(args), "max_concurrency": math.ceil(limits.max_concurrency / args.workers)},
        )
        server = WebServer(pipeline, api_key=args.api_key, listener=listener)
        if args.workers > 1:
            server.app.worker_metrics = SharedMetrics(args.directory, args.slot, server.app.own_metrics).samples
        _is_healthy(client)  # start connecting
        threading.Thread(target=server.serve_forever, args=[0.25], name="fdcomm-accept", daemon=True).start()
        try:
            yield lambda: args.command == "http" or _is_healthy(client)
        finally:
            deadline = time.monotonic() + limits.drain_timeout
            while not server.drain(TEND_INTERVAL) and time.monotonic() < deadline and stopping and not any(stopping):
                pass
            client.close()  # what is still open ends with an error
            server.drain(1.0)


# Their parts


def _start_engines(args: Args) -> list[Child]:
    children = []
    for role in ("prefill", "decode") if args.split else (None,):
        name = role or "engine"
        address = os.path.basename(args.directory) if args.dialect == "fastdeploy" else f"ipc://{args.directory}/{name}"
        setattr(args, role or "connect", [address])
        # The endpoint drains before the engine is told to stop, so the engine has nothing to wait for.
        children.append(Child(name, "engine", {**vars(args), "bind": address, "role": role, "drain_timeout": 0}))
    return children


def _private_directory() -> tempfile.TemporaryDirectory[str]:
    """Mode 0700. A socket's path must be short, and TMPDIR may not be."""
    return tempfile.TemporaryDirectory(prefix="fdcomm-", dir="/tmp" if len(tempfile.gettempdir()) > 60 else None)


def _refuse_per_step_engines(args: Args) -> None:
    """With no --mode, only the engines can tell, if they are up."""
    for address in (args.connect or args.prefill + args.decode) if not args.mode and args.dialect == "native" else ():
        with contextlib.suppress(Error), Client(address, **_link(args)) as client:
            args.mode = "per-step" if client.control("get_payload", timeout=0.5)["mode"] == "per-step" else args.mode
    check_combination(args)


def _make_server(args: Args) -> Any:
    if args.dialect == "fastdeploy":
        return _require("compat").make_server(args, **_link(args))
    return Server(args.bind, args.mode or "per-worker", aggregate=args.aggregate, **_link(args))


def _make_backend(args: Args) -> Any:
    link = _link(args)
    if args.command != "complete":  # with no engine, an endpoint should soon say 503
        link.setdefault("connect_timeout", _limits(args).grace or Limits.grace)

    def connect(address: str) -> Any:
        if args.dialect == "fastdeploy":
            return _require("compat").make_client(address, args, **link)
        given = {name: getattr(args, name, None) for name in ("connections", "reply_bind", "reply_address")}
        return Client(address, args.mode, **{name: value for name, value in given.items() if value is not None}, **link)

    if args.connect and len(args.connect) == 1:
        return connect(args.connect[0])
    return _require("splitwise").make_backend(args, connect)


def _link(args: Args) -> dict[str, Any]:
    """The arguments that both ends of any link take."""
    return {"insecure": args.insecure, "trace": _print_trace if args.trace else None, **limits_in(args)}


def _limits(args: Args) -> Limits:
    return Limits.of(limits_in(args))


def _print_trace(line: str) -> None:
    os.write(2, f"{line}\n".encode())  # one write, so that processes don't split each other's lines


def _layer(name: str) -> Any:
    """An optional layer's part in the commands, or None if this copy was made without it."""
    with contextlib.suppress(ModuleNotFoundError):
        return importlib.import_module(f".{name}.command", __package__)


def _require(name: str) -> Any:
    layer = _layer(name)
    if layer is None:
        raise ConfigError(f"this copy of fdcomm has no {name}/")
    return layer


def _is_healthy(client: Client) -> bool:
    try:
        client.check(0)
    except Error:
        return False
    return True


def _text_or_file(value: str | None) -> str | None:
    if value and os.path.isfile(value):
        try:
            return Path(value).read_text("utf-8-sig")
        except (OSError, ValueError) as error:
            raise ConfigError(f"can't read {value}: {error}") from None
    return value


def _greeting(args: Args, listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    url = f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
    body = json.dumps({"prompt": "The", "max_tokens": 32, "stream": True})
    key = ' -H "Authorization: Bearer $FDCOMM_API_KEY"' if args.api_key or os.environ.get("FDCOMM_API_KEY") else ""
    return f"fdcomm: serving on {url} - try:\n  curl -N {url}/v1/completions{key} -d {shlex.quote(body)}"


def _allow_many_descriptors() -> None:
    """Each HTTP connection takes one, and the usual soft limit is 1,024."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = 65536 if hard == resource.RLIM_INFINITY else min(hard, 65536)
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, wanted), hard))
