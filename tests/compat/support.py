"""What the tests of FastDeploy's dialect share, with and without FastDeploy's classes."""

import contextlib
import json
import threading
from pathlib import Path

import zmq

import fdcomm
from fdcomm.compat import Server

from ..support import PATIENCE

FRAMES = Path(__file__).with_name("frames.json")
RECORDED_ID = (
    "cmpl-" + "0" * 32 + "_0"
)  # as long as the endpoint's ids, so that one can take its place
TOKENIZER = "tests.compat.support:Bytes"
HELLO = [[72, 195], [169, 33], [256]]  # "Hé!" in three results, with "é" split and an end token


class Bytes:
    """A token is a byte of UTF-8."""

    eos_token_id = 256

    def encode(self, text):
        return list(text.encode())

    def decode(self, ids):
        return bytes(ids).decode(errors="replace")


def recorded(name, request_id=RECORDED_ID):
    """The messages that FastDeploy's classes sent, each as its frames."""
    assert len(request_id) == len(RECORDED_ID)
    messages = json.loads(FRAMES.read_text())[name]
    return [
        [bytes.fromhex(part).replace(RECORDED_ID.encode(), request_id.encode()) for part in m]
        for m in messages
    ]


def result(request_id, *ids, text=None, finished=False, **outputs):
    return {
        "request_id": request_id,
        "finished": finished,
        "outputs": {"token_ids": list(ids), "text": text, **outputs},
    }


@contextlib.contextmanager
def running(engine, address, mode, step_ms=0, **arguments):
    """An engine on a thread of this process. Yields its Server."""
    with Server(address, mode, **arguments) as server:
        thread = threading.Thread(
            target=fdcomm.Runner(server, engine, step_ms=step_ms).run, daemon=True
        )
        thread.start()
        yield server
    thread.join(PATIENCE)
    assert not thread.is_alive(), "the runner didn't stop"


class PlainSockets:
    """Sockets with libzmq's defaults, as FastDeploy's have."""

    def __init__(self):
        self.context = zmq.Context()
        self._made = []

    def bind(self, kind, address):
        return self._make(kind, "bind", address)

    def connect(self, kind, address):
        return self._make(kind, "connect", address)

    def _make(self, kind, verb, address):
        socket = self.context.socket(kind)
        socket.rcvtimeo = socket.sndtimeo = PATIENCE * 1000
        getattr(socket, verb)(address)
        self._made.append(socket)
        return socket

    def close(self):
        self.context.destroy(linger=0)


def endpoints(address):
    """Of requests, results and control."""
    if address.startswith("tcp://"):
        host, _, port = address.rpartition(":")
        return [f"{host}:{int(port) + offset}" for offset in range(3)]
    return [f"ipc:///dev/shm/{address}.socket", f"ipc:///dev/shm/router_{address}.ipc"]


def worker_endpoint(name, pid):
    return f"ipc:///dev/shm/response_{name}_w{pid}.pull"


class HandEngine:
    """An engine's sockets, with a test deciding each frame."""

    def __init__(self, sockets, address, mode):
        self.sockets, self.address, self.mode = sockets, address, mode
        self.requests = sockets.bind(zmq.PULL, endpoints(address)[0])
        self.results = (
            None if mode == "per-worker" else sockets.bind(zmq.ROUTER, endpoints(address)[1])
        )
        self.route = []

    def take(self):
        """The next request, once there is a way to answer it."""
        request = self.requests.recv_json()
        if self.mode == "per-worker":
            address = worker_endpoint(self.address, request["zmq_worker_pid"])
            self.results = self.results or self.sockets.connect(zmq.PUSH, address)
        else:
            *self.route, name = self.results.recv_multipart()
            assert self.route[1:] == [b""]
            assert self.mode == "per-step" or name.decode() == request["request_id"]
        return request

    def send(self, *frames):
        for frame in frames:
            self.results.send_multipart(
                [*self.route, frame if isinstance(frame, bytes) else json.dumps(frame).encode()]
            )


def disaggregated(request_id, prefill_port, decode_port):
    ports = {"prefill_connector_port": prefill_port, "decode_connector_port": decode_port}
    info = {"prefill_ip": "127.0.0.1", "decode_ip": "127.0.0.1", **ports}
    return {"request_id": request_id, "prompt_token_ids": [1, 2, 3], "disaggregate_info": info}
