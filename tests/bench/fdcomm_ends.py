"""fdcomm's ends of the link trials."""

import queue

import fdcomm
from fdcomm.splitwise import Connector

from .link_trials import Arrivals, kv_bytes, send_in_turn, time_attaches, time_outputs
from .processes import PATIENCE, say_ready, wait_until
from .work import WORDS


def engine(directory, mode, streams, **_):
    """Take `streams` requests, step them together to their end, and again."""
    with fdcomm.Server(f"ipc://{directory}/engine", mode) as server:
        say_ready()
        while True:
            requests = [server.receive() for _ in range(streams)]
            ids = [request.id for request in requests]
            tokens = requests[0].max_tokens
            for number in range(tokens):
                token = number % len(WORDS)
                reason = "length" if number == tokens - 1 else None
                server.send(
                    [fdcomm.Output(request_id, WORDS[token], [token], reason) for request_id in ids]
                )


def read_outputs(directory, mode, streams, tokens, **_):
    ended = queue.SimpleQueue()

    def start(tokens):
        texts = []

        def take(outputs):
            for output in outputs:
                texts.append(output.text)
            if output.finish_reason or output.error:
                ended.put(texts)

        return client.generate("Once upon a time", max_tokens=tokens, on_outputs=take)

    def generate(tokens):
        return [ended.get(timeout=PATIENCE) for _ in [start(tokens) for _ in range(streams)]]

    with fdcomm.Client(f"ipc://{directory}/engine", mode) as client:
        return time_outputs(generate, streams, tokens)


def attach(directory, mode, streams, tokens, **_):
    def all_finished():
        payload = client.control("get_payload")
        return payload["running"] + payload["waiting"] == 0

    with fdcomm.Client(f"ipc://{directory}/engine", mode) as client:
        ids = [client.submit("Once upon a time", max_tokens=tokens) for _ in range(streams)]
        wait_until(all_finished, "the engine to finish")
        return time_attaches(
            lambda request_id: (output.text for output in client.attach(request_id)), ids, tokens
        )


def prefill(directory, ports, count, size, **_):
    here, there = (f"tcp://127.0.0.1:{port}" for port in ports)
    buffers = [kv_bytes(size)] if size else []

    def send(number):
        node.send(
            there, "decode", f"{number:032x}", {"text": WORDS[0], "token_ids": [number]}, buffers
        )

    with Connector(here, print) as node:
        send_in_turn(send, directory, count)


def decode(directory, ports, count, size, **_):
    def take(message):
        arrivals.take(message.body["token_ids"][0], *message.buffers)

    arrivals = Arrivals(directory, count, size)
    with Connector(f"tcp://127.0.0.1:{ports[1]}", take):
        arrivals.listening()
        return arrivals.figures()
