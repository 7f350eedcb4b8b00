"""An engine that does what each request tells it to, and a caller that sends raw bytes."""

import contextlib
import http.client
import itertools
import json
import socket
import socketserver
import threading
from wsgiref.simple_server import WSGIRequestHandler, WSGIServer, make_server
from wsgiref.validate import validator

import fdcomm

from ..support import PATIENCE, Http, running, serving, short_directory, wait_until

HI = [{"role": "user", "content": "hi"}]
CHAT = "/v1/chat/completions"
SOCKET_BUFFER = 128 * 1024  # fixed, so that a slow reader fills it soon on any machine


class ScriptedEngine(fdcomm.Engine):
    """Plays a request's `script` option, a piece a step; with none, it counts for ever.

    A piece is text, a list of bytes, the fields of an Output, {"raise": message}, or {"wait": name}
    to give nothing until `gates` has that name. The last piece ends the request. The prompt
    "refuse" is refused.
    """

    capabilities = ("script", "token_ids")

    def __init__(self):
        self.seen = []
        self.running = {}
        self.gates = set()

    def add(self, request):
        self.seen.append(request)
        if request.prompt == "refuse":
            raise fdcomm.InvalidRequest("not that one", "prompt")
        self.running[request.id] = self._play(request)

    def _play(self, request):
        script = request.options.get("script")
        counting = (f"{request.prompt}{number} " for number in itertools.count())
        for place, piece in enumerate(script or counting, 1):
            parts = _parts_of(piece)
            if "wait" in parts:
                while parts["wait"] not in self.gates:
                    yield None
            elif "raise" in parts:
                yield fdcomm.Output(request.id, error=fdcomm.EngineError(parts["raise"]))
            else:
                is_last = script and place == len(script)
                yield fdcomm.Output(request.id, **parts, finish_reason="stop" if is_last else None)

    def step(self):
        outputs = [next(player) for player in list(self.running.values())]
        return [output for output in outputs if output]

    def remove(self, request_id):
        del self.running[request_id]

    def wait_running(self, count):
        wait_until(lambda: len(self.running) == count, f"the engine to run {count} requests")


def _parts_of(piece):
    if isinstance(piece, dict):
        return piece
    if isinstance(piece, list):
        return {"text": bytes(piece)}
    return {"text": piece}


NEVER = {"wait": "never"}


@contextlib.contextmanager
def started(engine, **server_arguments):
    """Yields the engine, running on a thread at an `address` of its own."""
    with short_directory() as directory:
        engine.address = f"ipc://{directory}/engine"
        with running(engine, engine.address, sync_interval=0.05, **server_arguments):
            yield engine


def take_server_settings(arguments):
    """Leaves those of the pipeline."""
    names = {"api_key", "allow_origin", "allow_anyone", "keepalive"} & arguments.keys()
    return {name: arguments.pop(name) for name in names}


@contextlib.contextmanager
def endpoint(address, kind=fdcomm.Pipeline, client_limits=(), **arguments):
    """Yields an `Http` whose `pipeline` is the one behind it."""
    for_server = take_server_settings(arguments)
    with fdcomm.Client(address, **dict(client_limits)) as client:
        pipeline = kind(client, **arguments)
        listener = socket.create_server(("127.0.0.1", 0), backlog=1024)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, SOCKET_BUFFER)
        with listener, serving(pipeline, listener=listener, **for_server) as web:
            web.pipeline = pipeline
            yield web


@contextlib.contextmanager
def under_wsgi(pipeline, **settings):
    """The pipeline behind a real WSGI server, and the standard validator. Yields an `Http`."""
    app = validator(fdcomm.WsgiApp(pipeline, **settings))
    with make_server("127.0.0.1", 0, app, _ThreadedWsgiServer, _QuietHandler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        web = Http(server.server_port)
        web.pipeline = pipeline
        try:
            yield web
        finally:
            server.shutdown()


class _ThreadedWsgiServer(socketserver.ThreadingMixIn, WSGIServer):
    daemon_threads = True


class _QuietHandler(WSGIRequestHandler):
    def log_message(self, *_):
        pass


def gauge(web, name):
    return web.pipeline.metrics()[f"fdcomm_{name}"]


def outcomes(web):
    """The outcomes that have happened, with their counts."""
    samples = web.pipeline.metrics().items()
    return {
        name.split('"')[1]: count
        for name, count in samples
        if name.startswith("fdcomm_requests_total") and count
    }


def refusal(answer):
    """The status, param and code of an error, once its shape is checked."""
    status, body = answer
    assert list(body) == ["error"], body
    error = body["error"]
    assert sorted(error) == ["code", "message", "param", "type"]
    assert error["message"]
    assert isinstance(error["code"], str)
    return status, error["param"], error["code"]


GET_HEALTH = b"GET /health HTTP/1.1\r\nHost: localhost\r\n\r\n"


class Raw:
    """One connection, on which `http.client` parses the responses."""

    def __init__(self, web, data=b""):
        self.socket = socket.socket()
        self.socket.settimeout(PATIENCE)
        self.socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, SOCKET_BUFFER)
        self.socket.connect((web.host, web.port))
        self.file = self.socket.makefile("rb")
        self.send = self.socket.sendall
        self.send(data)

    def response(self, method="GET"):
        response = http.client.HTTPResponse(_Lender(self.file), method=method)
        response.begin()
        return response

    def answer(self):
        response = self.response()
        return response.status, json.loads(response.read())

    def is_closed(self):
        """Waits for the server to close it, or to say more."""
        return self.file.read(1) == b""

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.file.close()
        self.socket.close()


class _Lender:
    """Lends a response the connection's one buffer, which it can't close."""

    def __init__(self, file):
        self._file = file

    def __getattr__(self, name):
        return getattr(self._file, name)

    def makefile(self, mode):
        return self

    def close(self):
        pass

    flush = close
