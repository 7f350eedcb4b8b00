"""`engine`, which is also what `serve` runs as a child: load, say so, step, drain, exit.

The main thread steps. One more thread waits for the request to stop, and after a failure another
sees to it that the process ends. They share only the events of `signals`.
"""

from __future__ import annotations

import contextlib
import faulthandler
import logging
import os
import sys
import threading
import time
from argparse import Namespace
from functools import partial
from types import SimpleNamespace
from typing import Any, NoReturn

from ..engine.runner import RUNNER_SETTINGS, Runner
from ..errors import Error
from . import logs, parent, signals
from .ends import layer, link_arguments, make_server, say_where_the_store_is
from .flags import given
from .loading import load_engine
from .tuning import collect_garbage_less

logger = logging.getLogger(__name__)

LAST_STEP_WAIT = 2.0  # seconds beyond the drain, before an engine is abandoned
NOTICE = 0.25  # seconds that a replica stays after it has told its clients that it drains
LEFTOVERS_WAIT = 1.0  # seconds that a failed engine's threads and helpers get to end by themselves


def run(args: Namespace) -> None:
    if not parent.said:  # a child's stacks go to a file that its parent reads
        faulthandler.enable(2)
    try:
        _load_and_run(args)
    except BaseException as error:
        # Python waits for the engine's threads and helpers, but a dead engine must not look alive.
        timer = threading.Timer(LEFTOVERS_WAIT, _exit_now, [_exit_status(error)])
        timer.daemon = True
        timer.start()
        raise
    if parent.said:  # nor may they hold up its successor for the rest of a long drain
        signals.stop_at_once.set()


def engine_of(args: Namespace) -> tuple[Any, dict[str, Any]]:
    """The engine that the flags name, and the settings of its runner."""
    settings = given(args, *RUNNER_SETTINGS)
    # A runner of nothing checks these now, as a model may take minutes to load.
    no_server: Any = SimpleNamespace(report=lambda **figures: None)
    Runner(no_server, lambda request: "", **settings)

    logs.keep_loggers_on()
    return load_engine(args.engine, dict(args.engine_arg), args.corpus), settings


def _load_and_run(args: Namespace) -> None:
    engine, settings = engine_of(args)
    signals.catch()  # not before: while a model loads there is nothing to drain
    with contextlib.ExitStack() as stack:
        server = stack.enter_context(make_server(args))
        frontend = server
        if args.role:  # it stands between the runner and both the server and the engine
            role = layer("splitwise").play_role(engine, server, args, **link_arguments(args))
            frontend = engine = stack.enter_context(role)
        runner = Runner(frontend, engine, **settings)
        logs.keep_loggers_on()  # again, for the layers that have been imported since
        # A step in pure Python would otherwise keep the I/O thread waiting 5 ms for each message.
        sys.setswitchinterval(0.0005)
        collect_garbage_less()
        stop = partial(_stop_when_asked, runner, server, is_replica="replica" in args)
        threading.Thread(target=stop, name="fdcomm-stop", daemon=True).start()
        where = f"at {args.bind}, in {args.mode or 'per-worker'} mode"
        if parent.said:
            logger.info("process %d is ready %s", os.getpid(), where)
            parent.tell(ready=True)
        else:
            say_where_the_store_is(args)
            logs.stdout.write(f"fdcomm: the engine is ready {where}")
        runner.run()
    if not signals.stop.is_set():
        raise Error("the engine's server failed")


def _stop_when_asked(runner: Runner, server: Any, is_replica: bool) -> None:
    signals.stop_soon.wait()
    server.report(stopping=True)  # from now on, queued kept work waits in the store
    signals.stop.wait()
    drain_timeout = parent.said.get("drain_timeout", server.limits.drain_timeout)
    if is_replica:
        server.drain()
        signals.stop_at_once.wait(NOTICE)  # so that what is on its way is refused, and not lost
    runner.stop(drain_timeout)
    signals.stop_at_once.wait(drain_timeout)
    runner.stop()
    time.sleep(LAST_STEP_WAIT)
    # Nothing can interrupt a step, but its clients can be told and its files removed.
    logger.warning("the engine did not stop in time, so it is abandoned")
    server.close()
    _exit_now(0)


def _exit_status(error: BaseException) -> int:
    if isinstance(error, SystemExit) and isinstance(error.code, (int, type(None))):
        return (error.code or 0) % 256  # as the kernel has it; -1 would read as a signal
    return 1


def _exit_now(status: int) -> NoReturn:
    logs.flush_before_sudden_exit()
    if "multiprocessing" in sys.modules:  # an engine that has no helpers is spared the import
        for helper in sys.modules["multiprocessing"].active_children():
            helper.kill()
    parent.clear_up()
    os._exit(status)
