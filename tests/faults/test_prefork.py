"""A process for each job, as the recipe in docs/vendoring.md has it.

A pool's processes end with `os._exit`, and say no goodbye. Newer Pythons run `atexit` first, so
there they do, but the pool may kill one as it closes.
"""

import re
import signal
import socket

import pytest

from ..support import PATIENCE, ROOT, tcp_address, wait_until
from . import proc
from .rig import SOAK, assert_serves

JOBS = """
from tests.engines import counted

assert complete("parent") == counted("parent", 8)  # the client is in use before the first fork
prompts = [f"job{{number}}-" for number in range({jobs})]
assert complete_all(prompts) == [counted(prompt, 8) for prompt in prompts]
assert complete("parent") == counted("parent", 8)
"""

FROZEN_AT_GOODBYE = """
import threading

is_closing = False

def freeze_at_goodbye(line):
    if is_closing and "  bye" in line:
        print("frozen", flush=True)
        threading.Event().wait()

client = fdcomm.Client({address!r}, trace=freeze_at_goodbye)
client.check()
is_closing = True
client.close()
threading.Event().wait()
"""


def recipe(address):
    section = (ROOT / "docs/vendoring.md").read_text("utf-8").partition("## Prefork workers")[2]
    code = re.search(r"```python\n(.*?)```", section, re.DOTALL)[1]
    return code.replace("ipc://~/.fdcomm-engine", address)


@pytest.mark.parametrize(
    ("mode", "kind", "full_size"),
    [("per-query", "ipc", 5000), ("per-worker", "ipc", 5000), ("per-worker", "tcp", 600)],
)
def test_jobs_that_each_have_a_process_leave_no_place_taken_and_no_file(rig, kind, full_size):
    if kind == "tcp":
        rig.address = tcp_address()
    rig.shrink(max_clients=12)
    jobs = rig.size(20, full_size)
    # With so long a lease, it is not the lease that frees the places.
    engine = rig.engine("--step-ms", 0, *([] if SOAK else ["--lease", 600]))
    files = rig.files()
    descriptors = len(proc.descriptors(engine.pid))

    pool = rig.script(recipe(rig.address) + JOBS.format(jobs=jobs))
    assert pool.wait(PATIENCE + jobs / 10) == 0
    assert pool.output == ""
    assert len(set(rig.journal("added"))) == jobs + 1
    rig.record("total of jobs, each in a process of its own", jobs)

    wait_until(lambda: rig.files() == files, "the jobs' files to go")
    if kind == "ipc":  # over TCP a link may come back, so its socket stays until room is needed
        wait_until(lambda: len(proc.descriptors(engine.pid)) <= descriptors, "descriptors to go")
    assert_serves(rig.client())


@pytest.mark.parametrize("mode", ["per-worker"])
def test_a_client_that_is_killed_just_after_its_goodbye_leaves_no_file(rig):
    rig.engine("--lease", 600)
    observer = rig.client()
    observer.check()
    files = rig.files()

    job = rig.script(FROZEN_AT_GOODBYE.format(address=rig.address))
    job.wait_for("frozen")
    wait_until(lambda: observer.control("get_payload")["clients"] == 1, "the goodbye to arrive")
    job.kill()
    assert rig.files() == files


@pytest.mark.parametrize("mode", ["per-worker"])
def test_a_stopping_engine_removes_the_files_of_dead_clients_that_it_does_not_know(rig):
    first_engine = rig.engine("--lease", 600)
    files = rig.files()
    job = rig.script("for _ in client.generate('orphan'): pass")
    rig.wait_for("added", "orphan")
    job.kill()
    first_engine.kill()
    assert len(rig.files()) == len(files) + 1

    (rig.directory / "engine.r00000000").write_text("not a socket")
    with socket.socket(socket.AF_UNIX) as living_client:
        living_client.bind(str(rig.directory / "engine.r11111111"))
        living_client.listen()
        second_engine = rig.engine()
        second_engine.signal(signal.SIGTERM)
        assert second_engine.wait() == 0
    assert rig.files() == ["engine.r00000000", "engine.r11111111"]
