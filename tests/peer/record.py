"""Write tests/compat/frames.json: what FastDeploy's classes put on real sockets.

FDCOMM_PEER=folder .venv-peer/bin/python -m tests.peer.record
"""

import json
from pathlib import Path

import numpy
import zmq

from fdcomm.messages import new_id

from ..compat.support import (
    FRAMES,
    RECORDED_ID,
    PlainSockets,
    disaggregated,
    endpoints,
    worker_endpoint,
)
from ..support import MODES, tcp_address
from .support import Engine, ImagePosition, LogprobsLists, hello, node, peer, picklable

REQUEST = {
    "request_id": RECORDED_ID,
    "zmq_worker_pid": 1,
    "prompt": "one two",
    "prompt_token_ids": [1, 2],
}


def results(sockets, mode, sends, **envs):
    address = tcp_address() if mode == "per-step" else f"fdcomm-record-{new_id()[:8]}"
    with Engine(address, mode, **envs).listen() as engine:
        if mode == "per-worker":
            reader = sockets.bind(zmq.PULL, worker_endpoint(address, 1))
        else:
            reader = sockets.connect(zmq.DEALER, endpoints(address)[1])
            reader.send_multipart([b"", RECORDED_ID.encode()])
        engine.wait_for_subscriber(RECORDED_ID)
        for send in sends:
            engine.send(REQUEST, *send)
        messages = [reader.recv_multipart() for _ in sends]
    if mode == "per-worker":
        Path(worker_endpoint(address, 1)[len("ipc://") :]).unlink()
    return messages


def with_logprobs():
    last = peer.output(RECORDED_ID, 72, finished=True)
    rows = (
        numpy.array([[72, 72, 73]]),
        numpy.array([[-0.5, -0.5, -numpy.inf]], "float32"),
        numpy.array([1]),
    )
    last.outputs.top_logprobs = LogprobsLists(*rows)
    return [[last]]


def requests_and_control(sockets):
    address = tcp_address()
    sender = peer.load().ZmqTcpServer(int(address.rpartition(":")[2]), zmq.PUSH)
    reader = sockets.connect(zmq.PULL, address)
    sender.send_json(REQUEST)
    sender.send_pyobj({**REQUEST, "multimodal_inputs": multimodal()})
    frames = {
        "request-json": [reader.recv_multipart()],
        "request-pickle": [reader.recv_multipart()],
    }
    sender.close()
    address = tcp_address()
    with Engine(address, "per-step") as engine:
        dealer = sockets.connect(zmq.DEALER, endpoints(address)[2])
        task_id = "control-" + "0" * 32
        engine.control.req_dict[task_id] = dealer_identity(dealer, engine.control.socket)
        response = {"task_id": task_id, "result": {"block_size": 64}}
        engine.control.response_for_control_cmd(task_id, response)
        return {**frames, "control": [dealer.recv_multipart()]}


def dealer_identity(dealer, router):
    dealer.send(b"")
    return router.recv_multipart()[0]


def multimodal():
    return {
        "images": numpy.arange(6, dtype="float32").reshape(2, 3),
        "mm_positions": [ImagePosition(1, 2)],
    }


def splitwise(sockets):
    router = sockets.bind(zmq.ROUTER, "tcp://127.0.0.1:*")
    port = peer.bound_port(router)
    request = {**disaggregated(RECORDED_ID, port, port), "multimodal_inputs": multimodal()}
    task = peer.Request.from_dict(request)
    with node() as theirs:
        theirs.connector.send_splitwise_tasks([task], 0)
        task.disaggregate_info["block_tables"] = [7, 8]
        theirs.connector.send_cache_info_to_prefill([task])
        first_token = peer.output(RECORDED_ID, 72, finished=True)
        theirs.connector.send_first_token(task.disaggregate_info, first_token)
        return {kind: [router.recv_multipart()[1:]] for kind in ("prefill", "cache_sync", "decode")}


def main():
    sockets = PlainSockets()
    fault = {"error_code": 500, "error_msg": "out of memory"}
    failure = peer.RequestOutput(RECORDED_ID, finished=True, **fault)
    frames = {}
    with picklable():
        for mode in MODES:
            frames[mode] = results(sockets, mode, [[each] for each in hello(RECORDED_ID)])
        one_send = [hello(RECORDED_ID)]
        frames["aggregated"] = results(sockets, "per-query", one_send, FD_USE_AGGREGATE_SEND=True)
        frames["error"] = results(sockets, "per-query", [[failure]])
        for mode in ("per-query", "per-worker"):
            frames[f"logprobs-{mode}"] = results(sockets, mode, with_logprobs())
        frames.update({**requests_and_control(sockets), **splitwise(sockets)})
    sockets.close()
    as_hex = {
        name: [[part.hex() for part in message] for message in messages]
        for name, messages in frames.items()
    }
    FRAMES.write_text(json.dumps(as_hex, indent=1) + "\n")


if __name__ == "__main__":
    main()
