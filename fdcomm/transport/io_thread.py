"""The life of an I/O thread: start, wake, poll and join. Each owner keeps its own loop.

`watch`, `unwatch` and `poll` are for the thread itself; any thread may call the rest.
`_starting` guards which thread that is. No other module of the transport knows about greenlets.
"""

from __future__ import annotations

import atexit
import contextlib
import logging
import math
import os
import selectors
import socket
import sys
import threading
import time
from typing import Any, Callable, Iterator

import zmq

from ..errors import Closed, ConfigError, Overloaded

logger = logging.getLogger(__name__)

JOIN_WAIT = 1.9  # seconds, so that every close() returns within two


class IoThread:
    def __init__(
        self,
        name: str,
        loop: Callable[[], None],
        clean_up: Callable[[], None],
        close: Callable[[], None],
    ) -> None:
        """The thread runs `loop`, and then `clean_up` however that ended.

        `close` is the owner's own. It is called when the program exits, so that no file stays.
        """
        self._name = name
        self._loop = loop
        self._clean_up = clean_up
        self._close = close
        self._pid = os.getpid()
        self._starting = threading.Lock()
        self._thread: threading.Thread | None = None
        self._poller = zmq.Poller()
        self._bell: socket.socket | None = None  # a byte sent here ends a poll
        self._ear: socket.socket | None = None
        self._is_greenlet = False

    def start(self) -> None:
        """Does nothing if it has started. After a failure, or a Ctrl-C, it can be called again."""
        with self._starting:
            if self._thread is not None:
                return
            _refuse_uwsgis_parent()
            try:
                if self._bell is None:
                    self._ear, self._bell = socket.socketpair()
                self._bell.setblocking(False)  # the ear is read only once a poll finds it ready
                thread = threading.Thread(target=self._run, name=self._name, daemon=True)
                thread.start()
            except (RuntimeError, OSError) as error:
                raise Overloaded(f"the thread {self._name} can't start: {error}") from None
            atexit.register(self._close)
            self._thread = thread  # last: the thread does nothing unless it finds itself here

    @contextlib.contextmanager
    def starting(self, release: Callable[[], None]) -> Iterator[None]:
        """Start the thread once the block has made its sockets, or else leave nothing behind."""
        try:
            yield
            self.start()
        except BaseException:
            undo = release if self._thread is None else self._close
            undo()
            raise

    @property
    def is_current(self) -> bool:
        return threading.current_thread() is self._thread

    @property
    def is_forked(self) -> bool:
        """A forked child has no I/O thread, and the sockets and files are its parent's."""
        return self._pid != os.getpid()

    def check_process(self, owner: str) -> None:
        if self.is_forked:
            raise Closed(f"a {owner} can't be used in a forked child: make it after the fork")

    def wake(self) -> None:
        if self._bell is not None:
            # If it is full the thread is awake already, and if it is closed the thread has ended.
            with contextlib.suppress(OSError):
                self._bell.send(b"!")

    def join(self, seconds: float = JOIN_WAIT) -> None:
        if self._thread is not None and not self.is_current:
            self._thread.join(seconds)

    # On the thread itself

    def watch(self, source: zmq.Socket[bytes]) -> None:
        self._poller.register(source, zmq.POLLIN)

    def unwatch(self, source: zmq.Socket[bytes]) -> None:
        self._poller.unregister(source)

    def poll(self, seconds: float) -> dict[Any, int]:
        """Wait for a watched socket, a `wake` or the time. Returns the sockets that are ready."""
        assert self._ear
        seconds = max(seconds, 0)
        if self._is_greenlet:
            self._let_other_greenlets_run(seconds)
            seconds = 0
        ready = dict(self._poller.poll(math.ceil(seconds * 1000)))
        if ready.pop(self._ear.fileno(), None):
            self._ear.recv(4096)
        return ready

    def _let_other_greenlets_run(self, seconds: float) -> None:
        """libzmq's own wait would stop them all. The host's patched selector does not."""
        # A socket's descriptor signals only news, so look first for what has come already.
        if self._poller.poll(0):
            seconds = 0
        descriptors = [
            source if isinstance(source, int) else source.getsockopt(zmq.FD)
            for source, _ in self._poller.sockets
        ]
        if seconds:
            with selectors.DefaultSelector() as selector:
                for descriptor in descriptors:
                    selector.register(descriptor, selectors.EVENT_READ)
                selector.select(seconds)
        else:
            time.sleep(1e-6)  # a sleep of 0 would not let the others look at their sockets
        # A greenlet, unlike a thread, lives on in a forked child. It must leave the sockets alone.
        while self.is_forked:
            time.sleep(3600)

    def _run(self) -> None:
        with self._starting:
            if not self.is_current:
                return  # a Ctrl-C cut its start short
        assert self._ear and self._bell
        self._is_greenlet = _threads_are_greenlets()
        self._poller.register(self._ear.fileno(), zmq.POLLIN)
        try:
            self._loop()
        except Exception:
            logger.exception("the thread %s failed", self._name)  # cleaning up tells every waiter
        finally:
            self._clean_up()
            self._ear.close()
            self._bell.close()
            atexit.unregister(self._close)


def start_thread(name: str, work: Callable[[], object]) -> threading.Thread:
    thread = threading.Thread(target=work, name=name, daemon=True)
    try:
        thread.start()
    except RuntimeError as error:
        raise Overloaded(f"a thread can't start: {error}") from None
    return thread


def _refuse_uwsgis_parent() -> None:
    """uWSGI forks without telling Python, so a thread here can leave a worker's GIL locked."""
    uwsgi: Any = sys.modules.get("uwsgi")
    if not hasattr(uwsgi, "opt") or uwsgi.worker_id():
        return
    will_fork = uwsgi.masterpid() == os.getpid() if uwsgi.masterpid() else uwsgi.numproc > 1
    hooks = uwsgi.opt.get("py-call-uwsgi-fork-hooks", b"no")
    if will_fork and (not uwsgi.has_threads or hooks in (b"no", b"false", b"off", b"0")):
        raise ConfigError(
            "a call before uWSGI forks can hang its workers: pass --lazy-apps, "
            "or both --enable-threads and --py-call-uwsgi-fork-hooks"
        )


def _threads_are_greenlets() -> bool:
    """Only if the host program has had gevent or eventlet patch them. Neither is ever imported."""
    gevent = sys.modules.get("gevent.monkey")
    if gevent is not None and gevent.is_module_patched("threading"):
        return True
    eventlet = sys.modules.get("eventlet.patcher")
    return eventlet is not None and bool(eventlet.is_monkey_patched("thread"))
