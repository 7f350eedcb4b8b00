"""The floor of the link trials: raw pyzmq, with no ordering, replay, liveness or limit."""

import json

import zmq

from .link_trials import Arrivals, kv_bytes, send_in_turn, time_outputs
from .processes import PATIENCE, say_ready
from .work import WORDS


def _socket():
    sock = zmq.Context.instance().socket(zmq.PAIR)
    sock.linger = 0
    sock.rcvtimeo = PATIENCE * 1000 // 2
    return sock


def engine(directory, **_):
    """One JSON message a step."""
    sock = _socket()
    sock.bind(f"ipc://{directory}/engine")
    say_ready()
    while True:
        ids, tokens = sock.recv_json()
        for number in range(tokens):
            token = number % len(WORDS)
            sock.send(
                json.dumps([[request_id, WORDS[token], [token]] for request_id in ids]).encode()
            )


def read_outputs(directory, streams, tokens, **_):
    sock = _socket()
    sock.connect(f"ipc://{directory}/engine")

    def generate(tokens):
        texts = {f"{number:032x}": [] for number in range(streams)}
        sock.send_json([list(texts), tokens])
        for _ in range(tokens):
            for request_id, text, _ids in json.loads(sock.recv()):
                texts[request_id].append(text)
        return texts.values()

    return time_outputs(generate, streams, tokens)


def prefill(directory, ports, count, size, **_):
    """A buffer is one frame, and neither end copies it."""

    def send(number):
        if number == 0:
            sock.connect(f"tcp://127.0.0.1:{ports[1]}")
        sock.send_multipart([b"%d" % number, buffer], copy=False)

    sock = _socket()
    buffer = kv_bytes(size)
    send_in_turn(send, directory, count)


def decode(directory, ports, count, size, **_):
    sock = _socket()
    arrivals = Arrivals(directory, count, size)
    sock.bind(f"tcp://127.0.0.1:{ports[1]}")
    arrivals.listening()
    for _ in range(count + 1):
        arrivals.take(int(sock.recv()), sock.recv(copy=False).buffer)
    return arrivals.figures()
