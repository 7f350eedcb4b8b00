"""How streams, clients and servers end, and what may outlive what."""

import gc
import os
import shutil
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import fdcomm
from fdcomm import Output

from ..engines import count, counted
from ..support import PATIENCE, PATIENT, Process, running, text_of, wait_until


@pytest.mark.parametrize("unread", [0, 1])
def test_a_stream_that_another_thread_closes_does_not_look_complete(ipc, unread):
    with fdcomm.Server(ipc) as server, fdcomm.Client(ipc, **PATIENT) as client, ThreadPoolExecutor(
        1
    ) as pool:
        stream = client.generate("p")
        server.send([Output(server.receive(PATIENCE).id, "t")] * (1 + unread))
        next(stream)
        reading = pool.submit(list, stream)
        stream.close()
        pytest.raises(fdcomm.Aborted, reading.result)


def test_a_request_object_is_checked_like_any_other(ipc):
    with running(count, ipc), fdcomm.Client(ipc, **PATIENT) as client:
        pytest.raises(fdcomm.InvalidRequest, client.generate, fdcomm.Request(id="x" * 300))
        assert text_of(client.generate(fdcomm.Request(prompt="p", stop="p2"))) == "p0 p1 "


def test_a_request_waits_for_the_next_engine_after_one_has_drained_and_its_directory_is_gone(
    ipc, ipc_directory, mode
):
    with fdcomm.Client(ipc, **PATIENT) as client:
        with running(count, ipc, mode) as server:
            client.check()
            server.drain()
            pytest.raises(fdcomm.Unavailable, lambda: client.generate("p").wait())
        shutil.rmtree(ipc_directory)
        os.mkdir(ipc_directory)
        wait_until(
            lambda: isinstance(pytest.raises(fdcomm.Error, client.check, 0).value, fdcomm.Timeout)
        )
        with running(count, ipc, mode):
            assert text_of(client.generate("p", max_tokens=2)) == "p0 p1 "


@pytest.mark.parametrize("fault, words", [("abort", "can't wait"), ("exit", "SystemExit")])
def test_a_callback_that_would_stop_the_clients_thread_fails_alone(ipc, fault, words):
    with running(count, ipc, step_ms=1) as server, fdcomm.Client(ipc, **PATIENT) as client:
        faults = {"abort": lambda outputs: client.abort(outputs[0].request_id), "exit": sys.exit}
        with pytest.raises(fdcomm.Aborted, match=words):
            client.generate("p", on_outputs=faults[fault]).wait()
        server.register("exit", sys.exit)
        pytest.raises(fdcomm.EngineError, client.control, "exit")
        assert text_of(client.generate("p", max_tokens=2)) == "p0 p1 "


def test_an_engine_that_exits_tells_its_readers(ipc):
    with fdcomm.Server(ipc) as server, fdcomm.Client(ipc, **PATIENT) as client:
        stream = client.generate("p")
        pytest.raises(SystemExit, fdcomm.Runner(server, lambda request: map(sys.exit, [1])).run)
        pytest.raises(fdcomm.Unavailable, stream.wait)


def test_a_client_that_could_not_take_the_engines_largest_output_is_told(ipc):
    with fdcomm.Server(ipc, message_bytes=2**26), fdcomm.Client(ipc, **PATIENT) as client:  # noqa: SIM117
        with pytest.raises(fdcomm.ConfigError, match="message_bytes is 67108864"):
            client.generate("p")


def test_a_kept_result_does_not_expire_under_its_reader(ipc):
    with running(count, ipc, result_ttl=0) as server, fdcomm.Client(
        ipc, window=4, **PATIENT
    ) as client:
        stream = client.generate("p", max_tokens=50, resumable=True)
        wait_until(lambda: client.status(stream.id)["state"] == "finished")
        client.submit("later, and unread", max_tokens=1)
        wait_until(lambda: server.metrics()["fdcomm_results_expired_total"] == 1)
        assert text_of(stream) == counted("p", 50)
        wait_until(lambda: server.metrics()["fdcomm_cached_requests"] == 0)


def test_a_client_that_is_dropped_finishes_its_streams_and_then_lets_go(ipc):
    with running(count, ipc, "per-step", step_ms=5) as server:
        before = set(threading.enumerate())
        stream = fdcomm.Client(ipc, sync_interval=0.01, **PATIENT).generate("p", max_tokens=20)
        new_threads = set(threading.enumerate()) - before  # the runner's watchdog may be among them
        (thread,) = [each for each in new_threads if each.name == "fdcomm-client"]
        gc.collect()
        assert text_of(stream) == counted("p", 20)
        del stream
        gc.collect()
        wait_until(lambda: not thread.is_alive(), "its thread to end")
        wait_until(lambda: server._payload()["clients"] == 0)


FORKING_ENGINE = """
import fdcomm, os, sys
server = fdcomm.Server(sys.argv[1])
if os.fork():
    os._exit(0)
try:
    server.drain()
except fdcomm.Closed:
    try:
        server.receive(float("inf"))
    except fdcomm.Closed as error:
        print(error, flush=True)
open(sys.argv[2]).read()
"""


def test_a_forked_child_can_neither_use_its_parents_server_nor_keep_its_address(ipc, tmp_path):
    os.mkfifo(tmp_path / "leash")
    with Process(ipc, tmp_path / "leash", program=[sys.executable, "-c", FORKING_ENGINE]) as parent:  # noqa: SIM117
        with open(tmp_path / "leash", "w"):
            assert parent.wait() == 0 and "forked child" in parent.output
            with running(count, ipc), fdcomm.Client(ipc, **PATIENT) as client:
                assert text_of(client.generate("p", max_tokens=1)) == "p0 "


def test_ends_that_are_never_closed_leave_no_file(ipc, ipc_directory):
    code = """
import fdcomm, sys
server = fdcomm.Server(sys.argv[1])
client = fdcomm.Client(sys.argv[1])
client.check()
"""
    with Process(ipc, program=[sys.executable, "-c", code]) as process:
        assert (process.wait(), process.output, os.listdir(ipc_directory)) == (0, "", [])
