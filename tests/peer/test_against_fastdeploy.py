"""Each end of ours, against FastDeploy's class for the other."""

import asyncio
import pickle

import numpy
import pytest
import zmq

import fdcomm
from fdcomm.compat import Client, Connector, pickles

from ..compat.contract import check_request, check_result
from ..compat.support import TOKENIZER, Bytes, disaggregated, endpoints
from ..support import PATIENCE, Process, in_background, streamed_text, wait_until
from .support import Engine, hello, node, peer


def endpoint(address, mode):
    dialect = ["--dialect", "fastdeploy", "--mode", mode, "--tokenizer", TOKENIZER]
    return Process("http", "--connect", address, "--port", 0, *dialect)


def test_the_endpoint_streams_from_their_servers(place, mode):
    with Engine(place, mode).listen() as engine, endpoint(place, mode) as process:
        http = process.http().wait_healthy()
        for _ in range(3):
            chunks = in_background(http.stream, prompt="hi", stream_options={"include_usage": True})
            request = check_request(engine.take())
            assert request["prompt_token_ids"] == [104, 105]
            assert request["eos_token_ids"] == [256]
            assert peer.Request.from_dict(request).prompt_token_ids_len == 2
            for result in hello(request["request_id"]):
                engine.wait_for_subscriber(request["request_id"])
                engine.send(request, result)
            *_, last, usage, done = chunks.result(PATIENCE)
            assert streamed_text(chunks.result()) == "Hé!"
            assert last["choices"][0]["finish_reason"] == "stop"
            assert done == "[DONE]"
            assert usage["usage"] == {"prompt_tokens": 2, "completion_tokens": 5, "total_tokens": 7}


@pytest.mark.parametrize("aggregate", [False, True])
def test_a_late_subscriber_gets_their_replay(name, aggregate):
    engine = Engine(name, "per-query", FD_USE_AGGREGATE_SEND=aggregate)
    with engine, endpoint(name, "per-query") as process:
        chunks = in_background(process.http().wait_healthy().stream, prompt="hi")
        request = engine.take()
        for result in hello(request["request_id"]):
            engine.send(request, result)
        assert len(engine.results.cached_results[request["request_id"]]) == 3
        engine.listen()
        assert streamed_text(chunks.result(PATIENCE)) == "Hé!"


@pytest.mark.parametrize("envelope", [False, True])
@pytest.mark.parametrize("codec", ["json", "pickle"])
def test_they_read_our_requests_and_aborts(name, codec, envelope):
    client = Client(name, request_codec=codec, envelope=envelope)
    with Engine(name, "per-worker") as engine, client:
        reader = codec.replace("pickle", "pyobj")
        with client.generate([1, 2], id="r1", max_tokens=5):
            request = check_request(engine.take(reader), knows_model=False)
        assert request["request_id"] == "r1"
        assert request["prompt_token_ids"] == [1, 2]
        assert request["max_tokens"] == 5
        abort = {"request_id": "r1", "status": 5, "zmq_worker_pid": request["zmq_worker_pid"]}
        assert engine.take(reader) == abort


def test_their_error_result_is_raised(place, mode):
    with Engine(place, mode).listen() as engine, Client(place, mode, tokenizer=Bytes()) as client:
        stream = client.generate("hi", id="r1")
        request = check_request(engine.take())
        engine.wait_for_subscriber("r1")
        failure = peer.RequestOutput("r1", finished=True, error_code=500, error_msg="out of memory")
        engine.send(request, failure)
        with pytest.raises(fdcomm.EngineError, match="out of memory"):
            next(stream)


def test_their_control_socket_answers_us(tcp):
    def ask(command, reply):
        answer = in_background(client.control, command)
        task = wait_until(engine.control.recv_control_cmd)
        assert task["cmd"] == command
        response = {"task_id": task["task_id"], "result": reply}
        engine.control.response_for_control_cmd(task["task_id"], response)
        return answer.result(PATIENCE)

    with Engine(tcp, "per-step").listen() as engine, Client(tcp) as client:
        assert ask("get_payload", {"block_size": 64}) == {"block_size": 64}
        text = "# HELP a b\nfastdeploy:batch_size 3.0\n"
        assert ask("get_metrics", text) == {"fastdeploy:batch_size": 3}


def test_their_connection_manager_reads_from_our_engine(name, sockets):
    async def read(requests):
        manager = peer.load().DealerConnectionManager(name)
        await manager.initialize()
        for index in range(2):
            requests.send_json({"request_id": f"cmpl-a-{index}", "prompt": f"choice {index}"})
        dealer, queue = await manager.get_connection("cmpl-a", 2)
        for index in range(2):
            dealer.write([b"", f"cmpl-a-{index}".encode()])
        results = []
        while sum(result["finished"] for result in results) < 2:
            results += await asyncio.wait_for(queue.get(), PATIENCE)
        await manager.close()
        return [peer.RequestOutput.from_dict(check_result(result)) for result in results]

    dialect = ["--dialect", "fastdeploy", "--mode", "per-query", "--codec", "msgpack"]
    model = ["--engine", "tests.engines:shout", "--tokenizer", TOKENIZER]
    with Process("engine", "--bind", name, *dialect, *model) as process:
        process.ready()
        results = asyncio.run(read(sockets.connect(zmq.PUSH, endpoints(name)[0])))
    for index in range(2):
        outputs = [result.outputs for result in results if result.request_id == f"cmpl-a-{index}"]
        assert "".join(each.text for each in outputs) == f"CHOICE {index} "
        ids = [token for each in outputs for token in each.token_ids]
        assert Bytes().decode(ids) == f"CHOICE {index} "


IMAGE = numpy.arange(240_000, dtype="float32").reshape(400, 200, 3)


def as_numpy(array):
    return numpy.ndarray(array.shape, array.dtype, array.buffer, 0, array.strides)


def test_we_prefill_for_their_decode_node():
    with node() as theirs, Connector("tcp://127.0.0.1:*") as ours:
        request = disaggregated("r1", ours.port, theirs.port)
        request["multimodal_inputs"] = {"images": IMAGE}
        blocks = in_background(ours.reserve, request)
        theirs.pump()
        [(_, [task])] = theirs.queue.tasks
        assert task.disaggregate_info["role"] == "decode"
        numpy.testing.assert_array_equal(task.multimodal_inputs["images"], IMAGE, strict=True)
        task.disaggregate_info["block_tables"] = [7, 8]
        theirs.connector.send_cache_info_to_prefill([task])
        assert blocks.result(PATIENCE) == [7, 8]
        ours.send_first_token(request, peer.output("r1", 72, finished=True).to_dict())
        theirs.pump()
        assert theirs.queue.tasks[1][1][0].outputs.token_ids == [72]


def test_we_decode_for_their_prefill_node():
    with node() as theirs, Connector("tcp://127.0.0.1:*") as ours:
        granted = peer.Request.from_dict(disaggregated("a", theirs.port, ours.port))
        refused = peer.Request.from_dict(disaggregated("b", theirs.port, ours.port))
        granted.multimodal_inputs = {"images": IMAGE}
        theirs.connector.send_splitwise_tasks([granted, refused], 0)
        kind, first = ours.receive(PATIENCE)
        _, second = ours.receive(PATIENCE)
        image = as_numpy(first["multimodal_inputs"]["images"])
        numpy.testing.assert_array_equal(image, IMAGE, strict=True)
        assert kind == "prefill"
        assert image.flags.writeable
        ours.grant(first, [7, 8])
        ours.refuse(second, "no room")
        theirs.pump()
        theirs.pump()
        assert theirs.queue.cache_infos == [[{"request_id": "a", "dest_block_ids": [7, 8]}]]
        assert theirs.connector.check_decode_allocated(granted) == (True, "")
        assert theirs.connector.check_decode_allocated(refused) == (False, "no room")
        first_token = peer.output("a", 72, finished=True)
        theirs.connector.send_first_token(granted.disaggregate_info, first_token)
        kind, result = ours.receive(PATIENCE)
        assert kind == "decode"
        assert result["outputs"]["token_ids"] == [72]


@pytest.mark.parametrize("protocol", [3, 4, 5])
@pytest.mark.parametrize("dtype", ["?", "u1", ">i4", "<i8", "<f2", "<f8"])
def test_arrays_of_every_layout_pass_both_ways(protocol, dtype):
    base = numpy.arange(24).astype(dtype).reshape(2, 3, 4)
    for array in (
        base,
        base.T,
        base.transpose(1, 0, 2),
        base[:, ::2],
        base[:0],
        base[0, 0, 1:2].reshape(()),
    ):
        ours = pickles.loads(pickle.dumps(array, protocol))
        assert ours.tolist() == as_numpy(ours).tolist() == array.tolist()
        assert numpy.array_equal(pickle.loads(pickles.dumps(ours)), array)
        assert numpy.array_equal(pickle.loads(pickles.dumps(array)), array)
    assert pickles.loads(pickle.dumps(base[0, 0, 1], protocol)) == 1
