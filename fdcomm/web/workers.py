"""Metrics that add up over several workers, whichever of them is asked.

Each worker keeps its samples in a file of a shared directory. A scrape asks every worker to save, and
then sums the files. As a file's counters only grow, and a worker's replacement starts from them, so
do the sums. One thread in each worker does the saving, and alone writes that worker's file.
"""

from __future__ import annotations

import contextlib
import json
import os
import socket
import threading
from pathlib import Path
from typing import Callable

from ..metrics import Samples, family, total

SAVE_INTERVAL = 5.0  # seconds: the most counting that a killed worker takes with it
ANSWER_WAIT = 0.5  # seconds, after which a worker's last file has to do


class SharedMetrics:
    def __init__(self, directory: str, slot: int, own: Callable[[], Samples]) -> None:
        self._directory = Path(directory)
        self._file = self._directory / f"worker{slot}.json"
        self._own = own
        last = json.loads(self._file.read_text()) if self._file.exists() else {}
        self._inherited = {
            name: value for name, value in last.items() if family(name)[1] != "gauge"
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
        files = sorted(
            self._directory.glob("worker*.json")
        )  # floats added in another order could step back
        return total(json.loads(file.read_text()) for file in files)

    def _answer(self) -> None:
        while True:
            caller = None
            with contextlib.suppress(OSError):
                caller, _ = self._bell.accept()
            with contextlib.suppress(OSError):
                draft = self._file.with_suffix(".new")
                draft.write_text(json.dumps(total([self._inherited, self._own()])))
                os.replace(draft, self._file)
            if caller is not None:
                caller.close()
