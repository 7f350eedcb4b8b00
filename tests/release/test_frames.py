"""Frames recorded from the release, played on plain sockets to each of today's ends."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest
import zmq

import fdcomm

from ..support import PATIENCE
from .common import as_json, differences, recorded
from .exchanges import EXCHANGES, answering

FRAMES = recorded("frames")
RELEASED_TYPES = {"sync", "submit", "control", "drop", "bye", "out", "status", "refuse", "ping"}


@pytest.fixture
def plain_socket():
    context = zmq.Context()
    sockets = []

    def make(kind):
        socket = context.socket(kind)
        socket.rcvtimeo = PATIENCE * 1000
        socket.sndtimeo = PATIENCE * 1000
        sockets.append(socket)
        return socket

    yield make
    context.destroy(linger=0)


def messages_in(frames):
    messages = [json.loads(line) for frame in frames for line in frame.splitlines()]
    assert all(message["v"] == 1 for message in messages)
    assert {message["type"] for message in messages} <= RELEASED_TYPES
    return messages


def key_of(message):
    """The stream that a client's message opens, if it opens one."""
    return message.get("stream") or next(iter(message.get("attach", ())), None)


def first_of(mode, kind):
    start = messages_in(FRAMES[f"{mode} start"]["frames"])
    return next(message for message in start if message["type"] == kind)


def exchange_of(mode, exchange):
    """The client's message that opened the stream, and what the engine said from then on."""
    messages = messages_in(FRAMES[f"{mode} {exchange.__name__}"]["frames"])
    opening = next(message for message in messages if key_of(message))
    later = messages[messages.index(opening) :]
    return opening, [message for message in later if "to" in message]


def told(messages, key):
    """All that a client learns about one stream, however it was split into messages."""
    learnt = {"rows": {}}
    for message in messages:
        for run_key, seq, *rows in message.get("runs", ()):
            if run_key == key:
                learnt["rows"].update(enumerate(rows, seq))
        if key in message.get("meta", ()):
            learnt["meta"] = message["meta"][key]
        if "error" in message.get("ended", {}).get(key, ()):
            learnt["error"] = message["ended"][key]["error"]["type"]
    return learnt


def test_todays_server_answers_the_released_clients_frames(ipc, mode, plain_socket):
    old_status = first_of(mode, "status")
    sender = {"from": old_status["to"], "mode": mode, "epoch": ""}
    requests = plain_socket(zmq.PUSH)
    results = plain_socket(zmq.DEALER)
    results.identity = sender["from"].encode()
    replies = results
    if mode == "per-worker":
        sender["reply_to"] = f"{ipc}.reply"
        replies = plain_socket(zmq.PULL)
        replies.bind(sender["reply_to"])

    def receive():
        [frame] = replies.recv_multipart()
        return messages_in([frame.decode()])

    with answering(ipc, mode):
        requests.connect(f"{ipc}.requests")
        results.connect(f"{ipc}.results")
        sync = first_of(mode, "sync")
        for number in range(PATIENCE * 10):  # an answer is lost while the DEALER connects
            requests.send_json({**sync, **sender, "n": number})
            if replies.poll(100):
                break
        [status] = receive()
        varying = {"epoch": status["epoch"], "n": status["n"]}
        assert differences({**old_status, **varying}, status) == []
        sender["epoch"] = status["epoch"]

        for exchange in EXCHANGES:
            opening, answers = exchange_of(mode, exchange)
            number += 1
            requests.send_json({**opening, **sender, "n": number})
            key = key_of(opening)
            expected = told(answers, key)
            received = []
            while len(told(received, key)["rows"]) < len(expected["rows"]):
                received += receive()
            while told(received, key).keys() < expected.keys():
                received += receive()
            assert differences(expected, told(received, key), exchange.__name__) == []


class RecordedEngine:
    """Answers a client with the frames of the released engine."""

    def __init__(self, address, mode, plain_socket):
        self.status = first_of(mode, "status")
        self.refusal = first_of(mode, "refuse")
        self.mode = mode
        self.plain_socket = plain_socket
        self.pushes = {}
        self.keys = set()
        self.requests = plain_socket(zmq.PULL)
        self.requests.bind(f"{address}.requests")
        self.results = plain_socket(zmq.ROUTER)
        self.results.bind(f"{address}.results")

    def answer(self, asked, message):
        message = {**message, "to": asked["from"]}
        if "n" in message:
            message["n"] = asked["n"]
        frame = json.dumps(message).encode()
        if self.mode != "per-worker" or message["type"] == "refuse":
            self.results.send_multipart([asked["from"].encode(), frame])
            return
        if asked["reply_to"] not in self.pushes:
            self.pushes[asked["reply_to"]] = self.plain_socket(zmq.PUSH)
            self.pushes[asked["reply_to"]].connect(asked["reply_to"])
        self.pushes[asked["reply_to"]].send(frame)

    def play(self, opening, answers):
        """Wait for the client to open a stream, and answer. Returns the client's message."""
        found = None
        while found is None:
            [frame] = self.requests.recv_multipart()  # the release reads one frame, no more
            for asked in messages_in([frame.decode()]):
                if asked["mode"] != self.mode:
                    self.answer(asked, self.refusal)
                elif key_of(asked) and key_of(asked) not in self.keys:
                    found = asked
                elif asked["type"] == "sync" and not asked["want"]:
                    self.answer(asked, self.status)
        self.keys.add(key_of(found))
        for answer in answers:
            renamed = json.dumps(answer).replace(key_of(opening), key_of(found))
            self.answer(found, json.loads(renamed))
        return found


def test_todays_client_reads_the_released_engines_frames(ipc, mode, plain_socket):
    engine = RecordedEngine(ipc, mode, plain_socket)
    with ThreadPoolExecutor(1) as pool, fdcomm.Client(ipc, mode, connections=1) as client:
        for exchange in EXCHANGES:
            opening, answers = exchange_of(mode, exchange)
            reading = pool.submit(exchange, client)
            sent = engine.play(opening, answers)

            steady = ["type", "mode", "epoch", "limit", "request", "keep", "meta", "name", "args"]
            expected = {name: opening[name] for name in steady if name in opening}
            expected.get("request", {}).pop("id", None)  # the stream's key gives it
            assert differences(expected, sent, exchange.__name__) == []
            result = FRAMES[f"{mode} {exchange.__name__}"]["result"]
            assert differences(result, as_json(reading.result(PATIENCE)), exchange.__name__) == []


def test_the_payload_keeps_its_figures(ipc):
    with answering(ipc, "per-worker"), fdcomm.Client(ipc) as client:
        assert set(FRAMES["per-worker payload"]["keys"]) <= set(client.control("get_payload"))
