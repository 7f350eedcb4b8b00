"""Each end of ours, against FastDeploy's class for the other."""

import asyncio
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy
import pytest
import zmq

import fdcomm
from fdcomm.compat import Client, Connector, pickles

from ..compat.support import TOKENIZER, Bytes, disaggregated, endpoints
from ..support import PATIENCE, Process, streamed_text, wait_until
from .support import Engine, hello, node, peer


@pytest.fixture
def pool():
    with ThreadPoolExecutor(2) as pool:
        yield pool


def endpoint(address, mode):
    return Process(
        "http",
        "--dialect",
        "fastdeploy",
        "--connect",
        address,
        "--mode",
        mode,
        "--port",
        0,
        "--tokenizer",
        TOKENIZER,
    )


def test_the_endpoint_streams_from_their_servers(place, mode, pool):
    with Engine(place, mode).listen() as engine, endpoint(place, mode) as process:
        http = process.http().wait_healthy()
        for _ in range(3):
            chunks = pool.submit(http.stream, prompt="hi", stream_options={"include_usage": True})
            request = engine.take()
            assert (request["prompt_token_ids"], request["eos_token_ids"]) == ([104, 105], [256])
            assert peer.Request.from_dict(request).prompt_token_ids_len == 2
            for result in hello(request["request_id"]):
                engine.wait_for_subscriber(request["request_id"])
                engine.send(request, result)
            *_, last, usage, done = chunks.result(PATIENCE)
            assert (streamed_text(chunks.result()), last["choices"][0]["finish_reason"], done) == (
                "Hé!",
                "stop",
                "[DONE]",
            )
            assert usage["usage"] == {"prompt_tokens": 2, "completion_tokens": 5, "total_tokens": 7}


@pytest.mark.parametrize("aggregate", [False, True])
def test_a_late_subscriber_gets_their_replay(name, pool, aggregate):
    with Engine(name, "per-query", FD_USE_AGGREGATE_SEND=aggregate) as engine, endpoint(
        name, "per-query"
    ) as process:
        chunks = pool.submit(process.http().wait_healthy().stream, prompt="hi")
        request = engine.take()
        for result in hello(request["request_id"]):
            engine.send(request, result)
        assert len(engine.results.cached_results[request["request_id"]]) == 3
        engine.listen()
        assert streamed_text(chunks.result(PATIENCE)) == "Hé!"


@pytest.mark.parametrize("envelope", [False, True])
@pytest.mark.parametrize("codec", ["json", "pickle"])
def test_they_read_our_requests_and_aborts(name, codec, envelope):
    with Engine(name, "per-worker") as engine, Client(
        name, request_codec=codec, envelope=envelope
    ) as client:
        reader = codec.replace("pickle", "pyobj")
        with client.generate([1, 2], id="r1", max_tokens=5):
            request = engine.take(reader)
        assert (request["request_id"], request["prompt_token_ids"], request["max_tokens"]) == (
            "r1",
            [1, 2],
            5,
        )
        assert engine.take(reader) == {
            "request_id": "r1",
            "status": 5,
            "zmq_worker_pid": request["zmq_worker_pid"],
        }


def test_their_error_result_is_raised(place, mode):
    with Engine(place, mode).listen() as engine, Client(place, mode, tokenizer=Bytes()) as client:
        stream, request = client.generate("hi", id="r1"), engine.take()
        engine.wait_for_subscriber("r1")
        engine.send(
            request,
            peer.RequestOutput("r1", finished=True, error_code=500, error_msg="out of memory"),
        )
        with pytest.raises(fdcomm.EngineError, match="out of memory"):
            next(stream)


def test_their_control_socket_answers_us(tcp, pool):
    with Engine(tcp, "per-step").listen() as engine, Client(tcp) as client:
        for command, reply, expected in [
            ("get_payload", {"block_size": 64}, {"block_size": 64}),
            (
                "get_metrics",
                "# HELP a b\nfastdeploy:batch_size 3.0\n",
                {"fastdeploy:batch_size": 3},
            ),
        ]:
            answer, task = (
                pool.submit(client.control, command),
                wait_until(engine.control.recv_control_cmd),
            )
            assert task["cmd"] == command
            engine.control.response_for_control_cmd(
                task["task_id"], {"task_id": task["task_id"], "result": reply}
            )
            assert answer.result(PATIENCE) == expected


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
        return [peer.RequestOutput.from_dict(result) for result in results]

    flags = [
        "--mode",
        "per-query",
        "--codec",
        "msgpack",
        "--engine",
        "tests.engines:shout",
        "--tokenizer",
        TOKENIZER,
    ]
    with Process("engine", "--dialect", "fastdeploy", "--bind", name, *flags) as process:
        process.ready()
        results = asyncio.run(read(sockets.connect(zmq.PUSH, endpoints(name)[0])))
    for index in range(2):
        outputs = [result.outputs for result in results if result.request_id == f"cmpl-a-{index}"]
        assert "".join(each.text for each in outputs) == f"CHOICE {index} "
        assert (
            Bytes().decode([token for each in outputs for token in each.token_ids])
            == f"CHOICE {index} "
        )


IMAGE = numpy.arange(240_000, dtype="float32").reshape(400, 200, 3)


def as_numpy(array):
    return numpy.ndarray(array.shape, array.dtype, array.buffer, 0, array.strides)


def test_we_prefill_for_their_decode_node(pool):
    with node() as theirs, Connector("tcp://127.0.0.1:*") as ours:
        request = {
            **disaggregated("r1", ours.port, theirs.port),
            "multimodal_inputs": {"images": IMAGE},
        }
        blocks = pool.submit(ours.reserve, request)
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
        granted, refused = (
            peer.Request.from_dict(disaggregated(name, theirs.port, ours.port)) for name in "ab"
        )
        granted.multimodal_inputs = {"images": IMAGE}
        theirs.connector.send_splitwise_tasks([granted, refused], 0)
        (kind, first), (_, second) = ours.receive(PATIENCE), ours.receive(PATIENCE)
        image = as_numpy(first["multimodal_inputs"]["images"])
        numpy.testing.assert_array_equal(image, IMAGE, strict=True)
        assert kind == "prefill" and image.flags.writeable
        ours.grant(first, [7, 8])
        ours.refuse(second, "no room")
        theirs.pump(), theirs.pump()
        assert theirs.queue.cache_infos == [[{"request_id": "a", "dest_block_ids": [7, 8]}]]
        assert theirs.connector.check_decode_allocated(granted) == (True, "")
        assert theirs.connector.check_decode_allocated(refused) == (False, "no room")
        theirs.connector.send_first_token(
            granted.disaggregate_info, peer.output("a", 72, finished=True)
        )
        kind, result = ours.receive(PATIENCE)
        assert (kind, result["outputs"]["token_ids"]) == ("decode", [72])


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
