"""The examples and the lessons run, and the tutorial's diagrams are theirs."""

import re
import runpy
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

import fdcomm
from fdcomm.transport import sockets

from ..engines import count, counted, shout
from ..support import Http, Process, running, streamed_text, text_of, wait_until
from .common import DOCS, EXAMPLES, IMPORTABLE, python

LESSONS = sorted(path.name for path in EXAMPLES.glob("lesson_*.py"))
DIAGRAMS = runpy.run_path(str(DOCS / "diagrams.py"))


def outline(diagram):
    """What doesn't depend on timing: the notes, and who sends what to whom, apart from the dotted syncs."""
    notes = [re.sub(r"[\d.]+", "N", note) for note in re.findall(r"Note over .*?: (.*)", diagram)]
    return notes, set(re.findall(r"(\w+)->>(\w+): (?!refuse|drop|bye)(\w+)", diagram))


@pytest.mark.parametrize("lesson", LESSONS)
def test_a_lesson_shows_what_the_tutorial_draws_and_ends_with_an_exercise(lesson):
    result = python(EXAMPLES / lesson)
    assert result.stderr == ""
    assert result.stdout.strip().split("\n\n")[-1].startswith("Exercise: ")
    drawn = dict(DIAGRAMS["DIAGRAM"].findall((DOCS / "tutorial.md").read_text("utf-8")))[
        f"examples/{lesson}"
    ]
    assert all(outline(drawn))
    assert outline(DIAGRAMS["mermaid"](result.stdout)) == outline(drawn), "run docs/diagrams.py"


def test_the_existing_loop_streams_refuses_and_drops_what_is_given_up(ipc):
    program = (sys.executable, EXAMPLES / "existing_loop.py")
    with Process(ipc, program=program, env=IMPORTABLE).ready() as process, fdcomm.Client(
        ipc
    ) as client:
        long = client.generate("99999")
        assert next(long).text == "99999 "
        assert text_of(client.generate("3")) == "3 2 1 0 "
        assert [output.finish_reason for output in client.generate("9", max_tokens=2)] == [
            None,
            "length",
        ]
        assert text_of(client.generate("9", max_tokens=0)) == ""
        with pytest.raises(fdcomm.InvalidRequest, match="number"):
            client.generate("many").wait()
        long.close()
        wait_until(lambda: client.control("get_payload")["running"] == 0)
        process.popen.terminate()
        assert process.wait() == 0


def test_the_flask_site_serves_from_two_preloaded_workers(ipc):
    pytest.importorskip("flask")
    pytest.importorskip("gunicorn")
    flags = ["--preload", "--workers", 2, "--threads", 8, "--bind", "127.0.0.1:0", "flask_site:app"]
    program, env = (sys.executable, "-m", "gunicorn"), {**IMPORTABLE, "ENGINE": ipc}
    with running(count, ipc, step_ms=1) as server, Process(
        *flags, program=program, cwd=EXAMPLES, env=env
    ) as gunicorn:
        http, workers = Http(int(gunicorn.wait_for(r"Listening at: http://\S+:(\d+)")[1])), set()

        def suggest(_):
            status, body = http.call("GET", "/suggest?text=a")
            assert (status, body["suggestion"]) == (200, counted("a", 8))
            workers.add(body["worker"])

        with ThreadPoolExecutor(12) as pool:
            wait_until(
                lambda: list(pool.map(suggest, range(12))) and len(workers) == 2,
                "both workers to answer",
            )
        assert streamed_text(
            http.stream("/llm/v1/completions", prompt="b", max_tokens=50)
        ) == counted("b", 50)

        with http.open(
            "POST", "/llm/v1/completions", {"prompt": "c", "max_tokens": 10**9, "stream": True}
        ) as endless:
            assert b"c0" in endless.readline()
        wait_until(
            lambda: server.metrics()["fdcomm_requests_aborted_total"] == 1,
            "the disconnect to abort it",
        )


def plain_client(address, prompt, status=0):
    return python("-I", EXAMPLES / "plain_client.py", address, prompt, status=status)


def test_the_plain_client_is_forty_lines_without_fdcomm():
    source = (EXAMPLES / "plain_client.py").read_text("utf-8")
    assert len(source.splitlines()) <= 40 and "fdcomm" not in source


@pytest.mark.parametrize("aggregate", [False, True])
def test_the_plain_client_reads_a_reply_of_several_windows(ipc, aggregate):
    with running(count, ipc, "per-query", aggregate=aggregate):
        assert plain_client(ipc, "é").stdout == counted("é", 1000)


def test_the_plain_client_recovers_lost_outputs_and_the_last_one(ipc, monkeypatch):
    to_lose, send = {b'"TWO "', b'"finish_reason":"stop"'}, sockets.Channel.send

    def lossy(channel, frame, to=None):
        lost = {mark for mark in to_lose if mark in frame and b'"runs"' in frame}
        to_lose.difference_update(lost)
        return bool(lost) or send(channel, frame, to)

    monkeypatch.setattr(sockets.Channel, "send", lossy)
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
