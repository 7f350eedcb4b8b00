"""A client for a per-query engine, from docs/protocol.md alone: plain_client.py ipc://PATH PROMPT"""

import sys
import uuid

import zmq

address, prompt = sys.argv[1:]
name, key, context = (
    str(uuid.uuid4()),
    f"{uuid.uuid4()}#1",
    zmq.Context(),
)  # Whoever knows the id can abort it.
requests, results = context.socket(zmq.PUSH), context.socket(zmq.DEALER)
results.identity = name.encode()  # The engine routes its answers by this name.
requests.connect(f"{address}.requests")
results.connect(f"{address}.results")
header = {"v": 1, "from": name, "mode": "per-query", "epoch": ""}
submit = {
    "type": "submit",
    "stream": key,
    "limit": 256,
    "request": {"prompt": prompt, "max_tokens": 1000},
}
n, asked_at, next_seq, quiet_polls, started, message, action, ending = 0, 0, 0, 0, False, {}, {}, {}
try:
    while "finish_reason" not in ending and "error" not in ending:
        if (
            action or message.get("type") != "status"
        ):  # Answering every status with a sync would spin.
            sync = {
                "type": "sync",
                "want": {key: [next_seq, next_seq + 256]},
            }  # Moves the window, renews the lease.
            requests.send_json(
                {
                    **header,
                    "n": (n := n + 1),
                    **(submit if action is submit else {**sync, **action}),
                }
            )
        message = (
            reply if results.poll(250) and (reply := results.recv_json()).get("to") == name else {}
        )
        action, ending, quiet_polls = (
            {},
            message,
            0 if message else quiet_polls + 1,
        )  # A refuse is an ending too.
        if (
            quiet_polls == 40
            or header["epoch"]
            and message.get("epoch", header["epoch"]) != header["epoch"]
        ):
            sys.exit("the engine restarted" if message else "the engine has been silent for 10 s")
        started = started or "runs" in message or key in message.get("sent", {})
        for rows in (
            run[2:] for run in message.get("runs", []) if run[:2] == [key, next_seq]
        ):  # No gaps or repeats.
            for text, _, ending, *_ in (
                row + [{}] for row in rows
            ):  # A row may leave out its parts.
                print(text or "", end="", flush=True)
                next_seq += ending.get("count", 1)
        if (
            message.get("type") == "status" and message["n"] >= asked_at
        ):  # An older one predates what we asked for.
            header["epoch"] = message["epoch"]
            if (
                message["sent"].get(key, 0) > next_seq
            ):  # A status travels behind its outputs, so they were lost.
                action, asked_at = {"redo": [key]}, n + 1
            elif not (ending := message["ended"].get(key, {})) and key not in message["sent"]:
                action, asked_at = (
                    {"attach": [key]} if started else submit,
                    n + 1,
                )  # Never run the request twice.
finally:
    requests.send_json({**header, "n": n + 1, "type": "bye"})
    context.destroy(linger=500)  # Lets the bye leave, without waiting forever for a dead engine.
sys.exit(ending["error"]["message"] if "error" in ending else 0)
