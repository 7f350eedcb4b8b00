"""fdcomm's ends of the link trials."""

import contextlib
import queue
import tempfile

import fdcomm
from fdcomm.splitwise import Connector

from .link_trials import Arrivals, kv_bytes, send_in_turn, time_attaches, time_outputs
from .processes import PATIENCE, Contender, Tree, say_ready, wait_until
from .work import WORDS, check_texts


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
    ended = queue.Queue()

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


def many_clients(clients, streams_each, tokens):
    """The engine's CPU, while that many clients in this process each read a few paced streams."""
    with contextlib.ExitStack() as stack:
        directory = stack.enter_context(tempfile.TemporaryDirectory(prefix="bench-", dir="/tmp"))
        address = f"ipc://{directory}/engine"
        flags = ("--bind", address, "--engine", "tests.bench.work:words", "--step-ms", 20)
        process = stack.enter_context(Contender("fdcomm", "engine", *flags))
        pool = [stack.enter_context(fdcomm.Client(address)) for _ in range(clients)]
        for client in pool:
            client.check()
        tree = Tree(process.pid)
        before = sum(tree.cpu_seconds())
        streams = [client.generate("a", max_tokens=tokens) for client in pool * streams_each]
        texts = ["".join(output.text for output in stream) for stream in streams]
        used = sum(tree.cpu_seconds()) - before
    check_texts(texts, len(streams), tokens)
    return {"cpu_us": used * 1e6 / (len(streams) * tokens)}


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
