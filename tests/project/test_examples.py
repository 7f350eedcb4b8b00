"""The examples run."""

import runpy
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

import fdcomm
from fdcomm.transport.modes import ResultSockets

from ..engines import count, counted, shout
from ..outputs import merged
from ..support import (
    Http,
    Process,
    in_background,
    running,
    serving,
    streamed_text,
    tcp_address,
    text_of,
    until_error,
    wait_until,
)
from .common import EXAMPLES, IMPORTABLE, python


@pytest.fixture(scope="module")
def loop():
    """A client of the example with a loop of its own."""
    address = tcp_address()
    process = Process(
        address, program=(sys.executable, EXAMPLES / "existing_loop.py"), env=IMPORTABLE
    )
    with process, fdcomm.Client(address) as client:
        process.ready()
        yield client
        process.popen.terminate()
        assert process.wait() == 0


@pytest.mark.parametrize(
    "fields, text, reason, tokens",
    [
        ({}, "4 3 2 1 0 ", "stop", 5),
        ({"max_tokens": 2}, "4 3 ", "length", 2),
        ({"max_tokens": 0}, "", "length", 0),
        ({"stop": ["0", " 2 1"]}, "4 3", "stop", 4),
        ({"stop": "3 never", "max_tokens": 2}, "4 3 ", "length", 2),
        ({"echo": True, "max_tokens": 1}, "44 ", "length", 1),
        ({"stride": 2}, "4 2 0 ", "stop", 3),
    ],
)
def test_the_existing_loop_obeys_a_requests_fields(loop, fields, text, reason, tokens):
    with serving(fdcomm.Pipeline(loop)) as http:
        _, body = http.complete(prompt="4", **fields)
    [choice] = body["choices"]
    assert (choice["text"], choice["finish_reason"]) == (text, reason)
    assert body["usage"]["completion_tokens"] == tokens


@pytest.mark.parametrize(
    "fields", [{"response_format": {"type": "json_object"}}, {"prompt": "many"}, {"stride": 0}]
)
def test_what_the_existing_loop_cannot_do_is_refused(loop, fields):
    with serving(fdcomm.Pipeline(loop)) as http:
        status, body = http.complete(**{"prompt": "4", **fields})
    assert (status, [body["error"]["param"]]) == (400, list(fields))


def test_the_existing_loop_drops_what_is_given_up(loop):
    with loop.generate("99999") as stream:
        assert next(stream).text == "99999 "
    wait_until(lambda: loop.control("get_payload")["running"] == 0)


def test_the_existing_loop_logs_an_exception_and_tells_callers_nothing_of_it(ipc, caplog):
    example = runpy.run_path(str(EXAMPLES / "existing_loop.py"))

    class Broken(example["Countdown"]):
        def step(self):
            if self.jobs:
                raise RuntimeError("the password")
            return []

    with fdcomm.Server(ipc) as server, fdcomm.Client(ipc) as client:
        in_background(example["serve"], server, Broken())
        for _ in range(2):
            assert "password" not in str(until_error(client.generate("3"), fdcomm.EngineError))
    assert "the password" in caplog.text


def test_the_tool_engine_calls_a_tool_and_reads_its_result(ipc):
    weather = runpy.run_path(str(EXAMPLES / "tool_engine.py"))["weather"]
    tools = [{"type": "function", "function": {"name": "forecast"}}]
    question = [{"role": "user", "content": "What is the weather in Paris?"}]
    result = [*question, {"role": "tool", "content": "sunny"}]
    with running(weather, ipc), fdcomm.Client(ipc) as client:
        outputs = list(client.generate(messages=question, tools=tools, stop="never"))
        assert text_of(client.generate(messages=result, tools=tools)) == "The weather is sunny"
        forbidden = client.generate(messages=question, tools=tools, tool_choice="none")
        assert "no tool" in text_of(forbidden)
    whole = merged(outputs)
    [call] = whole.tool_calls
    assert call["function"] == {"name": "forecast", "arguments": '{"city": "Paris"}'}
    assert whole.finish_reason == "tool_calls"
    assert whole.usage["completion_tokens"] == 4


def flask_site(address):
    flags = ["--preload", "--workers", 2, "--threads", 8, "--bind", "127.0.0.1:0", "flask_site:app"]
    program = (sys.executable, "-m", "gunicorn")
    return Process(*flags, program=program, cwd=EXAMPLES, env={**IMPORTABLE, "ENGINE": address})


def test_the_flask_site_serves_from_two_preloaded_workers(ipc):
    pytest.importorskip("flask")
    pytest.importorskip("gunicorn")
    with running(count, ipc, step_ms=1) as server, flask_site(ipc) as gunicorn:
        http = Http(int(gunicorn.wait_for(r"Listening at: http://\S+:(\d+)")[1]))
        workers = set()

        def suggest(_):
            status, body = http.call("GET", "/suggest?text=a")
            assert (status, body["suggestion"]) == (200, counted("a", 8))
            return body["worker"]

        def both_have_answered():
            with ThreadPoolExecutor(12) as pool:
                workers.update(pool.map(suggest, range(12)))
            return len(workers) == 2

        wait_until(both_have_answered, "both workers to answer")
        chunks = http.stream("/llm/v1/completions", prompt="b", max_tokens=50)
        assert streamed_text(chunks) == counted("b", 50)

        endless = {"prompt": "c", "max_tokens": 10**9, "stream": True}
        with http.open("POST", "/llm/v1/completions", endless) as response:
            assert b"c0" in response.readline()
        wait_until(lambda: server.metrics()["fdcomm_requests_aborted_total"] == 1, "the abort")


def plain_client(address, prompt, status=0):
    return python("-I", EXAMPLES / "plain_client.py", address, prompt, status=status)


def test_the_plain_client_does_without_fdcomm():
    assert "fdcomm" not in (EXAMPLES / "plain_client.py").read_text("utf-8")


@pytest.mark.parametrize("aggregate", [False, True])
def test_the_plain_client_reads_a_reply_of_several_windows(ipc, aggregate):
    with running(count, ipc, "per-query", aggregate=aggregate):
        assert plain_client(ipc, "é").stdout == counted("é", 1000)


def test_the_plain_client_recovers_lost_outputs_and_the_last_one(ipc, monkeypatch):
    to_lose = {b'"TWO "', b'"finish_reason":"stop"'}
    route = ResultSockets.route

    def lossy(sockets, name, frames):
        lost = {mark for mark in to_lose if mark in frames[0] and b'"runs"' in frames[0]}
        to_lose.difference_update(lost)
        return bool(lost) or route(sockets, name, frames)

    monkeypatch.setattr(ResultSockets, "route", lossy)
    with running(shout, ipc, "per-query"):
        assert plain_client(ipc, "one two three").stdout == "ONE TWO THREE "
    assert not to_lose


def test_the_plain_client_reports_refusals_and_failures(ipc):
    def failing(request):
        yield "so far"
        raise fdcomm.InvalidRequest("no further")

    with running(failing, ipc, "per-query"):
        result = plain_client(ipc, "x", status=1)
        assert (result.stdout, result.stderr) == ("so far", "no further\n")
    with running(failing, ipc, "per-worker"):
        assert "mode is per-worker" in plain_client(ipc, "x", status=1).stderr
