"""What the tests of FastDeploy's dialect share, with and without FastDeploy's classes."""

import json
from pathlib import Path

import zmq

from fdcomm.compat import Server

from ..support import PATIENCE, driving
from .contract import MAX_MODEL_LEN, check_request

FRAMES = Path(__file__).with_name("frames.json")
# It is as long as the endpoint's ids, so that one of those can take its place in a frame.
RECORDED_ID = "cmpl-" + "0" * 32 + "_0"
TOKENIZER = "tests.compat.support:Bytes"
LARGE_TOKEN = "x" * 65536
HELLO = [[72, 195], [169, 33], [256]]  # "Hé!" in three results, with "é" split and an end token


class Bytes:
    """A token is a byte of UTF-8."""

    eos_token_id = 256
    model_max_length = MAX_MODEL_LEN

    def encode(self, text):
        return list(text.encode())

    def decode(self, ids):
        return bytes(ids).decode(errors="replace")


def large(request):
    """An engine that never ends by itself, and says when a request does."""
    try:
        while True:
            yield LARGE_TOKEN
    finally:
        print(request.prompt, "has ended", flush=True)


def recorded(name, request_id=RECORDED_ID):
    """The messages that FastDeploy's classes sent, each as its frames."""
    assert len(request_id) == len(RECORDED_ID)
    messages = json.loads(FRAMES.read_text())[name]

    def frame(digits):
        return bytes.fromhex(digits).replace(RECORDED_ID.encode(), request_id.encode())

    return [[frame(digits) for digits in message] for message in messages]


def result(request_id, *ids, text=None, finished=False, **outputs):
    outputs = {"token_ids": list(ids), "text": text, **outputs}
    return {"request_id": request_id, "finished": finished, "outputs": outputs}


def running(engine, address, mode, step_ms=0, **arguments):
    """An engine on a thread of this process. Entering gives its Server."""
    return driving(Server(address, mode, **arguments), engine, step_ms=step_ms)


def files_of(name):
    return list(Path("/dev/shm").glob(f"*{name}*"))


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
        socket.rcvtimeo = PATIENCE * 1000
        socket.sndtimeo = PATIENCE * 1000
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
        self.sockets = sockets
        self.address = address
        self.mode = mode
        self.requests = sockets.bind(zmq.PULL, endpoints(address)[0])
        self.results = None
        if mode != "per-worker":
            self.results = sockets.bind(zmq.ROUTER, endpoints(address)[1])
        self.route = []

    def take(self, knows_model=True):
        """The next request, once there is a way to answer it. It must suit a real engine."""
        request = check_request(self.requests.recv_json(), knows_model)
        if self.mode == "per-worker":
            address = worker_endpoint(self.address, request["zmq_worker_pid"])
            self.results = self.results or self.sockets.connect(zmq.PUSH, address)
        else:
            identity, empty, name = self.results.recv_multipart()
            assert empty == b""
            assert self.mode == "per-step" or name.decode() == request["request_id"]
            self.route = [identity, empty]
        return request

    def send(self, *frames):
        for frame in frames:
            data = frame if isinstance(frame, bytes) else json.dumps(frame).encode()
            self.results.send_multipart([*self.route, data])


def disaggregated(request_id, prefill_port, decode_port):
    ports = {"prefill_connector_port": prefill_port, "decode_connector_port": decode_port}
    info = {"prefill_ip": "127.0.0.1", "decode_ip": "127.0.0.1", **ports}
    return {"request_id": request_id, "prompt_token_ids": [1, 2, 3], "disaggregate_info": info}
