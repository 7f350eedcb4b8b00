"""The examples and the lessons run, and the tutorial's diagrams are theirs."""

import re
import runpy
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import zmq

import fdcomm

from ..engines import count, counted, shout
from ..support import Http, Process, running, streamed_text, text_of, wait_until
from .common import DOCS, EXAMPLES, IMPORTABLE, python

LESSONS = sorted(path.name for path in EXAMPLES.glob("lesson_*.py"))
DIAGRAMS = runpy.run_path(str(DOCS / "diagrams.py"))
TUTORIAL = (DOCS / "tutorial.md").read_text("utf-8")


def outline(diagram):
    """What doesn't depend on timing: the notes, and who sends what to whom, apart from syncs."""
    notes = re.findall(r"Note over .*?: (.*)", diagram.replace("<br>", " "))
    arrows = re.findall(r"(\w+)->>(\w+): (?!refuse|drop|bye)(\w+)", diagram)
    return [re.sub(r"[\d.]+", "N", note) for note in notes], set(arrows)


@pytest.mark.parametrize("lesson", LESSONS)
def test_a_lesson_shows_what_the_tutorial_draws_and_ends_with_an_exercise(lesson):
    result = python(EXAMPLES / lesson)
    assert "Traceback" not in result.stderr
    assert result.stdout.strip().split("\n\n")[-1].startswith("Exercise: ")
    (section,) = [each for each in TUTORIAL.split("\n## ") if f"](examples/{lesson})" in each]
    assert "The exercise's answer" in section
    if not DIAGRAMS["ARROW"].search(result.stdout):
        assert "```mermaid" not in section
        return
    drawn = DIAGRAMS["DIAGRAM"].search(section)[2]
    assert all(outline(drawn))
    assert outline(DIAGRAMS["mermaid"](result.stdout)) == outline(drawn), "run docs/diagrams.py"
    if "refuse" in result.stdout:  # the sync that has the right mode must not pass for a repeat
        assert result.stdout.partition("  status ")[0].count("  sync\n") >= 2


def test_the_existing_loop_streams_refuses_and_drops_what_is_given_up(ipc):
    loop = Process(ipc, program=(sys.executable, EXAMPLES / "existing_loop.py"), env=IMPORTABLE)
    with loop, fdcomm.Client(ipc) as client:
        loop.ready()
        long = client.generate("99999")
        assert next(long).text == "99999 "
        assert text_of(client.generate("3")) == "3 2 1 0 "
        reasons = [output.finish_reason for output in client.generate("9", max_tokens=2)]
        assert reasons == [None, "length"]
        assert text_of(client.generate("9", max_tokens=0)) == ""
        with pytest.raises(fdcomm.InvalidRequest, match="number"):
            client.generate("many").wait()
        long.close()
        wait_until(lambda: client.control("get_payload")["running"] == 0)
        loop.popen.terminate()
        assert loop.wait() == 0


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
    send = zmq.Socket.send

    def lossy(socket, frame, *arguments, **keywords):
        lost = {mark for mark in to_lose if mark in frame and b'"runs"' in frame}
        to_lose.difference_update(lost)
        if lost:  # the ROUTER has had the name already, so some frame must follow
            frame = b'{"to": "nobody"}'
        return send(socket, frame, *arguments, **keywords)

    monkeypatch.setattr(zmq.Socket, "send", lossy)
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
