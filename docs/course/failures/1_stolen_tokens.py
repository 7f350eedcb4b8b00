"""An engine sends every token through one PUSH, and each of two clients reads with a PULL."""

import zmq

context = zmq.Context()
engine = context.socket(zmq.PUSH)
clients = {}
for name in ("Alice", "Bob"):
    clients[name] = context.socket(zmq.PULL)
    clients[name].bind(f"inproc://{name}")
    engine.connect(f"inproc://{name}")

for word in ["Dear", "Alice,", "good", "morning"]:
    engine.send_string(word)
for word in ["Hello", "Bob,", "sleep", "well"]:
    engine.send_string(word)

for name, client in clients.items():
    words = [client.recv_string() for _ in range(4)]
    print(f"{name} reads: {' '.join(words)}")
context.destroy(linger=0)
