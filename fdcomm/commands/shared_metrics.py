"""Metrics that add up over the workers of one endpoint, whichever of them is asked.

Each worker keeps its samples in a file of a shared directory, and a scrape sums the files. A file's
counters only grow, and a worker's replacement starts from them, so the sums only grow.

A thread in each worker saves its metrics, and so does a scrape. `_lock` guards the worker's file.
"""

from __future__ import annotations

import contextlib
import json
import os
import threading
import time
from pathlib import Path
from typing import Callable

from ..metrics import Samples, family, total

SAVE_INTERVAL = 1.0  # seconds: how old another worker's share of a scrape may be


class SharedMetrics:
    def __init__(self, directory: str, slot: int, own: Callable[[], Samples]) -> None:
        self._directory = Path(directory)
        self._file = self._directory / f"worker{slot}.json"
        self._own = own
        self._lock = threading.Lock()
        self._inherited = {
            name: value for name, value in _load(self._file).items() if family(name)[1] != "gauge"
        }
        self._saved: Samples = {}

    def samples(self) -> Samples:
        self._save()
        # In a fixed order, since the same floats added in another could give a smaller sum.
        files = sorted(self._directory.glob("worker*.json"))
        return total(_load(file) for file in files)

    def keep_saving(self) -> None:
        while True:
            self._save()
            time.sleep(SAVE_INTERVAL)

    def _save(self) -> None:
        with self._lock, contextlib.suppress(OSError):  # a full disk: the last file has to do
            samples = total([self._inherited, self._own()])
            if samples != self._saved:
                draft = self._file.with_suffix(".new")
                draft.write_text(json.dumps(samples))
                os.replace(draft, self._file)
                self._saved = samples


def _load(file: Path) -> Samples:
    try:
        samples: Samples = json.loads(file.read_bytes())
    except (FileNotFoundError, ValueError):  # a first start, or somebody has cleaned up /tmp
        return {}
    return samples
