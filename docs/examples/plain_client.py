"""A client for a per-query engine, from docs/protocol.md alone: plain_client.py ipc://PATH PROMPT"""

import itertools
import sys
import uuid

import zmq

address, prompt = sys.argv[1:]
name, key, numbers = uuid.uuid4().hex, uuid.uuid4().hex + "#1", itertools.count(1)
up, down = zmq.Context.instance().socket(zmq.PUSH), zmq.Context.instance().socket(zmq.DEALER)
up.linger, down.identity = 500, name.encode()
up.connect(address + ".requests")
down.connect(address + ".results")
header, position, silences, parts = {"v": 1, "from": name, "mode": "per-query", "epoch": ""}, 0, 0, {}


def send(kind, **fields):
    up.send_json({**header, "type": kind, "n": next(numbers), **fields})


while "finish_reason" not in parts and "error" not in parts:
    if not down.poll(100):  # a sync opens the window, renews the lease and asks again for whatever is missing
        send("sync", want={key: [position, position + 256]}, redo=[key])
        parts = {"error": {"message": "the engine doesn't answer"}} if (silences := silences + 1) > 100 else {}
        continue
    message, silences = down.recv_json(), 0
    if message["type"] == "status" and (not header["epoch"] or (key in message["unknown"] and position == 0)):
        header["epoch"] = message["epoch"]
        send("submit", stream=key, limit=256, request={"prompt": prompt, "max_tokens": 1000})
    elif message["type"] == "status" and (message["epoch"] != header["epoch"] or key in message["unknown"]):
        parts = {"error": {"message": "the engine lost the request"}}
    elif message["type"] == "refuse" or "error" in message.get("ended", {}).get(key, {}):
        parts = message if message["type"] == "refuse" else message["ended"][key]
    for _, seq, *rows in message.get("runs", ()):
        for text, _, parts in ([*row, {}][:3] for row in rows if seq == position):  # a run after a gap is ignored
            print(text, end="", flush=True)
            seq = position = position + parts.get("count", 1)
send("bye")
sys.exit(parts["error"]["message"] if "error" in parts else 0)
