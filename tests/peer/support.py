"""FastDeploy's own classes, from the folder that FDCOMM_PEER names."""

import contextlib
import os
import sys
import threading
import types
from collections import namedtuple
from dataclasses import make_dataclass
from pathlib import Path
from unittest import mock

import zmq

from ..compat.support import HELLO
from ..support import PATIENCE, wait_until


def _load_peer():
    """Run from source, so that nothing is written in the folder."""
    path = Path(os.environ["FDCOMM_PEER"], "fastdeploy_peer.py")
    module = types.ModuleType(path.stem)
    module.__file__ = str(path)
    sys.modules[path.stem] = module
    exec(compile(path.read_text(), str(path), "exec"), vars(module))
    return module


peer = _load_peer()

# The peer has no class of these names, so these have the names and shapes that FastDeploy's do.
LogprobsLists = namedtuple(
    "LogprobsLists",
    "logprob_token_ids logprobs sampled_token_ranks",
    module="fastdeploy.worker.output",
)
ImagePosition = make_dataclass("ImagePosition", ["offset", "length"])
ImagePosition.__module__ = "fastdeploy.engine.request"


def picklable():
    """While this is entered, pickle finds those two classes."""
    packages = ("fastdeploy", "fastdeploy.worker", "fastdeploy.engine")
    modules = {name: types.ModuleType(name) for name in packages}
    for kind in (LogprobsLists, ImagePosition):
        modules[kind.__module__] = types.SimpleNamespace(**{kind.__name__: kind})
    return mock.patch.dict(sys.modules, modules)


def hello(request_id):
    return [peer.output(request_id, *ids, finished=ids == HELLO[-1]) for ids in HELLO]


class Engine:
    """FastDeploy's servers for one mode, with a test in place of the model."""

    def __init__(self, address, mode, **envs):
        self.mode = mode
        self.listener = None
        self.control = None
        fd = peer.load(
            FD_ENABLE_INTERNAL_ADAPTER=mode == "per-step",
            ZMQ_SEND_BATCH_DATA=mode == "per-worker",
            **envs,
        )
        if mode == "per-step":
            port = int(address.rpartition(":")[2])
            self.requests = fd.ZmqTcpServer(port, zmq.PULL)
            self.results = fd.ZmqTcpServer(port + 1, zmq.ROUTER)
            self.control = fd.ZmqTcpServer(port + 2, zmq.ROUTER)
        else:
            kind = zmq.PUSH if mode == "per-worker" else zmq.ROUTER
            self.requests = fd.ZmqIpcServer(address, zmq.PULL)
            self.results = fd.ZmqIpcServer(address, kind)

    def listen(self):
        """Start reading subscriptions."""
        if self.mode != "per-worker":
            self.listener = threading.Thread(target=self.results.recv_result_handle, daemon=True)
            self.listener.start()
        return self

    def take(self, codec="json"):
        assert self.requests.socket.poll(PATIENCE * 1000)
        error, request = getattr(self.requests, f"receive_{codec}_once")()
        assert error is None
        return request

    def wait_for_subscriber(self, request_id):
        if self.mode != "per-worker":
            results = self.results
            wait_until(lambda: request_id in results.req_dict or results.response_handle_per_step)

    def send(self, request, *results):
        if self.mode == "per-query":
            self.results.send_response(request["request_id"], list(results))
        else:
            self.results.send_response(None, [list(results)], request.get("zmq_worker_pid"))

    def __enter__(self):
        return self

    def __exit__(self, *_):
        # Its close() shuts a socket that the listener is reading, and waits for ever on an unsent
        # message.
        self.results.running = False
        if self.listener:
            self.listener.join(PATIENCE)
        self.results.running = True
        for server in filter(None, (self.requests, self.results, self.control)):
            pushers = getattr(server, "worker_push_sockets", {}).values()
            for socket in filter(None, (server.socket, *pushers)):
                socket.linger = 0
            server.close()


@contextlib.contextmanager
def node():
    """A SplitwiseConnector. Its receiver loop can't be stopped, so `pump` runs one turn of it."""
    queue = peer.WorkerQueue()
    fd = peer.load()
    connector = fd.SplitwiseConnector(peer.splitwise_config(), queue, None)

    def pump():
        assert connector.router_socket.poll(PATIENCE * 1000)
        connector._process_message(connector.router_socket.recv_multipart())
        assert not fd.log

    port = peer.bound_port(connector.router_socket)
    try:
        yield types.SimpleNamespace(connector=connector, queue=queue, pump=pump, port=port)
    finally:
        connector.zmq_ctx.destroy(linger=0)
