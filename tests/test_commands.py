"""The command line, as a user meets it."""

import json
import os
import re
import shlex
import signal
import socket
import subprocess
import sys
import tempfile

import pytest

import fdcomm
from fdcomm.commands.flags import COMMANDS, make_parser

from .engines import count, counted
from .support import ROOT, Process, free_port, running, streamed_text, wait_until


def answer(capsys, *arguments):
    """For what the parser settles alone, which needs no process."""
    with pytest.raises(SystemExit) as exit:
        make_parser([]).parse_args(arguments)
    return exit.value.code, capsys.readouterr()


def run(*arguments, **options):
    with Process(*arguments, **options) as process:
        return process.wait(), process.output


def test_version_and_help():
    assert run("--version") == (0, f"fdcomm {fdcomm.__version__}\n")
    status, output = run("--help")
    assert status == 0 and all(command in output for command in COMMANDS)


@pytest.mark.parametrize(
    ("command", "shown", "hidden"),
    [
        ("serve", "--workers", "--bind"),
        ("engine", "--cache-bytes", "--max-concurrency"),
        ("http", "--max-concurrency", "--cache-bytes"),
        ("complete", "--max-tokens", "--port"),
    ],
)
def test_each_commands_help_shows_only_its_own_flags(capsys, command, shown, hidden):
    status, printed = answer(capsys, command, "--help")
    assert status == 0 and shown in printed.out and hidden not in printed.out
    assert answer(capsys, command, "--version")[1].out == f"fdcomm {fdcomm.__version__}\n"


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
    status, printed = answer(capsys, *line.split())
    assert status == 2 and cause in printed.err and printed.err.count("\n") == 1


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("serve --port {taken}", "already in use"),
        ("serve --port 70000", "65535"),
        ("serve --port 0 --grace nan", "grace"),
        ("serve --port 0 --workers 2 --mode per-step", "one client at a time"),
        (
            "http --port 0 --workers 2 --connect ipc://e --reply-address tcp://127.0.0.1:1",
            "share one --reply-address",
        ),
        ("serve --port 0 --engine no_such_module:engine", "No module named 'no_such_module'"),
        (
            "serve --port 0 --workers 2 --engine {tmp}/raises.py:engine",
            "ValueError: no weights here",
        ),
        (
            "serve --port 0 --engine {tmp}/exits.py:engine",
            "exited with status 3 before it was ready",
        ),
        ("serve --port 0 --corpus {tmp}/missing.txt", "missing.txt"),
        ("engine --engine tests.engines:count --bind tcp://127.0.0.1:{taken}", "already in use"),
        (
            "engine --engine tests.engines:count --bind localhost:5555",
            "ipc://PATH or tcp://HOST:PORT",
        ),
        (
            "engine --engine tests.engines:count --bind ipc:///no/such/directory/engine",
            "No such file",
        ),
        ("engine --engine tests.engines:count --bind tcp://0.0.0.0:{free}", "FDCOMM_SECRET"),
        ("engine --engine tests.engines:nothing --bind tcp://127.0.0.1:{free}", "nothing"),
        ("http --port 0", "--connect"),
        (
            "http --port 0 --connect tcp://127.0.0.1:{free} --reply-bind tcp://0.0.0.0:*",
            "FDCOMM_SECRET",
        ),
        ("http --port 0 --workers 2 --connect nonsense", "bad address 'nonsense'"),
        (
            "complete --connect tcp://127.0.0.1:{free} --connect-timeout 0.1 hello",
            "no engine is reachable",
        ),
    ],
)
def test_mistake_gives_one_clear_line_and_status_1(tmp_path, ipc_directory, line, cause):
    (tmp_path / "raises.py").write_text("raise ValueError('no weights\\nhere')")
    (tmp_path / "exits.py").write_text("raise SystemExit(3)")
    with socket.create_server(("127.0.0.1", free_port())) as taken:
        places = {"taken": taken.getsockname()[1], "free": free_port(), "tmp": tmp_path}
        status, output = run(
            *[word.format(**places) for word in line.split()], env={"TMPDIR": ipc_directory}
        )
    assert (
        status == 1
        and output.startswith("fdcomm: ")
        and cause in output
        and output.count("\n") == 1
    ), output
    assert os.listdir(ipc_directory) == []


def test_complete_prints_the_text_in_whatever_mode_the_engine_has(ipc, mode):
    with running(count, ipc, mode):
        assert run("complete", "--connect", ipc, "--max-tokens", 3, "é") == (
            0,
            counted("é", 3) + "\n",
        )


def test_complete_puts_an_error_on_a_line_after_the_text_that_came(ipc):
    def engine(request):
        yield "so far"
        raise fdcomm.InvalidRequest("no further")

    with running(engine, ipc):
        assert run("complete", "--connect", ipc, "hello") == (1, "so far\nfdcomm: no further\n")


@pytest.mark.parametrize(
    "how", [signal.SIGINT, signal.SIGTERM, signal.SIGPIPE], ids=lambda how: how.name
)
def test_complete_that_is_cut_short_aborts_its_request_and_says_nothing(ipc, how):
    command = [
        sys.executable,
        "-m",
        "fdcomm",
        "complete",
        "--connect",
        ipc,
        "--max-tokens",
        "1000000000",
        "x",
    ]
    with running(count, ipc, step_ms=5, lease=600) as server:
        with subprocess.Popen(
            command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, cwd=ROOT
        ) as process:
            assert process.stdout.read(3) == b"x0 "
            process.stdout.close() if how == signal.SIGPIPE else process.send_signal(how)
            assert (process.stderr.read(), process.wait()) == (b"", 128 + how)
        wait_until(lambda: server.metrics()["fdcomm_requests_aborted_total"] == 1, "the abort")


@pytest.fixture(scope="module")
def served():
    """`serve` with its defaults, traced, after some calls: its output, with every import of both its processes."""
    with Process("serve", "--port", 0, "--trace", env={"PYTHONVERBOSE": "1"}) as process:
        web = process.http()
        url, _, body = shlex.split(process.wait_for(r"curl -N (.*)\n")[1])
        with web.open("POST", url[len(web.url) :], body.encode()) as response:
            events = response.read().decode().split("data: ")[1:]
        assert streamed_text(map(json.loads, events[:-1])) and events[-1].strip() == "[DONE]"
        assert web.complete(prompt="my-private-words")[0] == 200
        assert web.complete(prompt="my-private-words", logit_bias={"1": 5})[0] == 400
        assert web.call("POST", "/v1/completions", b'{"prompt": "my-private-words')[0] == 400
        assert web.call("GET", "/my-private-words")[0] == 404
        assert web.metrics()
        process.signal(signal.SIGTERM)
        assert process.wait() == 0
        return process.output


def test_serving_imports_only_the_standard_library_and_pyzmq_and_never_asyncio(served):
    with Process("-c", "import zmq", program=[sys.executable], env={"PYTHONVERBOSE": "1"}) as bare:
        assert bare.wait() == 0
        anyway = set(
            re.findall(r"import '(\w+)", bare.output)
        )  # pyzmq's own, and this environment's .pth files
    imported = set(re.findall(r"import '([\w.]+)' #", served))
    assert {"fdcomm.engine.ngram", "fdcomm.web.sse"} <= imported  # so both processes are covered
    assert not [name for name in imported if "asyncio" in name]
    others = sorted({name.partition(".")[0] for name in imported} - anyway - {"fdcomm"})
    # With -S and -I, only the standard library is on the path.
    finder = (
        f"import importlib.util as u; print([name for name in {others} if not u.find_spec(name)])"
    )
    assert run("-I", "-S", "-c", finder, program=[sys.executable]) == (0, "[]\n")


def test_prompts_are_not_logged_even_in_a_trace(served):
    assert "submit" in served
    assert "private" not in served


def test_prompts_are_not_logged_when_the_engine_raises_with_one():
    with tempfile.TemporaryDirectory() as directory:
        puppet = (
            "--engine",
            "tests.faults.puppet:Puppet",
            "--engine-arg",
            f"directory={directory}",
        )
        with Process("serve", "--port", 0, "--trace", *puppet) as process:
            for trick in ("raise in add", "raise in step"):
                status, body = process.http().complete(prompt="my-private-words", trick=trick)
                assert status == 500 and "my-private-words" in body["error"]["message"]
            assert process.output.count("the engine raised RuntimeError") == 2
            assert "private" not in process.output
