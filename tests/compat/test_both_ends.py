"""Our client against our engine, from Python and from the commands."""

import gc
import logging
import os
import re
import signal
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import zmq

import fdcomm
from fdcomm import Output
from fdcomm.compat import Client, Connector, Server
from fdcomm.compat.settings import Settings, layout_of
from fdcomm.engine.ngram import NgramEngine

from .. import engines, support
from ..support import (
    PATIENCE,
    Process,
    in_background,
    python,
    serving,
    text_of,
    until_error,
    wait_until,
)
from .support import TOKENIZER, HandEngine, endpoints, files_of, result, running, worker_endpoint


def test_many_streams_arrive_whole_and_no_file_stays(place, mode, name):
    def complete(number):
        outputs = list(client.generate(f"{number}:", max_tokens=40))
        assert text_of(outputs) == engines.counted(f"{number}:", 40)
        return outputs[-1].finish_reason

    pool = ThreadPoolExecutor(16)
    with running(engines.count, place, mode), Client(place, mode) as client, pool:
        assert list(pool.map(complete, range(32))) == ["length"] * 32
    assert not files_of(name)


CALLS = [
    ("completions", {"prompt": "the cat", "n": 2, "seed": 1, "logprobs": 2, "echo": True}),
    ("completions", {"prompt": "the cat", "temperature": 0, "stop": "mat"}),
    ("completions", {"prompt": [260], "seed": 2, "return_token_ids": True}),
    ("completions", {"prompt": "the", "seed": 2, "top_k": 2}),
    ("chat/completions", {"messages": [{"role": "user", "content": "the"}], "seed": 3}),
    ("embeddings", {"input": ["the cat", "a dog"]}),
    ("completions", {"prompt": "the", "logit_bias": {"1": 1}}),
    ("completions", {"prompt": "the", "max_tokens": 10**6}),
]


def test_the_endpoint_answers_as_it_does_on_the_native_wire(name, ipc):
    def answer(http, path, body):
        length = {} if path == "embeddings" else {"max_tokens": 8}
        status, reply = http.call("POST", f"/v1/{path}", {**length, **body})
        choices = [{**choice, "arrival_time": 0} for choice in reply.get("choices", ())]
        return status, choices, reply.get("data"), reply.get("usage"), reply.get("error")

    def answers(client):
        with client, serving(fdcomm.Pipeline(client)) as http:
            return [answer(http, path, body) for path, body in CALLS]

    corpus = "the cat sat on the mat and the dog sat on the cat"
    with running(NgramEngine(corpus), name, "per-worker"):
        ours = answers(Client(name))
    with support.running(NgramEngine(corpus), ipc):
        assert ours == answers(fdcomm.Client(ipc))
    assert [status for status, *_ in ours] == [200] * 6 + [400] * 2


def test_options_headers_the_group_and_every_part_of_an_output_cross(name):
    delta = {"index": 0, "id": "1", "type": "function", "function": {"name": "f", "arguments": ""}}
    usage = {"prompt_tokens": 7, "completion_tokens": 9}
    options = {"tools": [{"type": "function"}], "ignore_eos": True, "guided_regex": "a", "mine": 1}
    sent = fdcomm.Request(prompt="hi", options=options, headers={"x-request-id": "7"}, group="call")
    last = Output(sent.id, "", [], "tool_calls", usage=usage, extra=[1], tool_calls=[delta])
    with Server(name) as server, Client(name) as client:
        stream = client.generate(sent)
        received = server.receive(PATIENCE)
        [listed] = client.control("list_requests")
        server.send([last])
        assert list(stream) == [last]
    assert received == sent
    assert listed["state"] == "running"


def test_a_named_engine_refuses_a_call_for_another_model(name):
    with support.driving(Server(name), engines.shout, model="ours"), Client(name) as client:
        for model in (None, "default", "ours"):
            assert client.complete("a", model=model).text == "A "
        [refused] = client.map(["a"], model="other")
    assert refused.error.param == "model"


def test_a_resumable_stream_runs_on_and_is_read_again(name):
    with running(engines.count, name, "per-worker"), Client(name) as client:
        with client.generate("a", max_tokens=20, resumable=True) as stream:
            first = next(stream)
        assert first.text + text_of(client.attach(stream.id, 1)) == engines.counted("a", 20)
        client.shares_port = True
        with pytest.raises(fdcomm.InvalidRequest, match="--workers 1"):
            client.submit("a")


def test_a_direct_client_is_told_what_the_engine_raised(name):
    def fail(request):
        raise KeyError("hunter2")

    with running(fail, name, "per-worker"), Client(name) as client:
        assert until_error(client.generate("a"), fdcomm.EngineError, "hunter2").code == "KeyError"


def test_closing_or_aborting_a_stream_stops_the_engine(place, mode):
    with running(engines.count, place, mode, step_ms=2) as server, Client(place, mode) as client:
        closed = client.generate("a")
        aborted = client.generate("b")
        next(closed)
        next(aborted)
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
        streams = [one.generate("a"), two.generate("b")]
        assert [text_of(stream) for stream in streams] == ["A ", "B "]


def test_the_commands_speak_it_and_a_frozen_engine_is_noticed(name):
    dialect = ["--dialect", "fastdeploy", "--trace", "--tokenizer", TOKENIZER]
    model = ["--engine", "tests.engines:count", "--step-ms", 2]
    call = ["private", "--max-tokens", 1]
    env = {"ZMQ_SEND_BATCH_DATA": "0"}
    with Process("engine", "--bind", name, *model, *dialect, env=env) as engine:
        engine.wait_for("in per-query mode")
        with Process("complete", "--connect", name, *call, *dialect, env=env) as complete:
            assert complete.wait() == 0
            assert "private0 " in complete.output
        assert "engine got   request" in engine.output
        assert "private" not in engine.output
        with Client(name, "per-query", grace=1.5) as client:
            stream = client.generate("a")
            next(stream)
            engine.signal(signal.SIGSTOP)
            with pytest.raises(fdcomm.Unavailable):
                stream.wait()
        engine.signal(signal.SIGCONT)
        engine.signal(signal.SIGTERM)
        assert engine.wait() == 0
    assert not files_of(name)


def test_the_flags_describe_the_model(sockets, name):
    engine = HandEngine(sockets, name, "per-worker")
    flags = ["--dialect", "fastdeploy", "--max-model-len", 10, "--eos-token-ids", "[7, 8]"]
    with Process("http", "--connect", name, "--port", 0, *flags) as process:
        reply = in_background(process.http().wait_healthy().complete, prompt=[1, 2, 3])
        request = engine.take()
        engine.send(result(request["request_id"], 65, text="A", finished=True))
        assert reply.result(PATIENCE)[0] == 200
        status, refusal = process.http().complete(prompt="text, which its worker would die of")
    assert status == 400
    assert "--tokenizer" in refusal["error"]["message"]
    assert request["max_tokens"] == 7
    assert request["eos_token_ids"] == [7, 8]


def test_an_endpoint_that_does_not_know_the_model_does_not_start(name):
    with Process("http", "--connect", name, "--port", 0, "--dialect", "fastdeploy") as process:
        assert process.wait() != 0
        assert "--max-model-len and --eos-token-ids" in process.output


def test_a_secret_is_refused_by_each_class(name, monkeypatch):
    monkeypatch.setenv("FDCOMM_SECRET", "hunter2")
    for kind, address in ((Server, name), (Client, name), (Connector, "tcp://127.0.0.1:*")):
        with pytest.raises(fdcomm.ConfigError, match="FDCOMM_SECRET .* unset it"):
            kind(address)


@pytest.mark.parametrize("command", ["engine --bind {}", "http --port 0 --connect {}", "serve"])
def test_a_secret_is_refused_by_the_commands(name, command):
    arguments = [*command.format(name).split(), "--dialect", "fastdeploy"]
    with Process(*arguments, env={"FDCOMM_SECRET": "hunter2"}) as process:
        assert process.wait() != 0
        assert "unset it" in process.output
    assert not files_of(name)


def test_another_accounts_engine_is_refused_whenever_it_comes(sockets, name, give_away):
    with Client(name) as early:
        assert early.load() == float("inf")
        sockets.bind(zmq.PULL, f"ipc:///dev/shm/{name}.aside")
        give_away(f"/dev/shm/{name}.aside")
        os.rename(f"/dev/shm/{name}.aside", f"/dev/shm/{name}.socket")
        for client in (early, Client(name)):
            with pytest.raises(fdcomm.ConfigError, match=f"another account owns /dev/shm/{name}"):
                client.generate("private")


def test_another_accounts_worker_is_sent_no_result(sockets, name, give_away):
    worker = worker_endpoint(name, 1)
    with Server(name) as server:
        sockets.bind(zmq.PULL, worker)
        give_away(worker[len("ipc://") :])
        requests = sockets.connect(zmq.PUSH, endpoints(name)[0])
        requests.send_json({"request_id": "a", "zmq_worker_pid": 1})
        wait_until(lambda: support.total(server.metrics(), "fdcomm_messages_rejected_total"))
        assert server.receive(0) is None


def test_the_variables_set_the_defaults(monkeypatch):
    def mode(address, given=None):
        return layout_of(address, given, Settings()).mode

    def ports(address, result_port=None):
        layout = layout_of(address, None, Settings(result_port=result_port))
        return [layout.requests.port, layout.results.port, layout.control.port]

    assert mode(8188) == "per-worker"
    assert mode("tcp://127.0.0.1:70") == "per-step"
    assert ports("tcp://127.0.0.1:70") == [70, 71, 72]
    monkeypatch.setenv("ZMQ_SEND_BATCH_DATA", "0")
    assert mode("a") == "per-query"
    assert mode("a", "per-worker") == "per-worker"
    monkeypatch.setenv("FD_ZMQ_RECV_REQUEST_SERVER_PORT", "80")
    monkeypatch.setenv("FD_ZMQ_SEND_RESPONSE_SERVER_PORT", "90")
    monkeypatch.setenv("FD_ZMQ_CONTROL_CMD_SERVER_PORTS", "95,96")
    assert ports("tcp://127.0.0.1") == [80, 90, 95]
    assert ports("tcp://127.0.0.1:70", result_port=75) == [70, 75, 95]
    monkeypatch.setenv("FD_ENABLE_INTERNAL_ADAPTER", "1")
    with pytest.raises(fdcomm.ConfigError, match="FD_ENABLE_INTERNAL_ADAPTER"):
        mode("a")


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
            server.send([Output(server.receive(PATIENCE).id, "A")])
            next(stream)
            server.send([Output(stream.id, "B")] * 600)
            server.send([Output(stream.id, finish_reason="stop")])
        assert text_of(stream) == "B" * 600


def test_a_dropped_client_closes_itself_once_its_streams_end(name, ipc_directory, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(ipc_directory))

    def has_closed():
        gc.collect()
        return not (os.listdir(ipc_directory) or list(Path("/dev/shm").glob(f"response_{name}*")))

    with running(engines.count, name, "per-worker", step_ms=1):
        stream = Client(name).generate("a", max_tokens=20)
        gc.collect()
        assert text_of(stream) == engines.counted("a", 20)
        del stream
        wait_until(has_closed)


KILLED = """
import os, sys
from fdcomm.compat import Client

client = Client(sys.argv[1], "per-query")
client.load()
os._exit(0)
"""


def test_a_killed_clients_folder_is_removed_by_the_next_client(name, ipc_directory, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(ipc_directory))
    monkeypatch.setenv("TMPDIR", str(ipc_directory))
    with Client(name) as live, Client(name) as later:
        live.load()
        [its_folder] = os.listdir(ipc_directory)
        python("-c", KILLED, name)
        [left] = set(os.listdir(ipc_directory)) - {its_folder}
        later.load()
        assert its_folder in os.listdir(ipc_directory)
        assert left not in os.listdir(ipc_directory)


def test_a_client_works_where_tmpdir_is_too_long_for_a_socket(name, tmp_path, monkeypatch):
    folder = tmp_path / ("x" * 100)
    folder.mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    with running(engines.count, name, "per-query"), Client(name, "per-query") as client:
        assert client.complete("a", max_tokens=2).text == engines.counted("a", 2)


def test_the_log_says_when_the_engine_is_up_and_not_the_bridge(name, caplog):
    caplog.set_level(logging.INFO, "fdcomm")
    with running(engines.shout, name, "per-query"), Client(name, "per-query") as client:
        client.generate("a").wait()
    assert [line for line in caplog.messages if "is up" in line] == [f"the engine at {name} is up"]


def test_a_handler_that_exits_is_answered_and_a_wait_may_be_endless(name):
    with Server(name) as server, Client(name) as client:
        request = in_background(server.receive, float("inf"))
        server.register("exit", sys.exit)
        with pytest.raises(fdcomm.EngineError):
            client.control("exit", timeout=PATIENCE)
        with client.generate("hi"):
            assert request.result(PATIENCE).prompt == "hi"


FORKS = """
import os, sys
from fdcomm.compat import Client

def ask(word):
    print("".join(output.text for output in client.generate(word)), flush=True)

client = Client(sys.argv[1])
ask("before")
if os.fork() == 0:
    ask("child")
    sys.exit()
os.wait()
ask("after")
"""


def test_a_forked_child_has_links_of_its_own(name):
    with running(engines.shout, name, "per-worker"):
        output = python("-c", FORKS, name).stdout
    assert re.findall(r"^[A-Z]+(?= $)", output, re.MULTILINE) == ["BEFORE", "CHILD", "AFTER"]
    assert not files_of(name)


LEFT_OPEN = """
import os, sys, fdcomm
from fdcomm.compat import Connector, Server

server = Server(sys.argv[1], "per-query")
node = Connector("tcp://127.0.0.1:*")
if os.fork() == 0:
    for call in (server.receive, lambda: server.send([]), server.cancelled, node.receive):
        try:
            call()
        except fdcomm.Closed as error:
            print(error, flush=True)
    sys.exit()
os.wait()
assert os.path.exists(f"/dev/shm/{sys.argv[1]}.socket")
"""


def test_a_forked_child_cannot_use_a_server_and_one_left_open_leaves_no_file(name):
    assert python("-c", LEFT_OPEN, name).stdout.count("in a forked child") == 4
    assert not files_of(name)
