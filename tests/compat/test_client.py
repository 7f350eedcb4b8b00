"""Our client, against frames recorded from FastDeploy's classes and frames written here."""

import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest
import zmq

import fdcomm
from fdcomm.compat import Client, packing

from ..support import PATIENCE, serving, streamed_text, text_of, wait_until
from .support import RECORDED_ID, Bytes, HandEngine, endpoints, recorded, result


@pytest.fixture
def engine(sockets, name):
    return HandEngine(sockets, name, "per-query")


@pytest.fixture
def client(name):
    with Client(name, "per-query", tokenizer=Bytes()) as client:
        yield client


def replay(engine, recording):
    request = engine.take()
    engine.send(*[message[-1] for message in recorded(recording, request["request_id"])])
    return request


def test_the_endpoint_streams_recorded_results(sockets, place, mode):
    engine, pool = HandEngine(sockets, place, mode), ThreadPoolExecutor(1)
    with pool, Client(place, mode, tokenizer=Bytes()) as client, serving(
        fdcomm.Pipeline(client)
    ) as http:
        chunks = pool.submit(http.stream, prompt="hi", stream_options={"include_usage": True})
        request = replay(engine, mode)
        *_, last, usage, _ = chunks.result(PATIENCE)
    assert request["request_id"] == last["id"] + "_0"
    assert (
        request["prompt_token_ids"],
        request["prompt_token_ids_len"],
        request["max_tokens"],
    ) == ([104, 105], 2, 16)
    assert None not in request.values()
    assert (streamed_text(chunks.result()), last["choices"][0]["finish_reason"]) == ("Hé!", "stop")
    assert usage["usage"] == {"prompt_tokens": 2, "completion_tokens": 5, "total_tokens": 7}


def test_a_late_subscriber_reads_an_aggregated_replay(engine, client):
    request_id = client.submit("hi", id=RECORDED_ID)
    assert engine.requests.recv_json()["request_id"] == request_id
    stream = client.attach(request_id)
    *route, name = engine.results.recv_multipart()
    assert name.decode() == request_id
    engine.results.send_multipart([*route, recorded("aggregated")[0][-1]])
    assert [output.text for output in stream] == ["Hé!"]


@pytest.mark.parametrize("recording", ["logprobs-per-query", "logprobs-per-worker"])
def test_recorded_logprobs_are_read(engine, client, recording):
    stream = client.generate("hi", id=RECORDED_ID, logprobs=2, max_tokens=1)
    replay(engine, recording)
    [output] = stream
    assert output.logprobs == [{"token": "H", "logprob": -0.5, "top": [["H", -0.5], ["I", -9999]]}]
    assert output.finish_reason == "length"


def test_a_recorded_error_is_raised(engine, client):
    stream = client.generate("hi", id=RECORDED_ID)
    replay(engine, "error")
    with pytest.raises(fdcomm.EngineError, match="out of memory"):
        next(stream)


def test_a_recorded_control_reply_is_read(sockets, tcp):
    HandEngine(sockets, tcp, "per-step")
    control = sockets.bind(zmq.ROUTER, endpoints(tcp)[2])
    with ThreadPoolExecutor(1) as pool, Client(tcp) as client:
        reply = pool.submit(client.control, "get_payload")
        identity, empty, frame = control.recv_multipart()
        command = packing.unpack(frame)
        assert (empty, command["cmd"]) == (b"", "get_payload")
        answer = recorded("control")[0][-1].replace(
            b"control-" + b"0" * 32, command["task_id"].encode()
        )
        control.send_multipart([identity, b"", answer])
        assert reply.result(PATIENCE) == {"block_size": 64}


def test_without_a_tokenizer_the_text_comes_from_the_results(engine, name):
    with Client(name, "per-query") as client:
        stream = client.generate("hi", id="a")
        assert "prompt_token_ids" not in engine.take()
        engine.send(result("a", 1, text=""), packing.pack([result("a", 2, text="é")]))
        engine.send(pickle.dumps([result("a", 3, text="!", finished=True)]))
        assert [(output.text, output.token_ids) for output in stream] == [
            ("", [1]),
            ("é", [2]),
            ("!", [3]),
        ]


@pytest.mark.parametrize("text", [None, ""])
def test_results_without_text_are_an_error_unless_ids_were_asked_for(engine, name, text):
    with Client(name, "per-query") as client:
        streams = []
        for prompt in ("hi", [1, 2]):
            streams.append(client.generate(prompt))
            request_id = engine.take()["request_id"]
            engine.send(
                result(request_id, 5, text=text), result(request_id, 6, text=text, finished=True)
            )
            if prompt == "hi":
                with pytest.raises(fdcomm.EngineError, match="--tokenizer"):
                    next(streams[0])
                assert text == "" or engine.requests.recv_json()["status"] == 5
        assert [output.token_ids for output in streams[1]] == [[5], [6]]


def test_a_stop_string_ends_the_stream_and_aborts_the_request(engine, name):
    with Client(name, "per-query", tokenizer=Bytes(), abort_status=4) as client:
        stream = client.generate("hi", id="a", stop="cd")
        engine.take()
        engine.send(*[result("a", token) for token in b"abcde"])
        outputs = list(stream)
        assert (text_of(outputs), outputs[-1].finish_reason) == ("ab", "stop")
        assert engine.requests.recv_json() == {"request_id": "a", "status": 4}


def test_a_pooling_result_is_an_embedding(engine, client):
    stream = client.generate("hi", id="a", embed=True, dimensions=2)
    assert engine.take()["pooling_params"] == {"task": "embed", "dimensions": 2}
    engine.send(
        {
            "request_id": "a",
            "finished": True,
            "outputs": {"data": [1, 0.5]},
            "error_code": [200],
            "error_msg": [None],
        }
    )
    assert [output.embedding for output in stream] == [[1.0, 0.5]]


def test_a_body_cannot_steer_the_message(engine, client):
    steering = "method args status request_id zmq_worker_pid disaggregate_info abort_all req_ids cmd task_id __meta data"
    steering += " metrics pooling_params multimodal_inputs dp_rank eos_token_ids prompt_token_ids_len fdcomm"
    options = dict.fromkeys(steering.split(), "mine")
    with ThreadPoolExecutor(1) as pool, serving(fdcomm.Pipeline(client)) as http:
        reply = pool.submit(http.complete, prompt="hi", top_k=3, suffix=options, **options)
        request = replay(engine, "per-query")
        assert reply.result(PATIENCE)[0] == 200
    assert "mine" not in request.values()
    assert request["top_k"] == 3


@pytest.mark.parametrize(
    "given",
    [
        {"top_k": "x"},
        {"min_p": 2},
        {"reasoning_max_tokens": "x"},
        {"max_tokens": 0},
        {"resumable": True},
    ],
)
def test_what_fastdeploy_would_never_answer_is_refused(client, given):
    with pytest.raises(fdcomm.InvalidRequest) as caught:
        client.generate("hi", **given)
    assert [caught.value.param] == list(given)


def test_a_bad_frame_fails_only_the_requests_that_it_names(engine, name):
    with Client(name, "per-query", tokenizer=Bytes(), connections=1) as client:
        streams = {
            key: client.generate("hi", id=key)
            for key in ("unreadable", "mistyped", "gapped", "sound")
        }
        for _ in streams:
            engine.take()
        engine.send(
            b"\xc1",
            b"",
            [],
            [7],
            result("nobody's", 1),
            pickle.dumps([result("unreadable", 1, text=range(3))]),
        )
        engine.send(
            result("mistyped", "A"),
            result("gapped", 65, send_idx=3),
            result("sound", 65, finished=True),
        )
        assert text_of(streams["sound"]) == "A"
        for key, cause in (
            ("unreadable", "builtins.range"),
            ("mistyped", "can't be read"),
            ("gapped", "lost"),
        ):
            with pytest.raises(fdcomm.Error, match=cause):
                next(streams[key])


def test_a_dropped_link_fails_open_streams_after_what_had_arrived(sockets, place, mode):
    engine = HandEngine(sockets, place, mode)
    with Client(place, mode, tokenizer=Bytes()) as client:
        stream = client.generate("hi", id="a")
        engine.take()
        engine.send(result("a", 65), result("a", 66))
        engine.results.close(linger=PATIENCE * 1000)
        assert next(stream).text + next(stream).text == "AB"
        with pytest.raises(fdcomm.Unavailable, match="dropped"):
            next(stream)
        assert engine.requests.recv_json()["status"] == 5


def test_a_reader_that_stalls_fails_alone(engine, name):
    with Client(name, "per-query", tokenizer=Bytes(), cache_bytes=50_000, connections=1) as client:
        stalled, other = client.generate("hi", id="a"), client.generate("hi", id="b")
        engine.take(), engine.take()
        engine.send([result("a", 65)] * 200)
        assert engine.requests.recv_json() == {"request_id": "a", "status": 5}
        engine.send(result("b", 66, finished=True))
        assert text_of(other) == "B"
        with pytest.raises(fdcomm.Overloaded):
            stalled.wait()


def test_silence_times_out_for_iterators_and_callbacks(engine, client):
    client.check()
    for callback in (None, list):
        with pytest.raises(fdcomm.Timeout):
            client.generate("hi", timeout=0.05, on_outputs=callback).wait()


def test_an_open_id_is_refused_a_second_time(engine, client):
    with client.generate("hi", id="a"), pytest.raises(fdcomm.InvalidRequest, match="in use"):
        client.generate("hi", id="a")


def test_health_and_metrics_send_fastdeploy_nothing(sockets, name):
    with Client(name, connect_timeout=0.05, id_separator="::n::") as client, serving(
        fdcomm.Pipeline(client)
    ) as http:
        assert http.health() == 503
        engine = HandEngine(sockets, name, "per-worker")
        assert "fdcomm_requests_running" in http.wait_healthy().metrics()
        with client.generate("hi", id=f"cmpl-{'0' * 32}-1"):
            assert engine.take()["request_id"] == f"cmpl-{'0' * 32}::n::1"
        engine.requests.close()
        wait_until(lambda: client.load() == float("inf"))


def test_a_dropped_request_link_fails_what_it_may_have_lost(engine, client):
    stream = client.generate("hi")
    engine.take()
    engine.requests.close()
    with pytest.raises(fdcomm.Unavailable, match="dropped"):
        next(stream)


@pytest.mark.parametrize(
    ("message", "kind"),
    [("Aborted", fdcomm.Aborted), ("the result is incomplete!", fdcomm.EngineError)],
)
def test_a_reply_cut_short_under_code_200_is_an_error(engine, client, message, kind):
    stream = client.generate("hi", id="a")
    engine.take()
    engine.send({**result("a", 256, finished=True), "error_code": 200, "error_msg": message})
    with pytest.raises(kind):
        next(stream)


@pytest.mark.parametrize(
    "given",
    [
        {"logit_bias": {"1": 5}},
        {"response_format": {"type": "json_object"}},
        {"suffix": "end"},
        {"include_stop_str_in_output": True},
        {"bad_words": ["no"]},
        {"ignore_eos": True},
        {"chat_template_kwargs": {"enable_thinking": False}},
        {"echo": True, "logprobs": 1},
        {"echo": True, "prompt": [1]},
        {"logprobs": 1, "max_tokens": 1},
    ],
    ids="+".join,
)
def test_an_option_that_fastdeploy_would_ignore_is_a_400(engine, name, given):
    with ThreadPoolExecutor(1) as pool, Client(name, "per-query") as client, serving(
        fdcomm.Pipeline(client)
    ) as http:
        reply = pool.submit(http.complete, **{"prompt": "hi", **given})
        engine.send(result(engine.take()["request_id"], 65, text="A", finished=True))
        status, body = reply.result(PATIENCE)
    assert (status, body["error"]["param"]) == (400, next(iter(given)))


def test_a_refused_option_aborts_its_request_and_a_neutral_one_passes(engine, client):
    refused = client.generate("hi", id="a", logit_bias={"1": 5})
    engine.send(result(engine.take()["request_id"], 65))
    with pytest.raises(fdcomm.InvalidRequest, match="logit_bias"):
        next(refused)
    assert engine.requests.recv_json() == {"request_id": "a", "status": 5}
    taken = client.generate(
        "hi", logit_bias={}, ignore_eos=False, response_format={"type": "text"}, user="me"
    )
    engine.send(result(engine.take()["request_id"], 65, finished=True))
    assert text_of(taken) == "A"


@pytest.mark.parametrize(
    "given", [{"stop": "x"}, {"logprobs": 0}, {"echo": True}, {"logit_bias": {"1": 5}}]
)
def test_submit_refuses_what_its_reader_could_not_apply(client, given):
    with pytest.raises(fdcomm.InvalidRequest) as caught:
        client.submit("hi", **given)
    assert [caught.value.param] == list(given)


def test_a_stop_string_needs_text_even_when_ids_were_asked_for(engine, name):
    with Client(name, "per-query") as client:
        stream = client.generate([1], stop="x")
        engine.send(result(engine.take()["request_id"], 120, 121, finished=True))
        with pytest.raises(fdcomm.EngineError, match="--tokenizer"):
            next(stream)


def test_results_with_text_and_no_ids_are_not_a_gap(engine, client):
    stream = client.generate("hi", id="a")
    engine.take()
    engine.send(result("a", text="A", send_idx=0), result("a", text="B", send_idx=1, finished=True))
    assert text_of(stream) == "AB"
