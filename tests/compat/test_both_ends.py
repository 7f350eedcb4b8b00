"""Our client against our engine, from Python and from the commands."""

import gc
import re
import signal
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import fdcomm
from fdcomm.compat import Client, Server
from fdcomm.compat.settings import layout_of
from fdcomm.engine.ngram import NgramEngine

from .. import engines, support
from ..support import PATIENCE, Process, serving, text_of, wait_until
from .support import TOKENIZER, running


def test_many_streams_arrive_whole_and_no_file_stays(place, mode, name):
    def complete(number):
        outputs = list(client.generate(f"{number}:", max_tokens=40))
        return text_of(outputs), outputs[-1].finish_reason

    with running(engines.count, place, mode), Client(place, mode) as client, ThreadPoolExecutor(
        16
    ) as pool:
        assert list(pool.map(complete, range(32))) == [
            (engines.counted(f"{n}:", 40), "length") for n in range(32)
        ]
    assert not list(Path("/dev/shm").glob(f"*{name}*"))


def test_the_endpoint_answers_as_it_does_on_the_native_wire(name, ipc):
    def answers(client):
        calls = [
            (
                "completions",
                {
                    "prompt": "the cat",
                    "n": 2,
                    "seed": 1,
                    "logprobs": 2,
                    "echo": True,
                    "stop": "mat",
                },
            ),
            (
                "completions",
                {
                    "prompt": [260],
                    "seed": 2,
                    "return_token_ids": True,
                    "ignore_eos": True,
                    "top_k": 2,
                },
            ),
            (
                "chat/completions",
                {"messages": [{"role": "user", "content": "the"}], "seed": 3, "max_tokens": 4},
            ),
            ("embeddings", {"input": ["the cat", "a dog"]}),
            ("completions", {"prompt": "the", "logit_bias": {"1": 1}}),
        ]
        with client, serving(fdcomm.Pipeline(client)) as http:
            replies = [http.call("POST", f"/v1/{path}", body) for path, body in calls]
        choices = [
            [{**each, "arrival_time": 0} for each in body.get("choices", ())] for _, body in replies
        ]
        return choices, [(status, body.get("data"), body.get("usage")) for status, body in replies]

    corpus = "the cat sat on the mat and the dog sat on the cat"
    with running(NgramEngine(corpus), name, "per-worker"), support.running(
        NgramEngine(corpus), ipc
    ):
        ours, native = answers(Client(name)), answers(fdcomm.Client(ipc))
    assert ours == native
    assert [status for status, _, _ in ours[1]] == [200, 200, 200, 200, 400]


def test_closing_or_aborting_a_stream_stops_the_engine(place, mode):
    with running(engines.count, place, mode, step_ms=2) as server, Client(place, mode) as client:
        closed, aborted = client.generate("a"), client.generate("b")
        next(closed), next(aborted)
        closed.close()
        assert client.abort(aborted.id)
        with pytest.raises(fdcomm.Aborted):
            aborted.wait()
        wait_until(lambda: client.control("get_metrics")["fdcomm_requests_running"] == 0)
        server.register("is_paused", lambda: {"is_paused": False})
        assert client.control("is_paused") == {"is_paused": False}
        with pytest.raises(fdcomm.InvalidRequest, match="no command"):
            client.control("nope")


def test_a_restart_fails_open_streams_and_the_client_goes_on(place, mode):
    with Client(place, mode, grace=PATIENCE) as client:
        with running(engines.count, place, mode, step_ms=2):
            stream = client.generate("a")
            next(stream)
        with pytest.raises(fdcomm.Unavailable):
            stream.wait()
        wait_until(lambda: client.load() == float("inf"))
        with running(engines.shout, place, mode):
            assert text_of(client.generate("back again")) == "BACK AGAIN "


def test_two_per_worker_clients_share_a_process(name):
    with running(engines.shout, name, "per-worker"), Client(name) as one, Client(name) as two:
        assert [text_of(stream) for stream in (one.generate("a"), two.generate("b"))] == [
            "A ",
            "B ",
        ]


def test_the_commands_speak_it_and_a_frozen_engine_is_noticed(name):
    dialect, env = (
        ["--dialect", "fastdeploy", "--trace", "--tokenizer", TOKENIZER],
        {"ZMQ_SEND_BATCH_DATA": "0"},
    )
    with Process(
        "engine",
        "--bind",
        name,
        "--engine",
        "tests.engines:count",
        "--step-ms",
        2,
        *dialect,
        env=env,
    ) as engine:
        engine.wait_for("in per-query mode")
        with Process(
            "complete", "--connect", name, "private", "--max-tokens", 1, *dialect, env=env
        ) as complete:
            assert complete.wait() == 0 and "private0 " in complete.output
        assert "engine got   request" in engine.output and "private" not in engine.output
        with Client(name, "per-query", grace=1.5) as client:
            stream = client.generate("a")
            next(stream)
            engine.signal(signal.SIGSTOP)
            with pytest.raises(fdcomm.Unavailable):
                stream.wait()
        engine.signal(signal.SIGCONT)
        engine.signal(signal.SIGTERM)
        assert engine.wait() == 0
    assert not list(Path("/dev/shm").glob(f"*{name}*"))


def test_the_variables_set_the_defaults(monkeypatch):
    def layout(address, mode=None, result_port=None):
        found = layout_of(address, mode, result_port, None)
        return found.mode, *(endpoint.port for endpoint in found[2:] if endpoint and endpoint.host)

    assert (layout(8188), layout("tcp://127.0.0.1:70")) == (
        ("per-worker",),
        ("per-step", 70, 71, 72),
    )
    monkeypatch.setenv("ZMQ_SEND_BATCH_DATA", "0")
    assert (layout("a"), layout("a", "per-worker")) == (("per-query",), ("per-worker",))
    monkeypatch.setenv("FD_ZMQ_RECV_REQUEST_SERVER_PORT", "80")
    monkeypatch.setenv("FD_ZMQ_SEND_RESPONSE_SERVER_PORT", "90")
    monkeypatch.setenv("FD_ZMQ_CONTROL_CMD_SERVER_PORTS", "95,96")
    assert layout("tcp://127.0.0.1") == ("per-step", 80, 90, 95)
    assert layout("tcp://127.0.0.1:70", result_port=75) == ("per-step", 70, 75, 95)
    monkeypatch.setenv("FD_ENABLE_INTERNAL_ADAPTER", "1")
    with pytest.raises(fdcomm.ConfigError, match="FD_ENABLE_INTERNAL_ADAPTER"):
        layout("a")


@pytest.mark.parametrize(
    ("address", "given", "cause"),
    [
        ("../up", {}, "bad address"),
        ("ipc:///tmp/a", {}, "bad address"),
        ("tcp://127.0.0.1:70", {"mode": "per-query"}, "bad address"),
        ("tcp://127.0.0.1:65535", {}, "three different ports"),
        ("tcp://0.0.0.0:{port}", {}, "--insecure"),
        ("{name}", {"codec": "xml"}, "codec"),
        ("{name}", {"tokenizer": object()}, "encode and decode"),
    ],
)
def test_a_bad_setting_is_named(name, address, given, cause):
    with pytest.raises(fdcomm.ConfigError, match=cause):
        Server(address.format(name=name, port=support.free_port()), **given)


def test_results_sent_just_before_a_close_all_arrive(place, mode):
    with Client(place, mode) as client:
        with Server(place, mode) as server:
            stream = client.generate("hi")
            server.send([fdcomm.Output(server.receive(PATIENCE).id, "A")])
            next(stream)
            server.send(
                [
                    *[fdcomm.Output(stream.id, "B")] * 600,
                    fdcomm.Output(stream.id, finish_reason="stop"),
                ]
            )
        assert text_of(stream) == "B" * 600


FORKS = """
import os, sys
from fdcomm.compat import Client
client = Client(sys.argv[1])
def ask(word): print("".join(output.text for output in client.generate(word)), flush=True)
ask("before")
if os.fork() == 0:
    ask("child")
    sys.exit()
os.wait()
ask("after")
"""


def test_a_forked_child_has_links_of_its_own(name):
    with running(engines.shout, name, "per-worker"), Process(
        name, program=(sys.executable, "-c", FORKS)
    ) as process:
        assert process.wait() == 0
        assert re.findall(r"^[A-Z]+(?= $)", process.output, re.MULTILINE) == [
            "BEFORE",
            "CHILD",
            "AFTER",
        ]
    assert not list(Path("/dev/shm").glob(f"*{name}*"))


def test_a_dropped_client_closes_itself_once_its_streams_end(name):
    with running(engines.count, name, "per-worker", step_ms=1):
        stream = Client(name).generate("a", max_tokens=20)
        gc.collect()
        assert text_of(stream) == engines.counted("a", 20)
        del stream
        wait_until(
            lambda: gc.collect() >= 0 and not list(Path("/dev/shm").glob(f"response_{name}*"))
        )


def test_a_callback_that_would_wait_for_the_engine_is_refused(name):
    with running(engines.shout, name, "per-worker"), Client(name) as client:
        stream = client.generate("a", on_outputs=lambda _: client.control("get_payload", timeout=1))
        with pytest.raises(fdcomm.Aborted, match="a callback can't wait"):
            stream.wait()


def test_a_handler_that_exits_is_answered_and_a_wait_may_be_endless(name):
    with Server(name) as server, Client(name) as client, ThreadPoolExecutor(1) as pool:
        request = pool.submit(server.receive, float("inf"))
        server.register("exit", sys.exit)
        with pytest.raises(fdcomm.EngineError):
            client.control("exit", timeout=PATIENCE)
        with client.generate("hi"):
            assert request.result(PATIENCE).prompt == "hi"


LEFT_OPEN = """
import os, sys, fdcomm
from fdcomm.compat import Connector, Server
server, node = Server(sys.argv[1], "per-query"), Connector("tcp://127.0.0.1:*")
if os.fork() == 0:
    for call in (lambda: server.receive(0), lambda: server.send([]), server.cancelled, lambda: node.receive(0)):
        try:
            call()
        except fdcomm.Closed as error:
            print(error, flush=True)
    sys.exit()
os.wait()
assert os.path.exists(f"/dev/shm/{sys.argv[1]}.socket")
"""


def test_a_forked_child_cannot_use_a_server_and_one_left_open_leaves_no_file(name):
    with Process(name, program=(sys.executable, "-c", LEFT_OPEN)) as process:
        assert process.wait() == 0
        assert process.output.count("in a forked child") == 4
    assert not list(Path("/dev/shm").glob(f"*{name}*"))
