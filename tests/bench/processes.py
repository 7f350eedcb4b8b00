"""Start a contender, read what its process tree uses, and leave nothing behind. Linux only."""

import contextlib
import json
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from .work import Failed

ROOT = Path(__file__).resolve().parents[2]
PATIENCE = 60  # seconds for any one wait


def wait_until(condition, what):
    deadline = time.monotonic() + PATIENCE
    while not (result := condition()):
        if time.monotonic() > deadline:
            raise Failed(f"waited {PATIENCE} s in vain for {what}")
        time.sleep(0.02)
    return result


class Process:
    """`python -m ARGUMENTS`, in a process group and with a temporary directory of its own."""

    def __init__(self, *arguments, python=sys.executable, secret=None):
        self._directory = tempfile.TemporaryDirectory(prefix="bench-", dir="/tmp")
        self._log = Path(self._directory.name, "log")
        # The shell's settings must not change the work, nor turn on a peer's telemetry.
        settings = ("FDCOMM_", "FD_", "LIT_", "DYN_", "OTEL_", "FASTAPI_", "PYTHON_GIL")
        env = {name: value for name, value in os.environ.items() if not name.startswith(settings)}
        env.update(
            TMPDIR=self._directory.name, OTEL_SDK_DISABLED="true", FDCOMM_SECRET=secret or ""
        )
        with self._log.open("ab") as log:
            self._popen = subprocess.Popen(
                [python, "-m", *map(str, arguments)],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                env=env,
                cwd=ROOT,
                start_new_session=True,
            )
        self.pid = self._popen.pid

    @classmethod
    def calling(cls, function, python=sys.executable, secret=None, **arguments):
        """Run a function of this package. `result` gives what it returned."""
        call = (function.__module__, function.__name__, json.dumps(arguments))
        return cls(__name__, *call, python=python, secret=secret)

    def wait_until(self, condition, what):
        """As `wait_until`, but give up as soon as the process is gone."""

        def look():
            gone = self._popen.poll() is not None
            result = condition()
            if gone and not result:
                raise Failed(f"a process exited before {what}:\n{self._output()[-2000:]}")
            return result

        return wait_until(look, what)

    def ready(self):
        self.wait_until(lambda: "ready" in self._output().splitlines(), "it was ready")
        return self

    def result(self):
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._popen.wait(PATIENCE)
        found = re.search(r"^result (.*)$", self._output(), re.MULTILINE)
        if not found:
            raise Failed(f"a process gave no result:\n{self._output()[-2000:]}")
        return json.loads(found[1])

    def _output(self):
        return self._log.read_text(errors="replace")

    def __enter__(self):
        return self

    def __exit__(self, kind, *_):
        if kind is Failed and self._popen.poll() is None:
            sys.stderr.write(self._output()[-2000:])
        self._popen.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._popen.wait(2)
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.pid, signal.SIGKILL)
        self._popen.wait()
        self._directory.cleanup()


def say_ready():
    print("ready", flush=True)


class Tree:
    """A process and its present descendants. Reading one that has died since raises OSError."""

    def __init__(self, root):
        parents = {}
        for path in Path("/proc").glob("[0-9]*"):
            with contextlib.suppress(OSError):  # exited since the listing
                fields = (path / "stat").read_text().rpartition(")")[2].split()
                parents[int(path.name)] = int(fields[1])
        self.pids = [root]
        for parent in self.pids:
            self.pids.extend(pid for pid in parents if parents[pid] == parent)

    def cpu_seconds(self):
        """User and system time of each process, the root first, ended threads included."""
        # The id is clock_getcpuclockid(3)'s. /proc's 10 ms ticks are too coarse for an idle server.
        return [time.clock_gettime(~pid << 3 | 2) for pid in self.pids]

    def memory_mib(self):
        """RSS counts a shared page once in each process; PSS divides it among them."""
        text = "".join(Path(f"/proc/{pid}/smaps_rollup").read_text() for pid in self.pids)
        sizes = {}
        for name in ("Rss", "Pss"):
            kibs = re.findall(rf"^{name}: +(\d+) kB", text, re.MULTILINE)
            sizes[f"{name.lower()}_mib"] = sum(map(int, kibs)) / 1024
        return sizes

    def idle(self, seconds):
        time.sleep(2.5)  # for what came before to finish, and for its spare threads to end
        before = sum(self.cpu_seconds())
        start = time.perf_counter()
        time.sleep(seconds)
        used = sum(self.cpu_seconds()) - before
        return {"idle_percent": 100 * used / (time.perf_counter() - start)}


if __name__ == "__main__":
    import importlib

    module, name, arguments = sys.argv[1:]
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    function = getattr(importlib.import_module(module), name)
    print("result", json.dumps(function(**json.loads(arguments))), flush=True)
