"""`serve` stays in charge, whatever its engine does."""

import os
import re
import shutil
import signal
import tempfile
import time
from argparse import Namespace
from pathlib import Path

import pytest

from fdcomm import Client
from fdcomm.commands.child import Child
from fdcomm.commands.directory import is_intact, private_directory

from ..faults import proc
from ..support import PATIENCE, Process, freeze, in_background, text_of, wait_until
from .support import OBEDIENT, answer, answer_when_back, engine_pids, serve, write_engine

NEVER_ENDS = """
    import threading
    threading.Thread(target=threading.Event().wait).start()
"""


def wait_for_new_engine(process, web, after):
    """Returns its process id, once it answers."""
    wait_until(lambda: engine_pids(process)[-1] != after, "a new engine")
    pid = engine_pids(process)[-1]
    assert answer_when_back(web).endswith(f" {pid}")
    return pid


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    """One `serve`, which every test leaves with a working engine."""
    engine = write_engine(tmp_path_factory.mktemp("engine"), OBEDIENT)
    flags = ["--restart-unhealthy", "200ms", "--stall-timeout", "1s", "--drain-timeout", 0]
    with serve(engine, *flags) as process:
        yield process, process.http()


@pytest.fixture(scope="module")
def with_workers(tmp_path_factory):
    engine = write_engine(tmp_path_factory.mktemp("engine"), OBEDIENT, NEVER_ENDS)
    flags = ["--restart-unhealthy", "100ms", "--workers", 2, "--threads", 2, "--grace", 2]
    with serve(engine, *flags) as process:
        yield process, process.http()


def test_a_crash_logs_its_stack(served):
    process, web = served
    pid = engine_pids(process)[-1]
    before = len(process.output)
    assert answer(web, "crash") is None
    wait_for_new_engine(process, web, after=pid)
    log = process.output[before:]
    assert re.search(r'Segmentation fault.*model.py", line \d+ in crash_here', log, re.DOTALL)
    assert "was killed by signal 11, and restarts" in log


def test_an_exit_is_seen_though_a_thread_lives_on(served):
    process, web = served
    pid = engine_pids(process)[-1]
    assert answer(web, "exit") is None
    wait_for_new_engine(process, web, after=pid)
    assert "the engine exited with status 7" in process.output


def test_a_child_that_can_not_be_started_counts_as_dead(tmp_path):
    child = Child("engine", "engine", Namespace(directory=tmp_path / "missing"))
    assert child.poll() == 1
    assert child.said["failure"] == "can't start the engine: No such file or directory"


HAS_HELPERS_AND_AN_EVENT_LOOP = """
    import asyncio, multiprocessing, signal, time

    async def listen():
        asyncio.get_running_loop().add_signal_handler(signal.SIGUSR1, print)

    def model(request):
        for _ in range(5):
            helper = multiprocessing.get_context("fork").Process(target=time.sleep, args=[60])
            helper.start()
            helper.terminate()
            helper.join()
            yield f"{helper.exitcode} "
        asyncio.run(listen())
"""


def test_an_engine_hears_its_own_sigterm_and_not_that_of_a_helper(tmp_path, ipc):
    engine = write_engine(tmp_path, HAS_HELPERS_AND_AN_EVENT_LOOP)
    with Process("engine", "--bind", ipc, "--engine", engine) as process:
        process.ready()
        with Client(ipc, connect_timeout=PATIENCE) as client:
            for _ in range(2):
                assert text_of(client.generate("hello")) == f"{-signal.SIGTERM} " * 5
        process.signal(signal.SIGTERM)
        assert process.wait() == 0


@pytest.mark.parametrize("illness", ["stalled", "frozen"])
def test_an_unhealthy_engine_is_replaced(served, illness):
    process, web = served
    pid = engine_pids(process)[-1]
    before = len(process.output)
    if illness == "stalled":
        assert answer(web, "block") is None
    else:
        freeze(pid)
    wait_for_new_engine(process, web, after=pid)
    assert f"has been {illness} for" in process.output[before:]
    assert not proc.is_alive(pid)


def test_a_failing_engine_is_replaced_only_when_it_has_no_request_open(with_workers, tmp_path):
    process, web = with_workers
    pid = engine_pids(process)[-1]
    gate = tmp_path / "gate"
    slow = in_background(answer, web, f"wait for {gate}")
    wait_until(lambda: web.metrics()["fdcomm_requests_running"], "the engine to have it")
    for _ in range(20):
        assert answer(web, "raise") is None
    began = time.monotonic()
    while time.monotonic() < began + 2:  # well beyond --restart-unhealthy
        assert web.complete(prompt="raise")[0] == 500, "it must go on taking calls"
    gate.touch()
    assert slow.result(PATIENCE).endswith(f" {pid}")
    for _ in range(20):
        assert answer(web, "raise") is None
    wait_for_new_engine(process, web, after=pid)


def remove_its_sockets(directory):
    for path in directory.iterdir():
        if path.is_socket():
            path.unlink()


def open_it_to_all(directory):
    directory.chmod(0o777)


@pytest.mark.parametrize("damage", [shutil.rmtree, remove_its_sockets, open_it_to_all])
def test_damage_to_the_private_directory_is_noticed(monkeypatch, ipc_directory, damage):
    monkeypatch.setattr(tempfile, "tempdir", ipc_directory)
    with private_directory() as directory:
        assert is_intact(directory)
        damage(Path(directory))
        assert not is_intact(directory)


def test_workers_follow_to_a_new_private_directory(with_workers):
    process, web = with_workers

    def directory():
        return Path(re.findall(r"is ready at ipc://(\S+)/", process.output)[-1])

    old = directory()
    pid = engine_pids(process)[-1]
    shutil.rmtree(old)
    os.kill(pid, signal.SIGKILL)
    wait_for_new_engine(process, web, after=pid)
    assert not old.exists()
    assert directory().stat().st_mode & 0o777 == 0o700


def test_a_failure_to_load_is_seen_though_a_thread_lives_on(tmp_path, ipc):
    engine = write_engine(tmp_path, NEVER_ENDS, "raise OSError('no GPU')")
    with Process("engine", "--bind", ipc, "--engine", engine) as process:
        assert process.wait() == 1
        last_line = process.output.splitlines()[-1]
    assert last_line.endswith(f"no GPU ({tmp_path}/model.py, line 4)")


STARTS_A_HELPER = """
    import subprocess
    helper = subprocess.Popen(["sh", "-c", "trap '' TERM; echo helper $$.; exec sleep 60"])
"""


@pytest.mark.parametrize("moment", ["loading", "serving"])
def test_no_helper_outlives_a_killed_serve(tmp_path, ipc_directory, moment):
    rest = OBEDIENT if moment == "serving" else "helper.wait()"
    engine = write_engine(tmp_path, STARTS_A_HELPER, rest)
    with serve(engine, env={"TMPDIR": ipc_directory}) as process:
        helper = int(process.wait_for(r"helper (\d+)\.")[1])
        if moment == "serving":
            process.http()
        process.signal(signal.SIGKILL)
        wait_until(lambda: not proc.is_alive(helper), "the helper to end")
    assert os.listdir(ipc_directory) == []
