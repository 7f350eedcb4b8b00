"""What the workers of one endpoint share: their metrics, and the slots of `max_concurrency`.

One thread in each worker saves its metrics, and alone writes that worker's file. The ledger is
used only under the lock of the worker's `Admission`.
"""

from __future__ import annotations

import contextlib
import fcntl
import json
import math
import mmap
import os
import socket
import threading
import time
from pathlib import Path
from typing import Callable

from ..metrics import Samples, family, total
from .app import App

SAVE_INTERVAL = 5.0  # seconds: the most counting that a killed worker takes with it
ANSWER_WAIT = 0.5  # seconds, after which a worker's last file has to do

ROW_BYTES = 16  # two doubles


def join_workers(
    app: App, directory: str, ledger_fd: int, slot: int, workers: int, own: Callable[[], Samples]
) -> None:
    """Make this process worker number `slot`. `own` gives its share of the metrics."""
    app.worker_metrics = SharedMetrics(directory, slot, own).samples
    app.pipeline._admission.share(Ledger(ledger_fd, slot, workers))


class Ledger:
    """A row of shared memory for each worker: the slots that it holds, and since when it waits.

    No worker ever waits for another, which may be frozen. Each holds a lock on one byte of the
    file, only to show that it lives: the kernel drops that lock when the worker dies.
    """

    def __init__(self, fd: int, row: int, rows: int) -> None:
        os.ftruncate(fd, rows * ROW_BYTES)
        self._fd = fd
        self._memory = mmap.mmap(fd, rows * ROW_BYTES)
        self._cells = memoryview(self._memory).cast("d")
        self._row = row
        self._other_rows = [other for other in range(rows) if other != row]
        fcntl.lockf(fd, fcntl.LOCK_EX, 1, row)
        self.write(0, math.inf)

    def write(self, held: int, waiting_since: float) -> None:
        self._write_row(self._row, held, waiting_since)

    def claim(self, wanted: int, waiting_since: float, slots: int) -> bool:
        """Whether this worker may hold `wanted` slots. If not, the caller writes its row again."""
        # We write before we read, so of two workers that want the last slot, one sees the other.
        self.write(wanted, waiting_since)
        if wanted + self._taken_by_others(waiting_since) <= slots:
            return True
        self.write(wanted - 1, waiting_since)
        if self._clear_dead_rows():
            return self.claim(wanted, waiting_since, slots)
        return False

    def _taken_by_others(self, waiting_since: float) -> float:
        """One slot is left for each worker that has waited longer, or a busy one would keep all."""
        taken = 0.0
        for row in self._other_rows:
            held, since = self._read_row(row)
            taken += held + 1 if 0 < since < waiting_since else held
        return taken

    def _clear_dead_rows(self) -> bool:
        cleared = False
        for row in self._other_rows:
            if self._read_row(row) == (0, math.inf):
                continue
            with contextlib.suppress(OSError):  # its worker lives
                fcntl.lockf(self._fd, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, row)
                self._write_row(row, 0, math.inf)
                fcntl.lockf(self._fd, fcntl.LOCK_UN, 1, row)
                cleared = True
        return cleared

    def _read_row(self, row: int) -> tuple[float, float]:
        return self._cells[2 * row], self._cells[2 * row + 1]

    def _write_row(self, row: int, held: float, waiting_since: float) -> None:
        self._cells[2 * row] = held
        self._cells[2 * row + 1] = waiting_since


class SharedMetrics:
    """Metrics that add up over the workers, whichever of them is asked.

    Each worker keeps its samples in a file of a shared directory. A scrape asks every worker to
    save, and then sums the files. A file's counters only grow, and a worker's replacement starts
    from them, so the sums only grow too.
    """

    def __init__(self, directory: str, slot: int, own: Callable[[], Samples]) -> None:
        self._directory = Path(directory)
        self._file = self._directory / f"worker{slot}.json"
        self._own = own
        self._inherited = {
            name: value for name, value in _load(self._file).items() if family(name)[1] != "gauge"
        }
        bell = self._file.with_suffix(".bell")
        bell.unlink(missing_ok=True)
        self._bell = socket.create_server(str(bell), family=socket.AF_UNIX)
        self._bell.settimeout(SAVE_INTERVAL)
        threading.Thread(target=self._answer, name="fdcomm-metrics", daemon=True).start()

    def samples(self) -> Samples:
        for bell in self._directory.glob("worker*.bell"):
            with contextlib.suppress(OSError), socket.socket(socket.AF_UNIX) as caller:
                caller.settimeout(ANSWER_WAIT)
                caller.connect(str(bell))
                caller.recv(1)  # it hangs up once it has saved
        # In a fixed order, since the same floats added in another could give a smaller sum.
        files = sorted(self._directory.glob("worker*.json"))
        return total(_load(file) for file in files)

    def _answer(self) -> None:
        while True:
            try:
                caller, _ = self._bell.accept()
            except socket.timeout:  # nobody has asked for a while
                self._save()
            except OSError:  # no descriptor: the caller stays in the backlog, so we would spin
                time.sleep(ANSWER_WAIT)
            else:
                with caller:
                    self._save()

    def _save(self) -> None:
        samples = total([self._inherited, self._own()])
        draft = self._file.with_suffix(".new")
        with contextlib.suppress(OSError):
            draft.write_text(json.dumps(samples))
            os.replace(draft, self._file)


def _load(file: Path) -> Samples:
    try:
        samples: Samples = json.loads(file.read_bytes())
    except (FileNotFoundError, ValueError):  # a first start, or somebody has cleaned up /tmp
        return {}
    return samples
