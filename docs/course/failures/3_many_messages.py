"""The same 256 tokens a step, sent as 256 messages, as 4, and as 1."""

import json
import time

import zmq

REQUESTS = 256
STEPS = 50

context = zmq.Context()
client = context.socket(zmq.PULL)
client.bind("inproc://results")
engine = context.socket(zmq.PUSH)
engine.connect("inproc://results")
runs = [[f"request{number}#1", 7, ["TOKEN ", []]] for number in range(REQUESTS)]


def one_step(messages):
    size = REQUESTS // messages
    for first in range(0, REQUESTS, size):
        message = {"v": 1, "type": "out", "to": "alice", "runs": runs[first : first + size]}
        engine.send(json.dumps(message).encode())
    for _ in range(messages):
        json.loads(client.recv())


for messages in (256, 4, 1):
    began = time.process_time()
    for _ in range(STEPS):
        one_step(messages)
    milliseconds = (time.process_time() - began) * 1000 / STEPS
    print(f"messages a step: {messages}, CPU a step: {milliseconds:.2f} ms")
context.destroy(linger=0)
