"""Our engine's end, read by plain sockets as FastDeploy's clients read it."""

import json
import pickle

import pytest
import zmq

import fdcomm
from fdcomm import Output
from fdcomm.compat import Server, packing
from fdcomm.engine.ngram import NgramEngine

from ..support import PATIENCE, wait_until
from .support import RECORDED_ID, Bytes, endpoints, recorded, running, worker_endpoint

READERS = {
    "json": lambda frame: [json.loads(frame)],
    "msgpack": packing.unpack,
    "pickle": pickle.loads,
}


def ask(sockets, server, *request_ids, **fields):
    """Send requests, and wait until the engine has them."""
    requests = sockets.connect(zmq.PUSH, endpoints(server.address)[0])
    for request_id in request_ids:
        requests.send_json({"request_id": request_id, "prompt": "hi", **fields})
        assert server.receive(PATIENCE).id == request_id
    return requests


def subscribe(sockets, server, name):
    dealer = sockets.connect(zmq.DEALER, endpoints(server.address)[1])
    dealer.send_multipart([b"", name.encode()])
    return dealer


def read(dealer, decode=pickle.loads):
    empty, frame = dealer.recv_multipart()
    assert empty == b""
    return decode(frame)


def texts(groups):
    return [[result["outputs"]["text"] for result in group] for group in groups]


@pytest.mark.parametrize("codec", READERS)
def test_a_late_subscriber_gets_the_replay_at_once_then_the_rest(sockets, name, codec):
    with Server(name, "per-query", codec=codec, tokenizer=Bytes()) as server:
        ask(sockets, server, "a", prompt_token_ids=[1, 2])
        server.send([Output("a", "AB"), Output("a", "C")])
        dealer, results = subscribe(sockets, server, "a"), []
        while len(results) < 2:
            results += read(dealer, READERS[codec])
        server.send([Output("a", "D", finish_reason="stop")])
        first, second, last = results + read(dealer, READERS[codec])
        assert server.metrics()["fdcomm_cached_requests"] == 0
    outputs = [
        (each["outputs"]["token_ids"], each["outputs"]["send_idx"], each["finished"])
        for each in (first, second, last)
    ]
    assert outputs == [([65, 66], 0, False), ([67], 2, False), ([68], 3, True)]
    assert (
        first["metrics"]["first_token_time"] >= 0 and second["metrics"]["first_token_time"] is None
    )
    assert (last["prompt"], last["prompt_token_ids"], last["error_code"]) == ("hi", [1, 2], 200)
    assert (
        last.keys() == pickle.loads(recorded("per-query")[0][-1])[0].keys()
    )  # FastDeploy refuses any other key


def test_aggregation_keeps_the_text_and_a_later_error(sockets, name, monkeypatch):
    monkeypatch.setenv("FD_USE_AGGREGATE_SEND", "1")
    with Server(name, "per-query") as server:
        ask(sockets, server, "a")
        server.send(
            [
                Output("a", "A", [1]),
                Output("a", "B", [2]),
                Output("a", error=fdcomm.EngineError("oops")),
            ]
        )
        merged, failure = read(subscribe(sockets, server, "a"))
    assert (merged["outputs"]["text"], merged["outputs"]["token_ids"]) == ("AB", [1, 2])
    assert (failure["error_code"], failure["error_msg"], failure["finished"]) == (500, "oops", True)


def test_a_per_step_backlog_leaves_on_subscribing_and_a_takeover_is_told_to_both(sockets, tcp):
    with Server(tcp) as server:
        ask(sockets, server, "a", "b")
        server.send([Output("a", "A1"), Output("b", "B1")])
        server.send([Output("a", "A2"), Output("b", "B2", finish_reason="stop")])
        first = subscribe(sockets, server, "one")
        assert texts(read(first, packing.unpack)) == [["A1", "B1"], ["A2", "B2"]]
        for dealer in (subscribe(sockets, server, "two"), first):
            [[failure]] = read(dealer, packing.unpack)
            assert (failure["request_id"], failure["error_code"]) == ("a", 503)
        assert server.cancelled() == ["a"]


def test_each_worker_gets_its_own_batch_and_a_dead_one_is_retired(sockets, name):
    with Server(name) as server:
        workers = [sockets.bind(zmq.PULL, worker_endpoint(name, pid)) for pid in (1, 2)]
        (
            ask(sockets, server, "a", "b", zmq_worker_pid=1),
            ask(sockets, server, "c", zmq_worker_pid=2),
        )
        server.send([Output("a", "A"), Output("c", "C"), Output("b", "B")])
        assert [texts(packing.unpack(worker.recv())) for worker in workers] == [
            [["A"], ["B"]],
            [["C"]],
        ]
        workers[1].close()
        assert wait_until(server.cancelled) == ["c"]
    with Server(name, lease=0.3, sync_interval=0.02) as server:
        sockets.connect(zmq.PUSH, endpoints(name)[0]).send_json(
            {"request_id": "d", "zmq_worker_pid": 3}
        )
        wait_until(
            lambda: any(count for sample, count in server.metrics().items() if "received" in sample)
        )
        wait_until(lambda: not any("_w3" in sample for sample in server.metrics()))
        assert server.metrics()["fdcomm_cached_requests"] == 0


def test_recorded_requests_are_read(sockets, name):
    with Server(name) as server:
        requests = sockets.connect(zmq.PUSH, endpoints(name)[0])
        requests.send(recorded("request-json")[0][0])
        requests.send(recorded("request-pickle", "x" * len(RECORDED_ID))[0][0])
        plain, multimodal = server.receive(PATIENCE), server.receive(PATIENCE)
    assert (plain.id, plain.prompt, plain.prompt_token_ids, plain.options) == (
        RECORDED_ID,
        "one two",
        [1, 2],
        {},
    )
    inputs = multimodal.options["multimodal_inputs"]
    assert (inputs["images"].tolist(), inputs["mm_positions"]) == (
        [[0, 1, 2], [3, 4, 5]],
        [{"offset": 1, "length": 2}],
    )


def test_bad_messages_are_refused_one_by_one(sockets, name):
    with Server(name, "per-query") as server:
        requests = ask(sockets, server, "a")
        odd = [
            [],
            {},
            {"request_id": 1},
            {"request_id": "a"},
            {"status": 4, "request_id": "a"},
            {"status": 5, "req_ids": 1},
        ]
        for frame in [
            b"",
            b"\xff",
            pickle.dumps(range(3)),
            *(json.dumps(each).encode() for each in odd),
        ]:
            requests.send(frame)
        requests.send_json({"request_id": "b", "max_tokens": "many"})
        requests.send_json(
            {
                "request_id": "c",
                "stop": ["x"],
                "stop_token_ids": [[9, -1], [1, 2]],
                "stop_seqs_len": [1, 2],
            }
        )
        assert server.receive(PATIENCE).options == {"stop_token_ids": [9]}
        [failure] = read(subscribe(sockets, server, "b"))
        assert failure["error_code"] == 400 and "max_tokens" in failure["error_msg"]
        assert sum(count for sample, count in server.metrics().items() if "rejected" in sample) == 9
        assert server.cancelled() == []


@pytest.mark.parametrize("abort", [{"request_id": "a"}, {"req_ids": ["a"]}, {"abort_all": True}])
def test_an_abort_cancels_the_request_and_frees_its_id(sockets, name, abort):
    with Server(name, "per-query", abort_status=4) as server:
        requests, dealer = ask(sockets, server, "a"), subscribe(sockets, server, "a")
        server.send([Output("a", "A")])
        read(dealer)
        requests.send_json({"status": 4, **abort})
        assert (read(dealer)[0]["error_code"], server.cancelled()) == (499, ["a"])
        ask(sockets, server, "a")


def test_a_second_reader_is_refused_and_a_departed_one_cancels(sockets, name):
    with Server(name, "per-query") as server:
        ask(sockets, server, "a")
        first = subscribe(sockets, server, "a")
        server.send([Output("a", "A")])
        read(first)
        assert "already has a reader" in read(subscribe(sockets, server, "a"))[0]["error_msg"]
        first.close(0)
        assert wait_until(lambda: server.send([Output("a", "B")]) or server.cancelled()) == ["a"]


def test_what_nobody_claims_expires(sockets, name):
    with Server(name, "per-query", result_ttl=0, lease=0.05, sync_interval=0.01) as server:
        assert read(subscribe(sockets, server, "never"))[0]["error_code"] == 404
        ask(sockets, server, "a")
        server.send([Output("a", "A", finish_reason="stop")])
        wait_until(lambda: server.metrics()["fdcomm_results_expired_total"])
        assert read(subscribe(sockets, server, "a"))[0]["error_code"] == 410


def test_a_full_socket_loses_no_token(sockets, name, monkeypatch):
    monkeypatch.setenv("FD_ZMQ_SNDHWM", "10")
    with Server(name, "per-query", codec="json") as server:
        ask(sockets, server, "a")
        dealer = subscribe(sockets, server, "a")
        server.send([Output("a", "", [token]) for token in range(2500)])
        wait_until(
            lambda: any(
                count for sample, count in server.metrics().items() if "sends_failed" in sample
            )
        )
        outputs = [read(dealer, json.loads)["outputs"] for _ in range(2500)]
    assert [(each["send_idx"], *each["token_ids"]) for each in outputs] == [
        (token, token) for token in range(2500)
    ]


def test_an_unsendable_output_or_a_full_cache_fails_one_request(sockets, tcp):
    with Server(tcp, cache_bytes=100_000) as server:
        ask(sockets, server, "odd", "long", "sound")
        server.send(
            [
                Output("odd", extra=object()),
                *[Output("long", "x" * 1000)] * 200,
                Output("sound", "A"),
            ]
        )
        [step] = read(subscribe(sockets, server, "any"), packing.unpack)
        assert {each["request_id"]: each["error_code"] for each in step} == {
            "odd": 500,
            "long": 429,
            "sound": 200,
        }
        assert sorted(server.cancelled()) == ["long", "odd"]


def test_commands_with_one_task_id_do_not_cross_and_are_always_answered(sockets, tcp):
    with Server(tcp) as server:
        server.register("echo", lambda value: value)
        server.report(max_batch=8)
        commands = [
            {"cmd": "echo", "value": 1},
            {"cmd": "echo", "value": 2},
            {"cmd": "nope"},
            {"cmd": "get_payload"},
        ]
        dealers = [sockets.connect(zmq.DEALER, endpoints(tcp)[2]) for _ in commands]
        for dealer, command in zip(dealers, commands):
            dealer.send_multipart([b"", b"\xc1"])
            dealer.send_multipart([b"", packing.pack({"task_id": "t", **command})])
        one, two, unknown, payload = (read(dealer, packing.unpack) for dealer in dealers)
    assert (one["task_id"], one["result"], two["result"], unknown["error_code"]) == ("t", 1, 2, 400)
    assert payload["result"]["available_batch"] == 8


def test_a_live_path_is_not_taken_over(sockets, name):
    sockets.bind(zmq.PULL, endpoints(name)[0])
    with pytest.raises(fdcomm.ConfigError, match="in use"):
        Server(name)


@pytest.mark.parametrize("part", [{"token_ids": [2**70]}, {"token_ids": [1], "logprobs": [{}]}])
def test_an_output_that_has_no_result_form_fails_alone(sockets, tcp, part):
    with Server(tcp) as server:
        ask(sockets, server, "a", "odd", "b")
        server.send([Output("a", "A"), Output("odd", **part), Output("b", "B")])
        dealer, codes = subscribe(sockets, server, "any"), {}
        while len(codes) < 3:
            codes.update(
                {each["request_id"]: each["error_code"] for each in read(dealer, packing.unpack)[0]}
            )
        assert (codes, server.cancelled()) == ({"a": 200, "odd": 500, "b": 200}, ["odd"])


def test_long_prompts_are_not_returned_in_one_frame(sockets, tcp):
    with Server(tcp) as server:
        ask(sockets, server, "a", "b", prompt="x" * 300_000)
        server.send([Output("a", "A"), Output("b", "B")])
        dealer = subscribe(sockets, server, "any")
        assert [texts(read(dealer, packing.unpack)) for _ in range(2)] == [[["A"]], [["B"]]]


def test_a_tokenizer_adds_no_start_token_to_each_output(sockets, name):
    class WithStart(Bytes):
        def encode(self, text, add_special_tokens=True):
            return [257] * add_special_tokens + super().encode(text)

    with Server(name, "per-query", tokenizer=WithStart()) as server:
        ask(sockets, server, "a")
        server.send([Output("a", "A")])
        assert read(subscribe(sockets, server, "a"))[0]["outputs"]["token_ids"] == [65]


@pytest.mark.parametrize(
    ("given", "named"),
    [
        ({"pooling_params": {"task": "reward"}}, "task"),
        ({"guided_json_object": True}, "response_format"),
    ],
)
def test_what_our_engine_would_ignore_is_refused(sockets, name, given, named):
    with running(NgramEngine("a b"), name, "per-query") as server:
        sockets.connect(zmq.PUSH, endpoints(name)[0]).send_json(
            {"request_id": "a", "prompt": "a", **given}
        )
        failure = read(subscribe(sockets, server, "a"))[0]
    assert failure["error_code"] == 400 and named in failure["error_msg"]
