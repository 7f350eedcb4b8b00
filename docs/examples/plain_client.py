"""A client for a per-query engine, with only pyzmq: python plain_client.py ipc://PATH PROMPT

It follows "What a client must do" in docs/protocol.md, for one request.
"""

import sys
import uuid

import zmq

WINDOW = 256
SYNC_MS = 250
SILENT_SYNCS = 40  # 10 seconds


class Reader:
    def __init__(self, context, address, prompt):
        self.name = uuid.uuid4().hex
        self.key = f"{uuid.uuid4().hex}#1"  # random, since whoever knows the id can abort it
        self.request = {"prompt": prompt, "max_tokens": 1000}
        self.epoch = ""
        self.n = 0  # the number of the latest message sent
        self.asked_in = 0  # the message that had the latest submit, attach or redo
        self.next = 0  # the only output that will be accepted
        self.accepted = False  # whether the engine is known to have had the request
        self.ending = None  # a dict with a finish reason or an error

        self.requests = context.socket(zmq.PUSH)
        self.requests.connect(f"{address}.requests")
        self.results = context.socket(zmq.DEALER)
        self.results.identity = self.name.encode()  # the engine routes by this name
        self.results.connect(f"{address}.results")

    def send(self, kind, **fields):
        self.n += 1
        header = {"v": 1, "from": self.name, "mode": "per-query", "epoch": self.epoch}
        self.requests.send_json({**header, "type": kind, "n": self.n, **fields})

    def sync(self, **fields):
        """Moves the window and renews the lease. The engine answers with a status."""
        self.send("sync", want={self.key: [self.next, self.next + WINDOW]}, **fields)

    def run(self):
        silent_syncs = 0
        self.sync()
        while self.ending is None:
            if self.results.poll(SYNC_MS):
                silent_syncs = 0
                self.handle(self.results.recv_json())
            elif silent_syncs < SILENT_SYNCS:
                silent_syncs += 1
                self.sync()
            else:
                sys.exit("the engine has been silent for 10 s")

    def handle(self, message):
        if message["to"] != self.name:
            return
        if message["type"] == "refuse":
            self.ending = message
        elif message["type"] == "status":
            self.on_status(message)
        elif message["type"] == "out":
            self.accepted = True
            for key, seq, *rows in message["runs"]:
                if key == self.key:
                    self.on_rows(seq, rows)
            self.sync()

    def on_rows(self, seq, rows):
        for row in rows:
            parts = row[2] if len(row) > 2 else {}
            count = parts.get("count", 1)
            if seq == self.next:  # any other is a repeat, or lies beyond a gap
                print(row[0], end="", flush=True)
                self.next += count
                if "finish_reason" in parts or "error" in parts:
                    self.ending = parts
            seq += count

    def on_status(self, status):
        if self.epoch and status["epoch"] != self.epoch:
            sys.exit("the engine restarted")
        self.epoch = status["epoch"]
        if status["n"] < self.asked_in:
            return  # it was written before the engine had our latest question
        if self.key in status["sent"]:
            self.accepted = True

        if status["sent"].get(self.key, 0) > self.next:  # it can't overtake them, so they are lost
            self.sync(redo=[self.key])
        elif self.key in status["ended"]:
            self.ending = status["ended"][self.key]
        elif self.key in status["sent"]:
            return
        elif self.accepted:  # it must not run twice, so ask why it is gone
            self.sync(attach=[self.key])
        else:
            self.send("submit", stream=self.key, limit=WINDOW, request=self.request)
        self.asked_in = self.n


def main():
    if len(sys.argv) != 3:
        sys.exit("usage: python plain_client.py ipc://PATH PROMPT")
    context = zmq.Context()
    reader = Reader(context, address=sys.argv[1], prompt=sys.argv[2])
    try:
        reader.run()
    finally:
        reader.send("bye")
        context.destroy(linger=500)  # lets the bye leave, without waiting long for a dead engine
    if "error" in reader.ending:
        sys.exit(reader.ending["error"]["message"])


if __name__ == "__main__":
    main()
