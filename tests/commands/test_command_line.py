"""The command line, as a user meets it."""

import os
import re
import shlex
import signal
import socket
import subprocess
import sys

import pytest

import fdcomm
from fdcomm.commands.flags import COMMANDS

from ..engines import count, counted
from ..support import ROOT, Process, events, free_port, running, streamed_text, wait_until
from .support import PARSER, serve, write_engine

VERSION = f"fdcomm {fdcomm.__version__}\n"
COUNT = "tests.engines:count"


def parser_says(capsys, *arguments):
    """For what the parser settles alone, which needs no process."""
    with pytest.raises(SystemExit) as caught:
        PARSER.parse_args(arguments)
    return caught.value.code, capsys.readouterr()


def run(*arguments, **options):
    with Process(*arguments, **options) as process:
        return process.wait(), process.output


def test_version_and_help(capsys):
    assert parser_says(capsys, "--version")[1].out == VERSION
    status, printed = parser_says(capsys, "--help")
    assert status == 0
    assert all(command in printed.out for command in COMMANDS)


@pytest.mark.parametrize(
    ("command", "shown", "hidden"),
    [
        ("serve", "--workers", "--bind"),
        ("engine", "--cache-bytes", "--max-concurrency"),
        ("http", "--max-concurrency", "--cache-bytes"),
        ("complete", "--max-tokens", "--port"),
        ("status", "--connect", "--dialect"),
    ],
)
def test_each_commands_help_shows_only_its_own_flags(capsys, command, shown, hidden):
    status, printed = parser_says(capsys, command, "--help")
    assert status == 0
    assert shown in printed.out
    assert hidden not in printed.out
    assert parser_says(capsys, command, "--version")[1].out == VERSION


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("", "COMMAND"),
        ("engine", "--bind"),
        ("serve --mode per-token", "per-token"),
        ("serve --prot 1", "--prot"),
        ("serve --engine-arg size", "KEY=VALUE"),
        ("serve --window 1.5", "--window"),
    ],
)
def test_bad_grammar_gives_one_line_and_status_2(capsys, line, cause):
    status, printed = parser_says(capsys, *line.split())
    assert status == 2
    assert cause in printed.err
    assert printed.err.count("\n") == 1


ENGINE = f"engine --engine {COUNT} --bind"


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("serve --port {taken}", "already in use"),
        ("serve --port 0 --engine {tmp}/raises.py:e", "ValueError: no weights here"),
        ("serve --port 0 --engine {tmp}/exits.py:e", "exited with status 3 before it was ready"),
        (ENGINE + " localhost:5555", "ipc://PATH or tcp://HOST:PORT"),
        ("http --port 0 --workers 2 --connect nonsense", "bad address 'nonsense'"),
        ("complete --connect tcp://127.0.0.1:{free} --connect-timeout 0.1 hi", "no engine is"),
    ],
)
def test_mistake_gives_one_clear_line_and_status_1(tmp_path, ipc_directory, line, cause):
    (tmp_path / "raises.py").write_text("raise ValueError('no weights\\nhere')")
    (tmp_path / "exits.py").write_text("raise SystemExit(3)")
    with socket.create_server(("127.0.0.1", free_port())) as taken:
        places = {"taken": taken.getsockname()[1], "free": free_port(), "tmp": tmp_path}
        words = [word.format(**places) for word in line.split()]
        status, output = run(*words, env={"TMPDIR": ipc_directory})
    assert status == 1
    assert re.fullmatch(f"fdcomm: .*{re.escape(cause)}.*\n", output)
    assert os.listdir(ipc_directory) == []


@pytest.mark.parametrize(
    ("flags", "env", "cause"),
    [
        (["--host", "0.0.0.0"], {}, "--allow-anyone"),
        (["--api-key", ""], {}, "empty"),
        ([], {"FDCOMM_API_KEY": ""}, "FDCOMM_API_KEY is empty"),
        (["--chat-template", "chatml"], {}, "names no file"),
        (["--max-batch", 0], {}, "max_batch must be 1 or more"),
    ],
)
def test_a_mistake_is_refused_before_the_model_loads(tmp_path, flags, env, cause):
    with serve(write_engine(tmp_path, "print('loading')"), *flags, env=env) as process:
        assert process.wait() == 1
        assert re.fullmatch(f"fdcomm: .*{cause}.*\n", process.output)


# complete


def test_complete_prints_the_text_in_the_mode_that_the_engine_has(ipc):
    with running(count, ipc, "per-step"):
        status, output = run("complete", "--connect", ipc, "--max-tokens", 3, "é")
    assert (status, output) == (0, counted("é", 3) + "\n")


def test_complete_puts_an_error_on_a_line_after_the_text_that_came(ipc):
    def engine(request):
        yield "so far"
        raise fdcomm.InvalidRequest("no further")

    with running(engine, ipc):
        assert run("complete", "--connect", ipc, "hello") == (1, "so far\nfdcomm: no further\n")


@pytest.mark.parametrize("how", ["SIGINT", "SIGTERM", "SIGPIPE"])
def test_complete_that_is_cut_short_aborts_its_request_and_says_nothing(ipc, how):
    number = getattr(signal, how)
    command = [sys.executable, "-m", "fdcomm", "complete", "--connect", ipc]
    command += ["--max-tokens", "1000000000", "x"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with running(count, ipc, step_ms=5, lease=600) as server:
        with subprocess.Popen(command, cwd=ROOT, **pipes) as process:
            assert process.stdout.read(3) == b"x0 "
            if how == "SIGPIPE":
                process.stdout.close()
            else:
                process.send_signal(number)
            assert process.stderr.read() == b""
            assert process.wait() == 128 + number
        wait_until(lambda: server.metrics()["fdcomm_requests_aborted_total"] == 1, "the abort")


# status


def test_status_lists_the_requests_oldest_first_and_shows_no_secret(ipc):
    with running(count, ipc, max_batch=1, step_ms=20), fdcomm.Client(ipc) as client:
        first = client.generate("private")
        next(first)
        second = client.submit("private")
        status, output = run("status", "--connect", ipc)
    assert status == 0
    heading, columns, *rows = output.splitlines()
    assert heading == f"{ipc}: per-worker, 1 running, 1 waiting"
    assert columns.split() == ["ID", "STATE", "AGE", "OUTPUTS"]
    assert [row.split()[:2] for row in rows] == [[first.id[:8], "running"], [second[:8], "queued"]]
    assert int(rows[0].split()[-1]) > 0
    assert rows[1].split()[-1] == "0"


def test_status_goes_on_past_an_engine_that_is_busy(ipc, tcp):
    with running(count, ipc, "per-step"), running(count, tcp), fdcomm.Client(ipc) as holder:
        holder.check()
        status, output = run("status", "--connect", ipc, "--connect", tcp)
    assert status == 1
    assert output.splitlines() == [
        f"{tcp}: per-worker, 0 running, 0 waiting",
        f"fdcomm: {ipc} is in per-step mode, and its one client is another",
    ]


# serve


@pytest.fixture(scope="module")
def served():
    """The output of `serve` with its defaults, with a trace and every import of both processes."""
    with Process("serve", "--port", 0, "--trace", env={"PYTHONVERBOSE": "1"}) as process:
        web = process.http()
        url, _, body = shlex.split(process.wait_for(r"curl -N (.*)\n")[1])
        with web.open("POST", url[len(web.url) :], body.encode()) as response:
            chunks = [data for _, data in events(response)]
        assert streamed_text(chunks)
        assert chunks[-1] == "[DONE]"
        assert web.complete(prompt="my-private-words")[0] == 200
        assert web.complete(prompt="my-private-words", logit_bias={"1": 5})[0] == 400
        assert web.call("POST", "/v1/completions", b'{"prompt": "my-private-words')[0] == 400
        assert web.call("GET", "/my-private-words")[0] == 404
        assert web.metrics()
        process.signal(signal.SIGTERM)
        assert process.wait() == 0
        return process.output


def test_serving_imports_only_the_standard_library_and_pyzmq_and_never_asyncio(served):
    imported = set(re.findall(r"import '([\w.]+)' #", served))
    assert {"fdcomm.engine.ngram", "fdcomm.web.server"} <= imported
    assert served.count("import 'fdcomm.cli' #") == 2  # so both processes are covered
    assert not [name for name in imported if "asyncio" in name]

    # pyzmq's own imports, and those of this environment's .pth files, come anyway.
    _, bare = run("-v", "-c", "import zmq", program=[sys.executable])
    anyway = set(re.findall(r"import '(\w+)", bare))
    others = sorted({name.partition(".")[0] for name in imported} - anyway - {"fdcomm"})
    # With -S and -I, only the standard library is on the path.
    missing = f"[name for name in {others} if not importlib.util.find_spec(name)]"
    script = f"import importlib.util; print({missing})"
    assert run("-I", "-S", "-c", script, program=[sys.executable]) == (0, "[]\n")


def test_prompts_are_not_logged_even_in_a_trace(served):
    assert "submit" in served
    assert "private" not in served
