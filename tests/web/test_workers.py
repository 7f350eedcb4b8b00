"""What several workers share: the slots of max_concurrency, and their metrics."""

import math
import os
import signal
import subprocess
import sys
import tempfile

import pytest

import fdcomm
from fdcomm.commands.shared_metrics import SharedMetrics
from fdcomm.web.admission import Admission
from fdcomm.web.ledger import Ledger

from ..support import PATIENCE, ROOT, in_background, wait_until

SLOTS = 4

# It runs each line that it reads, and answers when that is done.
WORKER = f"""
import sys, threading, time
from fdcomm.web.admission import Admission
from fdcomm.web.ledger import Ledger

admission = Admission({SLOTS}, -1)
admission.ledger = Ledger(int(sys.argv[1]), int(sys.argv[2]), 3)

def enter(count):
    for _ in range(count):
        admission.enter(lambda: True)

def keep_busy():
    while True:
        enter(1)
        time.sleep(0.001)
        admission.leave()

def stay_busy(callers):
    for _ in range(callers):
        threading.Thread(target=keep_busy, daemon=True).start()

for line in sys.stdin:
    exec(line)
    print("done", flush=True)
"""


class Worker(subprocess.Popen):
    def __init__(self, fd, row):
        command = [sys.executable, "-c", WORKER, str(fd), str(row)]
        pipe = subprocess.PIPE
        super().__init__(command, stdin=pipe, stdout=pipe, pass_fds=[fd], cwd=ROOT, text=True)

    def do(self, line):
        print(line, file=self.stdin, flush=True)
        assert self.stdout.readline() == "done\n"

    def __exit__(self, *details):
        self.kill()
        super().__exit__(*details)


@pytest.fixture
def ledger_fd():
    with tempfile.TemporaryFile() as file:
        yield file.fileno()


def ours(ledger_fd, longest_wait):
    admission = Admission(SLOTS, longest_wait)
    admission.ledger = Ledger(ledger_fd, 0, 3)
    return admission


def take_all_free(admission):
    """How many slots this worker holds once it is refused."""
    with pytest.raises(fdcomm.Overloaded):
        for _ in range(SLOTS + 1):
            admission.enter(lambda: True)
    return admission.admitted


def test_any_worker_may_take_every_free_slot_and_a_dead_workers_come_back(ledger_fd):
    admission = ours(ledger_fd, longest_wait=0)
    with Worker(ledger_fd, 1) as other:
        other.do("enter(3)")
        assert take_all_free(admission) == 1
        other.do("admission.leave()")
        other.send_signal(signal.SIGSTOP)  # a frozen worker keeps its slots, and blocks nobody
        os.waitpid(other.pid, os.WUNTRACED)
        assert take_all_free(admission) == 2
    assert take_all_free(admission) == SLOTS


def test_waiting_calls_get_the_slots_that_other_workers_free_or_die_with(ledger_fd):
    admission = ours(ledger_fd, longest_wait=-1)
    with Worker(ledger_fd, 1) as other:
        other.do(f"enter({SLOTS})")
        waiting = [in_background(admission.enter, lambda: True) for _ in range(3)]
        wait_until(lambda: len(admission.line) == 3)
        other.do("admission.leave()")
        wait_until(lambda: (admission.admitted, len(admission.line)) == (1, 2))
    for call in waiting:
        call.result(PATIENCE)
    assert admission.admitted == 3


def test_a_worker_whose_line_never_empties_does_not_starve_another(ledger_fd):
    admission = ours(ledger_fd, longest_wait=PATIENCE)
    with Worker(ledger_fd, 1) as other:
        other.do(f"stay_busy({4 * SLOTS})")
        other.do("while not admission.line: time.sleep(0.001)")
        for _ in range(SLOTS):
            admission.enter(lambda: True)
        other.do("assert admission.admitted == 0")


def test_a_replacement_starts_with_an_empty_row(ledger_fd):
    Ledger(ledger_fd, 1, 3).write(SLOTS, math.inf)
    with Worker(ledger_fd, 1) as replacement:
        replacement.do("pass")
        assert take_all_free(ours(ledger_fd, longest_wait=0)) == SLOTS


def test_a_workers_replacement_inherits_its_counters_but_not_its_gauges(ipc_directory):
    def worker(slot, count):
        return SharedMetrics(ipc_directory, slot, lambda: {"a_total": count, "busy": count})

    assert worker(0, 1).samples() == {"a_total": 1, "busy": 1}
    assert worker(1, 10).samples() == {"a_total": 11, "busy": 11}
    assert worker(1, 100).samples() == {"a_total": 111, "busy": 101}
