"""The lives of the long-running processes: start, say so, run, drain.

An engine's process steps on its main thread, and one more thread waits for the request to stop. An
endpoint's main thread supervises, and HTTP is served from other threads. They share only `Stop`.
"""

from __future__ import annotations

import contextlib
import json
import logging
import math
import os
import shlex
import shutil
import socket
import sys
import tempfile
import threading
import time
from argparse import Namespace as Args
from pathlib import Path
from typing import Any, Callable, Iterator

from ..engine.runner import Runner
from ..errors import ConfigError, Error
from ..limits import Limits
from ..transport.caller_side.client import Backend
from .flags import limits_in
from .launch import Child, Stop, print_line
from .tuning import OneCore, collect_garbage_less

logger = logging.getLogger(__name__)

TEND_INTERVAL = 0.5  # seconds between looks at children; each costs an idle server a little
POLL_INTERVAL = 0.05  # seconds between looks at what is about to happen: a start, or a drain's end
LAST_STEP_WAIT = 2.0  # seconds beyond the drain, before an engine is abandoned
LAST_WORDS_WAIT = 1.0  # seconds beyond the drain, for open calls to send their error

Connect = Callable[[Args], Backend]


def run_engine(
    args: Args, server: Any, engine: Any, stop: Stop, say_ready: Callable[[], None]
) -> None:
    # A step in pure Python would otherwise keep the I/O thread waiting 5 ms for each message.
    sys.setswitchinterval(0.0005)
    collect_garbage_less()
    frontend = (
        engine if args.role else server
    )  # a role keeps requests that wait for the other node out of the batch
    runner = Runner(frontend, engine, max_batch=args.max_batch, step_ms=args.step_ms)

    def stop_when_asked() -> None:
        stop.asked.wait()
        runner.stop(_drain_timeout(args))
        stop.at_once.wait(_drain_timeout(args))
        runner.stop()
        time.sleep(LAST_STEP_WAIT)
        # Nothing can interrupt a step, but its clients can be told and its files removed.
        logger.warning("the engine did not stop in time, so it is abandoned")
        server.close()
        os._exit(0)

    threading.Thread(target=stop_when_asked, name="fdcomm-stop", daemon=True).start()
    say_ready()
    runner.run()
    if not stop.asked.is_set():
        raise Error("the engine's server failed")


def run_endpoint(args: Args, connect: Connect, stop: Stop) -> None:
    """`serve` and `http`: this process is the one worker, or supervises several.

    The stack unwinds in the order of a clean stop: the endpoint drains, the engines stop, the files go.
    """
    from ..web.server import listen  # not at the top, so that an engine doesn't load the web layer

    args.chat_template = _text_or_file(args.chat_template)
    engines: list[Child] = []
    workers: list[Child] = []
    with contextlib.ExitStack() as stack:
        listener = stack.enter_context(listen(args.host, args.port))
        greeting = _greeting(args, listener)
        if args.command == "serve" or args.workers > 1:
            # Mode 0700. A socket's path must be short, and TMPDIR may not be.
            args.directory = tempfile.mkdtemp(
                prefix="fdcomm-", dir="/tmp" if len(tempfile.gettempdir()) > 60 else None
            )
            stack.callback(shutil.rmtree, args.directory, ignore_errors=True)
        if args.command == "serve":
            stack.callback(Child.stop_all, engines, 0, stop.at_once)
            engines += _start_engines(args)
        client, one_core = None, None
        if args.workers == 1:
            client = stack.enter_context(_serving(args, connect, listener, stop))
            one_core = OneCore(args.pin)
        else:
            stack.callback(Child.stop_all, workers, _drain_timeout(args), stop.at_once)
            stack.callback(listener.close)  # or callers would queue at a port that nobody serves
            settings, fd = vars(args), listener.fileno()
            workers += (
                Child("worker", "http", {**settings, "listener": fd, "slot": slot}, [fd])
                for slot in range(args.workers)
            )
        children = engines + workers
        while not stop.asked.is_set():
            if one_core:
                one_core.tend()
            for child in children:
                child.tend()
            if greeting and all(child.has_served for child in children) and _is_up(args, client):
                print_line(greeting)
                greeting = ""
            settled = not greeting and all(child.is_ready for child in children)
            stop.asked.wait(TEND_INTERVAL if settled else POLL_INTERVAL)


def run_worker(args: Args, connect: Connect, stop: Stop, say_ready: Callable[[], None]) -> None:
    """One of several, on the socket that its parent listens on."""
    with _serving(args, connect, socket.socket(fileno=args.listener), stop) as client:
        one_core = OneCore(args.pin)
        while not (_is_up(args, client) or stop.asked.wait(POLL_INTERVAL)):
            pass
        say_ready()
        while not stop.asked.wait(TEND_INTERVAL):
            one_core.tend()


@contextlib.contextmanager
def _serving(
    args: Args, connect: Connect, listener: socket.socket, stop: Stop
) -> Iterator[Backend]:
    """Serve HTTP on other threads, and drain on leaving."""
    from ..web.pipeline import Pipeline
    from ..web.server import WebServer
    from ..web.workers import SharedMetrics

    share = math.ceil(Limits.of(limits_in(args)).max_concurrency / args.workers)
    with contextlib.closing(connect(args)) as client:
        pipeline = Pipeline(
            client,
            model=args.model,
            ips=args.ips,
            chat_template=args.chat_template,
            trust_request_chat_template=args.trust_request_chat_template,
            **{**limits_in(args), "max_concurrency": share},
        )
        server = WebServer(pipeline, api_key=args.api_key, listener=listener)
        if args.workers > 1:
            server.app.worker_metrics = SharedMetrics(
                args.directory, args.slot, server.app.own_metrics
            ).samples
        collect_garbage_less()
        _is_healthy(client)  # start connecting
        threading.Thread(target=server.serve_forever, name="fdcomm-accept", daemon=True).start()
        try:
            yield client
            deadline = time.monotonic() + _drain_timeout(args)
            while not (
                stop.at_once.is_set() or time.monotonic() >= deadline or server.drain(POLL_INTERVAL)
            ):
                pass
        finally:
            client.close()  # what is still open ends with an error
            server.drain(LAST_WORDS_WAIT)


def _start_engines(args: Args) -> Iterator[Child]:
    """Also points the endpoint's own flags at them."""
    for role in ("prefill", "decode") if args.split else (None,):
        name = role or "engine"
        address = (
            os.path.basename(args.directory)
            if args.dialect == "fastdeploy"
            else f"ipc://{args.directory}/{name}"
        )
        setattr(args, role or "connect", [address])
        yield Child(
            f"{role} node" if role else name,
            "engine",
            {**vars(args), "bind": address, "role": role},
        )


def _drain_timeout(args: Args) -> float:
    return Limits.of(limits_in(args)).drain_timeout


def _is_up(args: Args, client: Backend | None) -> bool:
    """`http` starts without an engine, but the curl line that `serve` prints has to work."""
    return args.command == "http" or client is None or _is_healthy(client)


def _is_healthy(client: Backend) -> bool:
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
    key = (
        ' -H "Authorization: Bearer $FDCOMM_API_KEY"'
        if args.api_key or os.environ.get("FDCOMM_API_KEY")
        else ""
    )
    return f"fdcomm: serving on {url} - try:\n  curl -N {url}/v1/completions{key} -d {shlex.quote(body)}"
