"""FastDeploy's ends of the link trials, from the `fastdeploy_peer.py` in the folder `peer`.

The engine's side is FastDeploy's own classes. Its clients are asyncio code that doesn't read what
these servers write. So the reader here is the cheapest that can be: one blocking socket, a decode
and a dict.
"""

import importlib
import os
import pickle
import sys
import threading
import time
from pathlib import Path
from types import SimpleNamespace

import msgpack
import zmq

from .link_trials import Arrivals, send_in_turn, time_attaches, time_outputs
from .processes import PATIENCE, say_ready
from .work import WORDS

ENVS = {
    "per-query": {"ZMQ_SEND_BATCH_DATA": 0},
    "per-step": {"FD_ENABLE_INTERNAL_ADAPTER": 1},
    "per-worker": {"ZMQ_SEND_BATCH_DATA": 1},
}


def _module(peer):
    sys.dont_write_bytecode = True  # the folder isn't ours
    sys.path.insert(0, peer)
    return importlib.import_module("fastdeploy_peer")


def _output(fd, request_id, number, tokens):
    token = number % len(WORDS)
    body = fd.CompletionOutput(send_idx=number, token_ids=[token], text=WORDS[token])
    return fd.RequestOutput(
        request_id, outputs=body, metrics=fd.RequestMetrics(), finished=number == tokens - 1
    )


def _ids(streams):
    return [f"{number:032x}" for number in range(streams)]


def engine(peer, directory, mode, streams, tokens, cached=False, **_):
    """Take `streams` requests, step them to their end, and again. Or begin with them `cached`."""
    fd = _module(peer)
    name = Path(directory).name
    classes = fd.load(**ENVS[mode])
    try:
        inbox = classes.ZmqIpcServer(name, zmq.PULL)
        server = classes.ZmqIpcServer(name, zmq.PUSH if mode == "per-worker" else zmq.ROUTER)
        if mode != "per-worker":
            threading.Thread(target=server.recv_result_handle, daemon=True).start()
        for request_id in _ids(streams) if cached else ():
            for number in range(tokens):
                server.send_response(request_id, [_output(fd, request_id, number, tokens)])
        say_ready()
        while True:
            requests = [inbox.receive_json_once(block=True)[1] for _ in range(streams)]
            ids = [request["request_id"] for request in requests]
            tokens = requests[0]["max_tokens"]
            # Spare it its slow path, which logs every id for each output with no subscriber.
            while (mode == "per-query" and len(server.req_dict) < streams) or (
                mode == "per-step" and server.response_handle_per_step is None
            ):
                time.sleep(0.0002)
            for number in range(tokens):
                step = [_output(fd, request_id, number, tokens) for request_id in ids]
                if mode == "per-query":
                    for output in step:
                        server.send_response(output.request_id, [output])
                elif mode == "per-step":
                    server.send_response(None, [step])
                else:
                    server.send_response(
                        None, [[output] for output in step], requests[0]["zmq_worker_pid"]
                    )
    finally:
        for path in Path("/dev/shm").glob(
            f"*{name}*"
        ):  # its close() isn't safe beside its own thread
            path.unlink()


def _socket(kind):
    sock = zmq.Context.instance().socket(kind)
    sock.linger = 0
    sock.rcvtimeo = PATIENCE * 1000 // 2
    return sock


def read_outputs(directory, mode, streams, tokens, **_):
    name = Path(directory).name
    requests = _socket(zmq.PUSH)
    results = _socket(zmq.PULL if mode == "per-worker" else zmq.DEALER)
    requests.connect(f"ipc:///dev/shm/{name}.socket")
    if mode == "per-worker":
        results.bind(f"ipc:///dev/shm/response_{name}_w{os.getpid()}.pull")
    else:
        results.connect(f"ipc:///dev/shm/router_{name}.ipc")
    if mode == "per-step":
        results.send_multipart([b"", b"all"])

    def receive():
        if mode != "per-worker":
            results.recv()  # the empty frame
        return (
            [pickle.loads(results.recv())]
            if mode == "per-query"
            else msgpack.unpackb(results.recv())
        )

    def generate(tokens):
        texts = {f"{tokens:04x}{request_id[4:]}": [] for request_id in _ids(streams)}
        for request_id in texts:
            fields = {
                "prompt": "Once upon a time",
                "max_tokens": tokens,
                "zmq_worker_pid": os.getpid(),
            }
            requests.send_json({"request_id": request_id, **fields})
            if mode == "per-query":
                results.send_multipart([b"", request_id.encode()])
        unfinished = streams
        while unfinished:
            for outputs in receive():
                for output in outputs:
                    texts[output["request_id"]].append(output["outputs"]["text"])
                    unfinished -= output["finished"]
        return texts.values()

    return time_outputs(generate, streams, tokens)


def attach(directory, streams, tokens, **_):
    results = _socket(zmq.DEALER)
    results.connect(f"ipc:///dev/shm/router_{Path(directory).name}.ipc")

    def replay(request_id):
        results.send_multipart([b"", request_id.encode()])
        for output in pickle.loads(results.recv_multipart()[-1]):
            yield output["outputs"]["text"]

    return time_attaches(replay, _ids(streams), tokens)


def prefill(peer, directory, ports, count, **_):
    def send(number):
        where = {"decode_ip": "127.0.0.1", "decode_connector_port": ports[1]}
        body = fd.CompletionOutput(token_ids=[number], text=WORDS[0])
        node.send_first_token(
            where, fd.RequestOutput(f"{number:032x}", outputs=body, metrics=fd.RequestMetrics())
        )

    fd = _module(peer)
    node = fd.load().SplitwiseConnector(fd.splitwise_config(ports[0]), fd.WorkerQueue(), None)
    send_in_turn(send, directory, count)


def decode(peer, directory, ports, count, size, **_):
    fd = _module(peer)
    arrivals = Arrivals(directory, count, size)
    queue = SimpleNamespace(
        put_disaggregated_tasks=lambda item: arrivals.take(item[1][0].outputs.token_ids[0])
    )
    node = fd.load().SplitwiseConnector(fd.splitwise_config(ports[1]), queue, None)
    threading.Thread(target=node.start_receiver, daemon=True).start()
    arrivals.listening()
    return arrivals.figures()
