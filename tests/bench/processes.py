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

from .. import support
from .work import Failed

PATIENCE = 60  # seconds for any one wait


def wait_until(condition, what):
    try:
        return support.wait_until(condition, what, PATIENCE)
    except AssertionError as error:
        raise Failed(str(error)) from None


class Contender(support.Process):
    """`python -m ARGUMENTS`, in a process group and with a temporary directory of its own.

    It imports fdcomm and the harness from the current folder.
    """

    # The shell's settings must not change the work, nor turn on a peer's telemetry.
    left_out = ("FDCOMM_", "FD_", "LIT_", "DYN_", "OTEL_", "FASTAPI_", "PYTHON_GIL")

    def __init__(self, *arguments, python=sys.executable, secret=None):
        self._directory = tempfile.TemporaryDirectory(prefix="bench-", dir="/tmp")
        env = {"TMPDIR": self._directory.name, "OTEL_SDK_DISABLED": "true"}
        env["PYTHONPATH"] = os.getcwd()
        if secret:
            env["FDCOMM_SECRET"] = secret
        program = (python, "-m")
        super().__init__(*arguments, program=program, env=env, cwd=None, start_new_session=True)

    @classmethod
    def calling(cls, function, python=sys.executable, secret=None, **arguments):
        """Run a function of this package. `result` gives what it returned."""
        call = (function.__module__, function.__name__, json.dumps(arguments))
        return cls(__name__, *call, python=python, secret=secret)

    def wait_until(self, condition, what):
        """As `wait_until`, but give up as soon as the process is gone."""

        def look():
            gone = self.popen.poll() is not None
            result = condition()
            if gone and not result:
                raise Failed(f"a process exited before {what}:\n{self.output[-2000:]}")
            return result

        return wait_until(look, what)

    def ready(self):
        self.wait_until(lambda: "ready" in self.output.splitlines(), "it was ready")
        return self

    def result(self, patience=PATIENCE):
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.popen.wait(patience)
        found = re.search(r"^result (.*)$", self.output, re.MULTILINE)
        if not found:
            raise Failed(f"a process gave no result:\n{self.output[-2000:]}")
        return json.loads(found[1])

    def __exit__(self, *exception):
        super().__exit__(*exception)
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.pid, signal.SIGKILL)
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
