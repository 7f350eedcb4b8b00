"""Kept work through stops, kills and deploys, with real processes."""

import os
import re
import signal
import threading
import time
from pathlib import Path

import pytest

import fdcomm
from fdcomm.failover.entry import MOST_RUNS
from fdcomm.failover.folder import DefaultFolder

from ..commands.support import parse
from ..engines import count, counted
from ..support import (
    PATIENCE,
    PATIENT,
    Process,
    events,
    free_port,
    in_background,
    running,
    serving,
    streamed_text,
    text_of,
    until_error,
    wait_until,
)
from .support import Cycling, fickle

HERE = "tests.failover.test_restarts"


def once(request):
    """It may not run twice. For "fork" it starts a helper that outlives it, and says which."""
    if request.prompt == "fork" and (helper := os.fork()) == 0:
        time.sleep(PATIENCE)
        os._exit(0)
    if request.prompt == "fork":
        yield str(helper)
    yield from count(request)


def poison(request):
    if request.prompt == "poison":
        os.kill(os.getpid(), signal.SIGKILL)
    yield from count(request)


poison.capabilities = ["retries"]


def engine_process(address, folder, name, *flags):
    arguments = ("--bind", address, "--engine", f"{HERE}:{name}", "--store", folder, *flags)
    return Process("engine", *arguments).ready()


def test_after_kill_9_queued_work_runs_and_running_work_fails_after_all_that_was_seen(
    ipc, tmp_path
):
    flags = ("--max-batch", 1, "--step-ms", 2)
    with engine_process(ipc, tmp_path, "once", *flags) as process, fdcomm.Client(ipc) as client:
        stream = client.generate("fork", resumable=True)
        seen = [next(stream) for _ in range(5)]
        queued = [client.submit(f"{n}-", max_tokens=3) for n in range(10)]
        process.kill()
    try:
        with running(count, f"{ipc}2", store=tmp_path), fdcomm.Client(f"{ipc}2") as client:
            for n, request_id in enumerate(queued):
                assert text_of(client.attach(request_id)) == counted(f"{n}-", 3)
            again = client.attach(stream.id)
            assert [next(again) for _ in seen] == seen
            assert until_error(again, fdcomm.Unavailable, "'retries'").code == "engine_lost"
    finally:
        os.kill(int(seen[0].text), signal.SIGKILL)


@pytest.mark.parametrize("hold_at", [3, 5], ids=["in a character", "in a stop string"])
def test_a_run_that_a_stop_cut_short_goes_on_and_its_event_ids_stay_valid(ipc, tmp_path, hold_at):
    body = {"prompt": "a", "max_tokens": 12, "seed": 0, "stop": "<end>", "stream": True}
    with fdcomm.Server(ipc, store=tmp_path) as server, fdcomm.Client(ipc) as client:
        runner = fdcomm.Runner(server, Cycling())
        run = in_background(runner.run)
        with serving(fdcomm.Pipeline(client)) as http:
            whole = streamed_text(http.stream(**body))
            kept = {**body, "resumable": True, "hold_at": hold_at}
            with http.open("POST", "/v1/completions", kept) as response:
                stream = events(response)
                before = [next(stream) for _ in range(hold_at)]
                runner.stop()
                *more, (_, ending) = stream
        run.result(PATIENCE)
    assert not more and ending["error"]["code"] == "unavailable"
    last_id, last = before[-1]
    client = fdcomm.Client(ipc)
    with running(Cycling(), ipc, store=tmp_path), client, serving(fdcomm.Pipeline(client)) as http:
        resumed = http.open("GET", f"/v1/streams/{last['id']}", None, {"Last-Event-ID": last_id})
        assert streamed_text(data for _, data in [*before, *events(resumed)]) == whole


def run_until_stopped(address, folder, function, request_id, **fields):
    """One engine's life: it starts or adopts the request, and stops cleanly after an output."""
    with fdcomm.Server(address, store=folder) as server, fdcomm.Client(address) as client:
        runner = fdcomm.Runner(server, function, step_ms=2)
        run = in_background(runner.run)
        if fields:
            client.submit(id=request_id, **fields)
        try:
            with client.attach(request_id, client.status(request_id)["outputs"]) as stream:
                next(stream)
        finally:
            runner.stop()
            run.result(PATIENCE)


def test_clean_stops_use_up_no_runs_and_every_run_has_the_same_seed(ipc, tmp_path):
    def seeded(request):
        while True:
            yield f"{request.seed} "

    seeded.capabilities = ["retries"]
    run_until_stopped(ipc, tmp_path, seeded, "long", prompt="a")
    for _ in range(MOST_RUNS + 1):
        run_until_stopped(ipc, tmp_path, seeded, "long")
    with running(seeded, ipc, store=tmp_path), fdcomm.Client(ipc) as client:
        assert next(client.attach("long")).text.strip().isdigit()


def test_a_run_that_differs_is_never_spliced_on(ipc, tmp_path):
    run_until_stopped(ipc, tmp_path, fickle, "long", prompt="a")
    with running(fickle, ipc, store=tmp_path), fdcomm.Client(ipc) as client:
        texts = set()
        with pytest.raises(fdcomm.Unavailable) as failure:
            for output in client.attach("long"):
                texts.add(output.text)
    assert (len(texts), failure.value.code) == (1, "retry_mismatch")


def test_a_request_that_kills_its_engine_gets_five_runs(ipc, tmp_path):
    with fdcomm.Server(ipc, store=tmp_path), fdcomm.Client(ipc) as client:
        request_id = client.submit("poison")
    for _ in range(MOST_RUNS):
        arguments = ("--bind", ipc, "--engine", f"{HERE}:poison", "--store", tmp_path)
        with Process("engine", *arguments) as process:
            assert process.wait() == -signal.SIGKILL
    with engine_process(ipc, tmp_path, "poison"), fdcomm.Client(ipc, **PATIENT) as client:
        until_error(client.attach(request_id), fdcomm.Unavailable, "5 runs at most")


def test_an_engine_takes_up_work_unasked_from_a_default_store_that_was_made_after_its_start(
    ipc, tmp_path
):
    folder = DefaultFolder(tmp_path / "store")
    with fdcomm.Server(f"{ipc}2", store=folder) as survivor:
        with fdcomm.Server(ipc, store=folder), fdcomm.Client(ipc) as client:
            assert not os.path.exists(folder)
            request_id = client.submit("a")
        assert survivor.receive(PATIENCE).id == request_id


# `serve`, with no flag for the store


def serve(port, *flags, **options):
    return Process("serve", "--port", port, "--engine", f"{HERE}:once", *flags, **options)


def start(http, text, tokens=3):
    body = {"input": text, "background": True, "max_output_tokens": tokens}
    status, response = http.call("POST", "/v1/responses", body)
    assert status == 200, response
    return response["id"]


def poll(http, response_id):
    status, response = http.call("GET", f"/v1/responses/{response_id}")
    assert status == 200, response
    return response


def tokens_at_the_end(http, response_id):
    wait_until(lambda: poll(http, response_id)["status"] not in ("queued", "in_progress"))
    response = poll(http, response_id)
    assert response["status"] == "incomplete", response  # which is how a token limit ends it
    return response["usage"]["output_tokens"]


def test_sigterm_lets_running_work_finish_and_leaves_queued_work_in_the_store():
    port = free_port()
    with serve(port, "--max-batch", 2, "--step-ms", 10) as process:
        http = process.http()
        folder = Path(process.wait_for("stored in (.*)")[1])
        assert not folder.exists(), "only kept work makes it"
        plain = {"prompt": "a", "max_tokens": 150, "stream": True}
        with http.open("POST", "/v1/completions", plain) as stream:
            running_id = start(http, "a", 100)
            queued_id = start(http, "b", 10_000)
            process.signal(signal.SIGTERM)
            assert list(events(stream))[-1][1] == "[DONE]"
        assert process.wait() == 0
    assert folder.stat().st_mode & 0o777 == 0o700
    with serve(port) as process:
        http = process.http()
        assert poll(http, running_id)["usage"]["output_tokens"] == 100
        assert tokens_at_the_end(http, queued_id) == 10_000


def test_nobody_notices_a_sighup():
    done = threading.Event()

    def submit_and_poll(http):
        ended = 0
        while not done.is_set():
            for response_id in [start(http, "a", 5) for _ in range(3)]:
                assert tokens_at_the_end(http, response_id) == 5
                ended += 1
        return ended

    with serve(free_port(), "--replicas", 2, "--max-batch", 1, "--step-ms", 5) as process:
        http = process.http()
        callers = [in_background(submit_and_poll, http) for _ in range(3)]
        try:
            process.signal(signal.SIGHUP)
            process.wait_for("every engine is replaced")
        finally:
            done.set()
        assert all(caller.result(PATIENCE) for caller in callers)


def test_a_state_folder_that_cannot_be_made_refuses_only_kept_work(tmp_path):
    (tmp_path / "home").touch()  # even root can make no folder under a file
    with serve(free_port(), env={"XDG_STATE_HOME": "", "HOME": str(tmp_path / "home")}) as process:
        http = process.http()
        assert http.complete(prompt="a")[0] == 200
        status, body = http.call("POST", "/v1/responses", {"input": "a", "background": True})
        assert status == 503 and "--store" in body["error"]["message"]
        assert str(tmp_path) not in str(body)
        assert http.call("GET", f"/v1/responses/resp_{'0' * 32}")[0] == 404


def folder_of(line):
    return parse(*line.split()).store


def test_the_default_folder_is_named_after_the_service(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_STATE_HOME", "/state")
    assert re.fullmatch("/state/fdcomm/[0-9a-f]{16}", folder_of("serve"))
    same = f"serve --engine {tmp_path}/m.py:m --engine-arg b=2 --engine-arg a=1 --workers 2"
    assert folder_of("serve --engine m.py:m --engine-arg a=1 --engine-arg b=2") == folder_of(same)
    others = ["", "--port 1", "--model m", "--corpus c", "--engine-arg a=1", "--engine m.py:m"]
    others += ["--engine m.py:n", "--engine a/m.py:m", "--engine m:m"]
    lines = [f"serve {flags}" for flags in others]
    lines += ["engine --bind ipc://a", "engine --bind ipc://b"]
    assert len(set(map(folder_of, lines))) == len(lines)
    for flags in ("--port 0", "--no-store", "--dialect fastdeploy"):
        assert folder_of(f"serve {flags}") is None
    monkeypatch.setenv("STATE_DIRECTORY", "/var/lib/a:/var/lib/b")
    assert folder_of("serve").startswith("/var/lib/a/")
    with pytest.raises(fdcomm.ConfigError, match="either"):
        folder_of("serve --store a --no-store")
